"""The `inproc` transport: nodes are threads of the host."""

import os
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from granules.plugin import Arrival, Segment, Transport

_ends: WeakValueDictionary[bytes, "InprocTransport"] = WeakValueDictionary()
_meeting = threading.Lock()


class InprocTransport(Transport):
    """Copies what it carries, as the others do, so that a program behaves the same on all."""

    level = "inproc"
    launcher = "thread"

    @staticmethod
    def board(address: Any) -> str | None:
        return "this process"

    def __init__(self, rank: int) -> None:
        super().__init__(rank)
        self.address = os.urandom(16)
        self._addresses: dict[int, bytes] = {}
        self._links: dict[int, InprocTransport | None] = {}  # None once the peer is lost
        self._inbox: deque[Arrival] = deque()
        # Rung by releasing it. An Event would deadlock if a finalizer rang it from inside itself.
        self._bell = threading.Lock()
        self._bell.acquire()
        _ends[self.address] = self

    def connect(self, rank: int, address: bytes) -> None:
        self._addresses[rank] = address

    def send(self, rank: int, frame: bytes, buffers: Sequence[Any] = ()) -> None:
        if rank not in self._links:
            self._link(rank)
        if peer := self._links[rank]:
            copies = [b if isinstance(b, Segment) else bytearray(memoryview(b)) for b in buffers]
            peer._deliver((self.rank, frame, copies))

    def poll(self) -> Sequence[Arrival]:
        inbox = self._inbox
        return [inbox.popleft() for _ in range(len(inbox))] if inbox else ()

    def wait(self, timeout: float | None) -> None:
        self._bell.acquire(timeout=0 if self._inbox else -1 if timeout is None else timeout)

    def wake(self) -> None:
        if self._bell.locked():
            with suppress(RuntimeError):  # another thread has just rung it
                self._bell.release()

    def close(self) -> None:
        with _meeting:
            _ends.pop(self.address, None)
            for rank, peer in self._links.items():
                if peer:
                    self._links[rank] = peer._links[self.rank] = None
                    peer._deliver((self.rank, None, ()))
        self._inbox.clear()

    def _link(self, rank: int) -> None:
        with _meeting:
            if rank in self._links:
                return
            peer = self._links[rank] = _ends.get(self._addresses[rank])
            if peer:
                peer._links[self.rank] = self
            else:
                self._deliver((rank, None, ()))

    def _deliver(self, arrival: Arrival) -> None:
        self._inbox.append(arrival)
        self.wake()
