"""Things to do at given times."""

from collections.abc import Callable, Hashable
from heapq import heapify, heappop, heappush
from itertools import count
from math import inf


class _Calls(dict[int, Callable[[], None]]):
    """One owner's calls, by the order in which they were added."""

    __slots__ = ("owner",)

    owner: Hashable


class Timers:
    """A heap of calls. `next` is the time of the first."""

    __slots__ = ("_calls", "_forgotten", "_heap", "_order", "next")

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, _Calls]] = []
        self._calls: dict[Hashable, _Calls] = {}  # by owner, while it has any
        self._order = count()
        self._forgotten = 0  # entries of the heap whose calls are gone; the first is never one
        self.next = inf

    def add(self, when: float, call: Callable[[], None], owner: Hashable = None) -> None:
        if (calls := self._calls.get(owner)) is None:
            calls = self._calls[owner] = _Calls()
            calls.owner = owner
        calls[order := next(self._order)] = call
        heappush(self._heap, (when, order, calls))
        self.next = self._heap[0][0]

    def fire(self, now: float) -> None:
        while self.next <= now:
            _, order, calls = heappop(self._heap)
            self._find_next()
            call = calls.pop(order)
            if not calls:
                del self._calls[calls.owner]
            call()

    def forget(self, owner: Hashable) -> None:
        """Drops an owner and its calls, in time that does not grow with other owners' calls."""
        if (calls := self._calls.pop(owner, None)) is None:
            return
        self._forgotten += len(calls)
        calls.clear()
        calls.owner = None
        if self._forgotten > len(self._heap) // 2:
            self._heap, self._forgotten = [entry for entry in self._heap if entry[2]], 0
            heapify(self._heap)
        self._find_next()

    def _find_next(self) -> None:
        heap = self._heap
        while self._forgotten and heap and not heap[0][2]:
            heappop(heap)
            self._forgotten -= 1
        self.next = heap[0][0] if heap else inf
