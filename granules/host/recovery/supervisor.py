"""The thread that takes a job's checkpoints, and sends it back to the last when a node is lost.

The job pauses only while its state is copied to the host. It goes on while that is written. What it
reported, wrote and published before the pause takes effect once the checkpoint is safely on disk. A
job's end is a checkpoint too, so its last effects happen once like all others.
"""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from time import monotonic
from typing import Any

from granules.host.cluster.answers import unpack_value
from granules.host.jobs.planner import Planner
from granules.host.jobs.reports import Reports
from granules.host.recovery.attempt import CheckpointedRun
from granules.host.recovery.calls import HeldCalls
from granules.host.recovery.commit import Committer
from granules.host.recovery.fingerprint import Fingerprint
from granules.host.recovery.format import EMPTY, Contents, Records, modes
from granules.host.recovery.held import HeldValues
from granules.host.recovery.pause import Interrupted, Pauser
from granules.host.recovery.revival import revived
from granules.host.recovery.store import Bookmark, Store
from granules.model.checkpoint import Checkpoint
from granules.model.errors import (
    Cancelled,
    CheckpointError,
    GranulesError,
    NodeLost,
    NoSubscriber,
    TaskError,
)
from granules.wire.bundle import class_names
from granules.wire.codec import by_value, encode
from granules.wire.protocol import orders
from granules.wire.protocol.failure import revive
from granules.wire.protocol.plan import GRACE
from granules.wire.threads import start_afresh

log = logging.getLogger("granules")


