"""The limit on the time of a round, a setup or a teardown. A timer looks at those that run.

It fails the job whatever `on_error` says: a thread that is stopped at any line may leave its
instance's state half changed.
"""

from collections.abc import Collection
from math import inf
from typing import Final

from granules.node.rounds import Runner
from granules.node.watch.debugger import Debugger
from granules.node.watch.stacks import Activity, activities, with_stacks
from granules.plugin.system import monotonic
from granules.wire.protocol.stacks import overdue

SLACK: Final = 0.25
"""Seconds more for a round that waits for other instances, so that the cause is named first."""

SOONEST: Final = 0.005  # between two looks


def watch_rounds(instances: Collection[Runner], timeout: float, debugger: Debugger) -> None:
    """Looks at a stage's instances until its job ends. It is called with the node's lock held."""
    job = next(iter(instances)).job

    def left(one: Activity) -> float:
        instance, age = one.instance, one.age
        if one.what in ("setup", "teardown"):  # less the engine's part, such as restoring state
            age = monotonic() - instance.entered
        elif not one.what.startswith("round ") and not (
            one.what.endswith("()") and instance.life.state == "activated"  # a resident gang's
        ):
            return inf
        return timeout - min(age, debugger.quiet_for()) + (SLACK if one.waits else 0)

    def look() -> None:
        if job.cancelled:
            return
        nearest = min(activities(instances, calls=False), key=left, default=None)
        wait = timeout if nearest is None else min(left(nearest), timeout)
        if nearest is None or wait > 0:
            job.links.pool.at(monotonic() + max(wait, SOONEST), look, job.id)
        else:
            [row] = with_stacks([nearest])
            names = [stage.name for stage in job.plan.stages]
            life = nearest.instance.life
            job.fail(
                overdue(row, names, life.round if life.state == "activated" else None, timeout)
            )

    look()
