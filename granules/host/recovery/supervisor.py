"""The thread that takes a job's checkpoints, and sends it back to the last when a node is lost.

The job pauses only while its state is copied to the host. It goes on while that is written. What it
reported and wrote before the pause takes effect once the checkpoint is safely on disk. A job's end
is a checkpoint too, so its last effects happen once like all others.
"""

from __future__ import annotations

import logging
import threading
from time import monotonic
from typing import Any

from granules.host.jobs.planner import Planner
from granules.host.recovery.attempt import DurableRun
from granules.host.recovery.format import Contents
from granules.host.recovery.pause import Interrupted, Pauser
from granules.host.recovery.reports import Ledger
from granules.host.recovery.store import Bookmark, Store
from granules.model.checkpoint import Checkpoint
from granules.model.errors import Cancelled, CheckpointError, GranulesError, NodeLost, TaskError
from granules.wire.plan import BACKLOG, GRACE
from granules.wire.threads import start_afresh

log = logging.getLogger("granules")


class Supervisor:
    """Once it is made, the job is deployed: anew, or from the folder's last checkpoint."""

    def __init__(
        self, planner: Planner, options: Checkpoint, facts: dict[str, str], seed: int | None
    ) -> None:
        self.planner, self.options = planner, options
        self.run = run = planner.new_run(DurableRun)
        self.cluster, self.pauser = run.cluster, Pauser(run)
        self.store = Store(options.path)
        self.notes: list[tuple[str, Any]] = []  # for the observers, once they listen
        self.restarts = self.number = 0
        self.thread = threading.Thread(target=self._watch, name="granules-checkpoints", daemon=True)
        try:
            content = self.store.latest(self._damaged)
            self.contents = Contents(run, self.store, facts, seed, content, planner.position)
            planner.position = self.contents.own["position"]
            if content is None:
                content = self.contents.first()
            run.bookmark = Bookmark(options.path, content["id"], content["taken"])
            run.replay = options.replay
            self.ledger = Ledger(run, self.store)
            run.stopped, run.loops = content["stopped"]
            self.contents.load_streams(content)
            run.restore_streams = lambda journal: self.contents.restore_streams(content, journal)
            try:
                self._deploy(content)
            except NodeLost:  # it may have died while it was idle
                self._deploy(content)
            self.notes += [("resumed", self.number)] * bool(content["instances"])
        except BaseException as error:
            self.store.close()
            if isinstance(error, OSError):
                raise CheckpointError(f"{options.path} cannot hold checkpoints: {error}") from None
            raise

    def start(self) -> None:
        """It is called with the cluster's lock held, once the job has started."""
        self._tell_notes()
        start_afresh(self.thread)

    def _deploy(self, content: dict[str, Any]) -> None:
        plan, ranks = self.planner.plan(content["seed"], anywhere=self.restarts > 0)
        plan = self.contents.fill_in(plan, content)
        self.ledger.restore(*content["reports"])
        self.number = content["number"]
        self.planner.deploy(self.run, plan, ranks)

    def _watch(self) -> None:
        run = self.run
        try:
            self._try(self._apply)
            due = monotonic() + self.options.every
            while run.error is None and not run.finished and not run.suspended:
                with run.changed:
                    while not self._is_called() and (left := due - monotonic()) > 0:
                        run.changed.wait(min(left, 1))
                if run.error is None and not run.finished:
                    started = monotonic()
                    self._try(self._recover if run.loss else self._checkpoint)
                    # However short the period, the job gets as much time as its checkpoints take.
                    due = max(started + self.options.every, 2 * monotonic() - started)
        finally:
            self.store.close()

    def _is_called(self) -> bool:
        run = self.run
        crowded = run.journal is not None and run.journal.size > BACKLOG // 4
        ended = run.error is not None or run.finished or not run.pending
        return ended or run.loss is not None or run.suspending or crowded

    def _try(self, step: Any) -> None:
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
        try:
            self.pauser.pause()
            instances = [record for records in self.pauser.ask("save") for record in records]
            with run.changed:
                over = all(record["over"] for _, _, record in instances)
                last, stopped = over or run.suspending, (run.stopped, run.loops)
                self.ledger.cut()
                lines = self.contents.cut_streams(instances, last)
        finally:
            if not last:
                self.pauser.resume()
        try:
            content = self.contents.build(instances, lines, stopped, self.ledger.write())
            self.number = self.store.write(content)
        except OSError as error:
            message = f"a checkpoint could not be written to {self.options.path}: {error.strerror}"
            if last:
                raise CheckpointError(message) from None
            log.warning("%s; the job goes on, and its effects wait for the next", message)
            self._note("checkpoint failed", message)
            return
        finally:
            self.store.prune()
        self.ledger.commit()
        with self.cluster.lock:
            if run.journal:
                run.journal.commit(lines)
        self._note("checkpoint", self.number)
        self._apply()
        if last:
            self.store.close()
            with self.cluster.lock:
                run.wind_up(over)

    def _apply(self) -> None:
        if any(stage.datasets for stage in self.run.plan.stages):
            self.pauser.ask("commit")

    def _recover(self) -> None:
        run = self.run
        with run.changed:
            loss = run.loss
            if self.restarts >= self.options.restarts:
                run.fail(NodeLost(f"{loss}, and the job has used its {self.restarts} restarts"))
                return
            self.restarts += 1
            run.deferred = None
            # Teardown comes before the next setup, which may need what the task had held.
            run.changed.wait_for(lambda: not run.pending or not run.attached, GRACE * 1.5)
            run.detach()
            run.loss = run.loss or loss
        log.warning("%s, so the job goes back to its last checkpoint", loss)
        committed, content = self.number, self.store.latest(self._damaged)
        if content is None or (run.journal and content["number"] != committed):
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
