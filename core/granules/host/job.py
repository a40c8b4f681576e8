"""A submitted graph, as the application sees it."""

from __future__ import annotations

import functools
import os
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing, suppress
from datetime import timedelta
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal, Unpack, cast

from granules.diagnostics.counters import JobCounters
from granules.diagnostics.stacks import Stacks, summary
from granules.host.cluster.interrupts import is_interruptible
from granules.host.jobs.looking import entry_points
from granules.host.jobs.options import as_graph, check_keywords
from granules.host.jobs.planner import Planner
from granules.host.jobs.run import Run
from granules.host.jobs.unread import Unread
from granules.host.startup import Engine
from granules.kernel.schedule import seconds
from granules.model.errors import Cancelled, GranulesError, GraphError
from granules.model.graph import Graph, Stage, Work, whole_number
from granules.model.keys import index_of
from granules.model.task import DatasetSpec
from granules.wire.protocol.failure import revive
from granules.wire.protocol.frames import CALL
from granules.wire.protocol.stacks import Place
from granules.wire.recipes import Program

if TYPE_CHECKING:
    from granules.diagnostics.view import JobStats
    from granules.host.keywords import StageOptions
    from granules.host.recovery.updates import UpdatableRun
    from granules.model.stats import RoundStack

BRIEF_SILENCE = 0.3  # seconds that a node which does not answer may add to a timeout


