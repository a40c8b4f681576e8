"""An instance's setup, rounds and teardown: where the engine calls the task's own code.

Methods are called with the node's lock held, and release it around that code.
"""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from math import inf
from time import thread_time, time
from typing import Any

from granules.kernel.credit import Inlet
from granules.kernel.state import INITIALIZE, TERMINATE
from granules.kernel.votes import TIMER
from granules.kernel.watermark import Mark, Standing
from granules.model.errors import Cancelled, GraphError
from granules.model.task import Task
from granules.node.affinity import is_thread_bound
from granules.node.context import TaskContext
from granules.node.data.bindings import Bindings
from granules.node.data.outages import stems_from_outage
from granules.node.instance import Instance, Scope
from granules.node.meter import FINE, MOST_SPANS
from granules.node.services import calls, process
from granules.node.services.broker import NodeBroker
from granules.node.services.console import Console
from granules.plugin.dataset import Dataset
from granules.plugin.system import monotonic
from granules.wire.protocol.failure import describe, summarise


def _released(ctx: Any) -> None:
    raise AssertionError("an instance that has ended cannot run")


class Runner(Instance):
    __slots__ = (
        "after_setup", "console", "ctx", "data", "entered", "failures", "has_passed_over", "run",
        "saving", "was_set_up",
    )  # fmt: skip

    def __init__(
        self,
        job: Scope,
        number: int,
        index: int,
        task: Any,
        datasets: Mapping[str, Dataset],
        console: Console,
        broker: NodeBroker,
    ) -> None:
        super().__init__(job, number, index, task)
        self.run: Callable[[Any], object] = task.run if isinstance(task, Task) else task
        self.console, self.data = console, Bindings(self, datasets, broker)
        self.ctx = TaskContext(self, self.data, console)
        self.after_setup: Callable[[], None] | None = None
        self.failures, self.was_set_up = 0, False
        self.has_passed_over = False  # whether an "all" round has received nothing
        self.entered = inf  # when the method that `call_task` runs began
        self.saving: tuple[Any, float] | None = None  # a checkpoint's thread, and since when
        if any(data.listing.timed for data in self.plan.inputs):
            self.ctx.start_keyed()

    def start(self) -> None:
        # It may be an input that is missing, which only a read will show.
        missing = any(data.listing.is_new for data in self.plan.datasets.values())
        if missing and self.life.awaited and self.life.schedule.on_data and not self.restoring:
            self.life.wake()
        self.work = self._set_up
        self.links.ready.append(self)
        if self.observed is not None:
            self.tell_state()
            for name in self.plan.datasets:
                self.tell("dataset opened", name)
                if name in self.data.sources:
                    self.data.sources[name].announce()

    def tell(self, kind: str, detail: object) -> None:
        if self.observed is not None:
            self.console.event(self.job.id, kind, time(), self.number, self.index, detail)

    def marked(self, inlet: Inlet, mark: Mark) -> None:
        if not self.is_over():
            self.ctx.start_keyed().watermark.arrive(inlet, mark)
            self.review()

    def unite(self, standing: Standing) -> None:
        self.ctx.start_keyed().united(standing)

    def stop(self) -> None:
        for name, source in self.data.sources.items():
            if not self.plan.datasets[name].listing.topic:  # the host says when
                source.stop()
        self.life.stop()
        self.review()

    def cancel(self) -> None:
        for port in self.ctx.exits():
            for outlet in port.outlets:
                outlet.close()
        for source in self.data.sources.values():
            source.cancel()
        if self.waits_for is not None:
            self.links.pool.resume(self.worker)
        if self.life.state is INITIALIZE and self.work is None:
            self.skip()
        self.review()

    def skip(self) -> None:
        """Ends it without a setup."""
        self.data.close()
        self._terminate()

    def release(self) -> None:
        """Lets go of the user's objects now, as the rest must wait for the collector."""
        self.task, self.run, self.keyed = None, _released, None
        self.script = self.job.script
        self.after_setup, self.plan = None, self.plan._replace(datasets={})
        self.data.sources.clear()
        self.data.outputs.clear()
        self.ctx.leave_gang()
        self.ctx.midround = None
        self.calls.clear()

    def serve_calls(self) -> None:
        if self.keyed is not None:
            self.keyed.expire()
        calls.serve(self, self.console)
        self.work = None
        self.life.served(self.links.clock())
        self.review()

    def run_round(self) -> None:
        life, links, job = self.life, self.links, self.job
        now = links.clock()
        if self.keyed is not None:
            self.keyed.begin()
        if not life.begin(now, job.cancelled):
            self.work = None
            self.review()
            return
        if job.watchers and life.cause & TIMER:
            job.rested(self.number)
        box = life.box
        if box.owed:
            links.repay(box)
        meter, worker = self.meter, self.worker
        meter.queued += now - meter.since
        meter.since = now
        if now - worker.cpu_at > FINE:
            worker.cpu, worker.cpu_at = thread_time(), now
        links.lock.release()
        try:
            self.run(self.ctx)
            if process.forked:
                process.end_if_child(self.console.pid)
            if self.data.written:
                self.data.flush()
            if self.reviews_round:
                self.ctx.review_round(failed=False)
            if box.hand and not self.has_passed_over:
                self._check_hand()
            if not life.round:
                self._settle_thread()
        except BaseException as error:
            self._failed(error, f"round {life.round}", life.round)
        else:
            links.lock.acquire()
        unsent = links.unsent
        while unsent:
            links.flush_outlet(unsent.popleft())
        if self.data.unacknowledged and not life.holding:  # or it has yet to deal with some
            self._call("acknowledging the input", self.data.acknowledge)
        if box.unsettled:
            box.settle()
            links.repay(box)
        end = links.clock()
        meter.busy += end - now
        if end - now > FINE:
            used = thread_time() - worker.cpu - (now - worker.cpu_at)
            meter.off_cpu += end - now - min(max(used, 0), end - now)
        if job.timed:
            self._span(life.round, now)
        if self.keyed is not None:
            box.clear_hand()  # what goes back into the queue must hold the watermark back
            self.keyed.end(now)
        life.end(end)
        self.work = None
        if self.observed:
            self.tell_state()
        if (seat := self.ctx.seat) is not None and not job.cancelled:
            seat.gang.returned(seat)
            if self.calls:
                self.review()
        else:
            self.review()

    def close(self) -> None:
        start = self.meter.torn_down = self.links.clock()
        self.meter.end_hold(start)
        self._call("teardown", self._teardown)
        self._span("teardown", start)
        self.home, self.worker.pinned = None, False
        self.work = None
        self._terminate()

    def call_task(self, method: Any, *arguments: Any) -> None:
        """The stage's `timeout` covers this, and not the engine's work around it."""
        self.entered = monotonic()
        try:
            method(self.ctx, *arguments)
        finally:
            self.entered = inf

    def _set_up(self) -> None:
        meter, clock = self.meter, self.links.clock
        meter.set_up = clock()
        if not self.job.cancelled:
            self._call("setup", self._setup)
        meter.setup = clock() - meter.set_up
        self._span("setup", meter.set_up)
        self.work = None
        self.life.set_up()
        self.tell_state()
        self.ctx.allow_emitting()
        if self.keyed is not None:
            self.keyed.update()
        if (seat := self.ctx.seat) is not None and not self.job.cancelled:
            seat.gang.returned(seat)
        else:
            self.life.start(clock())
        self.review()

    def _setup(self) -> None:
        if isinstance(self.task, Task):
            self.call_task(self.task.setup)
            process.end_if_child(self.console.pid)
            self.was_set_up = True
        restoring = self.restoring
        if self.after_setup is not None:
            self.after_setup()
        if restoring and not self.restoring and isinstance(self.task, Task):
            self.call_task(self.task.restored)
        self.data.flush()
        self._settle_thread()

    def _settle_thread(self) -> None:
        """Keeps it on this thread, if what it has just made may work on no other."""
        if isinstance(self.task, Task) and not self.home and is_thread_bound(self.task, self.ctx):
            self.home, self.worker.pinned = self.worker, True

    def _check_hand(self) -> None:
        """An "all" round that receives nothing uses its messages up, which may be an oversight."""
        box = self.life.box
        if len(box.hand) == box.dealt:
            self.has_passed_over = True
            logging.getLogger("granules").warning(
                "round %d of %s received none of the messages that on_data='all' gave it, so they "
                "are dropped: call ctx.receive() in every round, and keep what is needed later",
                self.life.round,
                self,
            )

    def _check_unread(self) -> None:
        """Input that is left is an error, unless the task or its job was asked to end."""
        life, log = self.life, logging.getLogger("granules")
        left = [f"dataset {name!r}" for name, one in self.data.sources.items() if one.has_unread()]
        with self.links.lock:
            if life.is_at_fault():
                left += sorted({f"edge {inlet.edge!r}" for inlet in life.box.active})
            if left and life.is_at_fault():
                advice = "take it with ctx.read or ctx.receive, or end with ctx.finish()"
                self.fail(GraphError(f"it never took what waits on {' and '.join(left)}: {advice}"))
        if left and not self.job.cancelled:
            log.warning("%s has ended, and left records of %s unread", self, " and ".join(left))

    def _teardown(self) -> None:
        with ExitStack() as stack:
            stack.callback(self.console.flush)
            stack.callback(self.ctx.close)
            stack.callback(self.data.close)
            if self.was_set_up:
                self.call_task(self.task.teardown)
            if not self.job.cancelled:
                self._check_unread()
                self.data.note_stop()
                self.data.acknowledge()

    def _terminate(self) -> None:
        """The end travels on, and its senders need not wait for it."""
        links = self.links
        self.life.terminate()
        links.virtual.wait_for(self, False)
        self.meter.ended, self.meter.held_since = links.clock(), inf
        for name in self.plan.datasets if self.meter.set_up != inf else ():
            self.tell("dataset closed", name)
        self.tell_state()
        calls.refuse(self)
        links.flush()
        if not self.job.cancelled:
            for port in self.ctx.ports.values():
                for outlet in port.outlets:
                    links.end_outlet(outlet)
            for inlet in self.life.box.inlets:
                links.refuse(inlet)
        if self.job.pace is not None:
            self.job.pace.note(self, 0, inf)
        self.ctx.reports.outlets[0].end()
        self.job.ended(self)

    def _span(self, what: int | str, start: float) -> None:
        if (job := self.job).timed:
            span = self.number, self.index, what, start, self.links.clock()
            if job.spans is not None and len(job.spans) < MOST_SPANS:
                job.spans.append(span)
            if job.recording is not None:
                job.recording.add(span)

    def _call(self, what: str, call: Callable[[], None]) -> None:
        self.links.lock.release()
        try:
            call()
            process.end_if_child(self.console.pid)
        except BaseException as error:
            self._failed(error, what, None)
        else:
            self.links.lock.acquire()
        self.links.flush()

    def _failed(self, error: BaseException, what: str, round: int | None) -> None:
        """Called without the lock, and returns with it."""
        try:  # noqa: SIM105 (which would call Python outside the `try`)
            process.end_if_child(self.console.pid, error)
        except Cancelled:  # an abandoned round's interrupt, which compiled code has not taken
            pass
        failure = None
        if not self.job.cancelled:
            self.failures += 1
            goes_on = self.plan.on_error == "continue" and not stems_from_outage(error)
            if round is not None and goes_on:
                cost = self.ctx.review_round(failed=True)
                self.data.tally.fail(round, cost, summarise(error, f"{what} of {self}"))
                held = f", which had {cost} records in hand" if cost > 1 else ""
                log = logging.getLogger("granules")
                log.error("%s failed in %s%s", self, what, held, exc_info=error)
            else:
                settings = self.links.settings
                place = f"{what} of {self}" + (f" on {settings.name}" if settings.remote else "")
                failure = describe(error, place, self.plan.name, self.index, round)
        summary = None if self.job.cancelled else summarise(error, f"{what} of {self}")
        self.links.lock.acquire()
        if summary is not None:
            self.tell("error", summary)
        if failure is not None:
            self.job.fail(failure)

    def is_over(self) -> bool:
        return self.life.state is TERMINATE
