"""The result of a prediction, and how a small run's stats become the supersteps to scale up."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import cycle

import attrs

from granules.costmodel.formulas import Costs, Layout, Step, amount_field
from granules.model.errors import GraphError, unknown
from granules.model.stats import JobRecord


@attrs.frozen
class Loading:
    """The bytes that a run moves outside its supersteps. In a calibration, the seconds for each.

    One member does the `read` and `write` of files. The host does `share`, `publish` and `collect`,
    which is taking reports. `values` counts what it publishes, and `instances` other stages' tasks.
    """

    read: float = amount_field(0)
    write: float = amount_field(0)
    share: float = amount_field(0)
    publish: float = amount_field(0)
    collect: float = amount_field(0)
    values: float = amount_field(0)
    instances: float = amount_field(0)


@attrs.frozen
class Prediction:
    """Seconds. `startup_parts` are launching, connecting, deploying and loading."""

    compute: float
    communication: float
    synchronisation: float
    startup_parts: Mapping[str, float]

    @property
    def startup(self) -> float:
        return sum(self.startup_parts.values())

    @property
    def parts(self) -> dict[str, float]:
        names = "compute", "communication", "synchronisation", "startup"
        return {name: getattr(self, name) for name in names}

    @property
    def total(self) -> float:
        return sum(self.parts.values())

    @property
    def limit(self) -> str:
        """The name of the largest part."""
        return max(self.parts, key=self.parts.__getitem__)

    def __str__(self) -> str:
        detail = ", ".join(f"{name} {time:.3g}" for name, time in self.startup_parts.items())
        return (
            f"{self.total:.3g} s: compute {self.compute:.3g}, "
            f"communication {self.communication:.3g}, synchronisation {self.synchronisation:.3g}, "
            f"start-up {self.startup:.3g} ({detail})"
        )


class Sample:
    """The gang of a small run."""

    def __init__(self, stats: JobRecord, stage: str | None, cores_per_node: float) -> None:
        gangs = {name: found for name, found in stats.stages.items() if found.gang is not None}
        if stage is None and len(gangs) != 1:
            raise GraphError(
                f"the job has several gangs, so pass stage= one of {', '.join(gangs)}"
                if gangs
                else "the job has no gang, so it recorded no supersteps: state them as Step(...)"
            )
        if stage is not None and stage not in gangs:
            raise GraphError(unknown("gang", stage, gangs))
        found = gangs[stage or next(iter(gangs))]
        if found.gang is None or not found.gang.supersteps:
            raise GraphError("the gang has not finished a superstep yet")
        self.gang, self.setup = found.gang, max(one.setup for one in found.instances)
        machine_of = {node.node: node.machine for node in stats.nodes}
        nodes = {one.node for one in found.instances}
        machines = Counter(machine_of[one.node] for one in found.instances)
        self.fullest = max(machines.values())
        cores = len(nodes) * cores_per_node
        self.layout = Layout(len(found.instances), len(nodes), len(machines), cores)

    def steps(self, costs: Costs, calls: Sequence[str]) -> list[Step]:
        """Its supersteps. Those that carried data are taken to be the `calls`, in turn."""
        others = self.layout.members - 1
        recorded, named, steps = iter(self.gang.supersteps), cycle(calls), []
        repeat = self.gang.count / len(self.gang.supersteps)
        for one in recorded:
            call = next(named) if one.h else "sync"
            w, wait = one.w, one.wait
            values = {"sync": 1, "shift": 1, "halo": min(2, others)}.get(call, others)
            if call == "allreduce" and self.layout.gathers:
                values = self.fullest - 1
                if second := next(recorded, None):
                    w, wait = w + second.w, wait + second.wait
            step = Step(call, bytes=one.h / max(values, 1), repeat=repeat)
            # Encoding, folding and waking threads are recorded as work, and do not scale as work.
            meeting = costs.communication(step) + costs.synchronisation(step)
            seconds = max(w - max(meeting - wait, 0), 0) / self.layout.crowding
            steps.append(attrs.evolve(step, seconds=seconds))
        return steps