class Supervisor:
    """Once it is made, the job is deployed: anew, or from the folder's last checkpoint."""

    def __init__(
        self, planner: Planner, options: Checkpoint, fingerprint: Fingerprint, seed: int | None
    ) -> None:
        self.planner, self.options = planner, options
        self.run = run = planner.new_run(CheckpointedRun)
        self.cluster, self.pauser = run.cluster, Pauser(run)
        self.store = Store(options.path)
        self.contents = Contents(self.store, class_names(run.bundle.classes), seed)
        self.outbox = Reports()  # publishes that a checkpoint has, and the broker has not
        self.notes: list[tuple[str, Any]] = []  # for the observers, once they listen
        self.restarts = self.number = 0  # losses since the job last got further; its checkpoint
        self.rounds = 0  # that all instances had run by that checkpoint
        self.has_recovered = self.reviving = False
        planner.digests = True
        planner.keep_tasks()
        self.thread = threading.Thread(target=self._watch, name="granules-checkpoints", daemon=True)
        try:
            content = self.contents.latest(self._damaged)
            content = self._adopt(content, fingerprint)
            if content and (why := planner.remember(modes(content))):
                self.contents.refuse(why)
            try:
                self._deploy(content)
            except NodeLost:  # it may have died while it was idle
                self._deploy(self._latest())
            self.notes += [("resumed", self.number)] * bool(content and content["instances"])
        except BaseException as error:
            with self.cluster.lock:
                run.release_leases()
            self.store.close()
            if isinstance(error, OSError):
                raise CheckpointError(f"{options.path} cannot hold checkpoints: {error}") from None
            raise

    def start(self) -> None:
        """It is called with the cluster's lock held, once the job has started."""
        self._tell_notes()
        start_afresh(self.thread)

    def _adopt(
        self, content: dict[str, Any] | None, fingerprint: Fingerprint
    ) -> dict[str, Any] | None:
        id = (content or self.contents.own)["id"]
        self.ended = Bookmark(self.store.folder / "ended", id, 0)
        if content is not None:
            self.contents.found = content["number"]
            # Once its drafts may have been committed, only the job's end can say that they have.
            unsure = content["replaced"] and _is_over(content) and not self.ended.count
            self.reviving = content["stopped"][0] and not unsure
            content = self._revive(content)
            if content["stopped"][0]:
                log.warning("the job in %s was stopped, and stays so", self.options.path)
        finished = bool(content and _is_over(content) and self.ended.count)
        self.contents.adopt(content, fingerprint, finished)
        self._open(content or EMPTY)
        return content

    def _latest(self) -> dict[str, Any] | None:
        content = self.contents.latest(self._damaged)
        return content and self._revive(content)

    def _revive(self, content: dict[str, Any]) -> dict[str, Any]:
        if not self.reviving or content["number"] > self.contents.found:
            return content
        if (going := revived(content, self.planner.stages, self.planner.edges)) is None:
            return content
        return going | {"replaced": []} if _is_over(content) else going  # it adds to what it made

    def _open(self, content: dict[str, Any]) -> None:
        run, store, names, id = self.run, self.store, self.contents.names, self.contents.own["id"]
        taken = Bookmark(store.folder / "read", id, content["taken"])
        published = Bookmark(store.folder / "published", id, content["published"])
        self.effects = Bookmark(store.folder / "effects", id, 0)
        self.committer = Committer(self.pauser, store, id)
        run.held_calls = HeldCalls(self.cluster, store, id, names)
        run.held_reports = HeldValues(store, names, taken, run.release)
        if self.planner.is_program and not self.options.replay:
            run.held_reports.heard = Bookmark(store.folder / "heard", id, taken.count)
        run.held_publishes = HeldValues(store, names, published, self.outbox.put)
        run.replay, (run.stopped, run.loops) = (
            self.options.replay or self.planner.is_program,
            content["stopped"],
        )

    def _deploy(self, content: dict[str, Any] | None) -> None:
        run = self.run
        if content is not None and (
            self.effects.count > content["number"] + 1
            or run.held_reports.is_past(content["reports"][1])
            or run.held_publishes.is_past(content["publishes"][1])
        ):
            raise CheckpointError(
                f"the last checkpoint in {self.options.path} is damaged or missing, and going back "
                "to the one before would repeat its effects: put it back, or remove the folder and "
                "the job's outputs to start again"
            )
        plan, ranks = self.planner.plan(self.contents.own["seed"], anywhere=self.has_recovered)
        plan = self.contents.fill_in(plan, content)
        if content is None:
            self.store.write(content := self.contents.build((), **EMPTY))
        self.run.held_reports.restore(*content["reports"])
        self.run.held_publishes.restore(*content["publishes"])
        self.number = content["number"]
        self.rounds = sum(map(_progress, content["instances"].values()))
        for number, (stage, index, method, arguments) in run.held_calls.restore(
            content["calls"]
        ).items():
            run.to_repeat[number] = stage, index, method, encode(arguments, by_value)
        self.planner.deploy(self.run, plan, ranks, self.store.folder, drafts=not _is_over(content))

    def _watch(self) -> None:
        run = self.run
        try:
            self._try(self._apply)
            rested, due = monotonic(), monotonic() + self.options.every
            while run.error is None and not run.finished and not run.suspended:
                with run.changed:
                    while not self._is_called():
                        if (left := (rested if run.is_hurried() else due) - monotonic()) <= 0:
                            break
                        run.changed.wait(min(left, 1))
                if run.error is None and not run.finished:
                    started, recovering = monotonic(), run.loss is not None
                    self._try(self._recover if recovering else self._checkpoint)
                    started = monotonic() if recovering else started  # which earns it no rest
                    # However short the period, the job gets as much time as its checkpoints take.
                    rested = 2 * monotonic() - started
                    due = max(started + self.options.every, rested)
            if run.error is not None:
                with suppress(OSError):
                    self.contents.note_advice(
                        str(run.error if isinstance(run.error, Exception) else revive(run.error))
                    )
        finally:
            self.store.close()

    def _is_called(self) -> bool:
        run = self.run
        ended = run.error is not None or run.finished or not run.pending
        return ended or run.loss is not None or run.suspending

    def _try(self, step: Callable[[], None]) -> None:
        try:
            step()
        except Interrupted:
            pass
        except NodeLost as error:
            with self.cluster.lock:
                self.run.give_up_attempt(error)
        except Exception as error:
            cause = error.__cause__ if isinstance(error, TaskError) else error
            if self.cluster.closed:
                cause = Cancelled("the Runtime was closed while the job ran")
            elif not isinstance(cause, GranulesError):
                cause = CheckpointError(f"a checkpoint failed: {error}")
                cause.__cause__ = error
            with self.cluster.lock:
                self.run.fail(cause)

    def _checkpoint(self) -> None:
        run, last = self.run, False
        reports, publishes = run.held_reports, run.held_publishes
        try:
            self.pauser.pause()
            save, self.contents.behind = orders.Save(run.id, self.contents.behind), True
            instances = [one for part in self.pauser.ask(save) for one in part]
            with run.changed:
                if run.loss is not None or run.finished:  # its calls were told that they are undone
                    raise Interrupted
                over = all(record["over"] for _, _, record in instances)
                last, stopped = over or run.suspending, (run.stopped, run.loops)
                run.begun, run.storing = run.begun + 1, True
                reports.cut()
                publishes.cut()
                answers, calls = run.held_calls.cut()
        finally:
            if not last:
                self.pauser.resume()
        try:
            self._sync_leases(False)
            content = self.contents.build(
                instances,
                stopped=stopped,
                calls=calls,
                taken=reports.bookmark.count,
                reports=reports.write(),
                published=publishes.bookmark.count,
                publishes=publishes.write(),
            )
            self.number = self.store.write(content)
            self.contents.follow(content)
        except Exception as error:
            with self.cluster.lock:
                run.held_calls.waiting[:0] = answers
                run.held_calls.release_by_log()
            if not isinstance(error, OSError):
                raise
            message = f"a checkpoint could not be written to {self.options.path}: {error.strerror}"
            if last:
                raise CheckpointError(message) from None
            log.warning("%s; the job goes on, and its effects wait for the next", message)
            self._note("checkpoint failed", message)
            return
        finally:
            self.store.prune()
            with self.cluster.lock:
                run.stored()
        try:
            self._release(instances, calls, bool(answers))
        finally:
            with self.cluster.lock:
                run.held_calls.release(answers)
        with run.changed:
            run.applied = run.begun
            run.changed.notify_all()
        if last:
            self._sync_leases(True)
            if over:
                run.settle(revived(content, self.planner.stages, self.planner.edges) is not None)
                self.ended.reach(self.number + 1, durable=True)
            with suppress(OSError):
                self.contents.note_advice("")
            with self.cluster.lock:
                self.store.close()
                run.wind_up(over)

    def _release(self, instances: Records, calls: tuple[int, list[int]], answered: bool) -> None:
        """Lets a checkpoint that has been stored take effect."""
        with self.cluster.lock:
            called = self.run.held_calls.forget(calls) or answered
        if called or any(record["writes"] for _, _, record in instances):
            self.effects.reach(self.number + 1, durable=True)
        rounds = sum(_progress(record) for _, _, record in instances)
        if answered or rounds > self.rounds:
            self.restarts, self.rounds = 0, rounds
        self.run.held_reports.commit()
        self.run.held_publishes.commit()
        self._note("checkpoint", self.number)
        self._apply()

    def _sync_leases(self, last: bool) -> None:
        for _, lease in self.run.leases:
            lease.sync(last)

    def _apply(self) -> None:
        """Gives the last checkpoint's records to their sinks, and its publishes to the broker."""
        self.committer.commit(
            self.number, self.contents.mended and self.number == self.contents.found
        )
        while self.outbox:
            for topic, run_of in groupby(map(unpack_value, self.outbox.take()), itemgetter(0)):
                self._publish(topic, [entry[1:] for entry in run_of])

    def _publish(self, topic: str, values: list[Any]) -> None:
        run, bookmark = self.run, self.run.held_publishes.bookmark
        try:
            broker = run.runs.broker.broker()
            if publishing := broker.publish_once(topic, values, run.plan.name, bookmark.count):
                while not wait([publishing], 0.1).done:
                    if run.error is not None or run.finished:
                        publishing.cancel()
                        raise Interrupted
                publishing.result()
        except NoSubscriber:
            if not run.stopped and not run.subscribes_to(topic):
                raise NoSubscriber(
                    f"no running task subscribes to {topic!r}: its values wait in "
                    f"{self.options.path}, until the job resumes after one that does"
                ) from None
            message = "%d values for %r were dropped: its subscribers ended before their checkpoint"
            log.warning(message, len(values), topic)
        bookmark.advance(len(values))

    def _recover(self) -> None:
        run = self.run
        with run.changed:
            loss = run.loss
            if self.restarts >= self.options.restarts:
                run.fail(NodeLost(f"{loss}, and the job has used its {self.restarts} restarts"))
                return
            self.restarts, self.has_recovered = self.restarts + 1, True
            run.deferred = None
            # Teardown comes before the next setup, which may need what the task had held.
            run.changed.wait_for(lambda: not run.pending or not run.attached, GRACE * 1.5)
            run.detach()
            run.loss = run.loss or loss
        log.warning("%s, so the job goes back to its last checkpoint", loss)
        if (content := self._latest()) is None:
            raise CheckpointError(f"the last checkpoint in {self.options.path} has been lost")
        self._deploy(content)
        with self.cluster.lock:
            run.start()
            if run.error is not None:
                run.detach()
        self._note("recovered", self.number)
        self._apply()

    def _damaged(self, message: str) -> None:
        log.warning("%s", message)
        self.notes.append(("checkpoint damaged", message))

    def _note(self, kind: str, detail: Any) -> None:
        self.notes.append((kind, detail))
        with self.cluster.lock:
            self._tell_notes()

    def _tell_notes(self) -> None:
        while self.notes:
            self.run.audience.tell(*self.notes.pop(0))


def _progress(record: dict[str, Any]) -> int:
    """An instance's rounds, and its calls of `ctx.checkpoint`."""
    return int(record.get("round", 0) + record.get("calls", 0))


def _is_over(content: dict[str, Any]) -> bool:
    records = content["instances"].values()
    return bool(records) and all(record["over"] for record in records)
