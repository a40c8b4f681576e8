"""`rt.share`: one read-only copy of an array for each machine."""

from __future__ import annotations

import os
import pickle
import weakref
from collections.abc import Container, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from granules.host.cluster.members import Cluster
from granules.model.errors import GranulesError, NodeLost
from granules.plugin.transport import Segment
from granules.wire.code import Pickler
from granules.wire.codec import Encoded, encode
from granules.wire.frames import SHARE, UNSHARE

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray


class Shares:
    """The shared arrays. Each stays on the nodes while the host or a job refers to it."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.tokens: dict[int, bytes] = {}  # by the array's id
        self._segments: dict[bytes, tuple[bytes, Segment]] = {}
        self._sending: list[Future[Any]] = []
        self._passed: dict[int, tuple[int, int, bytes]] = {}  # by ticket: through, to and what
        cluster.on_lost.append(self._on_lost)
        cluster.on_joined.append(self._on_joined)

    def share(self, source: ArrayLike) -> NDArray[Any]:
        import numpy

        if id(source) in self.tokens and isinstance(source, numpy.ndarray):
            return source
        if isinstance(source, numpy.ma.MaskedArray):
            raise GranulesError("rt.share would lose the mask: share the data and the mask apart")
        source = numpy.asarray(source)
        if source.dtype.hasobject:
            raise GranulesError("rt.share needs an array of numbers or other fixed-size items")
        segment = Segment.create(max(source.nbytes, 1))
        numpy.frombuffer(segment, source.dtype, source.size).reshape(source.shape)[...] = source
        view = memoryview(segment).toreadonly()
        array = numpy.frombuffer(view, source.dtype, source.size).reshape(source.shape)
        token, layout = os.urandom(12), pickle.dumps((array.dtype, array.shape, array.size))
        with self.cluster.lock:
            self.cluster.check_open()
            self._segments[token] = layout, segment
            self.tokens[id(array)] = token
            machines: dict[str, list[int]] = {}
            for rank, peer in self.cluster.peers.items():
                if peer.address:
                    machines.setdefault(peer.settings.machine, []).append(rank)
            for first, *neighbours in machines.values():
                self._send(first, token, neighbours)
        weakref.finalize(array, self._dropped, id(array), token).atexit = False
        self.settle()
        return array

    def capture(self, value: Any, known: Container[type] = ()) -> tuple[Encoded, list[Any]]:
        """Encodes a value, and gives the shared arrays that must stay until it has been used."""
        picklers: list[Pickler] = []

        def pickler(on_buffer: Any) -> Pickler:
            picklers.append(Pickler(known, self.tokens, on_buffer))
            return picklers[-1]

        return encode(value, pickler), [array for one in picklers for array in one.used]

    def settle(self) -> None:
        """Waits until the nodes have every array that was sent to them."""
        for future in list(self._sending):
            with suppress(NodeLost):  # its replacement will be sent them all
                future.result()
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
        layout, segment = self._segments[token]
        self.cluster.send(rank, (SHARE, tickets.pop(rank), token, layout, tickets), [segment])

    def _on_lost(self, lost: int, error: NodeLost) -> None:
        for ticket, (through, rank, token) in list(self._passed.items()):
            if through == lost and token in self._segments:
                layout, segment = self._segments[token]
                self.cluster.send(rank, (SHARE, ticket, token, layout, {}), [segment])

    def _on_joined(self, rank: int) -> None:
        for token in self._segments:
            self._send(rank, token)

    def _dropped(self, key: int, token: bytes) -> None:
        # The collector may call this under the lock, so the rest is left to the pump.
        del self.tokens[key]
        if os.getpid() == self.cluster.pid and not self.cluster.closed:
            self.cluster.later(lambda: self._unshare(token))

    def _unshare(self, token: bytes) -> None:
        with self.cluster.lock:
            self._segments.pop(token, None)
            for rank in self.cluster.peers:
                self.cluster.send(rank, (UNSHARE, token))
