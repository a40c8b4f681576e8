"""A job whose graph can be changed, as the pump and the application see it.

While one graph makes way for another, calls and stops are postponed, and wakes wait.
"""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

import attrs

from granules.host.jobs.planner import Planner
from granules.host.jobs.run import Again, Keep
from granules.host.recovery.attempt import CheckpointedRun
from granules.host.recovery.identity.fingerprint import Fingerprint
from granules.model.errors import GranulesError, NodeLost
from granules.wire.protocol.failure import Failure
from granules.wire.protocol.plan import JobPlan
from granules.wire.saved import freeze, load


@attrs.define(eq=False)
class Update:
    """A wish for another graph. `adopt` gives it to the `Job`, with the cluster's lock held."""

    planner: Planner
    fingerprint: Fingerprint
    drop: Sequence[str]
    adopt: Callable[[], None]
    storing: bool = False  # the new graph's checkpoint is being written
    done: bool = False  # the folder has the new graph
    over: bool = False  # the job runs again, under one graph or the other
    error: BaseException | None = None


class UpdatableRun(CheckpointedRun):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.updates: deque[Update] = deque()
        self.on_trial = False  # whether the attempt is of an upgrade that may yet be refused
        self.rejection: Failure | None = None  # why it is
        self.unanswered: dict[Future[Any], Callable[[], None]] = {}  # calls, and how to repeat them
        self.postponed: list[Callable[[], None]] | None = None  # while an update changes the graph

    def update(self, update: Update, limit: float, overdue: Callable[[], TimeoutError]) -> None:
        """Waits for it, without the lock. An interrupt gives it up, as the time limit does."""
        late = TimeoutError("the update was given up")
        try:
            self.cluster.do(partial(self._request, update))
            with self.news:
                over = self.news.wait_for(lambda: update.over, limit)
            if not over:
                late = overdue()  # first, as giving up ends what it would name
        finally:
            withdrawn = self.cluster.do(partial(self._withdraw, update, late))
        with self.news:
            self.news.wait_for(lambda: withdrawn or update.over)
        if update.error is not None:
            raise update.error

    def _request(self, update: Update) -> None:
        if self.error is not None or self.finished or self.wound_up:
            raise self.refusal("the job has ended, so it cannot be updated")
        self.updates.append(update)
        self.changed.notify_all()

    def _withdraw(self, update: Update, error: BaseException) -> bool:
        """Says whether that came in time."""
        if update.done or update.over or update.storing:
            return False
        update.error = error
        if self.on_trial and self.updates and update is self.updates[0]:
            self.give_up_attempt(NodeLost("the update was given up"))
        return True

    def begin_storing(self) -> None:
        if self.on_trial and self.updates:
            self.updates[0].storing = True
        self.on_trial = False
        super().begin_storing()

    def postpone(self, update: Update) -> None:
        """The old graph is about to go. Calls that it has not served, and later ones, wait."""
        if update.error is not None:
            raise update.error
        stops = [act for act in self.deferred or () if getattr(act, "func", None) == self.stop]
        self.postponed = [*(self.postponed or ()), *self.unanswered.values()]
        self.unanswered = {}
        for stop in stops:
            stop()

    def end_update(self) -> None:
        """It is called without the lock."""
        while True:
            with self.changed:
                if not self.postponed:
                    self.postponed = None
                    self.changed.notify_all()
                    update = self.updates.popleft()
                    break
                acts, self.postponed = self.postponed, []
            for act in acts:
                with suppress(GranulesError):  # the runtime has closed
                    act()
        with self.news:
            update.over = True
            self.news.notify_all()

    def end_updates(self) -> None:
        """The job has ended. It is called without the lock."""
        while self.updates:
            if not (update := self.updates[0]).done:
                update.error = self.refusal("the job ended before the update")
            self.end_update()

    def await_update(self) -> None:
        if self.postponed is not None:
            self.cluster.check_may_wait()
            self.changed.wait_for(lambda: self.postponed is None)

    def keeper(self, call: tuple[Any, ...], again: Again) -> Keep:
        request = freeze(call)

        def keep(answer: Future[Any], overdue: bool) -> Future[Any]:
            future = self.cluster.future()
            repeat = partial(self._call_again, request, again, future)
            if self.postponed is None or overdue:
                self.check_callable()
                self.unanswered[answer] = repeat
                answer.add_done_callback(partial(self._answered, self.plan, request, future))
            else:
                self.postponed.append(repeat)
            return future

        return keep

    def is_postponed(self, answer: Future[Any]) -> bool:
        return answer not in self.unanswered

    def _call_again(self, request: bytes, again: Again, future: Future[Any]) -> None:
        def pass_on(inner: Future[Any]) -> None:
            error = inner.exception()
            future.set_exception(error) if error else future.set_result(inner.result())

        try:
            again(load((request, ()), self.held_calls.names)[3]).add_done_callback(pass_on)
        except Exception as error:
            future.set_exception(error)

    def _answered(
        self, plan: JobPlan, request: bytes, future: Future[Any], answer: Future[Any]
    ) -> None:
        with self.cluster.lock:
            if self.unanswered.pop(answer, None) is None:  # an update will make it again
                return
        self.hold(plan, request, future, answer)

    def stop(self, loops: bool = False) -> None:
        if self.postponed is None:
            super().stop(loops)
        else:
            self.postponed.append(partial(self.cluster.do, partial(super().stop, loops)))

    def on_failed(self, rank: int, failure: Failure) -> None:
        if self.loss is None and self.on_trial:
            self.rejection = failure
            self.give_up_attempt(NodeLost("the upgrade has failed"))
        else:
            super().on_failed(rank, failure)
