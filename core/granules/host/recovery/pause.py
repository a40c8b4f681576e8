"""Bringing a job to rest for a checkpoint.

Upstream stages pause first, since a round that waits for room needs its receivers to go on. A round
may be long or never end, and the stages that have paused must not wait for ever. So after a while
all go on, and when that round does end, the next try has the patience for one like it.
"""

import logging
import time
from collections.abc import Mapping
from graphlib import TopologicalSorter
from typing import Any, Final

from granules.diagnostics.stacks import summary
from granules.host.recovery.attempt import CheckpointedRun
from granules.kernel.ending import Census
from granules.wire.protocol import orders
from granules.wire.protocol.frames import RESUME

FIRST_PATIENCE: Final = 1.0
FIRST_REMINDER: Final = 4.0  # seconds between warnings of one checkpoint, which double
LAST_REMINDER: Final = 60.0


class Interrupted(Exception):
    """The attempt has failed, been cancelled or lost a node."""


class Pauser:
    def __init__(self, run: CheckpointedRun) -> None:
        self.run, self.cluster = run, run.cluster
        self.patience = FIRST_PATIENCE
        self.warned = False

    def ask(self, order: object) -> list[Any]:
        """Has each node take a step."""
        run = self.run
        try:
            return self.cluster.ask([(rank, order) for rank in sorted(run.working)])
        finally:
            if run.error is not None or run.loss is not None or run.finished:
                raise Interrupted

    def pause(self, drained: Mapping[int, float]) -> None:
        """Returns with no round running, and no message on its way.

        The `drained` stages first get so many seconds to take what waits for them.
        """
        started = time.monotonic()
        while late := self._try(drained):
            started = time.monotonic()
            self.resume()
            with self.cluster.lock:
                self.run.set_slow(True)
            if not self.warned:
                self.warned = True
                self._warn(late)
            reminder = FIRST_REMINDER
            while any(self.ask(orders.Outlast(self.run.id, reminder))):
                self._warn(late)
                reminder = min(2 * reminder, LAST_REMINDER)
            self.patience = 2 * (self.patience + time.monotonic() - started)
            started = time.monotonic()
        # One long round, such as a setup, must not let every later one hold the job as long.
        self.patience = max(FIRST_PATIENCE, self.patience / 2, 2 * (time.monotonic() - started))
        with self.cluster.lock:
            self.run.set_slow(self.patience > FIRST_PATIENCE)
        ranks = sorted(self.run.working)
        census = Census(ranks)
        while not census.quiet:
            for rank, counts in zip(ranks, self.ask(orders.Traffic(self.run.id)), strict=True):
                census.answer(rank, counts)
            if not census.equal:
                time.sleep(0.001)

    def resume(self) -> None:
        run = self.run
        with self.cluster.lock:
            deferred, run.deferred = run.deferred or [], None
            for rank in run.working:
                self.cluster.send(rank, (RESUME, run.id))
            for act in deferred:
                act()

    def _warn(self, late: list[str]) -> None:
        run = self.run
        if run.runs.terminal.in_use:
            return
        waited = time.time() - (run.checkpointed or run.started or run.submitted)
        message = (
            f"a checkpoint is put off until the end of the round of {', '.join(late)}, or until "
            f"that calls ctx.checkpoint, and the job's output has waited {waited:,.0f} s"
        )
        stacks = run.lookout.stacks()
        named = [stack for stack in stacks if f"{stack.stage}[{stack.index}]" in late]
        if not named or all(stack.waits for stack in named):  # then the cause is elsewhere
            named = stacks
        message += f": {summary(named)}" if named else ""
        logging.getLogger("granules").warning("%s", message)
        with self.cluster.lock:
            run.audience.tell("checkpoint put off", message)

    def _try(self, drained: Mapping[int, float]) -> list[str]:
        with self.cluster.lock:
            self.run.deferred = self.run.deferred or []
        plan = self.run.plan
        order = TopologicalSorter[int](dict.fromkeys(range(len(plan.stages)), ()))
        for edge in plan.edges:
            if not edge.feedback:
                order.add(edge.target, edge.source)
        order.prepare()
        while level := order.get_ready():
            order.done(*level)
            if full := [n for n in level if n in drained]:
                self.ask(orders.Drain(self.run.id, full, max(map(drained.__getitem__, full))))
            subscribers = [n for n in level if plan.stages[n].subscribes]
            for stages in filter(None, ([n for n in level if n not in subscribers], subscribers)):
                answers = self.ask(orders.Pause(self.run.id, stages, self.patience))
                if late := [name for names in answers for name in names]:
                    return late
        return []
