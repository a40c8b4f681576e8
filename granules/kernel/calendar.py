"""Ticks that lie on the wall clock, which may be stepped, and not on the monotonic one."""

from collections.abc import Callable
from math import inf
from typing import Final

from granules.kernel.schedule import Grid, Schedule

LOOK: Final = 2.0  # seconds between looks at whether the wall clock has been stepped
STEP: Final = 1.0  # a smaller change is no step
CORRECTION: Final = (
    3 * 3600.0
)  # as in cron, the times that so large a step back repeats count again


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
