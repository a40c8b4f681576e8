"""One instance on its node, and the job that it belongs to: queueing what is due, and waiting.

Methods are called with the node's lock held.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from math import inf
from threading import current_thread
from typing import Any

from granules.kernel.credit import Inlet, Sender
from granules.kernel.life import Life
from granules.kernel.state import DORMANT, TERMINATE
from granules.kernel.votes import RUN, SERVE, STOP
from granules.kernel.watermark import Mark, Standing
from granules.model.errors import Cancelled, GranulesError, GraphError
from granules.node.links import Links
from granules.node.meter import Meter
from granules.node.pool import Worker
from granules.wire.codec import attach
from granules.wire.protocol.failure import Failure, describe
from granules.wire.protocol.frames import FAILED, HOST
from granules.wire.protocol.plan import JobPlan, StagePlan
from granules.wire.script import Script


class Scope(ABC):
    """What an instance knows of its job."""

    def __init__(self, links: Links, plan: JobPlan, script: Script) -> None:
        self.links, self.plan, self.id, self.script = links, plan, plan.id, script
        self.names = script.names()
        self.started = self.cancelled = False
        self.spans: list[tuple[Any, ...]] | None = [] if plan.traced else None
        self.recording: Any = None  # while the dashboard watches
        self.timed = plan.traced  # whether either of those wants each round's times
        self.watchers: dict[int | None, list[Callable[[], bool]]] = {}  # by cycle
        self.cycle_numbers = plan.cycle_numbers()
        self.sources: list[dict[str, str]] = [{} for _ in plan.stages]  # stages, by edge
        for edge in plan.edges:
            self.sources[edge.target][edge.name] = plan.stages[edge.source].name
        inputs = (data for stage in plan.stages for data in stage.inputs)
        self.claims = {data.claim for data in inputs if data.listing.topic}
        self.replaces = any(stage.replaced for stage in plan.stages)  # an output
        self.pace: Any = None  # if it reads finite input with event time
        self.topics: set[tuple[int, str]] = set()  # that stages have published to

    def on_rest(self, watcher: Callable[[], bool], cycle: int | None = None) -> None:
        """Calls it now, and whenever an instance (of that cycle) rests, until it returns True."""
        if not watcher():
            self.watchers.setdefault(cycle, []).append(watcher)

    def rested(self, stage: int | None = None) -> None:
        """An instance of that stage has, or else of any."""
        for cycle in [*self.watchers] if stage is None else (None, self.cycle_numbers.get(stage)):
            for watcher in self.watchers.pop(cycle, ()):
                self.on_rest(watcher, cycle)

    def fail(self, failure: Failure) -> None:
        if not self.cancelled:
            self.links.flush()
            self.links.post(HOST, (FAILED, self.id, failure))
            self.cancel()

    @abstractmethod
    def members(self, stage: int) -> Mapping[int, Instance]:
        """A stage's instances on this node, by index."""

    @abstractmethod
    def cancel(self) -> None: ...

    @abstractmethod
    def ended(self, instance: Instance) -> None:
        """An instance has terminated."""


