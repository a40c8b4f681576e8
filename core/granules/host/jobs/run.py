"""A job as the pump sees it: its reports, the ending of its cycles, its failure and its end.

Its methods are called with the cluster's lock held, but for those that say otherwise.
"""

from __future__ import annotations

import logging
import os
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from time import monotonic, time
from typing import Any, Final, Literal, Protocol, TypeAlias

from granules.host.cluster.answers import own
from granules.host.cluster.broker import HostBroker
from granules.host.cluster.interrupts import Monitor
from granules.host.cluster.members import Cluster, Peer
from granules.host.cluster.terminal import Terminal
from granules.host.jobs.draining import Drain, Subscribers
from granules.host.jobs.lookout import Lookout
from granules.host.jobs.observers import Audience
from granules.host.jobs.replacing import may_replace
from granules.host.jobs.reports import Reports
from granules.host.jobs.stalls import Sites, Stall
from granules.kernel.deadlock import Blocked, Deadlock
from granules.kernel.ending import Census
from granules.model.errors import GranulesError, NodeLost, TaskError
from granules.plugin.broker import Lease
from granules.wire.bundle import Bundle
from granules.wire.codec import attach
from granules.wire.protocol import frames, orders
from granules.wire.protocol.failure import Failure
from granules.wire.protocol.frames import Frame
from granules.wire.protocol.plan import GRACE, REPORT_WINDOW, JobPlan
from granules.wire.threads import start_afresh

FIRST_PAUSE: Final = 0.0002
LONGEST_PAUSE: Final = 0.05

Again: TypeAlias = Callable[[Any], Future[Any]]
"""Makes a call once more, given its arguments."""

Keep: TypeAlias = Callable[[Future[Any], bool], Future[Any]]
"""Turns a call's answer into the caller's. It is told if an update has postponed that call."""


class Register(Protocol):
    """What a job needs of `Runs`."""

    cluster: Cluster
    broker: HostBroker
    channels: dict[int, tuple[Run, bool]]
    jobs: dict[str, Any]
    load: Counter[int]
    terminal: Terminal

    def add(self, run: Run) -> None: ...

    def remove(self, run: Run) -> None: ...


