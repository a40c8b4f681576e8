"""The result of a prediction, and how a small run's stats become the supersteps to scale up."""

from collections.abc import Mapping, Sequence
from itertools import cycle

import attrs

from granules.costmodel.formulas import LETTERS, Costs, Layout, Step, amount_field
from granules.model.errors import GraphError, unknown
from granules.model.stats import JobRecord


@attrs.frozen
class Loading:
    """What a run moves outside its supersteps. In a calibration, the seconds for each unit.

    Attributes:
        read: The bytes that one member reads from files.
        write: The bytes that one member writes to files.
        share: The bytes that the host shares.
        publish: The bytes that the host publishes.
        collect: The bytes that the host takes as reports.
        values: The number of values that the host publishes.
        instances: The number of instances in other stages.
        calls: The number of calls of a resident gang.
    """

    read: float = amount_field(0)
    write: float = amount_field(0)
    share: float = amount_field(0)
    publish: float = amount_field(0)
    collect: float = amount_field(0)
    values: float = amount_field(0)
    instances: float = amount_field(0)
    calls: float = amount_field(0)


@attrs.frozen
class Prediction:
    """The predicted time of a run, in seconds. `Calibration.predict` returns it.

    Attributes:
        compute: The time spent on the members' own work.
        communication: The time spent moving values.
        synchronisation: The time spent in barriers.
        startup_parts: The times of launching, connecting, deploying and loading, by name.
    """

    compute: float
    communication: float
    synchronisation: float
    startup_parts: Mapping[str, float]

    @property
    def startup(self) -> float:
        """The sum of `startup_parts`."""
        return sum(self.startup_parts.values())

    @property
    def parts(self) -> dict[str, float]:
        """Compute, communication, synchronisation and start-up, by name."""
        names = "compute", "communication", "synchronisation", "startup"
        return {name: getattr(self, name) for name in names}

    @property
    def total(self) -> float:
        """The time of the whole run."""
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
        machines = {machine_of[node] for node in nodes}
        cores = len(nodes) * cores_per_node
        self.layout = Layout(len(found.instances), len(nodes), len(machines), cores)

    def steps(self, costs: Costs, calls: Sequence[str]) -> tuple[list[Step], list[float]]:
        """Its supersteps, and the time that each waited beyond what the formulas give.

        Those that carried data are taken to be the `calls`, in turn. Exchanges and the calls of
        groups are not recorded one by one, so all their time is of the second kind.
        """
        named, steps, beyond, crowding = cycle(calls), [], [], self.layout.crowding
        repeat = self.gang.count / len(self.gang.supersteps)
        for one in self.gang.supersteps:
            call = next(named) if one.h or set(calls) == {"exchange"} else "sync"
            step = Step(repeat=repeat)
            if call != "exchange":
                step = Step(call, bytes=costs.value_size(call, one.h), repeat=repeat)
            w, rest = one.w, one.wait - costs.communication(step) - costs.synchronisation(step)
            if call == "exchange":  # members that share a core wait out each other's work
                turns = min(max(rest, 0), w * (crowding - 1))
                w, rest = w + turns, rest - turns
            elif call in LETTERS and rest < 0:  # the copy that `send` makes is recorded as work
                w, rest = max(w + rest, 0), 0
            steps.append(attrs.evolve(step, seconds=w / crowding))
            beyond.append(rest * repeat)
        return steps, beyond


def repetitions(count: int, factor: float) -> list[float]:
    """How often each of a small run's supersteps comes in a loop `factor` times as long.

    The first waits for the members to start, and the last is the end of the round. Each comes once.
    """
    loop = count - 1
    if loop < 2 or loop * factor < 1:
        return [factor] * loop + [1 if loop else factor]
    return [1, *[(loop * factor - 1) / (loop - 1)] * (loop - 1), 1]
