"""The thread that takes a job's checkpoints, sends it back to the last, and updates it."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic, sleep
from typing import Any, Final

from granules.host.jobs.planner import Planner
from granules.host.recovery.format import EMPTY, is_over
from granules.host.recovery.identity.fingerprint import Fingerprint
from granules.host.recovery.pause import Interrupted
from granules.host.recovery.recorder import Recorder
from granules.host.recovery.revival import revived
from granules.host.recovery.updates import Update
from granules.host.recovery.upgrade.changes import Changes
from granules.host.recovery.upgrade.trial import Trial, stages_to_drain
from granules.model.checkpoint import Checkpoint
from granules.model.errors import Cancelled, CheckpointError, GranulesError, NodeLost, TaskError
from granules.wire.threads import start_afresh

TRIES: Final = 20  # of an update, to find a moment at which no stream value has been put back

log = logging.getLogger("granules")


class Supervisor(Recorder):
    """Once it is made, the job is deployed: anew, or from the folder's last checkpoint."""

    def __init__(
        self, planner: Planner, options: Checkpoint, fingerprint: Fingerprint, seed: int | None
    ) -> None:
        super().__init__(planner, options, seed)
        self.reviving = False
        self.first: Callable[[], None] = self.apply  # the thread's first step
        planner.keep_tasks()
        self.thread = threading.Thread(target=self._watch, name="granules-checkpoints", daemon=True)
        try:
            content = self._resume(fingerprint)
            if content and content["instances"]:
                self.notes.append(("resumed", content["number"]))
        except BaseException as error:
            with self.cluster.lock:
                self.run.release_leases()
            self.store.close()
            if isinstance(error, OSError):
                raise CheckpointError(f"{options.path} cannot hold checkpoints: {error}") from None
            raise

    def start(self) -> None:
        """It is called with the cluster's lock held, once the job has started."""
        self.tell_notes()
        self.run.note_error_with(self._note_advice)
        start_afresh(self.thread)

    def _note_advice(self, error: str) -> None:
        with suppress(OSError, CheckpointError):  # which must not hide the job's own error
            self.contents.note_advice(error)

    def _resume(self, fingerprint: Fingerprint) -> dict[str, Any] | None:
        contents, options = self.contents, self.options
        content = contents.latest(self.damaged)
        self.open(content or EMPTY, (content or contents.own)["id"])
        contents.dropped = list(
            options.drop if options.upgrade or not content else content["dropped"]
        )
        if content is not None:
            contents.found = content["number"]
            # Once its drafts may have been committed, only the job's end can say that they have.
            unsure = content["replaced"] and is_over(content) and not self.ended.count
            self.reviving = content["stopped"][0] and not unsure
            content = self._revive(content)
            self.run.stopped, self.run.loops = content["stopped"]
            if content["stopped"][0]:
                log.warning("the job in %s was stopped, and stays so", options.path)
        finished = bool(content and is_over(content) and self.ended.count)
        if content is not None and options.upgrade and not is_over(content):
            changes = Changes(content, contents, self.planner, fingerprint)
            changes.allow(options.drop, content["dropped"])
            if changes.is_needed():
                self._upgrade(changes)
                return content
        contents.adopt(content, fingerprint, self.planner, finished)
        try:
            self.deploy(content)
        except NodeLost:  # it may have died while it was idle
            self.deploy(self._latest())
        return content

    def _upgrade(self, changes: Changes) -> None:
        self.check_latest(dict(changes.saved))
        try:
            stored = Trial(self, changes).run()
        except NodeLost:
            stored = Trial(self, changes).run()
        self.reviving, self.first = False, partial(self.conclude, stored)

    def _latest(self) -> dict[str, Any] | None:
        content = self.contents.latest(self.damaged)
        return content and self._revive(content)

    def _revive(self, content: dict[str, Any]) -> dict[str, Any]:
        if not self.reviving or content["number"] > self.contents.found:
            return content
        if (going := revived(content)) is None:
            return content
        return going | {"replaced": []} if is_over(content) else going  # it adds to what it made

    def _watch(self) -> None:
        run = self.run
        try:
            self._try(self.first)
            rested, due = monotonic(), monotonic() + self.options.every
            while run.error is None and not run.finished and not run.suspended:
                with run.changed:
                    while not self._is_called():
                        if (left := (rested if run.is_hurried() else due) - monotonic()) <= 0:
                            break
                        run.changed.wait(min(left, 1))
                if run.error is None and not run.finished:
                    started, step = monotonic(), self._next_step()
                    self._try(step)
                    # A recovery or an update earns the job no rest, as its output is overdue.
                    started = started if step == self.checkpoint else monotonic()
                    # However short the period, the job gets as much time as its checkpoints take.
                    # Releasing publishes earns none, or each checkpoint could have more of them.
                    rested = 2 * monotonic() - started - self.releasing
                    due = max(started + self.options.every, rested)
        finally:
            self.store.close()
            run.end_updates()

    def _next_step(self) -> Callable[[], None]:
        if self.run.loss is not None:
            return self._recover
        return self._update if self.run.updates else self.checkpoint

    def _is_called(self) -> bool:
        run = self.run
        ended = run.error is not None or run.finished or not run.pending
        return ended or run.loss is not None or run.suspending or bool(run.updates)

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

    def _update(self) -> None:
        """If a node is lost meanwhile, the job recovers as it was, and this is tried again."""
        run, update = self.run, self.run.updates[0]
        try:
            if run.stopped:
                raise GranulesError("the job has been stopped, so it cannot be updated")
            for tries_left in reversed(range(TRIES)):
                if update.error is not None or self._switch(update, tries_left):
                    break
                sleep(0.02)
        except (Interrupted, NodeLost):
            raise
        except Exception as error:
            if update.done:  # the new graph has failed
                raise
            update.error = update.error or error
        if not run.attached and run.error is None:
            self._try(self._go_back)
        run.end_update()

    def _switch(self, update: Update, tries_left: int) -> bool:
        """Says whether it has, or should be tried again in a moment."""
        run, contents = self.run, self.contents.successor(update.drop)
        drained = stages_to_drain(self.contents.own["graph"], update.fingerprint.facts)
        last = False
        try:
            try:
                stored = self.save(stay_paused=True, drained=drained)
            except OSError as error:
                raise CheckpointError(self.unwritten(error)) from None
            last = stored.last
            self._try(partial(self.conclude, stored))
            if last or run.error is not None or run.loss is not None:
                raise Interrupted
            changes = Changes(stored.content, contents, update.planner, update.fingerprint)
            changes.allow(update.drop, ())
            try:
                trial = Trial(self, changes)
            except CheckpointError:
                if changes.passing and tries_left:
                    return False
                raise
            stored = trial.run(update)
        finally:
            if not last and not update.done and run.attached:
                self.pauser.resume()
        self.reviving = False
        self.conclude(stored)
        return True

    def _recover(self) -> None:
        run = self.run
        with run.changed:
            loss = run.loss
            assert loss is not None
            if self.restarts >= self.options.restarts:
                run.fail(NodeLost(f"{loss}, and the job has used its {self.restarts} restarts"))
                return
            self.restarts, self.has_recovered = self.restarts + 1, True
        self.unload(loss)
        log.warning("%s, so the job goes back to its last checkpoint", loss)
        self._go_back(note=True)

    def _go_back(self, note: bool = False) -> None:
        run = self.run
        if (content := self._latest()) is None:
            raise CheckpointError(f"the last checkpoint in {self.options.path} has been lost")
        self.deploy(content)
        with self.cluster.lock:
            run.start()
            if run.error is not None:
                run.detach()
        if note:
            self.note("recovered", self.number)
        self.apply()
