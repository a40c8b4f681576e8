"""Checkpoints inside a gang's round: `ctx.checkpoint` and `ctx.restore` of one member.

Members that have all been told to pause rest in `checkpoint`, and are saved as if between rounds.
A Python frame cannot be saved, so a recovery runs the round again from its top. Up to `restore` the
instance is `restoring`, and has no effect. There it is put back as it was at the saved point.
"""

import gc
from collections.abc import Callable
from typing import Any

from granules.model.errors import CheckpointError, GraphError
from granules.node.gang.group import Group
from granules.node.rounds import Runner


class Midround:
    """`resume` is called with the node's lock held, and the rest without."""

    def __init__(self, instance: Runner, calls: int) -> None:
        self.instance, self.ctx, self.run = instance, instance.ctx, instance.run
        self.calls = calls  # of `checkpoint` since the job's first start: how far it has got
        self.state: Any = None  # while it rests
        self.rests = self.has_restored = self.repeats = False
        self.start: dict[str, Any] = {}  # what its round began with
        self.put_back: Callable[[], Any] | None = None  # gives the state, if a round is to resume
        self.taken = 0  # before its round
        self.pauses = 0  # that have ended
        if instance.plan.gang:
            instance.run, self.ctx.midround = self._run_round, self

    def resume(self) -> None:
        self.pauses += 1
        if self.rests:
            self.rests = False
            self.instance.links.pool.resume(self.instance.worker)

    def checkpoint(self, state: Any) -> None:
        instance, life = self.instance, self.instance.life
        if not self.has_restored:
            raise GraphError(
                "ctx.checkpoint needs a ctx.restore before it in the round, to go on from"
            )
        pause = self.pauses
        due = life.paused and not life.box.hand  # which no checkpoint holds
        # The first call after a recovery may be the saved one again, and so is no progress.
        self.calls, self.repeats = self.calls + (not self.repeats), False
        if self.ctx.is_vetoed("checkpoint", not due):
            return
        self._check_groups("checkpoint")
        instance.data.flush()
        links = instance.links
        with links.lock:
            instance.check_live()
            if life.box.unsettled:
                life.box.settle()
                links.repay(life.box)
            links.flush()
            self.state, self.rests = state, pause == self.pauses  # or the host has given it up
            try:
                instance.job.rested(instance.number)
                while self.rests:
                    instance.wait_for("ctx.checkpoint")
            finally:
                self.state, self.rests = None, False

    def restore(self, default: Any) -> Any:
        if self.has_restored:
            raise GraphError(
                "ctx.restore is called once in a round: for several loops, put in the state which "
                "one it is in"
            )
        self._check_input()
        self._check_groups("restore")
        self.ctx.is_vetoed("restore", False)
        self.has_restored = True
        if self.put_back is None:
            return default
        state = self.put_back()
        self.put_back, self.repeats = None, True
        return state

    def can_read_again(self, name: str) -> bool:
        """Whether the code before `restore` gets the same records from a dataset once more."""
        dataset = self.instance.data.sources[name].dataset
        return not (self.instance.life.round or dataset.follow or dataset.pushed)

    def _run_round(self, ctx: Any) -> None:
        self.has_restored = False
        if self.put_back is None:
            self.start = {"rng": ctx.rng_state(), "letters": ctx.unsent()}
            self.taken = self._taken()
            self.run(ctx)
            return
        self.run(ctx)
        if not self.has_restored:
            raise CheckpointError(
                "the checkpoint was taken inside this round, which has now ended without a "
                "ctx.restore: call it, or remove the folder to start again"
            )

    def _taken(self) -> int:
        """The messages and records that it has taken, and could not be given again."""
        box, sources = self.instance.life.box, self.instance.data.sources
        records = sum(one.records for name, one in sources.items() if not self.can_read_again(name))
        return records + sum(inlet.sequence for inlet in box.inlets) - len(box.hand)

    def _check_input(self) -> None:
        if self.put_back is None and self._taken() != self.taken:
            raise GraphError(
                "this round took input before ctx.restore, which a recovery could not give it "
                "again: take it afterwards, and keep it in the state"
            )

    def _check_groups(self, call: str) -> None:
        seat = self.ctx.seat
        if seat is None or not any(seat.gang.teams.copy()):
            return
        # Only the task's own variables hold its groups.
        groups = (one for one in gc.get_referrers(self.instance) if type(one) is Group)
        if any(group.unsent() for group in groups):
            raise GraphError(
                f"a group's letters await its sync, and cannot be saved: call ctx.{call} after it"
            )
