"""A node's part in a job's checkpoints. The host calls each step, in a thread that may wait."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Final

from granules.kernel.life import HELD
from granules.kernel.state import DORMANT, TERMINATE
from granules.node.recovery.snapshot import Snapshot
from granules.wire.frames import HOST
from granules.wire.saved import class_names

if TYPE_CHECKING:
    from granules.node.instance import Instance
    from granules.node.job import Deployment

PAUSING: Final = -1
"""Stands among the job's probes while a pause waits, so that each instance's rest is noticed."""


class Keeper:
    def __init__(self, job: Deployment, writer: str) -> None:
        self.job, self.node = job, job.node
        classes = class_names(job.classes)
        self.snapshots = [Snapshot(instance, classes, writer) for instance in job.instances]
        for snapshot in self.snapshots:
            instance = snapshot.instance
            instance.snapshot = snapshot
            if record := instance.plan.saved.pop(instance.index, None):
                snapshot.load(record)
        self.paused: list[Instance] = []
        self.restless: list[Instance] = []
        self.rested = threading.Event()

    def pause(self, stages: Sequence[int], patience: float) -> list[str]:
        """Lets these stages start no more rounds. Returns those still in one after `patience`."""
        with self.node.lock:
            self.restless = [i for stage in stages for i in self.job.stages[stage].values()]
            self.paused += self.restless
            self.rested.clear()
            for instance in self.restless:
                instance.paused = True
                instance.life.held += 1
            for instance in list(self.restless):
                instance.review()
            self.job.probes.add(PAUSING)
            self.check()
            self.node.pool.fill()
        self.rested.wait(patience)
        with self.node.lock:
            self.job.probes.discard(PAUSING)
            self.restless = [instance for instance in self.restless if not _rests(instance)]
            return [str(instance) for instance in self.restless[:3]]

    def check(self) -> None:
        while self.restless and _rests(self.restless[-1]):
            self.restless.pop()
        if not self.restless or self.job.cancelled:
            self.rested.set()

    def resume(self) -> None:
        """It is called with the node's lock held."""
        paused, self.paused = self.paused, []
        for instance in paused:
            instance.paused = False
            instance.life.held -= 1
        for instance in paused:
            instance.review()

    def outlast(self) -> None:
        """Waits for the end of what the last pause could not wait for."""
        with self.node.lock:
            busy = [(i, i.work, i.life.round) for i in self.restless if i.work is not None]
        while not self.job.cancelled and any(i.work == w and i.life.round == r for i, w, r in busy):
            time.sleep(0.02)

    def counts(self) -> tuple[int, int] | None:
        """The messages sent and received, once nothing runs."""
        job = self.job
        with self.node.lock:
            if not all(map(_rests, job.instances)):
                return None
            self.node.flush()
            sent = sum(o.count + o.ended for o in job.outlets.values() if o.rank != HOST)
            received = sum(i.count - i.earlier + i.ended for i in job.inlets.values())
            received += sum(relay.count + relay.ended for relay in job.relays.values())
            return sent + job.alive, received + job.alive

    def save(self) -> list[tuple[int, int, dict[str, Any]]]:
        return [(s.instance.number, s.instance.index, s.save()) for s in self.snapshots]

    def commit(self) -> None:
        for snapshot in self.snapshots:
            for held in snapshot.held.values():
                held.commit()


def _rests(instance: Instance) -> bool:
    if instance.life.state is TERMINATE:
        return True
    if instance.work is not None or instance.life.state is not DORMANT:
        return False
    crew = instance.seat and instance.seat.crew
    return not crew or (
        crew.started and crew.between and not crew.barrier.inside and bool(crew.cast & HELD)
    )
