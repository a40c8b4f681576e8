"""A node's steps in a job's checkpoints. The host orders each, in a thread that may wait."""

import threading
import time
from collections.abc import Callable, Sequence
from math import inf
from typing import Any, Final

from granules.kernel.ending import is_paused, traffic
from granules.kernel.state import INITIALIZE
from granules.node.edges.wiring import Wiring
from granules.node.instance import Scope
from granules.node.recovery.snapshot import Snapshot
from granules.node.rounds import Runner
from granules.wire.protocol import orders

LOOK: Final = 0.004  # seconds between two looks at what an upgrade waits for


class Checkpointer:
    def __init__(self, job: Scope, instances: Sequence[Runner], wiring: Wiring) -> None:
        self.job, self.links, self.instances, self.wiring = job, job.links, instances, wiring
        self.snapshots = [Snapshot(i, i.plan.saved.pop(i.index, None)) for i in instances]
        self.paused: list[Runner] = []
        self.restless: list[tuple[Runner, object]] = []  # that did not pause, with their places

    def start(self) -> set[Runner]:
        """Ends the edges that the checkpoint had ended, and gives the instances that it had."""
        for snapshot in self.snapshots:
            for name in snapshot.ended_edges:
                for outlet in snapshot.instance.ctx.ports[name].outlets:
                    self.links.end_outlet(outlet)
        return {snapshot.instance for snapshot in self.snapshots if snapshot.was_over}

    def obey(self, order: object) -> Any:
        match order:
            case orders.Pause(_, stages, patience):
                return self._pause(set(stages), patience)
            case orders.Drain(_, stages, patience):
                boxes = [
                    i.life.box for i in self.instances if i.number in stages and not i.is_over()
                ]
                self._await(lambda: not any(box.active for box in boxes), patience, looks=2)
            case orders.Prepare():
                self._await(lambda: all(i.life.state is not INITIALIZE for i in self.instances))
            case orders.Outlast(_, patience):
                return self._outlast(time.monotonic() + patience)
            case orders.Traffic():
                return self._traffic()
            case orders.Save(_, whole):
                return [_save(snapshot, whole) for snapshot in self.snapshots]
            case orders.Commit():
                return [one for s in self.snapshots for one in s.commit(order)]

    def resume(self) -> None:
        """It is called with the node's lock held."""
        paused, self.paused = self.paused, []
        for instance in paused:
            instance.life.pause(False)
            if instance.ctx.midround:
                instance.ctx.midround.resume()
        for instance in paused:
            instance.review()

    def _pause(self, stages: set[int], patience: float) -> list[str]:
        rested, restless = threading.Event(), [i for i in self.instances if i.number in stages]

        def check() -> bool:
            while restless and _rests(restless[-1]):
                restless.pop()
            if not restless or self.job.cancelled:
                rested.set()
            return rested.is_set()

        with self.links.lock:
            self.paused += restless
            for instance in restless:
                instance.life.pause(True)
            for instance in restless:
                instance.review()
            self.job.on_rest(check)
            self.links.pool.fill()
        rested.wait(patience)
        with self.links.lock:
            rested.set()
            late = [instance for instance in restless if not _rests(instance)]
            self.restless = [(i, _place(i)) for i in late if i.work is not None]
            return [str(instance) for instance in late[:3]]

    def _await(self, holds: Callable[[], bool], patience: float = inf, looks: int = 1) -> None:
        """Until it has held at so many looks in a row."""
        deadline, seen = time.monotonic() + patience, 0
        while seen < looks and not self.job.cancelled and time.monotonic() < deadline:
            time.sleep(LOOK)
            with self.links.lock:
                seen = seen + 1 if holds() else 0

    def _outlast(self, deadline: float) -> bool:
        while not self.job.cancelled and any(_place(i) == place for i, place in self.restless):
            if time.monotonic() >= deadline:
                return True
            time.sleep(0.02)
        return False

    def _traffic(self) -> tuple[int, int] | None:
        with self.links.lock:
            if not all(map(_rests, self.instances)):
                return None
            self.links.flush()
            sent, received = traffic(self.wiring.outlets, self.wiring.inlets)
            alive = sum(not instance.is_over() for instance in self.instances)
            return sent + alive, received + alive


def _save(snapshot: Snapshot, whole: bool) -> tuple[int, int, dict[str, Any]]:
    """Pickling runs the user's code, which may hang."""
    instance = snapshot.instance
    instance.saving = threading.current_thread(), time.monotonic()
    try:
        return instance.number, instance.index, snapshot.save(whole)
    finally:
        instance.saving = None


def _place(instance: Runner) -> object:
    """It changes when the instance passes a point at which it could have paused."""
    midround = instance.ctx.midround
    return instance.work, instance.life.round, midround and (midround.calls, midround.repeats)


def _rests(instance: Runner) -> bool:
    midround = instance.ctx.midround
    if midround and not instance.is_over() and (midround.rests or midround.put_back):
        return bool(midround.rests)
    return is_paused(instance.life, instance.ctx.ballot)
