"""Trying an upgrade: the new graph is set up from the converted checkpoint, and saved at once.

No round runs before that new checkpoint is on disk, and only it makes the upgrade count. So what
fails or is killed earlier leaves the folder to the old graph, and to another try.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Final

from granules.host.jobs.planner import claims
from granules.host.recovery.identity.outline import Outline
from granules.host.recovery.pause import Interrupted
from granules.host.recovery.recorder import Recorder, Stored
from granules.host.recovery.updates import Update
from granules.host.recovery.upgrade.changes import Changes
from granules.host.recovery.upgrade.convert import Upgrade
from granules.model.errors import Cancelled, CheckpointError, GranulesError, NodeLost
from granules.plugin.broker import Lease
from granules.wire.protocol import orders
from granules.wire.protocol.failure import revive
from granules.wire.protocol.plan import JobPlan

DRAIN = 5.0  # not `Final`: tests lower it
"""Seconds for which an update lets a stage empty an edge that goes, or that changes its route."""

BRIEF_DRAIN: Final = 0.25
"""The same, where the messages could be moved, but are better taken where they are."""


def stages_to_drain(facts: Mapping[str, str], new_facts: Mapping[str, str]) -> dict[int, float]:
    """By old stage, the seconds that it gets to take its messages before an update."""
    old, new, brief, long = Outline(facts), Outline(new_facts), {}, {}
    resized = {n for n, stage in new.stages.items() if old.stages.get(n, stage).size != stage.size}
    for link, route in old.routes.items():
        if route != new.routes.get(link):
            long[old.stages[link.target].number] = DRAIN
        elif link.source in resized or (route == "broadcast" and link.target in resized):
            brief[old.stages[link.target].number] = BRIEF_DRAIN
    return brief | long


class Trial:
    """Making it checks all that the host can tell. That leaves a running graph alone."""

    def __init__(self, recorder: Recorder, changes: Changes) -> None:
        self.recorder, self.changes, self.planner = recorder, changes, changes.planner
        self.upgrade, contents = Upgrade(changes, recorder.committer), changes.contents
        plan, self.ranks = self.planner.plan(contents.own["seed"], recorder.has_recovered)
        self.content = self.upgrade.convert(plan._replace(name=contents.own["id"]))
        self.plan = contents.fill_in(plan, self.content)
        self.leases: list[tuple[int, Lease]] = []

    def run(self, update: Update | None = None) -> Stored:
        """For an `update`, the old graph is paused at the checkpoint.

        If it fails once that graph has been unloaded, the recorder is ready to deploy it again.
        """
        recorder, run = self.recorder, self.recorder.run
        before = recorder.planner, recorder.contents
        if update is not None:
            recorder.cluster.do(lambda: run.postpone(update))
            recorder.unload(NodeLost("the job is being updated"))
        logged = run.held_calls.settle(self.content["calls"], self.content["requests"])
        try:
            recorder.use(self.planner, self.changes.contents)
            moved = {number: self.upgrade.request(frozen) for number, frozen in logged.items()}
            run.held_calls.logged = {number: one for number, one in moved.items() if one}
            stored = self._try(update)
        except BaseException as error:
            cause = self._cause(error, update)
            recorder.unload(cause if isinstance(cause, NodeLost) else NodeLost("it was upgrading"))
            with recorder.cluster.lock:
                run.held_calls.logged, run.on_trial, run.rejection = logged, False, None
                if update is None:
                    run.leases, run.subscribed = [], False
                _release(self.leases)
            recorder.use(*before)
            raise cause from cause.__cause__
        self._commit(stored, update)
        return stored

    def _try(self, update: Update | None) -> Stored:
        recorder, run, pauser = self.recorder, self.recorder.run, self.recorder.pauser
        self.leases = self.planner.lease(self.plan, recorder.store.folder)
        run.leases = run.leases if update else self.leases
        recorder.load(self.plan, self.ranks, self.content | {"requests": {}})
        with recorder.cluster.lock:
            run.on_trial, run.deferred = True, []
            if update and update.error:
                raise Interrupted
        pauser.ask(orders.Pause(run.id, range(len(self.plan.stages)), 0))
        with recorder.cluster.lock:
            run.start()
        pauser.ask(orders.Prepare(run.id))
        self.upgrade.datasets.check_again(self.plan)  # so that a sure refusal fails no publisher
        if update is not None:
            for _, lease in self.leases:
                lease.narrow()
            self.upgrade.datasets.check_again(self.plan)
        return recorder.save(stay_paused=True)

    def _commit(self, stored: Stored, update: Update | None) -> None:
        recorder, run, contents = self.recorder, self.recorder.run, self.changes.contents
        contents.upgrading, contents.mended, contents.found = False, True, recorder.number
        recorder.effects.reach(recorder.number + 1, durable=True)  # there is no way back
        with recorder.cluster.lock:
            if update is not None:
                old, run.leases = run.leases, self.leases
                for _, lease in self.leases:
                    lease.start()
                _release(old)
                if run.error is not None:
                    run.release_leases()
                update.adopt()
                update.done, update.error = True, None
        if not stored.last:
            recorder.pauser.resume()
        _remove_journals(self.plan, recorder.store.folder)
        self.upgrade.tell_losses()
        recorder.notes.append(("upgraded", recorder.number))

    def _cause(self, error: BaseException, update: Update | None) -> BaseException:
        run = self.recorder.run
        if run.rejection is not None:
            error = revive(run.rejection)
        elif update and update.error:
            return update.error
        elif isinstance(error, Interrupted):
            failure: Any = run.error or run.loss or Cancelled("the job was cancelled")
            return failure if isinstance(failure, GranulesError) else revive(failure)
        elif isinstance(error, OSError):
            return CheckpointError(self.recorder.unwritten(error))
        if isinstance(error.__cause__, CheckpointError):
            try:
                self.changes.refuse(str(error.__cause__))
            except CheckpointError as refusal:
                return refusal
        return error


def _release(leases: list[tuple[int, Lease]]) -> None:
    for _, lease in leases:
        lease.release()


def _remove_journals(plan: JobPlan, folder: Path) -> None:
    """Those of the subscriptions that are gone."""
    kept = {Path(str(claim.journal)).name for claim in claims(plan, folder).values()}
    with suppress(OSError):
        for file in folder.glob(f"stream-{plan.name}-*"):
            if file.stem not in kept:
                file.unlink()
