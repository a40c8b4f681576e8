"""The real engine on a clock that a test moves, so that an hour of ticks takes no time."""

from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from time import monotonic
from typing import Any

from granules.host.job import Job
from granules.host.runtime import Runtime
from granules.kernel.schedule import seconds
from granules.model.task import DatasetSpec


class _VirtualJob(Job):
    def _wait(self, condition: Callable[[], bool], timeout: float) -> bool:
        cluster, deadline = self._cluster, monotonic() + timeout
        (rank,) = cluster.ready() if not self.done() else [0]
        now = None
        # The first question lets the node settle, so the clock moves only if nothing else would.
        while not condition() and monotonic() < deadline:
            before, (now,) = now, cluster.ask("advance", [(rank, (0.0,))])
            if not condition():
                (now,) = cluster.ask("advance", [(rank, (None,))])
            if now == before:
                super()._wait(condition, 0.01)
        return condition()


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

    @property
    def now(self) -> float:
        """The virtual time, once all that is due has run."""
        return self.advance(0)

    def advance(self, time: float | timedelta) -> float:
        """Runs every round that is due in that much time, and returns the time then."""
        (rank,) = self._cluster.ready()
        answers: list[Any] = self._cluster.ask("advance", [(rank, (seconds(time),))])
        return float(answers[0])
