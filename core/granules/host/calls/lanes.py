"""The future of a submitted call, and what an executor has out on each node."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic
from typing import Any

from granules.host.calls.maps import Batch
from granules.host.cluster.answers import Answer
from granules.host.cluster.members import Cluster


class Call(Answer[Any]):
    def __init__(self, cluster: Cluster, call_back: Callable[[Call], None]) -> None:
        super().__init__(cluster)
        self.call_back = call_back
        self.load: Any = None  # its pickle, its blocks, and what keeps its classes and arrays alive
        self.lane: Lane | None = None  # while it is out
        self.claimed = self.unwanted = self.queued = False

    def cancel(self) -> bool:
        while not self.claimed and not self.done():
            self.call_back(self)
            self.cancel_here()
        return self.cancelled()

    def cancel_here(self) -> None:
        with self.lock:
            if self.lane is not None:
                return
            self.unwanted = not self.claimed  # so it is not sent, though its state is yet to change
        super().cancel()

    def send(self, lane: Lane) -> bool:
        """Says whether it is still wanted."""
        with self.lock:
            if not self.unwanted:
                self.lane = lane
            return not self.unwanted

    def claim(self) -> bool:
        """Makes it too late to cancel, unless it has been."""
        if self.claimed:
            return not self.cancelled()
        with self.lock:
            self.claimed = True
            return self.set_running_or_notify_cancel()


class Lane:
    """What is out on one node. The first calls have its `slots`, and the others are ahead."""

    def __init__(self, rank: int, slots: int) -> None:
        self.rank = rank
        self.slots = self.depth = slots
        self.out: dict[int, Call | Batch] = {}
        self.ahead: dict[int, Call | Batch] = {}
        self.moved = monotonic()

    def started(self, ticket: int) -> None:
        if isinstance(call := self.ahead.pop(ticket), Call):
            call.claim()
