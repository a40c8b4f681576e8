"""One instance on its node: turns the kernel's verdicts into work for the pool.

Methods are called with the node's lock held, and release it around the user's code.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import ExitStack
from math import inf
from time import thread_time, time
from typing import TYPE_CHECKING, Any

from granules.kernel.life import HELD, OPEN, RUN, STAYS, STOP, TIMER, VERDICT, WAIT, Life
from granules.kernel.mailbox import Mailbox
from granules.kernel.schedule import Schedule
from granules.kernel.state import DORMANT, DUE, INITIALIZE, NEXT, TERMINATE
from granules.model.errors import Cancelled, GraphError
from granules.model.task import Task
from granules.node.context import Context
from granules.node.edges.port import Port
from granules.node.meter import FINE, MOST_SPANS, Meter
from granules.wire.failure import describe, summarise
from granules.wire.frames import HOST
from granules.wire.plan import REPORT_WINDOW, StagePlan

if TYPE_CHECKING:
    from granules.kernel.credit import Inlet
    from granules.node.data.source import Input
    from granules.node.gang.members import Seat
    from granules.node.job import Deployment
    from granules.node.pool import Worker
    from granules.node.recovery.snapshot import Snapshot
    from granules.plugin.dataset import Sink

ONCE = Schedule(count=1)
ON_DATA = Schedule(on_data=True)


class Instance:
    __slots__ = (
        "alarm", "awaited", "calls", "calls_closed", "calls_waited", "ctx", "failures", "feeds",
        "index", "job", "life", "meter", "node", "number", "observed", "orders", "outside",
        "paused", "plan", "ports", "reports", "restoring", "run", "seat", "size", "snapshot",
        "stage", "task", "unpublished", "votes", "waits_for", "waits_since", "was_set_up", "work",
        "worker", "written",
    )  # fmt: skip

    worker: Worker

    def __init__(self, job: Deployment, number: int, index: int, task: Any, inputs: bool) -> None:
        self.job, self.node, self.number, self.index = job, job.node, number, index
        self.plan: StagePlan = job.plan.stages[number]
        self.stage, self.size = self.plan.first, len(self.plan.ranks)
        self.task = task
        self.run: Callable[[Context], object] = task.run if isinstance(task, Task) else task
        self.life = Life(self.plan.schedule or (ON_DATA if inputs else ONCE), Mailbox())
        # With no other input, a data-driven task stays for the host, until the job is stopped.
        self.awaited = not inputs
        self.life.box.live += self.awaited
        self.ports: dict[str, Port] = {}
        self.reports = Port(self, "reports", "same")
        self.reports.add(self.plan.first + index, HOST, REPORT_WINDOW)
        self.feeds: dict[str, Input] = {}
        self.written: set[Sink] = set()
        self.outside: list[Inlet] = []  # those from outside its cycle
        self.seat: Seat | None = None
        self.orders: int | None = None  # the gang's votes, once they call for a round or the end
        self.work: Callable[[], None] | None = None  # set while it is queued or running
        self.waits_for: Port | str | None = None
        self.waits_since = 0.0
        self.meter = Meter()
        self.votes = OPEN  # those of the current round
        self.alarm = inf
        self.failures = self.unpublished = 0
        self.calls: list[tuple[int, str, Any]] = []
        self.calls_waited = self.calls_closed = False
        self.observed = self.plan.observed
        self.was_set_up = self.paused = self.restoring = False
        self.snapshot: Snapshot | None = None
        self.ctx = Context(self)

    def __str__(self) -> str:
        return f"{self.plan.name}[{self.index}]"

    def start(self) -> None:
        if self.snapshot is not None:
            if self.snapshot.was_over:
                self._terminate()
                return
            for name in self.snapshot.ended_edges:
                for outlet in self.ports[name].outlets:
                    self.job.end_outlet(outlet)
        self.work = self._set_up
        self.node.ready.append(self)
        if self.observed is not None:
            self._tell_state()
            for feed in self.feeds.values():
                feed.announce()

    def tell(self, kind: str, detail: object) -> None:
        if self.observed is not None:
            self.node.chatter.event(self.job.id, kind, time(), self.number, self.index, detail)

    def _tell_state(self) -> None:
        if self.observed and self.life.state in self.observed:
            self.tell(self.life.state, self.life.round)

    def review(self) -> None:
        """Queues whatever is due. It is called after anything that may have made something so."""
        life = self.life
        if self.work is not None or life.state is not DORMANT:
            return
        now = self.node.clock()
        if self.job.cancelled:
            verdict = STOP
        elif self.seat is None:
            verdict = VERDICT[life.votes(now)]
        elif self.orders is None:
            self.seat.crew.review()
            if self.calls and self.work is None and not self.paused:
                self._queue_calls()
            return
        else:
            verdict = VERDICT[self.orders]
        if self.calls and not (self.paused or self.job.cancelled or self.calls_closed):
            # One round that is due goes first, so a call sees the data that was sent before it.
            if verdict != RUN or self.calls_waited:
                self.calls_closed = verdict == STOP  # or a steady flow would keep it from ending
                self._queue_calls()
                return
            self.calls_waited = True
        if verdict == RUN:
            life.activate()
            self.meter.since = now
            if self.observed:
                self._tell_state()
            self.work = self._round
            self.node.ready.append(self)
        elif verdict == STOP:
            self.work = self._close
            self.node.ready.append(self)
        else:
            self.rest(life.box.lacking > 0)
            if self.job.probes:
                self.job.answer_probes()

    def on_data(self) -> None:
        """A quick `review` for the usual case. The round judges for itself before it starts."""
        life = self.life
        usual = life.on_data and life.state is DORMANT and not (life.held or life.box.whole)
        if usual and self.seat is None and not self.observed:
            life.state = NEXT[DORMANT][DUE]
            self.meter.since = self.node.clock()
            self.work = self._round
            self.node.ready.append(self)
        else:
            self.review()

    def rest(self, lacks: bool) -> None:
        """Nothing is due: makes sure that something will wake it when there is."""
        life = self.life
        if life.alarm != self.alarm:  # each is set once: a tick that finds it held just stays due
            self.alarm = life.alarm
            if self.alarm != inf:
                self.node.at(self.alarm, self.review, self.job.id)
        if life.held > self.paused and self.meter.held_since == inf:
            now = self.node.clock()
            if VERDICT[life.votes(now) & ~HELD] == RUN:
                self.meter.held_since = now
        if lacks and life.box.heavy:
            life.box.prepay()
            self.node.repay(life.box)

    def stop(self) -> None:
        for feed in self.feeds.values():
            feed.end()
        self.life.box.live -= self.awaited
        self.awaited = False
        self.life.stop()
        self.review()

    def cancel(self) -> None:
        for port in (*self.ports.values(), self.reports):
            for outlet in port.outlets:
                outlet.close()
        if self.waits_for is not None:
            self.node.pool.resume(self.worker)
        if self.life.state is INITIALIZE and self.work is None:
            self._terminate()
        self.review()

    def release(self) -> None:
        del self.task, self.run
        self.snapshot = None
        self.plan = self.plan._replace(task=b"", datasets={})
        self.feeds.clear()
        self.calls.clear()
        for inlet in self.life.box.inlets:
            inlet.batches.clear()

    def check_live(self) -> None:
        if self.job.cancelled:
            raise Cancelled(f"the job of {self} was cancelled")
        if self.life.state is TERMINATE:
            raise GraphError(f"{self} has ended, and its ctx with it")

    def wait_for(self, port: Port | str) -> None:
        """Holds the round until it is resumed: for a port, when one of its outlets changes."""
        self.waits_for, self.waits_since = port, self.node.clock()
        self.worker.blocked = True
        self.node.pool.wait(self.worker)
        self.waits_for = None
        self.meter.blocked += self.node.clock() - self.waits_since
        self.check_live()

    def is_passive(self, timers_count: bool) -> bool:
        """Whether nothing but a message from inside its cycle will make it emit.

        Ticks apart, unless `timers_count`. A task whose rounds outlast its period is never dormant,
        so a round that only a tick brought is passive too, until something arrives or is taken.
        """
        life = self.life
        if life.state is TERMINATE:
            return True
        crew = self.seat and self.seat.crew
        resting = self.work is None and life.state is DORMANT and (not crew or crew.is_settled())
        if life.box.live or not (resting or (life.grid and not life.box.fresh)):
            return False
        if not all(inlet.ended for inlet in self.outside) or (timers_count and life.grid):
            return False
        votes = life.votes(self.node.clock())
        votes |= crew.votes if crew else 0 if resting else self.votes
        return not votes & STAYS and VERDICT[votes & ~(HELD | TIMER)] == WAIT

    def _queue_calls(self) -> None:
        self.work, self.calls_waited = self._serve_calls, False
        self.node.ready.append(self)

    def _serve_calls(self) -> None:
        self.node.calls.serve(self)
        self.work = None
        self.review()

    def _set_up(self) -> None:
        self.meter.set_up = self.node.clock()
        if not self.job.cancelled:
            self._call("setup", self._setup)
        self.meter.setup = self.node.clock() - self.meter.set_up
        self._span("setup", self.meter.set_up)
        self.work = None
        self.life.set_up()
        self._tell_state()
        self.ctx._open()
        if self.seat is not None and not self.job.cancelled:
            self.seat.crew.returned(self.seat)
            self.review()
        else:
            self.life.start(self.node.clock())
            self.review()

    def _setup(self) -> None:
        if isinstance(self.task, Task):
            self.task.setup(self.ctx)
            self.was_set_up = True
        if self.snapshot is not None:
            self.snapshot.after_setup()
        self._flush_sinks()

    def _round(self) -> None:
        life, node = self.life, self.node
        now = node.clock()
        votes = life.votes(now) if self.orders is None else self.orders
        self.orders = None
        if self.job.cancelled or VERDICT[votes] != RUN:  # things changed while it was queued
            life.withdraw()
            self.work = None
            self.review()
            return
        self.votes = votes
        life.begin(votes, now)
        if votes & TIMER and self.job.probes:
            self.job.answer_probes()
        box = life.box
        if box.owed:
            node.repay(box)
        meter, worker = self.meter, self.worker
        meter.queued += now - meter.since
        meter.since = now
        if now - worker.cpu_at > FINE:
            worker.cpu, worker.cpu_at = thread_time(), now
        node.lock.release()
        try:
            self.run(self.ctx)
            if self.written:
                self._flush_sinks()
        except BaseException as error:
            self._failed(error, f"round {life.round}", life.round)
        else:
            node.lock.acquire()
        dirty = node.dirty
        while dirty:
            node.flush_outlet(dirty.popleft())
        if box.unsettled:
            box.settle()
            node.repay(box)
        if box.whole or self.feeds:
            self._tidy()
        end = node.clock()
        meter.busy += end - now
        if end - now > FINE:
            used = thread_time() - worker.cpu - (now - worker.cpu_at)
            meter.off_cpu += end - now - min(max(used, 0), end - now)
        if self.job.spans is not None:
            self._span(life.round, now)
        life.end(end)
        self.work = None
        if self.observed:
            self._tell_state()
        if self.seat is not None and not self.job.cancelled:
            self.seat.crew.returned(self.seat)
            if self.calls:
                self.review()
        else:
            self.review()

    def _span(self, what: int | str, start: float) -> None:
        if (spans := self.job.spans) is not None and len(spans) < MOST_SPANS:
            spans.append((self.number, self.index, what, start, self.node.clock()))

    def _tidy(self) -> None:
        box = self.life.box
        if box.hand:
            box.clear_hand()
        feeds = self.feeds.values()
        for feed in feeds:
            feed.after_round()
        # A task with no schedule runs once if it has no inputs, which only its round can show.
        unscheduled = self.life.schedule is ON_DATA and self.life.next_schedule is None
        if unscheduled and not box.inlets and all(feed.is_absent() for feed in feeds):
            self.life.finish()

    def _flush_sinks(self) -> None:
        while self.written:
            self.written.pop().flush()

    def _close(self) -> None:
        start = self.meter.torn_down = self.node.clock()
        self.meter.held += max(start - self.meter.held_since, 0)
        self.meter.held_since = inf
        self._call("teardown", self._teardown)
        self._span("teardown", start)
        self.work = None
        self._terminate()

    def _teardown(self) -> None:
        with ExitStack() as stack:
            for feed in self.feeds.values():
                stack.callback(feed.close)
            if self.was_set_up:
                self.task.teardown(self.ctx)
        if self.unpublished:
            message = "%s published %d values that no subscriber took, as its job had been stopped"
            logging.getLogger("granules").warning(message, self, self.unpublished)
        self.node.chatter.flush()

    def _terminate(self) -> None:
        self.life.terminate()
        self.meter.ended, self.meter.held_since = self.node.clock(), inf
        for feed in self.feeds.values():
            feed.retire()
            if feed.opened:
                self.tell("dataset closed", feed.name)
        self._tell_state()
        self.node.calls.refuse(self)
        self.job.ended(self)

    def _call(self, what: str, call: Callable[[], None]) -> None:
        self.node.lock.release()
        try:
            call()
        except BaseException as error:
            self._failed(error, what, None)
        else:
            self.node.lock.acquire()
        self.node.flush()

    def _failed(self, error: BaseException, what: str, round: int | None) -> None:
        """Called without the lock, and returns with it."""
        failure = None
        if not self.job.cancelled:
            self.failures += 1
            if round is not None and self.plan.on_error == "continue":
                logging.getLogger("granules").error("%s failed in %s", self, what, exc_info=error)
            else:
                settings = self.node.settings
                place = f"{what} of {self}" + (f" on {settings.name}" if settings.remote else "")
                failure = describe(error, place, self.plan.name, self.index, round)
        summary = None if self.job.cancelled else summarise(error, f"{what} of {self}")
        self.node.lock.acquire()
        if summary is not None:
            self.tell("error", summary)
        if failure is not None:
            self.job.fail(failure)
