"""A node's answers to the host's two questions: is this cycle quiet, and is this job stuck?"""

from __future__ import annotations

from math import inf
from typing import TYPE_CHECKING

from granules.kernel.state import TERMINATE
from granules.node.edges.port import Port
from granules.wire.frames import HOST

if TYPE_CHECKING:
    from granules.kernel.credit import Inlet, Outlet
    from granules.node.edges.relay import Relay
    from granules.node.instance import Instance
    from granules.node.job import Deployment


class Cycle:
    """The instances of a cycle that live here, and the channels between its stages."""

    def __init__(self, job: Deployment, stages: frozenset[int]) -> None:
        self.job, self.stages = job, stages
        self.members = [member for stage in stages for member in job.stages[stage].values()]
        self.inlets: list[Inlet | Relay] = []
        self.outlets: list[Outlet] = []
        self.feedback: list[Outlet] = []
        self.busy = 0  # who was busy last time, and most likely still is
        # Where nothing feeds a cycle, a timer in it is its source.
        self.unfed = job.plan.is_unfed(stages)

    def counts(self) -> tuple[int, int] | None:
        """The messages sent and received inside the cycle, or None while a member may send more."""
        for step in range(len(self.members)):
            at = (self.busy + step) % len(self.members)
            if not self.members[at].is_passive(self.unfed):
                self.busy = at
                return None
        sent = sum(outlet.count + outlet.ended for outlet in self.outlets)
        return sent, sum(inlet.count - inlet.earlier + inlet.ended for inlet in self.inlets)

    def close(self) -> None:
        self.job.node.flush()
        for outlet in self.feedback:
            self.job.end_outlet(outlet)


def standstill(job: Deployment) -> tuple[tuple[int, int], list[str]] | None:
    """None if the job can move on this node unaided. Else its counts, and who waits for what."""
    if not job.started or job.cancelled or (job.keeper and job.keeper.paused):
        return None
    waits = []
    for instance in job.instances:
        if instance.life.state is TERMINATE:
            continue
        cause = _cause(instance)
        if cause is instance.reports or job.node.streams.waiting.get(instance, job.id) != job.id:
            return None  # the host, or another job, may yet make room
        if isinstance(cause, Port):
            waits.append(f"{instance} waits for room on edge {cause.name!r}")
        elif cause is not None:
            waits.append(f"{instance} waits in {cause}")
        elif instance.work is not None or _expects_more(instance):
            return None
    outlets = [outlet for outlet in job.outlets.values() if outlet.rank != HOST]
    inlets: list[Inlet | Relay] = [*job.inlets.values(), *job.relays.values()]
    crews = job.crews.values()
    sent = sum(o.count + o.ended for o in outlets) + sum(crew.sent for crew in crews)
    sent += sum(inlet.returned + inlet.refused for inlet in inlets)
    received = sum(i.count - i.earlier + i.ended for i in inlets) + sum(
        crew.received for crew in crews
    )
    received += sum(outlet.returned + outlet.closed for outlet in outlets)
    return (sent, received), waits[:5]


def _cause(instance: Instance) -> Port | str | None:
    if instance.work is not None:
        blocked = instance.waits_for is not None and instance.worker.blocked
        return instance.waits_for if blocked else None
    return next((p for p in (instance.reports, *instance.ports.values()) if p.held), None)


def _expects_more(instance: Instance) -> bool:
    if instance.seat is not None and not instance.seat.crew.between:
        return False
    return instance.life.alarm != inf or instance.life.box.live > 0
