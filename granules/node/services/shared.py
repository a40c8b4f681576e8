"""The arrays of `rt.share`, as a node keeps them."""

import pickle
from typing import Any

from granules.node.links import Links
from granules.plugin.transport import Segment
from granules.wire import code
from granules.wire.frames import SHARE, UNSHARE


class SharedArrays:
    def __init__(self, links: Links) -> None:
        self.links = links
        self.tokens: set[bytes] = set()
        links.on(UNSHARE, lambda frame, _: self.drop(frame[1]))

    def keep(self, buffer: Any, token: bytes, layout: bytes, neighbours: dict[int, int]) -> None:
        """It is called without the node's lock, and passes the array on to its `neighbours`."""
        import numpy

        if not isinstance(segment := buffer, Segment):  # it came from another machine
            segment = Segment.create(len(buffer))
            segment[:] = buffer
        with self.links.lock:
            for rank, ticket in neighbours.items():
                self.links.post(rank, (SHARE, ticket, token, layout, {}), [segment])
        dtype, shape, count = pickle.loads(layout)
        array = numpy.frombuffer(memoryview(segment).toreadonly(), dtype, count)
        self.tokens.add(token)
        code.arrays[token] = array.reshape(shape)

    def drop(self, token: bytes) -> None:
        self.tokens.discard(token)
        code.arrays.pop(token, None)
