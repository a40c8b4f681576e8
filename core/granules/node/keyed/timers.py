"""`ctx.set_timer`: one timer for each key, on the clock or on the watermark."""

from math import ceil
from typing import Any

from granules.kernel.alarms import Alarms


class KeyedTimers:
    """`changed` has the keys that a checkpoint must write, or is None in a job with none."""

    __slots__ = ("changed", "clock", "event", "overdue")

    def __init__(self, saved: bool) -> None:
        self.clock, self.event = Alarms(), Alarms()
        self.overdue: dict[Any, None] = {}  # that have brought a round, which left them
        self.changed: dict[Any, None] | None = {} if saved else None

    def set(self, key: Any, time: float, event: bool) -> None:
        """On the clock, timers of the same millisecond fire together."""
        if event:
            if self.event.times.get(key) == time:
                return
            self.event.set(key, time)
        else:
            self.clock.set(key, max(time, ceil(time * 1000 - 1e-3) / 1000))
        if (other := self.clock if event else self.event).times:
            other.cancel(key)
        if self.overdue:
            self.overdue.pop(key, None)
        if self.changed is not None:
            self.changed[key] = None

    def has(self, key: Any) -> bool:
        return key in self.clock.times or key in self.event.times or key in self.overdue

    def cancel(self, key: Any) -> None:
        self.clock.cancel(key)
        self.event.cancel(key)
        self.overdue.pop(key, None)
        if self.changed is not None:
            self.changed[key] = None

    def take(self, now: float, watermark: float) -> list[Any]:
        keys = [*self.overdue, *self.clock.take(now), *self.event.take(watermark)]
        self.overdue.clear()
        if self.changed is not None:
            self.changed.update(dict.fromkeys(keys))
        return keys

    def set_aside(self, keys: list[Any]) -> None:
        """Keys that `take` gave wait for the next, and bring no round."""
        self.overdue = dict.fromkeys(keys) | self.overdue
