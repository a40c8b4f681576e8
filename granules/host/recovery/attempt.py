"""A job with checkpoints, as the pump sees it. Its supervisor does all that takes time."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from granules.host.jobs.reports import Reports
from granules.host.jobs.run import Run
from granules.host.journal import Journal
from granules.model.errors import GranulesError, NodeLost
from granules.wire import frames
from granules.wire.failure import Failure
from granules.wire.plan import GRACE, JobPlan

if TYPE_CHECKING:
    from granules.host.recovery.store import Bookmark


class DurableRun(Run):
    """Each recovery is a new attempt, with a new plan, under the same `Job`."""

    bookmark: Bookmark

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.changed = threading.Condition(self.cluster.lock)
        self.journal: Journal | None = None
        self.loss: NodeLost | None = None  # of the present attempt
        self.deferred: list[Callable[[], None]] | None = None  # while a checkpoint is taken
        self.suspending = self.loops = self.replay = False
        self.restore_streams: Callable[[Journal], None] = lambda journal: None

    def attach(self, plan: JobPlan, ranks: Sequence[int]) -> None:
        super().attach(plan, ranks)
        self.loss, self.incoming = None, Reports()

    def start(self) -> None:
        if self.error is None and self.loss is None:
            if self.stopped:  # before the start, so that no source gets a round first
                self._tell_stop(self.loops)
            super().start()
            if self.stopped:
                self._unsubscribe(seal=True)
        elif self.error is None:
            self._open_journal()  # the application may publish as soon as it has the job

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
            self.bookmark.advance(count)

    def fail(self, error: GranulesError | Failure) -> None:
        super().fail(error)
        self.changed.notify_all()
        if not self.pending or not self.attached:
            self.finish()

    def seal_streams(self, journal: Journal) -> None:
        """Takes no more values, and waits for those on their way. The job's own tasks rest."""
        self.runs.broker.withdraw([(id, None) for id in journal.sizes], seal=True)
        while journal.sealing and self.error is None and not self.cluster.closed:
            self.changed.wait(0.002)

    def wind_up(self, over: bool) -> None:
        """The last checkpoint has been taken: ends the tasks that are left."""
        self.suspended = not over
        self._tell(frames.CANCEL)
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
            self._tell(frames.CANCEL)
            if self.journal:
                self.journal.live = False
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
            self.counters[rank] = counters

    def finish(self) -> None:
        super().finish()
        self.changed.notify_all()
        if self.journal:
            self.runs.broker.drop(self.journal)

    def _close_cycle(self, cycle: int) -> None:
        if self.deferred is None:
            super()._close_cycle(cycle)
        else:
            self.deferred.append(partial(self._close_cycle, cycle))

    def _open_journal(self) -> None:
        if self.journal is None and self.subscriptions:
            sizes = {one.id: len(one.ranks) for one in self.subscriptions}
            self.journal = Journal(self.cluster, sizes)
            self.restore_streams(self.journal)
            self.runs.broker.subscribe(self.subscriptions, self.journal)

    def _subscribe(self) -> None:
        self._open_journal()
        if self.journal:
            self.runs.broker.renew(self.subscriptions, self.journal)
            self.journal.replay(self.id, {one.id: one.ranks for one in self.subscriptions})
            self.runs.broker.announce()