class Job:
    """A graph that has been submitted. `Runtime.submit` returns it.

    `for value in job` gives each reported value once, as it comes, and then raises the job's error
    if it has one. `result` gives them all at the end. In a coroutine, use `async for` and `await
    job`.

    Attributes:
        id: The job's unique name, as events and statistics give it.
        metadata: The dict that was passed to `submit`.
        graph: The graph that it runs. `update` replaces it.
    """

    def __init__(
        self,
        run: Run,
        graph: Graph,
        engine: Engine,
        metadata: Mapping[str, Any] | None,
        datasets: Mapping[str, DatasetSpec],
    ) -> None:
        self.id = run.job_id
        self.metadata = dict(metadata or {})
        self._engine, self._datasets = engine, datasets
        self._run, self._cluster, self.graph = run, run.cluster, graph
        self._numbers = _numbers(graph)  # with the stages of the graphs that updates have replaced
        self._unread = Unread(run, isinstance(graph.stages[0].task, Program))
        run.lookout.code = _code(graph)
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
    def state(self) -> Literal["running", "done", "suspended", "failed", "cancelled"]:
        """One of running, done, suspended, failed and cancelled."""
        run = self._run
        if not run.finished:
            return "running"
        if run.error is None:
            return "suspended" if run.suspended else "done"
        return "cancelled" if isinstance(run.error, Cancelled) else "failed"

    def done(self) -> bool:
        """Whether the job has ended, in any way."""
        return self._run.finished

    @property
    def partial(self) -> bool:
        """Whether it was stopped, so that its results may cover only a part of its input."""
        return self._run.stopped or self._run.suspended

    def __iter__(self) -> Iterator[Any]:
        """Each value once, as it comes. After the last, raises the job's error if it has one."""
        self._cluster.check_may_wait()
        while self._unread.may_bring_more():
            if self._unread.batch:
                yield from self._unread.arrived()
            else:
                self._wait(self._unread.has_news, inf)
        self._run.audience.wait()
        self._raise()

    async def __aiter__(self) -> AsyncIterator[Any]:
        import asyncio

        self._cluster.check()
        while self._unread.may_bring_more():
            if not self._unread.batch:
                await self._until(self._unread.has_news)
                continue
            await self._unread.decode_large()
            with closing(self._unread.arrived(large=False)) as values:
                for value in values:
                    yield value
            await asyncio.sleep(0)  # a busy job must not keep the loop to itself
        await asyncio.to_thread(self._run.audience.wait)
        self._raise()

    def result(self, timeout: float | timedelta | None = None) -> list[Any]:
        """Waits for the end, and returns the values that iterating has not taken.

        After `timeout` it raises `TimeoutError`, and the job goes on.
        """
        self._cluster.check()
        if not self.done():
            self._cluster.check_may_wait()
        limit = inf if timeout is None else seconds(timeout)
        if not self._wait(self.done, limit):
            raise self._late("the job is still running", limit)
        self._run.audience.wait()
        self._raise()
        return self._unread.all()

    def returns(
        self,
        timeout: float | timedelta | None = None,
        on_report: Callable[[Any], object] | None = None,
    ) -> list[Any]:
        """Waits for a job from `rt.start_bsp`, and returns its members' values in index order.

        Meanwhile `on_report` is called with each report. After `timeout` it raises `TimeoutError`,
        and the job goes on.
        """
        if (returns := self._unread.returns) is None:
            raise GraphError("only a job from rt.start_bsp returns values: use job.result()")
        deadline = inf if timeout is None else monotonic() + seconds(timeout)
        while on_report and monotonic() < deadline and self._unread.may_bring_more():
            if not self._unread.batch:
                self._cluster.check_may_wait()
                self._wait(self._unread.has_news, deadline - monotonic())
            with closing(self._unread.arrived()) as reports:
                for report in reports:
                    on_report(report)
                    if monotonic() >= deadline:
                        break
        self._cluster.check()
        if timeout is not None and not self.done():
            self._cluster.check_may_wait()
            if not self._wait(self.done, max(deadline - monotonic(), 0)):
                raise self._late("the job is still running", seconds(timeout))
        self.result()
        return [returns[index] for index in sorted(returns)]

    def __await__(self) -> Generator[Any, None, list[Any]]:
        return self._result().__await__()

    def call(
        self,
        stage: Stage | str,
        method: str,
        /,
        *args: Any,
        key: Any = None,
        index: int | None = None,
        **kwargs: Any,
    ) -> Future[Any]:
        """Runs a method of one instance between its rounds, and returns a future of its value.

        An exception in the method fails the future with `TaskError`, and the job goes on.

        Args:
            stage: The stage, or its name.
            method: The name of the task's method.
            *args: The method's arguments.
            key: Chooses the instance that this key is routed to.
            index: Chooses the instance by its number. A stage of one needs neither.
            **kwargs: The method's keyword arguments.
        """
        return self._call(stage, method, key, index, False, [args, kwargs] if kwargs else args)

    def _call(
        self, named: Stage | str, method: str, key: Any, at: Any, overdue: bool, arguments: Any
    ) -> Future[Any]:
        cluster, run, graph = self._cluster, self._run, self.graph
        cluster.check()
        stage, number, index = self._find(named, key, at)
        if index is None and stage.instances > 1:
            raise GraphError(f"{stage!r} has several instances: pass key= or index=")
        if not isinstance(method, str):
            raise GraphError(f"a method is given by its name, not as {method!r}")
        (encoded, _, buffers), used = self._engine.shares.capture(arguments, run.bundle.classes)
        again = functools.partial(self._call, stage.name, method, key, at, True)
        keep = run.keeper((number, index or 0, method, arguments, key), again)
        answer = cluster.future(own=run.plan.checkpointed)  # then `keep` makes the user's

        def send() -> None:
            if run.is_postponed(answer):
                return
            try:
                run.check_callable()
                rank = run.plan.stages[number].ranks[index or 0]
                ticket, _ = cluster.question(rank, lambda one: run.calls.pop(one, None), answer)
            except GranulesError as error:
                if cluster.closed and not cluster.is_current():  # and no pump is left to say so
                    raise
                cluster.later(functools.partial(answer.set_exception, error))
                return
            if ticket in cluster.asks:
                run.calls[ticket] = used
            cluster.send(rank, (CALL, ticket, run.id, number, index or 0, method, encoded), buffers)

        with cluster.lock:
            future = keep(answer, overdue) if graph is self.graph else None
            cluster.check_open()
            if future is not None and not buffers and is_interruptible():
                cluster.soon(send)
                return future
        if future is None:  # an update has come between
            return self._call(stage.name, method, key, at, overdue, arguments)
        cluster.do(send)  # while its buffers are as they were
        return future

    def wake(
        self, stage: Stage | str | None = None, *, key: Any = None, index: int | None = None
    ) -> None:
        """Makes every instance of a stage run one more round.

        `key` or `index` chooses one instance, as in `call`. A lone task needs no `stage`.
        """
        self._cluster.check()

        def wake() -> None:
            self._run.await_update()
            found, number, at = self._find(self.stage if stage is None else stage, key, index)
            self._run.wake(
                number, 0 if at is None and found.gang else at
            )  # one member makes all run

        self._cluster.do(wake)

    def checkpoint(self, timeout: float | timedelta | None = None) -> None:
        """Takes a checkpoint now, and waits until what the job has done so far has taken effect."""
        run = self._checkpointed("take a checkpoint")
        limit = inf if timeout is None else seconds(timeout)
        wanted = self._cluster.do(run.hurry)
        with run.news:
            taken = run.news.wait_for(lambda: run.applied >= wanted or run.finished, limit)
        if not taken:
            raise self._late("the job's rounds have not ended", limit)
        if run.applied < wanted:
            self._raise()

    def update(
        self,
        graph: Graph | Work,
        *,
        drop: Iterable[str | Stage] = (),
        timeout: float | timedelta | None = None,
        **options: Unpack[StageOptions],
    ) -> None:
        """Moves a running job that has checkpoints to another graph, and waits for that.

        State carries over as with `Checkpoint(upgrade=True)`. If this raises, the job goes on as it
        was.

        Args:
            graph: The new graph, or a lone task.
            drop: The stages whose state may be discarded, as in `Checkpoint`.
            timeout: How long to wait for the running rounds to end, and for the new tasks' `setup`.
                The `TimeoutError` names those that still run.
            **options: For a lone task, the options of `Graph.add`. It keeps its rounds' timeout.
        """
        from granules.host.recovery.identity.fingerprint import Fingerprint
        from granules.host.recovery.updates import Update
        from granules.model.checkpoint import names_to_drop

        run, limit = self._checkpointed("be updated"), inf if timeout is None else seconds(timeout)
        check_keywords(options, Job.update)
        kept = {} if isinstance(graph, Graph) else {"timeout": self.graph.stages[0].timeout}
        new = as_graph(
            graph, {**options, **kept}, self.stage.name if len(self.graph.stages) == 1 else None
        )
        planner = Planner(
            new, self._engine.resources, self._datasets, run.audience, run.plan.traced
        )
        planner.keep_tasks()
        adopt = functools.partial(self._adopt, new)
        fingerprint = Fingerprint(new, self._datasets)
        late = functools.partial(self._late, "the update was given up", limit)
        run.update(Update(planner, fingerprint, names_to_drop(drop), adopt), limit, late)

    def _adopt(self, graph: Graph) -> None:
        graph.freeze()
        self._run.lookout.code = _code(graph)
        self._numbers, self.graph = self._numbers | _numbers(graph), graph

    def _checkpointed(self, what: str) -> UpdatableRun:
        self._cluster.check()
        self._cluster.check_may_wait()
        if not self._run.plan.checkpointed:
            raise GranulesError(f"only a job that was submitted with checkpoint= can {what}")
        return cast("UpdatableRun", self._run)

    def stop(self) -> None:
        """Ends the job's sources, and lets the rest drain. It does not wait for that.

        The sources are timers, datasets, subscriptions, and any loop that no edge or stream feeds.
        """
        self._cluster.do(self._run.stop)

    def suspend(self, timeout: float | timedelta | None = None) -> None:
        """Takes a checkpoint, ends the job there, and waits for that."""
        self._cluster.check_may_wait()
        self._cluster.do(self._run.suspend)
        limit = inf if timeout is None else seconds(timeout)
        if not self._run.wait(limit):  # which leaves a virtual clock where it is
            raise self._late("the job's rounds have not ended", limit)
        self._raise()

    def cancel(self) -> None:
        """Ends the job now, without waiting. `result` and iteration then raise `Cancelled`."""
        self._cluster.check()
        if not self.done():
            self._cluster.do(functools.partial(self._run.fail, Cancelled("the job was cancelled")))

    def stats(self) -> JobStats:
        """What the job has done, so far or in all."""
        from granules.diagnostics.collect import gather

        return gather(self._counters(spans=False))

    def explain(self) -> str:
        """A sentence that names the bottleneck, with its numbers and what to do."""
        return self.stats().explain()

    def stacks(self) -> list[RoundStack]:
        """Each running round, setup, call or teardown, with its age and stack. The oldest is first.

        The list prints readably. A node that does not answer holds this up for two seconds at most.
        """
        self._cluster.check()
        return Stacks(sorted(self._run.lookout.stacks(), key=lambda stack: -stack.age))

    def trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a timeline that opens in Perfetto, if the job was submitted with `trace=True`."""
        write_trace(path, [self])

    def _counters(self, spans: bool) -> JobCounters:
        self._cluster.check()
        run = self._run
        while True:  # counters from before the end, or a recovery, must not pass for those after it
            state, plan, nodes = self.state, run.plan, run.counters(spans)
            if state == self.state and plan is run.plan:
                times = run.submitted, run.started, None if state == "running" else run.ended
                cores = self._engine.cores
                found = JobCounters(self.id, state, self.metadata, cores, plan, *times, nodes)
                return found._replace(
                    silent=run.lookout.silent,
                    checkpoints=run.checkpoints,
                    checkpointed=run.checkpointed,
                )

    async def _result(self) -> list[Any]:
        import asyncio

        self._cluster.check()
        await self._until(self.done)
        return await asyncio.to_thread(self.result)

    async def _until(self, condition: Callable[[], bool]) -> None:
        """Waits in an event loop for what the pump does in its own thread."""
        import asyncio

        loop, news, run = asyncio.get_running_loop(), asyncio.Event(), self._run

        def tell() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(news.set)

        try:
            while True:
                with run.news:
                    if condition():
                        return
                    news.clear()
                    run.listeners.add(tell)
                await news.wait()
        finally:
            run.listeners.discard(tell)

    def _find(
        self, stage: Stage | str, key: Any, index: int | None
    ) -> tuple[Stage, int, int | None]:
        known = isinstance(stage, Stage) and stage in self._numbers
        stage = self.graph.stage(stage.name if isinstance(stage, Stage) and known else stage)
        if key is not None and index is not None:
            raise GraphError("pass key= or index=, and not both")
        if key is not None:
            index = index_of(key, stage.instances)
        elif index is not None:
            index = whole_number("index", index, 0, stage.instances - 1)
        return stage, self._numbers[stage], index

    def _wait(self, condition: Callable[[], bool], timeout: float) -> bool:
        return self._engine.clock.wait(self._run.news, condition, timeout)

    def _late(self, what: str, limit: float) -> TimeoutError:
        """It names the rounds that run, unless the caller is only polling."""
        running = summary(self._run.lookout.stacks(BRIEF_SILENCE)) if limit else ""
        return TimeoutError(f"{what} after {limit:g} s" + (running and f": {running}"))

    def _raise(self) -> None:
        run = self._run
        if run.error is None:
            return
        with self._unread.lock:
            if self._error is None:
                error = run.error if isinstance(run.error, GranulesError) else revive(run.error)
                # A round that timed out is named already.
                cut = [
                    s for s in run.lookout.cut if s.line is None or str(s.line) not in str(error)
                ]
                if cut and (run.abandoned or isinstance(error, Cancelled)):
                    error.args = (f"{error}; {summary(cut)}",)
                if run.abandoned:
                    rounds = ", ".join(run.abandoned)
                    error.args = (f"{error}; abandoned, as it did not end in time: {rounds}",)
                self._error = error
        raise self._error


def _code(graph: Graph) -> dict[str, set[Place]]:
    return {stage.name: entry_points(stage.task) for stage in graph.stages}


def _numbers(graph: Graph) -> dict[Stage, int]:
    return {stage: number for number, stage in enumerate(graph.stages)}


def run_of(job: Job) -> Run:
    return job._run


def write_trace(path: str | os.PathLike[str], jobs: Iterable[Job]) -> None:
    """Writes one timeline of several jobs. The file appears whole or not at all."""
    from granules.diagnostics.trace import write_timeline

    write_timeline(path, [job._counters(spans=True) for job in jobs])
