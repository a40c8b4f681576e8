"""Taking one checkpoint of a job, letting it take effect, and deploying the job from one.

The job pauses only while its state is copied to the host. It goes on while that is written. What it
reported, wrote and published before the pause takes effect once the checkpoint is safely on disk. A
job's end is a checkpoint too, so its last effects happen once like all others.

Nothing else holds back a job that publishes to itself faster than the host can pass that on. So if
a checkpoint has much of it, the job stays paused until that has been done.
"""

import logging
from collections.abc import Mapping
from concurrent.futures import wait
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from time import monotonic, time
from typing import Any, Final, NamedTuple

from granules.host.cluster.answers import unpack_value
from granules.host.jobs.planner import Planner
from granules.host.jobs.reports import Reports
from granules.host.recovery.calls import Answer, HeldCalls
from granules.host.recovery.commit import Committer
from granules.host.recovery.format import EMPTY, Contents, is_over
from granules.host.recovery.held import HeldValues
from granules.host.recovery.pause import Interrupted, Pauser
from granules.host.recovery.revival import revived
from granules.host.recovery.store import Store
from granules.host.recovery.updates import UpdatableRun
from granules.model.checkpoint import Checkpoint
from granules.model.errors import CheckpointError, NodeLost, NoSubscriber
from granules.wire.bundle import class_names
from granules.wire.codec import by_value, encode
from granules.wire.protocol import orders
from granules.wire.protocol.plan import GRACE, JobPlan

log = logging.getLogger("granules")

FLOOD: Final = 256 << 10  # bytes of publishes in one checkpoint


class Stored(NamedTuple):
    """A checkpoint that is on disk, and has yet to take effect."""

    content: dict[str, Any]
    answers: list[Answer]
    last: bool


