"""Things to do at given times."""

from collections.abc import Callable
from heapq import heapify, heappop, heappush
from itertools import count
from math import inf


class Timers:
    """A heap of calls. `next` is the time of the first."""

    __slots__ = ("_heap", "_order", "next")

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Callable[[], None], object]] = []
        self._order = count()
        self.next = inf

    def add(self, when: float, call: Callable[[], None], owner: object = None) -> None:
        heappush(self._heap, (when, next(self._order), call, owner))
        self.next = self._heap[0][0]

    def fire(self, now: float) -> None:
        while self.next <= now:
            call = heappop(self._heap)[2]
            self.next = self._heap[0][0] if self._heap else inf
            call()

    def forget(self, owner: object) -> None:
        """Drops an owner's calls, which would keep it in memory until their time."""
        self._heap = [entry for entry in self._heap if entry[3] != owner]
        heapify(self._heap)
        self.next = self._heap[0][0] if self._heap else inf
