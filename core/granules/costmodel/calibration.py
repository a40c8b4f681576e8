"""A deployment's measured parameters, and the times that follow from them."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from math import ceil
from operator import mul
from typing import Final, Self

import attrs

from granules.costmodel.forecast import Loading, Prediction, Sample, repetitions
from granules.costmodel.formulas import Costs, Layout, Level, Row, Step, amount, amount_field, links
from granules.diagnostics.tables import Table
from granules.model.errors import GranulesError, GraphError
from granules.model.graph import whole_number
from granules.model.stats import JobRecord

THREADS: Final = "threads"
SHARED: Final = "shared memory"
NETWORK: Final = "network"
_positive = attrs.validators.gt(0)


@attrs.frozen
class Startup:
    """Seconds: to `launch` the nodes, for them to load numpy, to `connect` one link between them,
    to `deploy` and end a job on one node, and what each further node adds to that.
    """

    launch: float = amount_field()
    imports: float = amount_field()
    connect: float = amount_field()
    deploy: float = amount_field()
    deploy_node: float = amount_field()


@attrs.frozen
class Calibration:
    """The BSP parameters that `rt.calibrate()` measured. It prints as a table.

    Attributes:
        nodes: The number of nodes that were measured.
        machines: The number of machines that they ran on.
        cores: The number of cores that they had.
        r: One core's flop/s while all compute.
        entry: The seconds to read what one more node has written to shared memory in a collective.
        within: The name of the level that joins one machine's nodes.
        levels: The costs of communication and barriers at each level, such as shared memory or the
            network, by name.
        startup: The costs of starting nodes and jobs.
        loading: The seconds for each byte, or each item, that a `Loading` counts.
        board: Whether one machine's nodes run their collectives in shared memory.
    """

    nodes: int = attrs.field(validator=_positive)
    machines: int = attrs.field(validator=_positive)
    cores: int = attrs.field(validator=_positive)
    r: float = attrs.field(validator=_positive)
    entry: float = attrs.field(validator=_positive)
    within: str
    levels: Mapping[str, Level] = attrs.field(repr=False)
    startup: Startup = attrs.field(repr=False)
    loading: Loading = attrs.field(repr=False)
    board: bool = attrs.Factory(lambda self: self.within == SHARED, takes_self=True)

    def predict(
        self,
        run: JobRecord | Step | Iterable[Step],
        *,
        nodes: int | None = None,
        machines: int | None = None,
        members: int | None = None,
        cores: int | None = None,
        work: float = 1,
        traffic: float = 1,
        steps: float = 1,
        loading: Loading | None = None,
        cold: bool = True,
        calls: str | Sequence[str] = "sync",
        setup: float | None = None,
        baseline: JobRecord | None = None,
        stage: str | None = None,
        measured_on: Calibration | None = None,
    ) -> Prediction:
        """Predicts the time of stated supersteps, or of a larger run of a measured job.

        Args:
            run: A `Step`, a list of them, or the `job.stats()` of a small run.
            nodes: The number of nodes to predict for. By default the deployment is the one that was
                measured, and further nodes bring cores of their own.
            machines: The number of machines.
            members: The size of the gang.
            cores: The number of cores.
            work: A factor on the work in a superstep.
            traffic: A factor on the size of each value.
            steps: A factor on the number of supersteps.
            loading: What the run moves outside its supersteps.
            cold: Whether to count starting the runtime.
            calls: The call that carried the small run's data, or a list of calls that is repeated.
            setup: A factor on the time in `setup`. By default it is `work`.
            baseline: The stats of the same supersteps on next to no input. That much of the work is
                not scaled.
            stage: The name of the gang, if the job has several.
            measured_on: The calibration of the deployment that the small run had, if that is
                another.
        """
        factors = {"work": work, "traffic": traffic, "steps": steps, "setup": setup or 0}
        for name, factor in factors.items():
            amount(name, factor)
        set_up = overhead = copying = 0.0
        if isinstance(run, JobRecord):
            home = measured_on or self
            sample = Sample(run, stage, home.cores / home.nodes)
            small = sample.layout
            if nodes is None and machines is None and measured_on is None:
                nodes, machines = small.nodes, small.machines
            layout = self._layout(nodes, machines, members, cores, small.members / small.nodes)
            if small.members == 1 < layout.members:
                raise GraphError("a gang of one shows no traffic: make the small run with two")
            spread, slower = small.members / layout.members, home.r / self.r
            base = None if baseline is None else Sample(baseline, stage, home.cores / home.nodes)
            stated, waited, least = home._scaled(sample, base, calls, work * spread, slower)
            repeats = repetitions(len(stated), steps)
            beyond, overhead = (max(sum(map(mul, repeats, x)), 0) for x in (waited, least))
            overhead = min(overhead, beyond)
            copying = (beyond - overhead) * traffic
            fixed = min(base.setup, sample.setup) if base else 0.0
            grown = (sample.setup - fixed) * (work if setup is None else setup) * spread
            set_up = (fixed + grown) * slower * layout.crowding / small.crowding
        else:
            given = [run] if isinstance(run, Step) else list(run)
            if not all(isinstance(step, Step) for step in given):
                raise GraphError("predict takes a list of Step(...), or what job.stats() returned")
            stated = [
                attrs.evolve(s, flops=s.flops * work, seconds=s.seconds * work) for s in given
            ]
            layout, repeats = self._layout(nodes, machines, members, cores), [steps] * len(stated)

        costs = self._costs(layout)
        compute, communication, synchronisation = 0.0, copying, overhead
        for step, times in zip(stated, repeats, strict=True):
            step, times = attrs.evolve(step, bytes=step.bytes * traffic), times * step.repeat
            flops = step.flops * layout.members / layout.cores  # BLAS uses all of a node's cores
            compute += times * (flops / self.r + step.seconds * layout.crowding)
            communication += times * costs.communication(step)
            synchronisation += times * costs.synchronisation(step)
        parts = self._startup(layout, loading or Loading(), cold)
        parts["loading"] += set_up
        return Prediction(compute, communication, synchronisation, parts)

    def _scaled(
        self,
        sample: Sample,
        base: Sample | None,
        calls: str | Sequence[str],
        factor: float,
        slower: float,
    ) -> tuple[list[Step], list[float], list[float]]:
        """The supersteps with their work scaled, and both runs' waits beyond the formulas."""
        calls = [calls] if isinstance(calls, str) else list(calls) or ["sync"]
        steps, waited = sample.steps(self._costs(sample.layout), calls)
        fixed, least = (
            (steps, waited) if base is None else base.steps(self._costs(base.layout), calls)
        )
        if len(fixed) != len(steps):
            raise GraphError(
                f"the baseline has {len(fixed)} supersteps and the small run {len(steps)}: "
                "they must differ only in the size of their input"
            )
        # Compared as totals, since one superstep's time is mostly noise.
        whole = sum(step.seconds for step in steps)
        share = min(sum(step.seconds for step in fixed) / whole, 1) if base and whole else 0
        scale = (share + (1 - share) * factor) * slower
        return [attrs.evolve(step, seconds=step.seconds * scale) for step in steps], waited, least

    def _layout(
        self,
        nodes: int | None,
        machines: int | None,
        members: int | None,
        cores: int | None,
        per_node: float | None = None,
    ) -> Layout:
        """By default a node is as it was here, and more nodes bring their own cores."""
        each = ceil(self.nodes / self.machines)
        machines = None if machines is None else whole_number("machines", machines)
        nodes = whole_number("nodes", nodes) if nodes is not None else None
        nodes = nodes or (machines * each if machines else self.nodes)
        machines = machines or (1 if self.machines == 1 else ceil(nodes / each))
        if machines > nodes:
            raise GraphError(f"{machines} machines need at least as many nodes, not {nodes}")
        share = self.cores / self.nodes
        if cores is not None:
            share = whole_number("cores", cores) / nodes
        elif nodes > self.nodes:
            share = max(share, 1)
        if members is None:
            members = max(round(nodes * (per_node or share)), 1)
        used = min(nodes, whole_number("members", members))
        return Layout(members, used, min(machines, used), max(used * share, 1))

    def _costs(self, layout: Layout) -> Costs:
        def level(name: str, needed: bool) -> Level:
            if needed and name not in self.levels:
                raise GranulesError(
                    f"this calibration has no {name} level: calibrate a deployment that has one, "
                    "and add it with merged()"
                )
            return self.levels[name if needed else THREADS]

        near = level(self.within, layout.nodes > layout.machines)
        far = level(NETWORK, layout.machines > 1)
        return Costs(layout, level(THREADS, True), near, far, self.entry, self.board)

    def _startup(self, layout: Layout, load: Loading, cold: bool) -> dict[str, float]:
        start, unit = self.startup, self.loading
        crowding = max(layout.nodes / layout.cores, 1) / max(self.nodes / self.cores, 1)
        opened = links(ceil(layout.nodes / layout.machines)) + links(layout.machines)
        called = load.calls * unit.calls * layout.nodes / self.nodes
        instances = layout.members - layout.nodes + load.instances
        files = (load.read * unit.read + load.write * unit.write) * layout.crowding
        shared = load.share * unit.share * layout.machines
        streamed = load.publish * unit.publish + load.values * unit.values
        return {
            "launching": cold * (start.launch + start.imports) * crowding,
            "connecting": cold * start.connect * opened,
            "deploying": start.deploy
            + start.deploy_node * (layout.nodes - 1)
            + instances * unit.instances,
            "loading": files + shared + streamed + called + load.collect * unit.collect,
        }

    def merged(self, other: Calibration) -> Self:
        """This calibration, with the levels that only `other` has."""
        connect = max(self.startup.connect, other.startup.connect)
        return attrs.evolve(
            self,
            levels={**other.levels, **self.levels},
            startup=attrs.evolve(self.startup, connect=connect),
        )

    def to_json(self) -> str:
        """Everything, in seconds, bytes and flop/s."""
        return json.dumps(attrs.asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """What `to_json` or `granules calibrate --json` wrote, here or on another machine."""
        try:
            found = json.loads(text)
            levels = {
                name: Level(**{**level, "rows": tuple(Row(**row) for row in level["rows"])})
                for name, level in found["levels"].items()
            }
            startup, loading = Startup(**found["startup"]), Loading(**found["loading"])
            return cls(**{**found, "levels": levels, "startup": startup, "loading": loading})
        except (ValueError, TypeError, KeyError, AttributeError, GraphError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise GranulesError(f"not a calibration: {cause}") from None

    def __str__(self) -> str:
        head, rows = ["level", "p", "r (Mflop/s)", "g (ns/byte)", "g (flops/word)", "l (us)"], []
        for name, level in self.levels.items():
            for row in level.rows:
                g = f"{row.g * 1e9:.3f}", f"{row.g * 8 * row.r:,.0f}"
                rows.append([name, str(row.p), f"{row.r / 1e6:,.0f}", *g, f"{row.l * 1e6:,.1f}"])
        start, unit = self.startup, self.loading
        times = {
            "launch": start.launch,
            "import numpy": start.imports,
            "connect a link": start.connect,
            "deploy a job": start.deploy + start.deploy_node * (self.nodes - 1),
        }
        moves = {n: getattr(unit, n) for n in ("read", "write", "share", "publish", "collect")}
        starting = ", ".join(f"{name} {time * 1e3:,.1f}" for name, time in times.items())
        loading = ", ".join(f"{name} {1e-6 / time:,.0f}" for name, time in moves.items() if time)
        return (
            f"nodes {self.nodes}, machines {self.machines}, cores {self.cores}\n\n"
            f"{Table(head, rows)}\n\nstart-up (ms): {starting}\nloading (MB/s): {loading}"
        )
