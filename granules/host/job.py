"""A submitted graph, as the application sees it."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from math import inf
from typing import TYPE_CHECKING, Any

from granules.host.run import Run
from granules.kernel.schedule import seconds
from granules.model.errors import Cancelled, GranulesError, GraphError
from granules.model.graph import Graph, Stage
from granules.wire.codec import decode
from granules.wire.failure import revive

if TYPE_CHECKING:
    from granules.host.stats import JobStats


class Job:
    """Iterate over it for the values that its tasks report, or take them all with `result`."""

    def __init__(self, run: Run, graph: Graph) -> None:
        self._run, self._cluster, self.graph = run, run.cluster, graph
        self._reading = threading.RLock()
        self._batch: deque[Any] = deque()  # encoded
        self._values: list[Any] = []  # decoded by `result`
        self._error: GranulesError | None = None

    def __repr__(self) -> str:
        names = ", ".join(stage.name for stage in self.graph.stages)
        return f"<Job of {names}: {self.state}>"

    @property
    def stage(self) -> Stage:
        """The stage of a lone task."""
        if len(self.graph.stages) != 1:
            raise GraphError("this job has several stages: name the one that you mean")
        return self.graph.stages[0]

    @property
    def state(self) -> str:
        """One of running, done, failed and cancelled."""
        run = self._run
        if not run.finished:
            return "running"
        if run.error is None:
            return "done"
        return "cancelled" if isinstance(run.error, Cancelled) else "failed"

    def done(self) -> bool:
        """Whether the job has ended, in any way."""
        return self._run.finished

    def __iter__(self) -> Iterator[Any]:
        """Each value once, as it comes. After the last, raises the job's error if it has one."""
        self._cluster.check()
        run = self._run
        while True:
            with self._reading:
                found = bool(self._batch) or self._refill()
                encoded = self._batch.popleft() if found else None
            if found:
                yield decode(encoded)
                continue
            with run.news:
                run.news.wait_for(lambda: run.finished or run.reports)
                if not run.reports and not self._batch:
                    break
        self._raise()

    def result(self, timeout: float | timedelta | None = None) -> list[Any]:
        """Waits for the end, and returns the values that iterating has not taken.

        After `timeout` it raises `TimeoutError`, and the job goes on.
        """
        self._cluster.check()
        limit = inf if timeout is None else seconds(timeout)
        if not self._run.wait(limit):
            raise TimeoutError(f"the job is still running after {limit:g} s")
        self._raise()
        with self._reading:
            while self._batch or self._refill():
                self._values += map(decode, self._batch)
                self._batch.clear()
            return list(self._values)

    def stop(self) -> None:
        """Ends the sources and timers, and lets the rest drain. It does not wait for that."""
        self._cluster.check()
        with self._cluster.lock:
            self._run.stop()

    def cancel(self) -> None:
        """Ends the job now. It does not wait; `result` does, and then raises `Cancelled`."""
        self._cluster.check()
        with self._cluster.lock:
            self._run.fail(Cancelled("the job was cancelled"))

    def stats(self) -> JobStats:
        """Rounds by instance and messages by edge, so far or in all."""
        from granules.host.stats import gather

        self._cluster.check()
        run, live = self._run, {}
        with self._cluster.lock:
            ranks = [] if run.finished else sorted(run.pending)
        with suppress(GranulesError):  # a node that was lost has no counters
            answers = self._cluster.ask("counters", [(rank, (run.id,)) for rank in ranks])
            live = {rank: found for rank, found in zip(ranks, answers, strict=True) if found}
        with self._cluster.lock:
            return gather(run.plan, (live | run.counters).values(), run.finished)

    def _refill(self) -> bool:
        run = self._run
        with run.news:
            if run.reports:
                self._batch += run.reports.take()
        return bool(self._batch)

    def _raise(self) -> None:
        run = self._run
        if run.error is None:
            return
        with self._reading:
            if self._error is None:
                error = run.error if isinstance(run.error, GranulesError) else revive(run.error)
                if run.abandoned:
                    rounds = ", ".join(run.abandoned)
                    error.args = (f"{error}; abandoned, as it did not end in time: {rounds}",)
                self._error = error
        raise self._error
