"""`rt.share`: a value whose arrays and Arrow buffers each machine holds only once.

They are copied into one segment, and the value is built again around them. From then on, whatever
lies in that segment is pickled as its place there, be it the whole value, a column or a slice.
"""

from __future__ import annotations

import io
import os
import pickle
import weakref
from collections.abc import Container, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Final, TypeVar

from granules.host.cluster.environment import is_beside_host
from granules.host.cluster.members import Cluster
from granules.model.errors import GranulesError, NodeLost
from granules.plugin import system
from granules.plugin.transport import Segment
from granules.wire import arrays
from granules.wire.arrays import Place, Region
from granules.wire.code import Collector, Pickler
from granules.wire.codec import LARGE, Encoded, encode
from granules.wire.protocol.frames import SHARE, UNSHARE

T = TypeVar("T")
ALIGNMENT: Final = 64


class _Placer(Collector):
    """Gives each array and Arrow buffer of a value a place in a region that is yet to be made."""

    compacts = False

    def __init__(self, token: bytes, shared: dict[bytes, Region]) -> None:
        super().__init__()
        self.token, self.size, self.regions = token, 0, shared
        self.placed: list[tuple[Place | None, Any]] = []  # no place for what is shared already

    def reducer_override(self, obj: Any) -> Any:
        import numpy

        place = None
        if (table := arrays.as_arrow(obj)) is not None:
            return arrays.from_arrow, (table,)
        if (found := arrays.locate(obj, self.regions)) and not self.regions[found.token].writable:
            pass
        elif arrays.is_arrow_buffer(obj):
            obj = numpy.frombuffer(obj, "B")
            place = self._place(obj, None)
        elif type(obj) is numpy.ndarray and not obj.dtype.hasobject:
            place = self._place(obj, obj.dtype)
        else:
            return super().reducer_override(obj)
        self.placed.append((place, obj))
        return _placed, (len(self.placed) - 1,)

    def _place(self, array: Any, dtype: Any) -> Place:
        import numpy

        strides = numpy.empty_like(array).strides  # its order, without gaps; no page is touched
        place = Place(self.token, self.size, array.shape, strides, dtype)
        self.size += array.nbytes + ALIGNMENT - array.nbytes % ALIGNMENT
        return place


def _put(segment: Segment, place: Place, array: Any) -> None:
    if array.nbytes < LARGE or not array.flags.forc:
        place.array(segment)[...] = array
    else:
        segment.fill(memoryview(array.ravel("K").view("B")), place.offset)


def _placed(number: int) -> Any:
    raise NotImplementedError("only a _Builder can load this")


class _Builder(pickle.Unpickler):
    def __init__(self, data: bytes, parts: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self.parts = parts

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.parts.__getitem__ if found is _placed else found


class Shares:
    """The shared regions. Each stays on the nodes while the host or a job refers to it."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.regions: dict[bytes, Region] = {}
        self._segments: dict[bytes, tuple[Any, Segment]] = {}  # how to open a writable one
        self._sending: list[Future[Any]] = []
        self._passed: dict[int, tuple[int, int, bytes]] = {}  # by ticket: through, to and what
        cluster.on_lost.append(self._on_lost)
        cluster.on_joined.append(self._on_joined)

    def share(self, source: T, writable: bool) -> T:
        if writable:
            self._check_writable(source)
        placer = _Placer(os.urandom(12), {} if writable else dict(self.regions))
        try:
            data = placer.dumps(source)
        except Exception as error:
            raise GranulesError(
                f"cannot share this {type(source).__name__}, as it cannot be pickled: {error}"
            ) from error
        memory = self._fill(placer, writable) if placer.size else None
        parts = [part if place is None else place.resolve(memory) for place, part in placer.placed]
        value: T = _Builder(data, parts).load()
        return value

    def capture(self, value: Any, known: Container[type]) -> tuple[Encoded, list[Any]]:
        """Encodes a call to a job that has the `known` classes, and gives the arrays it uses."""
        picklers: list[Pickler] = []

        def pickler(on_buffer: Any) -> Pickler:
            picklers.append(Pickler(known, self.regions, on_buffer))
            return picklers[-1]

        return encode(value, pickler), [array for one in picklers for array in one.used]

    def _check_writable(self, source: Any) -> None:
        if not arrays.is_array(source) or source.dtype.hasobject:
            raise GranulesError(
                "writable=True is for a numpy array of numbers or other fixed-size items, not for "
                f"this {type(source).__name__}"
            )
        for settings in self.cluster.settings:
            if not is_beside_host(settings):
                raise GranulesError(
                    f"writable=True needs every node on the host's machine, and one is at "
                    f"{settings.machine}: have the tasks report their parts"
                )

    def _fill(self, placer: _Placer, writable: bool) -> Any:
        """Makes the region and sends it. It lasts as long as the array of its bytes."""
        import numpy

        token, segment = placer.token, self.cluster.transport.segment(placer.size)
        for place, part in placer.placed:
            if place is not None:
                _put(segment, place, part)
        view = memoryview(segment)
        memory = numpy.frombuffer(view if writable else view.toreadonly(), "B")
        file = system.locate_memory(segment.fd)
        weakref.finalize(memory, self._dropped, token).atexit = False

        def send() -> None:
            self.cluster.check_open()
            self._segments[token] = file if writable else None, segment
            self.regions[token] = Region(arrays.address_of(memory), placer.size, writable)
            machines: dict[str, list[int]] = {}
            for rank, peer in self.cluster.peers.items():
                if peer.address:
                    machines.setdefault(peer.settings.machine, []).append(rank)
            for first, *neighbours in machines.values():
                self._send(first, token, neighbours)

        self.cluster.do(send)
        self.settle()
        return memory

    def settle(self) -> None:
        """Waits until the nodes have every array that was sent to them."""
        try:
            for future in list(self._sending):
                with suppress(NodeLost):  # its replacement will be sent them all
                    future.result()
        finally:
            with self.cluster.lock:
                self._sending = [future for future in self._sending if not future.done()]

    def clear(self) -> None:
        self._segments.clear()

    def _send(self, rank: int, token: bytes, neighbours: Sequence[int] = ()) -> None:
        """Sends an array to one node, which passes it on to its `neighbours`."""
        tickets = {}
        for other in (rank, *neighbours):
            tickets[other], future = self.cluster.question(other, self._passed.pop)
            self._passed[tickets[other]] = rank, other, token
            self._sending.append(future)
        file, segment = self._segments[token]
        self.cluster.send(rank, (SHARE, tickets.pop(rank), token, file, tickets), [segment])

    def _on_lost(self, lost: int, error: NodeLost) -> None:
        for ticket, (through, rank, token) in list(self._passed.items()):
            if through == lost and token in self._segments:
                file, segment = self._segments[token]
                self.cluster.send(rank, (SHARE, ticket, token, file, {}), [segment])

    def _on_joined(self, rank: int) -> None:
        for token in self._segments:
            self._send(rank, token)

    def _dropped(self, token: bytes) -> None:
        # The collector may call this under the lock, so the rest is left to the pump.
        self.regions.pop(token, None)
        if os.getpid() == self.cluster.pid and not self.cluster.closed:
            self.cluster.later(lambda: self._unshare(token))

    def _unshare(self, token: bytes) -> None:
        with self.cluster.lock:
            self._segments.pop(token, None)
            for rank in self.cluster.peers:
                self.cluster.send(rank, (UNSHARE, token))