class Recorder:
    """One thread uses it at a time. It holds the folder from when it is made."""

    def __init__(self, planner: Planner, options: Checkpoint, seed: int | None) -> None:
        self.options = options
        self.run = run = planner.new_run(UpdatableRun)
        self.cluster, self.pauser = run.cluster, Pauser(run)
        self.store = Store(options.path)
        self.planner, self.contents = (
            planner,
            Contents(self.store, class_names(run.bundle.classes), seed),
        )
        self.outbox = Reports()  # publishes that a checkpoint has, and the broker has not
        self.notes: list[tuple[str, Any]] = []  # for the observers, once they listen
        self.restarts = self.number = 0  # losses since the job last got further; its checkpoint
        self.rounds = 0  # that all instances had run by that checkpoint
        self.has_recovered = False
        self.flooded = False  # the job is paused until its publishes have been released
        self.releasing = 0.0  # seconds that the last release of them took

    def open(self, content: dict[str, Any], id: str) -> None:
        run, store, names = self.run, self.store, self.contents.names
        taken = store.bookmark("read", id, content["taken"])
        published = store.bookmark("published", id, content["published"])
        self.ended = store.bookmark("ended", id)
        self.effects = store.bookmark("effects", id)
        self.committer = Committer(self.pauser, store, id)
        run.held_calls = HeldCalls(self.cluster, store, id, names)
        run.held_reports = HeldValues(store, names, taken, run.release)
        if self.planner.is_program and not self.options.replay:
            run.held_reports.heard = store.bookmark("heard", id, taken.count)
        run.held_publishes = HeldValues(store, names, published, self.outbox.put)
        run.replay, (run.stopped, run.loops) = (
            self.options.replay or self.planner.is_program,
            content["stopped"],
        )

    def use(self, planner: Planner, contents: Contents) -> None:
        """Those of the graph that is deployed from now on."""
        run = self.run
        self.planner, self.contents = planner, contents
        with self.cluster.lock:
            run.bundle, run.asked, run.feeds, run.to_repeat = (
                planner.bundle,
                planner.asked,
                set(),
                {},
            )
        run.held_calls.names = run.held_reports.names = run.held_publishes.names = contents.names

    def deploy(self, content: dict[str, Any] | None) -> None:
        if content is not None:
            self.check_latest(content)
        plan, ranks = self.planner.plan(self.contents.own["seed"], anywhere=self.has_recovered)
        plan = self.contents.fill_in(plan, content)
        if content is None:
            self.store.write(content := self.contents.build((), **EMPTY))
        self.run.leases = self.run.leases or self.planner.lease(plan, self.store.folder)
        self.load(plan, ranks, content)

    def check_latest(self, content: dict[str, Any]) -> None:
        run = self.run
        if (
            self.effects.count > content["number"] + 1
            or run.held_reports.is_past(content["reports"][1])
            or run.held_publishes.is_past(content["publishes"][1])
        ):
            raise CheckpointError(
                f"the last checkpoint in {self.options.path} is damaged or missing, and going back "
                "to the one before would repeat its effects: put it back, or remove the folder and "
                "the job's outputs to start again"
            )

    def load(self, plan: JobPlan, ranks: list[int], content: dict[str, Any]) -> None:
        """Has the nodes build the job, from a plan that the checkpoint has been filled into."""
        run = self.run
        run.held_reports.restore(*content["reports"])
        run.held_publishes.restore(*content["publishes"])
        self.number = content["number"]
        self.rounds = sum(map(_progress, content["instances"].values()))
        requests = run.held_calls.restore(content["calls"], content["requests"])
        for number, (stage, index, method, arguments, *_) in requests.items():
            run.to_repeat[number] = stage, index, method, encode(arguments, by_value)
        self.planner.deploy(run, plan, ranks, drafts=not is_over(content))

    def unload(self, why: NodeLost) -> None:
        """Ends the present attempt, and leaves the job to go on with another."""
        run = self.run
        with run.changed:
            if run.attached:
                run.give_up_attempt(why)
            run.deferred = None
            # Teardown comes before the next setup, which may need what the task had held.
            run.changed.wait_for(lambda: not run.attached or not run.pending, GRACE * 1.5)
            run.detach()
            run.loss = run.loss or why

    def checkpoint(self) -> None:
        self.releasing = 0.0
        try:
            stored = self.save()
        except OSError as error:
            message = self.unwritten(error)
            log.warning("%s; the job goes on, and its effects wait for the next", message)
            self.note("checkpoint failed", message)
        else:
            self.conclude(stored)
        finally:
            self._go_on()

    def _go_on(self) -> None:
        if self.flooded:
            self.flooded = False
            self.pauser.resume()

    def unwritten(self, error: OSError) -> str:
        return f"a checkpoint could not be written to {self.options.path}: {error.strerror}"

    def save(self, stay_paused: bool = False, drained: Mapping[int, float] | None = None) -> Stored:
        run, last = self.run, False
        reports, publishes = run.held_reports, run.held_publishes
        try:
            self.pauser.pause(drained or {})
            save, self.contents.behind = orders.Save(run.id, self.contents.behind), True
            instances = [one for part in self.pauser.ask(save) for one in part]
            with run.changed:
                if run.loss is not None or run.finished:  # its calls were told that they are undone
                    raise Interrupted
                over = all(record["over"] for _, _, record in instances)
                last, stopped = over or run.suspending, (run.stopped, run.loops)
                run.begin_storing()
                if run.feeds and not last and not stay_paused:
                    self.flooded = stay_paused = publishes.incoming.held > FLOOD
                reports.cut()
                publishes.cut()
                answers, calls = run.held_calls.cut()
                requests = run.held_calls.lacking()
        finally:
            if not last and not stay_paused:
                self.pauser.resume()
        try:
            self._sync_leases(False)
            content = self.contents.build(
                instances,
                stopped=stopped,
                calls=calls,
                requests=requests,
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
            if last and isinstance(error, OSError):
                raise CheckpointError(self.unwritten(error)) from None
            raise
        finally:
            self.store.prune()
            with self.cluster.lock:
                run.stored()
        return Stored(content, answers, last)

    def conclude(self, stored: Stored) -> None:
        """Lets a checkpoint take effect, and ends the job if it is the last."""
        run, (content, answers, last) = self.run, stored
        try:
            self._release(content, bool(answers))
        finally:
            with self.cluster.lock:
                run.held_calls.release(answers)
        with run.changed:
            run.applied = run.begun
            run.changed.notify_all()
        with run.news:
            run.news.notify_all()
        if last:
            self._sync_leases(True)
            if over := is_over(content):
                run.goes_on = revived(content) is not None
                run.settle()
                self.ended.reach(self.number + 1, durable=True)
            with suppress(OSError):
                self.contents.note_advice("")
            with self.cluster.lock:
                self.store.close()
                run.wind_up(over)

    def _release(self, content: dict[str, Any], answered: bool) -> None:
        records = content["instances"].values()
        with self.cluster.lock:
            called = self.run.held_calls.forget(content["calls"]) or answered
        if called or any(record["writes"] for record in records):
            self.effects.reach(self.number + 1, durable=True)
        rounds = sum(map(_progress, records))
        if answered or rounds > self.rounds:
            self.restarts, self.rounds = 0, rounds
        self.run.held_reports.commit()
        self.run.held_publishes.commit()
        self.run.checkpoints, self.run.checkpointed = self.run.checkpoints + 1, time()
        self.note("checkpoint", self.number)
        self.apply()

    def _sync_leases(self, last: bool) -> None:
        for _, lease in self.run.leases:
            lease.sync(last)

    def apply(self) -> None:
        """Gives the last checkpoint's records to their sinks, and its publishes to the broker."""
        with self.cluster.lock:
            self.run.committing = True
        try:
            self.committer.commit(
                self.number, self.contents.mended and self.number == self.contents.found
            )
        finally:
            with self.cluster.lock:
                self.run.stored()
        started = monotonic()
        while self.outbox:
            for topic, run_of in groupby(map(unpack_value, self.outbox.take()), itemgetter(0)):
                self._publish(topic, [entry[1:] for entry in run_of])
        self.releasing = monotonic() - started

    def _publish(self, topic: str, values: list[Any]) -> None:
        run, bookmark = self.run, self.run.held_publishes.bookmark
        try:
            broker = run.runs.broker.broker()
            if publishing := broker.publish_once(topic, values, run.plan.name, bookmark.count):
                while not wait([publishing], 0.1).done:
                    self._go_on()  # the subscriber may be waiting for this job
                    if run.error is not None or run.finished:
                        publishing.cancel()
                        raise Interrupted
                publishing.result()
            if run.subscribes_to(topic):
                self._check_not_failed()
        except NoSubscriber:
            self._go_on()  # a stop may be waiting for that
            self._check_not_failed()
            if not run.stopped and not run.subscribes_to(topic):
                raise NoSubscriber(
                    f"no running task subscribes to {topic!r}: its values wait in "
                    f"{self.options.path}, until the job resumes after one that does"
                ) from None
            message = "%d values for %r were dropped: its subscribers ended before their checkpoint"
            log.warning(message, len(values), topic)
        bookmark.advance(len(values))

    def _check_not_failed(self) -> None:
        """A failure ends the job's subscriptions, so the values must wait until it resumes."""
        with self.cluster.lock:
            if self.run.error is not None:
                raise Interrupted

    def damaged(self, message: str) -> None:
        log.warning("%s", message)
        self.notes.append(("checkpoint damaged", message))

    def note(self, kind: str, detail: Any) -> None:
        self.notes.append((kind, detail))
        with self.cluster.lock:
            self.tell_notes()

    def tell_notes(self) -> None:
        while self.notes:
            self.run.audience.tell(*self.notes.pop(0))


def _progress(record: dict[str, Any]) -> int:
    """An instance's rounds, and its calls of `ctx.checkpoint`."""
    return int(record.get("round", 0) + record.get("calls", 0))
