"""A job with checkpoints, as the pump sees it. Its supervisor does all that takes time."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from time import monotonic
from typing import Any, Final

from granules.host.jobs.run import Run
from granules.host.recovery.calls import Answer, HeldCalls
from granules.host.recovery.held import HeldValues
from granules.model.errors import GranulesError, NodeLost
from granules.plugin.topics import matcher
from granules.wire.codec import ENVELOPE, Encoded, encode, is_tagged
from granules.wire.protocol import frames
from granules.wire.protocol.failure import Failure, text_of
from granules.wire.protocol.plan import BACKLOG, GRACE, JobPlan
from granules.wire.saved import freeze

CROWDED: Final = BACKLOG // 4
UNSAVED: Final = "the job ended before a checkpoint had the call, so its effects are undone"


class CheckpointedRun(Run):
    """Each recovery is a new attempt, with a new plan, under the same `Job`."""

    held_reports: HeldValues
    held_publishes: HeldValues
    held_calls: HeldCalls

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.changed = threading.Condition(self.cluster.lock)
        self.loss: NodeLost | None = None  # of the present attempt
        self.deferred: list[Callable[[], None]] | None = None  # while a checkpoint is taken
        self.suspending = self.loops = self.replay = self.wound_up = False
        self.begun = self.applied = self.wanted = 0  # checkpoints, as this host counts them
        self.publishing = 0  # the one that a stop waits for, as it releases what was published
        self.storing = self.finish_due = False  # a checkpoint is being written; the end waits
        self.committing = self.given_up = False  # sinks are writing; the end waits no longer
        self.given = self.taken = 0  # reports, to and by the application
        self.unheld: deque[int] = deque()  # the places among those of the ones sent with `now`
        self.note: Callable[[str], None] | None = None  # stores what its error says
        self.slow = False  # whether long rounds put checkpoints off
        self.to_repeat: dict[int, tuple[int, int | None, str | None, Encoded]] = {}  # at the start

    def attach(self, plan: JobPlan, ranks: Sequence[int]) -> None:
        super().attach(plan, ranks)
        self.loss = None

    def start(self) -> None:
        if self.running or self.finished:  # an upgrade has started it
            return
        if self.error is None and self.loss is None:
            self._repeat()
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

    def begin_storing(self) -> None:
        self.begun, self.storing = self.begun + 1, True

    def wake(self, stage: int, index: int | None) -> None:
        if self.error is None and not self.finished and not self.wound_up:
            self._wake(self.held_calls.log(freeze((stage, index, None, ()))), stage, index)
            if not self.slow:
                self.hurry()

    def set_slow(self, slow: bool) -> None:
        self.slow = slow
        if slow:
            self.held_calls.release_by_log()

    def hold(self, plan: JobPlan, request: bytes, future: Future[Any], answer: Future[Any]) -> None:
        """The pump calls it without the lock, before it hands on any later answer of that node."""
        if error := answer.exception():
            future.set_exception(error)
            return
        with self.cluster.lock:
            self.held_calls.waiting.append(Answer(request, future, answer.result()))
            if self.loss is not None or plan is not self.plan:
                self.held_calls.refuse(self.loss or NodeLost("a node was lost during the call"))
            elif self.error is not None or self.finished:
                self.held_calls.refuse(GranulesError(UNSAVED))
            elif self.slow:
                self.held_calls.release_by_log()
            else:
                self.hurry()

    def _wake(self, number: int, stage: int, index: int | None) -> None:
        """A checkpoint that has begun might or might not have it, so it waits for that."""
        self.held_calls.unserved.add(number)
        if self.loss is not None or not self.running:
            self.to_repeat[number] = stage, index, None, encode(())
        elif self.deferred is not None:
            self.deferred.append(partial(self._wake, number, stage, index))
        else:
            self.held_calls.unserved.discard(number)
            super().wake(stage, index)

    def _repeat(self) -> None:
        """Sends the logged calls and wakes. Nobody waits for their answers."""
        cluster, unserved = self.cluster, self.held_calls.unserved
        requests, self.to_repeat = self.to_repeat, {}
        for number, (stage, index, method, (encoded, _, buffers)) in sorted(requests.items()):
            if method is None:
                unserved.discard(number)
                super().wake(stage, index)
                continue

            def served(ticket: int, number: int = number) -> None:
                self.calls.pop(ticket, None)
                unserved.discard(number)

            rank = self.plan.stages[stage].ranks[index or 0]
            ticket, _ = cluster.question(rank, served)
            self.calls[ticket] = None
            frame = frames.CALL, ticket, self.id, stage, index, method, encoded
            cluster.send(rank, frame, buffers)

    def release(self, values: list[Any], size: int, held: bool = True) -> None:
        with self.news:
            self.unheld += [] if held else [self.given]
            self.given += len(values)
            super().release(values, size)

    def took(self, count: int) -> None:
        self.taken += count
        while self.unheld and self.unheld[0] < self.taken:  # no checkpoint counts those
            self.unheld.popleft()
            count -= 1
        self.held_reports.took(count, keep=self.replay)

    def took_all(self) -> None:
        self.held_reports.store.close_bookmarks()

    def receive(self, published: bool, values: list[Any], size: int) -> None:
        if is_tagged(values[-1], ENVELOPE):
            self.release([values.pop()[1]], size, held=False)
        if values:
            (self.held_publishes if published else self.held_reports).incoming.put(values, size)
        if published and self.feeds:
            self.hurry()

    def subscribes_to(self, topic: str) -> bool:
        claims = (data.listing.topic for stage in self.plan.stages for data in stage.inputs)
        return any(claim and matcher(claim[0]).fullmatch(topic) for claim in claims)

    def hurry(self) -> int:
        """Asks for a checkpoint soon. All up to now is in effect once that is `applied`."""
        if self.wanted <= self.begun:
            self.wanted = self.begun + 1
            self.changed.notify_all()
        return self.wanted

    def on_hurry(self, rank: int) -> None:
        self.hurry()

    def is_hurried(self) -> bool:
        backlog = sum(lease.backlog for _, lease in self.leases)
        return self.wanted > self.applied or backlog > CROWDED

    def hurry_publishes(self) -> None:
        if self.held_publishes.is_behind():
            self.publishing = self.hurry()

    def has_published(self) -> bool:
        held = self.held_publishes
        return self.applied >= self.publishing and held.bookmark.count >= held.restored

    def release_publishes(self) -> None:
        if self.held_publishes.is_behind():
            self.cluster.check_may_wait()
            wanted = self.hurry()
            self.changed.wait_for(lambda: self.applied >= wanted or self.error or self.finished)

    def fail(self, error: GranulesError | Failure) -> None:
        super().fail(error)
        self._note_error()
        self.changed.notify_all()
        if not self.pending or not self.attached:
            self.finish()

    def note_error_with(self, note: Callable[[str], None]) -> None:
        """It is called once, and before the end, since whoever sees that may remove the folder."""
        self.note = note
        self._note_error()

    def _note_error(self) -> None:
        if (error := self.error) is not None and self.note is not None and not self.wound_up:
            note, self.note = self.note, None
            note(str(error) if isinstance(error, Exception) else text_of(error))

    def wind_up(self, over: bool) -> None:
        """The last checkpoint has been taken: ends the tasks that are left."""
        self.suspended, self.wound_up = not over, True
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
            self.held_calls.refuse(error)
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

    def stored(self) -> None:
        """A checkpoint, or its records, are no longer being written."""
        self.storing = self.committing = False
        if self.finish_due:
            self.finish()

    def _give_up(self) -> None:
        self.given_up = True
        super()._give_up()

    def finish(self) -> None:
        # Whoever sees the end may remove the folder and the outputs.
        if self.storing or (self.committing and not self.given_up):
            self.finish_due = True
            return
        super().finish()
        self.held_calls.refuse(GranulesError(UNSAVED))
        self.changed.notify_all()

    def close_cycle(self, cycle: int) -> None:
        if self.deferred is None:
            super().close_cycle(cycle)
        else:
            self.deferred.append(partial(self.close_cycle, cycle))
