"""Ticks on a grid of the monotonic clock, or on the wall clock, which may be stepped."""

from collections.abc import Callable
from math import floor, inf
from typing import Final

from granules.kernel.schedule import Schedule

LOOK: Final = 2.0  # seconds between looks at whether the wall clock has been stepped
STEP: Final = 1.0  # a smaller change is no step
CORRECTION: Final = (
    3 * 3600.0
)  # as in cron, the times that so large a step back repeats count again


class Grid:
    """The ticks of a period. Each is computed from the first, so that errors never add up."""

    __slots__ = ("due", "every", "first", "missed", "tick")

    def __init__(self, schedule: Schedule, now: float) -> None:
        self.every = schedule.every or inf
        self.missed = schedule.missed
        self.first = self.due = now + (schedule.delay or self.every)
        self.tick = 0

    def look(self, now: float) -> None:
        """Brings `due` up to date."""

    def is_near(self, now: float) -> bool:
        """Members' clocks differ a little: a tick that is nearly due is the one a gang runs for."""
        return self.due - now < self.every / 2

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


class Calendar(Grid):
    """`time` is the next tick on the wall clock, and `due` is when to look at that clock again."""

    __slots__ = ("lead", "lead_of", "patience", "schedule", "taken", "time")

    def __init__(
        self,
        schedule: Schedule,
        now: float,
        lead_of: Callable[[], float],
        patience: float,
        time: float | None,
    ) -> None:
        """`lead_of` gives the wall clock less the monotonic one. A saved job has its `time`."""
        super().__init__(schedule, now)
        self.schedule, self.lead_of, self.patience = schedule, lead_of, patience
        self.lead, self.taken = lead_of(), -inf
        self.time = schedule.first_time(now + self.lead + schedule.delay) if time is None else time
        self.every = schedule.time_after(self.time) - self.time if self.time != inf else inf
        if self.missed == "skip":
            self.pass_over(now)
        self._aim(now)

    def look(self, now: float) -> None:
        step = (lead := self.lead_of()) - self.lead
        if now >= self.time - self.lead and abs(step) < STEP:
            self._aim(now)
            return
        self.lead = lead
        if step < -CORRECTION:
            self.time = min(self.time, self.schedule.time_after(now + lead))
        elif step > STEP and self.missed == "skip":
            self.pass_over(now - min(self.patience, LOOK))
        if abs(step) >= STEP or now >= self.due:
            self._aim(now)

    def is_near(self, now: float) -> bool:
        return self.time - self.lead - now < min(self.every / 2, 30)

    def take(self, now: float) -> None:
        self.taken, self.time = self.time, self.schedule.time_after(self.time)
        if self.missed != "all":
            self.pass_over(now)
        self._aim(now)

    def pass_over(self, now: float) -> None:
        if self.time - self.lead < now:
            self.time = self.schedule.time_after(max(now + self.lead, self.time))
            self._aim(now)

    def _aim(self, now: float) -> None:
        self.due = inf if self.time == inf else min(self.time - self.lead, now + self.patience)
