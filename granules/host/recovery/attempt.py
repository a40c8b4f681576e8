"""A job with checkpoints, as the pump sees it. Its supervisor does all that takes time."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import Any, Final

from granules.host.jobs.run import Run
from granules.host.recovery.held import HeldValues
from granules.model.errors import GranulesError, NodeLost
from granules.wire import frames
from granules.wire.failure import Failure
from granules.wire.plan import BACKLOG, GRACE, JobPlan

CROWDED: Final = BACKLOG // 4


class CheckpointedRun(Run):
    """Each recovery is a new attempt, with a new plan, under the same `Job`."""

    held_reports: HeldValues
    held_publishes: HeldValues

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.changed = threading.Condition(self.cluster.lock)
        self.loss: NodeLost | None = None  # of the present attempt
        self.deferred: list[Callable[[], None]] | None = None  # while a checkpoint is taken
        self.suspending = self.loops = self.replay = False
        self.begun = self.applied = self.wanted = 0  # checkpoints, as this host counts them

    def attach(self, plan: JobPlan, ranks: Sequence[int]) -> None:
        super().attach(plan, ranks)
        self.loss = None

    def start(self) -> None:
        if self.error is None and self.loss is None:
            if self.stopped:  # before the start, so that no source gets a round first
                self.tell_stop(self.loops)
            super().start()
            if self.stopped:
                self.stop_leases()
        elif self.error is None:
            self.start_leases()  # the application may publish as soon as it has the job

    def stop(self, loops: bool = False) -> None:
        if self.deferred is not None:
            self.deferred.append(partial(self.stop, loops))
        elif not self.suspending:
            self.loops |= loops
            super().stop(loops)

    def suspend(self) -> None:
        self.suspending = True
        self.changed.notify_all()

    def took(self, count: int) -> None:
        if not self.replay:
            self.held_reports.bookmark.advance(count)

    def receive(self, published: bool, values: list[Any], size: int) -> None:
        (self.held_publishes if published else self.held_reports).incoming.put(values, size)
        if published and self.feeds:
            self.hurry()

    def hurry(self) -> int:
        """Asks for a checkpoint soon. All up to now is in effect once that is `applied`."""
        if self.wanted <= self.begun:
            self.wanted = self.begun + 1
            self.changed.notify_all()
        return self.wanted

    def is_hurried(self) -> bool:
        backlog = sum(lease.backlog for _, lease in self.leases)
        return self.wanted > self.applied or backlog > CROWDED

    def has_published(self) -> bool:
        return not self.held_publishes.is_behind()

    def release_publishes(self) -> None:
        if self.held_publishes.is_behind():
            self.cluster.check_may_wait()
            wanted = self.hurry()
            self.changed.wait_for(lambda: self.applied >= wanted or self.error or self.finished)

    def fail(self, error: GranulesError | Failure) -> None:
        super().fail(error)
        self.changed.notify_all()
        if not self.pending or not self.attached:
            self.finish()

    def wind_up(self, over: bool) -> None:
        """The last checkpoint has been taken: ends the tasks that are left."""
        self.suspended = not over
        self.tell(frames.CANCEL)
        self.cluster.at(monotonic() + GRACE * 1.5, self.finish, self.id)
        if not self.pending:
            self.finish()

    def lost(self, rank: int, error: NodeLost) -> None:
        if rank in self.working:
            self.audience.tell("node lost", str(error))
            self.give_up_attempt(error)
            self.on_done(rank, None, [])

    def give_up_attempt(self, error: NodeLost) -> None:
        if self.loss is None:
            self.loss = error
            self.tell(frames.CANCEL)
            for ticket in list(self.calls):
                self.cluster.answer(ticket, None, NodeLost(*error.args))
            self.changed.notify_all()

    def check_callable(self) -> None:
        super().check_callable()
        if self.loss is not None or not self.running:
            raise NodeLost("the job is recovering from the loss of a node: try again")

    def on_failed(self, rank: int, failure: Failure) -> None:
        if self.loss is None:
            self.fail(failure)

    def on_done(self, rank: int, counters: dict[str, Any] | None, abandoned: list[str]) -> None:
        self.changed.notify_all()
        if self.error is not None or self.suspended:
            super().on_done(rank, counters, abandoned)
            return
        self.pending.discard(rank)
        if counters is not None and self.loss is None:
            self.totals[rank] = counters

    def conclude(self) -> None:
        self.finish()  # a draft is its supervisor's to commit, and stays for the job that resumes

    def finish(self) -> None:
        super().finish()
        self.changed.notify_all()

    def close_cycle(self, cycle: int) -> None:
        if self.deferred is None:
            super().close_cycle(cycle)
        else:
            self.deferred.append(partial(self.close_cycle, cycle))
