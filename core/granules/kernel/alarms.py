"""One alarm for each key, on any scale of time.

Keys that share a time share one entry of the heap, as the windows of many keys end together. So the
cost of an alarm does not grow with their number.
"""

from collections.abc import Mapping
from heapq import heapify, heappop, heappush
from math import inf
from typing import Any


class Alarms:
    """`times` has each key's time, and `next` the earliest."""

    __slots__ = ("_heap", "_keys", "next", "times")

    def __init__(self, times: Mapping[Any, float] | None = None) -> None:
        self.times: dict[Any, float] = {}
        self._keys: dict[float, dict[Any, None]] = {}
        self._heap: list[float] = []  # any time but the first may have lost all its keys
        self.next = inf
        for key, time in (times or {}).items():
            self.set(key, time)

    def set(self, key: Any, time: float) -> None:
        if self.times.get(key) == time:
            return
        self.cancel(key)
        self.times[key] = time
        if (keys := self._keys.get(time)) is not None:
            keys[key] = None
            return
        self._keys[time] = {key: None}
        if len(self._heap) > 2 * len(self._keys) + 64:
            self._heap = list(self._keys)
            heapify(self._heap)
        else:
            heappush(self._heap, time)
        self.next = self._heap[0]

    def cancel(self, key: Any) -> bool:
        """Says whether it had one."""
        if (time := self.times.pop(key, None)) is None:
            return False
        keys = self._keys[time]
        del keys[key]
        if not keys:
            del self._keys[time]
            self._find_next()
        return True

    def is_due(self, now: float) -> bool:
        return self.next <= now and bool(self._keys)

    def take(self, now: float) -> list[Any]:
        """Removes the alarms that are due, and gives their keys, earliest first."""
        due: list[Any] = []
        while self.is_due(now):
            due += self._keys.pop(self.next)
            self._find_next()
        if len(due) == len(self.times):
            self.times.clear()
        else:
            for key in due:
                del self.times[key]
        return due

    def _find_next(self) -> None:
        heap = self._heap
        while heap and heap[0] not in self._keys:
            heappop(heap)
        self.next = heap[0] if heap else inf