class Run:
    def __init__(
        self, runs: Register, bundle: Bundle, audience: Audience, asked: Sequence[frozenset[str]]
    ) -> None:
        """`asked` has, by stage, the transitions that its task wants told."""
        self.runs, self.cluster = runs, runs.cluster
        self.bundle, self.audience, self.asked = bundle, audience, asked
        self.news = Monitor()  # guards `reports` and `finished`
        self.listeners: set[Callable[[], None]] = set()
        self.calls: dict[int, object] = {}  # by ticket, the shared arrays that each needs
        self.reports = Reports()
        self.leases: list[tuple[int, Lease]] = []  # with their stages
        self.topics: set[str] = set()  # that its tasks have published to
        self.feeds: set[tuple[int, int]] = set()  # stages that publish to stages of its own
        self.subscribed = self.concluding = self.warned = False
        self.error: GranulesError | Failure | None = None
        self.on_disagreement: Callable[[TaskError], None] | None = None  # if not to fail
        self.job_id = os.urandom(8).hex()
        self.abandoned: list[str] = []
        self.lookout = Lookout(self.cluster, self._busy_ranks)
        self.finished = self.stopped = self.suspended = self.attached = self.running = False
        self.goes_on = False  # it has been stopped, and will go on if it is submitted again
        self.alone = False  # on one node, which starts it and forgets it by itself
        self.submitted, self.started = time(), 0.0
        self.ended: float | None = None
        self.checkpoints, self.checkpointed = 0, 0.0  # how many, and when the last was taken

    def attach(self, plan: JobPlan, ranks: Sequence[int]) -> None:
        """The job is about to be deployed on `ranks`, as this plan says."""
        self.plan, self.id, self.ranks, self.attached = plan, plan.id, ranks, True
        self.load = Counter(rank for stage in plan.stages for rank in stage.ranks)
        self.working = set(self.load)
        self.pending = set(self.working)
        self.arrived: dict[int, int] = {}
        self.owed: dict[int, int] = {}
        self.totals: dict[int, dict[str, Any]] = {}
        self.lookout.attach(plan)
        self.cycles = [
            Census({rank for stage in cycle for rank in plan.stages[stage].ranks})
            for cycle in plan.cycles
        ]
        self.subscribers = Subscribers(plan)
        self.pauses = [FIRST_PAUSE] * len(plan.cycles)
        self.standstill = Census(self.working, waves=3)
        self.deadlock = Deadlock(self.working)
        ask = partial(self.tell, frames.SETTLE)
        self.drain = Drain(plan, self.working, self.subscribers, ask, self._end_subscriptions)
        self.waits: dict[int, list[str]] = {}
        self.stalls: dict[int, tuple[str, Stall]] = {}
        self.runs.add(self)

    def detach(self) -> None:
        if self.attached:
            self.attached = self.running = False
            for rank in self.pending if self.alone else self.ranks:
                self.cluster.send(rank, (frames.FORGET, self.id))
            self.cluster.timers.forget(self.id)
            self.runs.remove(self)

    def start(self) -> None:
        if self.error is not None:
            return
        self.started, self.running = self.started or time(), True
        self.start_leases()
        if not self.alone:
            self.tell(frames.START)
        for cycle in range(len(self.cycles)):
            self._probe(cycle)
        self.lookout.watch(self.runs.terminal, self._time_out)

    def _time_out(self, peer: Peer, failure: Failure) -> None:
        """C code holds that node, perhaps for ever. Unless another job is there, it is replaced."""
        self.fail(failure)
        if self.attached and self.runs.load[peer.rank] == self.load[peer.rank]:
            self.cluster.lose(peer.rank, "was held past a round's timeout")

    def stop(self, loops: bool = False) -> None:
        """With `loops`, what goes round a cycle is cut short too."""
        if not self.finished:
            self.stopped = True
            self.tell_stop(loops)
            self.stop_leases()

    def suspend(self) -> None:
        raise GranulesError("only a job that was submitted with checkpoint= can be suspended")

    def took(self, count: int) -> None:
        """The application has taken reports. It is called without the lock."""

    def took_all(self) -> None:
        """No more reports will come. It is called without the lock."""

    def keeper(self, call: tuple[Any, ...], again: Again) -> Keep:
        """`call` is a stage, index, method, arguments and key. It is called without the lock."""
        return self._keep

    def _keep(self, answer: Future[Any], overdue: bool) -> Future[Any]:
        self.check_callable()
        return answer

    def is_postponed(self, answer: Future[Any]) -> bool:
        """Whether a call must not be sent, as an update will make it again."""
        return False

    def await_update(self) -> None:
        """Waits while an update changes the graph."""

    def wake(self, stage: int, index: int | None) -> None:
        ranks = self.plan.stages[stage].ranks
        for rank in set(ranks) if index is None else [ranks[index]]:
            self.cluster.send(rank, (frames.WAKE, self.id, stage, index))

    def check_callable(self) -> None:
        if self.finished or self.error is not None:
            raise self.refusal("the job has ended, so it takes no calls")

    def refusal(self, message: str) -> GranulesError:
        """The error for a call that comes too late. It gives the job's own, if there is one."""
        if self.error is None:
            return GranulesError(message)
        cause = self.error if isinstance(self.error, GranulesError) else self.error[0]
        return GranulesError(f"{message}: {cause}")

    def receive(self, published: bool, values: list[Any], size: int) -> None:
        """Reports have come or, with checkpoints, publishes."""
        self.release(values, size)

    def release_publishes(self) -> None:
        """Waits until the broker has what its tasks have published."""

    def counters(self, spans: bool) -> dict[int, dict[str, Any]]:
        """By rank. It is called without the lock."""
        found = self.lookout.counters(spans)
        with self.cluster.lock:
            return found | self.totals

    def _busy_ranks(self) -> list[int]:
        return [] if self.finished else sorted(self.pending)

    def replace(self, step: Literal["start", "commit", "discard"]) -> None:
        """Takes a step with its drafts, one machine at a time. It is called without the lock."""
        plan, stages = self.plan, dict[str, set[int]]()
        for number, stage in enumerate(plan.stages):
            for rank in set(stage.ranks) if stage.replaced else ():
                stages.setdefault(plan.machines[rank], set()).add(number)
        for machine, numbers in stages.items():
            ranks = [rank for rank in self.ranks if plan.machines[rank] == machine]
            rank = max(ranks, key=self.cluster.peers.__contains__)
            try:
                self.cluster.ask([(rank, orders.Replace(self.id, step, sorted(numbers)))])
            except TaskError as error:
                raise (
                    error.__cause__ if isinstance(error.__cause__, GranulesError) else error
                ) from None

    def settle(self) -> None:
        """Commits its drafts if it has done its work. It is called without the lock."""
        if any(stage.replaced for stage in self.plan.stages):
            done = may_replace(self.plan, self.feeds, self.totals.values(), self.goes_on)
            self.replace("commit" if done else "discard")

    def release(self, values: list[Any], size: int) -> None:
        with self.news:
            self.reports.put(values, size)
            self._announce()

    def fail(self, error: GranulesError | Failure) -> None:
        """Cancels the job's tasks. It ends when they have, or when their time is up."""
        if self.error is None and not self.finished and not self.concluding:
            self.error = error
            self.tell(frames.CANCEL)
            self.release_leases()
            self.cluster.at(monotonic() + GRACE * 1.5, self._give_up, self.id)

    def lost(self, rank: int, error: NodeLost) -> None:
        if rank in self.working:
            self.audience.tell("node lost", str(error))
            self.fail(NodeLost(*error.args))
            self.on_done(rank, None, [])

    def on_report(self, rank: int, published: bool, frame: Frame, buffers: Sequence[Any]) -> None:
        _, channel, values, size = frame
        if buffers:
            values[-1] = attach(values[-1], own(buffers))
        try:
            self.receive(published, values, size)
        except GranulesError as error:
            self.fail(error)
            self.runs.channels.pop(channel, None)  # what follows the gap must not be read
            return
        total = self.arrived[channel] = self.arrived.get(channel, 0) + size
        if total - self.owed.get(channel, 0) >= REPORT_WINDOW // 4:
            self.owed[channel] = total
            self.cluster.send(rank, (frames.CREDIT, channel, total))

    def on_counts(self, rank: int, cycle: int, counts: tuple[int, int]) -> None:
        census = self.cycles[cycle]
        if not census.answer(rank, counts):
            return
        if census.quiet:
            self.close_cycle(cycle)
        else:  # the pause only keeps a busy loop from being asked all the time
            pause = self.pauses[cycle]
            self.pauses[cycle] = min(2 * pause, LONGEST_PAUSE)
            self.cluster.at(monotonic() + pause, partial(self._probe, cycle), self.id)

    def on_pong(
        self, rank: int, answer: tuple[tuple[int, int], list[str]] | None, blocked: list[Blocked]
    ) -> None:
        counts, self.waits[rank] = answer or (None, [])
        ended = self.standstill.answer(rank, counts)
        stuck = self.deadlock.answer(rank, blocked)
        if ended and self.standstill.quiet:
            stuck = [wait for waits in self.waits.values() for wait in waits]
        if stuck:
            waits = "; ".join(stuck[:5])
            cure = "A task must take what waits for it, or the edge needs a larger capacity="
            if all("waits in publishing" in wait for wait in stuck):
                cure = "A task must take what waits for it, and a cycle needs a feedback edge"
            message = f"the job is stuck, and nothing is left that could move it: {waits}. {cure}"
            self.fail(GranulesError(message))

    def on_event(self, kind: str, when: float, stage: int, index: int, detail: Any) -> None:
        asked = kind in self.asked[stage]
        self.audience.tell(kind, detail, self.plan.stages[stage].name, index, when, asked)

    def on_publishes(self, rank: int, stage: int, topic: str) -> None:
        self.topics.add(topic)
        self.feeds.update((stage, number) for number in self.subscribers.of(topic))

    def on_failed(self, rank: int, failure: Failure) -> None:
        self.fail(failure)

    def on_stalled(self, rank: int, gang: int) -> None:
        if gang not in self.stalls:
            stage = next(stage for stage in self.plan.stages if stage.first == gang)
            look = partial(self.cluster.send, frame=(frames.GANG, gang, frames.LOOK, None))
            self.stalls[gang] = stage.name, Stall(stage.ranks, look)
        self.stalls[gang][1].suspect()

    def on_standing(self, rank: int, gang: int, counts: Any, sites: Sites) -> None:
        name, stall = self.stalls[gang]
        if places := stall.hear(rank, counts, sites):
            error = TaskError(f"the members of gang {name!r} disagree: {places}", name)
            (self.on_disagreement or self.fail)(error)

    def on_done(self, rank: int, counters: dict[str, Any] | None, abandoned: list[str]) -> None:
        self.abandoned += abandoned
        if counters is not None:
            self.lookout.note_cut(counters["cut"])
            self.totals[rank] = counters
        self.pending.discard(rank)
        if not self.pending:
            self.conclude()

    def conclude(self) -> None:
        """Its tasks have ended. Its drafts take their outputs' places, or go, before it does."""
        if not any(stage.replaced for stage in self.plan.stages):
            self.finish()
        elif not self.concluding:
            self.concluding = True
            start_afresh(threading.Thread(target=self._conclude, name="granules-end", daemon=True))

    def _conclude(self) -> None:
        try:
            if self.error is None:
                self.settle()
        except GranulesError as error:
            self.error = error
        with suppress(GranulesError):
            if self.error is not None:
                self.replace("discard")
        with self.cluster.lock:
            self.finish()

    def _dropped(self) -> list[str]:
        """A warning for each edge whose messages were not all taken."""
        found = []
        for number, edge in enumerate(self.plan.edges):
            counts = [node["edges"][number] for node in self.totals.values()]
            if (n := sum(c["sent"] - c["received"] - c["duplicates"] for c in counts)) > 0:
                target = self.plan.stages[edge.target].name
                found.append(
                    f"{target} ended without taking {n:,} of the messages on edge {edge.name!r}"
                )
        return found

    def _warn_and_finish(self, warnings: list[str]) -> None:
        try:
            for warning in warnings:
                logging.getLogger("granules").warning("%s", warning)
        finally:
            with self.cluster.lock:
                self.finish()

    def finish(self) -> None:
        done = self.attached and self.error is None and not self.suspended and not self.pending
        if done and not self.warned and (warnings := self._dropped()):
            self.warned = self.concluding = True
            self.cluster.later(partial(self._warn_and_finish, warnings))
        elif not self.finished:
            self.detach()
            self.runs.jobs.pop(self.job_id, None)
            self.cluster.timers.forget(self)
            self.release_leases()
            for ticket in list(self.calls):
                self.cluster.answer(ticket, None, self.refusal("the job ended before the call"))
            with self.news:
                self.finished, self.ended = True, time()
                self.audience.end()
                self._announce()

    def wait(self, timeout: float) -> bool:
        """Waits for the end, without the cluster's lock."""
        with self.news:
            return self.news.wait_for(lambda: self.finished, timeout)

    def _announce(self) -> None:
        self.news.notify_all()
        while self.listeners:
            self.listeners.pop()()

    def tell_stop(self, loops: bool) -> None:
        self.tell(frames.STOP)
        entered = self.plan.entered_cycles()
        for number, cycle in enumerate(self.plan.cycles):
            # A loop that no edge or stream feeds is a source too, and would never drain.
            if loops or not (
                number in entered or any(self.plan.stages[n].subscribes for n in cycle)
            ):
                self.close_cycle(number)

    def close_cycle(self, cycle: int) -> None:
        self.tell(frames.CLOSE, cycle)

    def start_leases(self) -> None:
        for _, lease in () if self.subscribed else self.leases:
            lease.start()
        self.subscribed = True

    def stop_leases(self) -> None:
        if self.has_published():
            self.drain.begin(self.feeds)

    def hurry_publishes(self) -> None:
        """Has the broker get all that its tasks have published by now."""

    def has_published(self) -> bool:
        """Whether that has happened."""
        return True

    def on_draining(
        self, rank: int, living: list[int], supplied: set[int], moved: set[int] | None
    ) -> None:
        self.drain.hear(rank, living, supplied, moved)
        if self.feeds and self.drain.open:
            self.hurry_publishes()
        self._drain()

    def _drain(self) -> None:
        if self.has_published():
            self.drain.advance(self.feeds)
        else:
            self.cluster.at(monotonic() + 0.005, self._drain, self.id)

    def _end_subscriptions(self, stage: int) -> None:
        for number, lease in self.leases:
            if number == stage:
                lease.stop()
        self.tell(frames.DRAIN, stage)

    def release_leases(self) -> None:
        leases, self.leases = self.leases, []
        for _, lease in leases:
            lease.release()

    def _give_up(self) -> None:
        def name_and_finish(peers: list[Peer]) -> None:
            rows = self.lookout.silent_on(peers, self.plan)
            with self.cluster.lock:
                if not self.finished:
                    self.lookout.note_cut(rows)
                    self.abandoned += [f"whatever holds {peer}" for peer in peers]
                    self.finish()

        self.cluster.later(partial(name_and_finish, self.lookout.peers()))

    def _probe(self, cycle: int) -> None:
        for rank in self.cycles[cycle].nodes:
            self.cluster.send(rank, (frames.PROBE, self.id, cycle))

    def tell(self, kind: int, *rest: Any) -> None:
        for rank in self.working:
            self.cluster.send(rank, (kind, self.id, *rest))
