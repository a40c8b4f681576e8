"""The real engine on a clock that a test moves, so that an hour of ticks takes no time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from math import inf
from time import monotonic
from typing import Any

from granules.host.job import Job
from granules.host.runtime import Runtime
from granules.kernel.schedule import seconds
from granules.kernel.timers import Timers
from granules.model.graph import Graph, Work
from granules.model.task import DatasetSpec


class _VirtualJob(Job):
    runtime: VirtualRuntime

    def _wait(self, condition: Callable[[], bool], timeout: float) -> bool:
        runtime, deadline = self.runtime, monotonic() + timeout
        # The first question lets the node settle, so the clock moves only if nothing else would.
        while not condition() and monotonic() < deadline:
            before = runtime.now
            if not condition() and runtime._move(inf, one_tick=True) == before:
                super()._wait(condition, 0.01)
        return condition()

    def _expire(self) -> None:
        with self._cluster.lock:
            self._run.stop(loops=True)


class VirtualRuntime(Runtime):
    """One node in this process, whose schedules and `ctx.now` follow a virtual clock.

    The clock starts at 0, and stands still while rounds run. It moves in `advance`, and from tick
    to tick while the test waits for a job's next value or its result.
    """

    _job_type = _VirtualJob
    _virtual = True

    def __init__(
        self, plugins: Iterable[object] = (), datasets: Mapping[str, DatasetSpec] | None = None
    ) -> None:
        super().__init__(1, 1, "inproc", plugins=plugins, datasets=datasets)
        self._time, self._deadlines = 0.0, Timers()

    def submit(
        self, work: Graph | Work, *, stop_after: float | timedelta | None = None, **options: Any
    ) -> Job:
        """As `Runtime.submit`, with `stop_after` on the virtual clock."""
        limit = None if stop_after is None else seconds(stop_after)
        job = super().submit(work, **options)
        assert isinstance(job, _VirtualJob)
        job.runtime = self
        if limit is not None:
            self._deadlines.add(self._time + limit, job._expire)
        return job

    @property
    def now(self) -> float:
        """The virtual time, once all that is due has run."""
        return self.advance(0)

    def advance(self, time: float | timedelta) -> float:
        """Runs every round that is due in that much time, and returns the time then."""
        until = self._time + seconds(time)
        while self._deadlines.next <= until:
            self._move(until)
        return self._move(until)

    def _move(self, until: float, one_tick: bool = False) -> float:
        (rank,) = self._cluster.ready()
        question = min(until, self._deadlines.next), one_tick
        self._time = float(self._cluster.ask("advance", [(rank, question)])[0])
        self._deadlines.fire(self._time)
        return self._time
