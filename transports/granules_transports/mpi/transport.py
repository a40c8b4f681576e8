"""The `mpi` transport: frames travel as MPI messages.

MPI has no call that sleeps until a message comes: its blocking calls spin. So `wait` looks, and
naps for a small part of the time for which nothing has moved. That adds a few per cent to any wait,
and an idle rank wakes a hundred times a second.
"""

from collections.abc import Sequence
from math import inf
from time import monotonic
from typing import Any, Final

from granules.plugin import Arrival, Transport, system
from granules_transports.mpi import world
from granules_transports.mpi.post import Address

_SHARE: Final = 1 / 16
_SHORTEST_NAP: Final = 20e-6
_LONGEST_NAP: Final = 0.01
_LONGEST_NAP_UNDER_WAY: Final = 0.001


class MpiTransport(Transport):
    level = "mpi"
    launcher = "mpi"

    def __init__(self, rank: int) -> None:
        super().__init__(rank)
        self._post = world.current().post
        with self._post.lock:
            self._box = self._post.open(rank)
        self.address = Address(self._post.process, self._box.number)

    def connect(self, rank: int, address: Address) -> None:
        self._box.addresses[rank] = address

    def send(self, rank: int, frame: bytes, buffers: Sequence[Any] = ()) -> None:
        box = self._box
        if rank not in box.lost:
            with self._post.lock:
                self._post.send(box, rank, frame, buffers)
            if box.asleep:  # its nap may be a long one, and an answer is likely
                box.ring()

    def poll(self) -> Sequence[Arrival]:
        post, box = self._post, self._box
        with post.lock:
            post.move()
            if not (arrivals := box.arrivals):
                return ()
            box.arrivals = []
        return arrivals

    def wait(self, timeout: float | None) -> None:
        post, box = self._post, self._box
        deadline = inf if timeout is None else monotonic() + timeout
        box.asleep = True
        try:
            while True:
                with post.lock:
                    post.move()
                    post.tidy()
                if box.arrivals or (now := monotonic()) >= deadline:
                    box.bell.acquire(blocking=False)
                    return
                longest = _LONGEST_NAP_UNDER_WAY if post.under_way else _LONGEST_NAP
                nap = min(max((now - post.stirred) * _SHARE, _SHORTEST_NAP), longest)
                if post.under_way and now < post.hurry_until:
                    nap = 0
                    system.yield_core()
                if box.bell.acquire(timeout=min(nap, deadline - now)):
                    return
        finally:
            box.asleep = False

    def wake(self) -> None:
        self._box.ring()

    def close(self) -> None:
        with self._post.lock:
            self._post.shut(self._box)