class Instance(ABC):
    __slots__ = (
        "alarm",
        "calls",
        "class_body",
        "home",
        "index",
        "job",
        "keyed",
        "life",
        "links",
        "meter",
        "number",
        "observed",
        "plan",
        "restoring",
        "review_gang",
        "reviews_round",
        "script",
        "size",
        "stage",
        "task",
        "waits_for",
        "waits_since",
        "work",
        "worker",
    )  # fmt: skip

    worker: Worker
    script: Script  # its own copy of the script's classes and globals
    class_body: list[str]  # the attributes that it was given from the bodies of imported classes

    def __init__(self, job: Scope, number: int, index: int, task: Any) -> None:
        self.job, self.links, self.number, self.index = job, job.links, number, index
        self.plan: StagePlan = job.plan.stages[number]
        self.stage, self.size, self.task = self.plan.first, len(self.plan.ranks), task
        inputs = bool(job.sources[number] or self.plan.inputs)
        self.life = Life(self.plan.schedule, inputs, self.plan.gang, self.links.wall_clock)
        self.meter = Meter()
        self.keyed: Any = None  # its `Keyed`, once it needs one
        self.review_gang: Callable[[], None] | None = None
        self.work: Callable[[], None] | None = None  # set while it is queued or running
        self.waits_for: Sender | str | None = None
        self.waits_since = 0.0
        self.alarm = inf
        self.home: Worker | None = None  # the only thread that may run it
        self.reviews_round = False  # whether `ctx` has something to do when this round ends
        self.calls: list[tuple[int, str, Any]] = []
        self.observed = self.plan.observed
        self.restoring = False  # it runs code again after a recovery, which must have no effect

    def __str__(self) -> str:
        return f"{self.plan.name}[{self.index}]"

    @abstractmethod
    def run_round(self) -> None: ...

    @abstractmethod
    def serve_calls(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def call_task(self, method: Any, *arguments: Any) -> None:
        """Calls a method of the task outside a round, with its ctx. The lock is not held."""

    @abstractmethod
    def tell(self, kind: str, detail: object) -> None:
        """Tells the job's observers."""

    @abstractmethod
    def marked(self, inlet: Inlet, mark: Mark) -> None:
        """A sender's watermark has arrived."""

    @abstractmethod
    def unite(self, standing: Standing) -> None:
        """Takes its gang's watermark."""

    def tell_state(self) -> None:
        if self.observed and self.life.state in self.observed:
            self.tell(self.life.state, self.life.round)

    def is_busy(self) -> bool:
        return self.work is not None

    def review(self) -> None:
        """Queues whatever is due. It is called after anything that may have made something so."""
        life, job = self.life, self.job
        if self.is_busy() or life.state is not DORMANT:
            return
        if self.keyed is not None:
            self.keyed.review()
            if self.is_busy() or life.state is not DORMANT:  # what it sent has come back round
                return
        if self.review_gang and life.orders is None and not job.cancelled:
            self.review_gang()
            if self.is_busy() or not self.calls:
                return
        now = self.links.clock()
        verdict = life.next(now, bool(self.calls), job.cancelled)
        if verdict == RUN:
            self.work, self.meter.since = self.run_round, now
            if self.observed:
                self.tell_state()
        elif verdict == SERVE:
            self.work = self.serve_calls
        elif verdict == STOP:
            self.work = self.close
        else:
            if not self.review_gang:
                self.rest(life.box.lacking > 0)
            if job.watchers:
                job.rested(self.number)
            return
        self.links.ready.append(self)

    def rest(self, lacks: bool) -> None:
        """Nothing is due: makes sure that something will wake it when there is."""
        life, links = self.life, self.links
        if life.alarm != self.alarm:  # each is set once: a tick that finds it held just stays due
            self.alarm = life.alarm
            if self.alarm != inf:
                links.at(self.alarm, self.review, self.job.id)
        if life.full and self.meter.held_since == inf and life.is_held_back(now := links.clock()):
            self.meter.held_since = now
        if lacks and life.box.heavy:
            life.box.prepay()
            links.repay(life.box)

    def deliver(self, inlet: Inlet, values: list[Any], size: int, buffers: Sequence[Any]) -> None:
        if buffers:
            values[-1] = attach(values[-1], buffers)
        if inlet.refused:
            inlet.bypass(len(values) // inlet.width)
        elif not self.life.box.put(inlet, values, size):
            self.fail(
                GranulesError(
                    f"more than {inlet.limit:,} bytes wait on edge {inlet.edge!r} from sender "
                    f"{inlet.sender}. Neither a feedback edge, nor an on_data='all' task that "
                    "lacks a message, can hold senders back: emit less, or raise its capacity="
                )
            )
        elif self.work is None:
            if not self.observed and self.life.takes_data():
                self.work, self.meter.since = self.run_round, self.links.clock()
                self.links.ready.append(self)
            else:
                self.review()

    def ended(self, inlet: Inlet) -> None:
        self.life.box.end(inlet)
        self.review()

    def fail(self, error: BaseException, place: str = "") -> None:
        """Fails the job, whatever `on_error` says."""
        where = self.plan.name, self.index, self.life.round if place else None
        self.job.fail(describe(error, f"{place} {self}".lstrip(), *where))

    def check_live(self) -> None:
        if self.job.cancelled:
            raise Cancelled(f"the job of {self} was cancelled")
        if self.life.state is TERMINATE:
            raise GraphError(f"{self} has ended, and its ctx with it")

    def wait_for(self, cause: Sender | str) -> None:
        """Holds the round until it is resumed: for a port, when one of its outlets has room."""
        self.waits_for, self.waits_since = cause, self.links.clock()
        self.worker.blocked = True
        self.links.pool.wait(self.worker)
        self.waits_for = None
        self.meter.blocked += self.links.clock() - self.waits_since
        self.check_live()

    def give_way(self) -> None:
        """Lets queued rounds have a turn, unless one could then wait for good on a lock of its."""
        pool, worker = self.links.pool, self.worker
        if not pool.capped and worker.item is self and worker.thread is current_thread():
            began = self.links.clock()
            pool.give_way(worker)
            self.meter.blocked += self.links.clock() - began

    def changed_outside(self) -> None:
        """Follows a change that a thread made which is not the pool's, or may not be."""
        if not self.links.pool.closing:
            self.review()
            self.links.pool.attend()
