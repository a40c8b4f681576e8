"""The memory of `rt.share`, as a node keeps them."""

from contextlib import suppress
from typing import Any

from granules.model.errors import GranulesError
from granules.node.links import Links
from granules.plugin import system
from granules.plugin.transport import Segment
from granules.wire.arrays import Region, address_of, regions
from granules.wire.protocol.frames import SHARE, UNSHARE


class SharedArrays:
    def __init__(self, links: Links) -> None:
        self.links = links
        self.tokens: set[bytes] = set()
        links.on(UNSHARE, lambda frame, _: self.drop(frame[1]))

    def keep(self, buffer: Any, token: bytes, file: Any, neighbours: dict[int, int]) -> None:
        """It is called without the node's lock, and passes the region on to its `neighbours`.

        One that is writable has a `file`, by which the host's own memory can be opened.
        """
        import numpy

        segment = buffer
        try:
            if file is not None:
                segment = _same_memory(buffer, file)
            elif not isinstance(buffer, Segment):  # it came from another machine
                segment = self.links.transport.segment(len(buffer))
                segment[:] = buffer
        finally:  # the host waits for their answers too
            with self.links.lock:
                for rank, ticket in neighbours.items():
                    self.links.post(rank, (SHARE, ticket, token, file, {}), [segment])
        view = memoryview(segment)
        memory = numpy.frombuffer(view if file else view.toreadonly(), "B")
        self.tokens.add(token)
        regions[token] = Region(address_of(memory), len(memory), file is not None, memory)

    def drop(self, token: bytes) -> None:
        self.tokens.discard(token)
        regions.pop(token, None)


def _same_memory(buffer: Any, location: Any) -> Any:
    """Some transports pass a segment on as it is, and the others copy it."""
    if isinstance(buffer, Segment) and system.is_memory_at(buffer.fd, location):
        return buffer
    with suppress(OSError):
        return Segment(system.find_memory(location), len(buffer))
    raise GranulesError("writable=True needs memory in common with the host: use transport='shm'")
