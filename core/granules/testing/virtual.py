"""The real engine on a clock that a test moves, so that an hour of ticks takes no time."""

from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timedelta
from math import inf
from time import monotonic

from granules.host.cluster.clock import Clock
from granules.host.cluster.interrupts import Monitor
from granules.host.runtime import Runtime
from granules.kernel.schedule import seconds
from granules.kernel.timers import Timers
from granules.model.task import DatasetSpec
from granules.model.times import epoch_seconds
from granules.wire.protocol.orders import Advance, SetClock


class _VirtualClock(Clock):
    virtual = True

    def __init__(self) -> None:
        self.time, self.deadlines = 0.0, Timers()

    def wait(self, news: Monitor, holds: Callable[[], bool], timeout: float) -> bool:
        deadline = monotonic() + timeout
        # The first question lets the node settle, so the clock moves only if nothing else would.
        while not holds() and monotonic() < deadline:
            before = self.advance(0)
            if not holds() and self._move(inf, one_tick=True) == before:
                super().wait(news, holds, 0.01)
        return holds()

    def after(self, seconds: float, call: Callable[[], None], owner: object) -> None:
        self.deadlines.add(self.time + seconds, call)

    def advance(self, span: float) -> float:
        until = self.time + span
        while self.deadlines.next <= until:
            self._move(until)
        return self._move(until)

    def _move(self, until: float, one_tick: bool = False) -> float:
        (rank,) = self.cluster.ready()
        (self.time,) = self.cluster.ask(
            [(rank, Advance(min(until, self.deadlines.next), one_tick))]
        )
        self.time = float(self.time)
        if self.deadlines.next <= self.time:
            self.cluster.do(lambda: self.deadlines.fire(self.time))
        return self.time


class VirtualRuntime(Runtime):
    """A runtime for tests: one node in this process, on a virtual clock.

    Schedules, `ctx.now` and `stop_after` follow that clock. It starts at 0, and stands still while
    rounds run. It moves in `advance`, and from tick to tick while the test waits for a job's next
    value or its result.

    Args:
        plugins: As for `Runtime`.
        datasets: As for `Runtime`.
        start: The time on the wall clock at first. That clock, which `ctx.time` and calendars
            follow, moves with the virtual one.
    """

    def __init__(
        self,
        plugins: Iterable[object] = (),
        datasets: Mapping[str, DatasetSpec] | None = None,
        start: datetime | float = 0,
    ) -> None:
        self._virtual, wall = _VirtualClock(), epoch_seconds(start)
        super().__init__(1, 1, "inproc", plugins=plugins, datasets=datasets, clock=self._virtual)
        if wall:
            self.set_time(wall)

    def set_time(self, time: datetime | float) -> None:
        """Steps the wall clock, as an administrator might. The monotonic one stays."""
        self.advance(0)
        (rank,) = self._virtual.cluster.ready()
        self._virtual.cluster.ask([(rank, SetClock(epoch_seconds(time)))])

    @property
    def now(self) -> float:
        """The virtual time, once all that is due has run."""
        return self.advance(0)

    def advance(self, time: float | timedelta) -> float:
        """Runs every round that is due in that much time, and returns the time then."""
        assert self.nodes  # which waits for the start
        return self._virtual.advance(seconds(time))
