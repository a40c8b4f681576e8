"""Schedules: the three axes of count, period and data, and the grid that a period lies on."""

from datetime import timedelta
from math import floor, inf, isfinite
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

import attrs


def seconds(value: float | timedelta) -> float:
    """A length of time, given in seconds or as a `timedelta`."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"a time is a number of seconds or a timedelta, not {value!r}")
    if not isfinite(value) or value < 0:
        raise ValueError(f"a time must be finite and not negative, not {value!r}")
    return float(value)


def _period(value: float | timedelta | None) -> float | None:
    return None if value is None else seconds(value)


@attrs.frozen
class Schedule:
    """When a task's rounds are due.

    `count` caps the rounds, whatever brings them. `every` brings one on each tick, and `on_data`
    when data waits, or with `"all"` when every sender has a message waiting. With neither, rounds
    run back to back. `at_start` adds a round at the start. No round starts before `delay`, which
    is also the first tick; without a delay that comes one period in. `missed` says what ticks
    during a long round give: one round, none, or one each.
    """

    count: int | None = None
    every: float | None = attrs.field(default=None, converter=_period)
    on_data: bool | Literal["all"] = False
    at_start: bool = False
    delay: float = attrs.field(default=0, converter=seconds)
    missed: Literal["coalesce", "skip", "all"] = "coalesce"

    def __attrs_post_init__(self) -> None:
        count: Any = self.count
        whole = isinstance(count, Integral) and not isinstance(count, bool)
        if count is not None and (not whole or count < 0):
            raise ValueError(f"count must be a whole number of rounds, not {count!r}")
        if self.every == 0:
            raise ValueError("every must be above 0: leave it out for rounds back to back")
        if self.on_data not in (False, True, "all"):
            raise ValueError(f"on_data must be True, False or 'all', not {self.on_data!r}")
        if self.missed not in ("coalesce", "skip", "all"):
            raise ValueError(f"missed must be 'coalesce', 'skip' or 'all', not {self.missed!r}")


class Trigger(NamedTuple):
    """Why a round runs. Both are false at the start, back to back, and after `job.wake`."""

    timer: bool
    data: bool


class Grid:
    """The ticks of a period. Each is computed from the first, so that errors never add up."""

    __slots__ = ("due", "every", "first", "missed", "tick")

    def __init__(self, schedule: Schedule, now: float) -> None:
        self.every = schedule.every or inf
        self.missed = schedule.missed
        self.first = self.due = now + (schedule.delay or self.every)
        self.tick = 0

    def take(self, now: float) -> None:
        """A round starts for the tick that is due."""
        self._move_to(self.tick + 1)
        if self.missed != "all":
            self.pass_over(now)

    def pass_over(self, now: float) -> None:
        """Forgets the ticks up to `now`."""
        if self.due <= now:
            self._move_to(max(self.tick + 1, floor((now - self.first) / self.every) + 1))
            if self.due <= now:  # the division rounded down
                self._move_to(self.tick + 1)

    def _move_to(self, tick: int) -> None:
        self.tick = tick
        self.due = self.first + tick * self.every
