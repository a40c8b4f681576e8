"""From a graph to a plan: checks, placement, the sharing out of data, and deployment."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Final, NamedTuple, TypeVar

from granules.host.cluster.modules import Modules
from granules.host.cluster.shared import Shares
from granules.host.jobs.letters import bound_datasets
from granules.host.jobs.loading import Loading, dump, part_for
from granules.host.jobs.observers import Audience
from granules.host.jobs.placement import place, share_out
from granules.host.jobs.run import Run
from granules.host.jobs.runs import Runs
from granules.kernel.ending import cycles
from granules.model.errors import (
    GranulesError,
    GraphError,
    NodeLost,
    TaskError,
)
from granules.model.graph import Edge, Graph, Stage
from granules.model.task import DatasetSpec, Items, Task
from granules.plugin.broker import Claim, Lease
from granules.plugin.dataset import Partition, Position
from granules.plugin.observer import check_states
from granules.plugin.registry import Plugins
from granules.wire import datasets
from granules.wire.bundle import Bundle
from granules.wire.protocol import orders
from granules.wire.protocol.plan import DatasetPlan, EdgePlan, JobPlan, Layout, Listing, StagePlan
from granules.wire.recipes import Program

MOST_CHANNELS: Final = 2_000_000
R = TypeVar("R", bound=Run)


class Resources(NamedTuple):
    """What a runtime has for its jobs."""

    runs: Runs
    shares: Shares
    modules: Modules
    plugins: Plugins


class Planner:
    """Pickles a graph, which fixes its tasks as they are now, and can then deploy it."""

    def __init__(
        self,
        graph: Graph,
        resources: Resources,
        named: Mapping[str, DatasetSpec],
        audience: Audience,
        traced: bool,
    ) -> None:
        self.submitted, self.traced = time.time(), traced
        self.audience, self.runs, self.shares = audience, resources.runs, resources.shares
        bundle = Bundle(resources.shares.regions)
        self.asked = [
            check_states(s.task.observed if isinstance(s.task, Task) else ()) for s in graph.stages
        ]
        self.stages, self.edges, self.bundle = graph.stages, graph.edges, bundle
        self.numbers = {stage: number for number, stage in enumerate(self.stages)}
        self._check()
        self.is_program = isinstance(self.stages[0].task, Program)  # whose values are kept
        self.tasks = [self._dumps(s.task, f"the task of stage {s.name!r}", s) for s in self.stages]
        self.routes = [
            e.route if isinstance(e.route, str) else self._dumps(e.route, f"the route of {e!r}")
            for e in self.edges
        ]
        # By stage and name. What a first plan settles holds through recoveries.
        self.makers: dict[tuple[int, str], bytes] = {}
        self.modes: dict[tuple[int, str], str | None] = {}
        self.settled: dict[tuple[int, str], Listing] = {}
        self.claims: dict[tuple[int, str], int] = {}
        self.layouts: dict[tuple[int, str], Layout] = {}
        self.items: dict[tuple[int, str], Items] = {}
        self.letters: dict[tuple[int, str], str | None] = {}
        self.digests = False  # whether listings must have them
        for stage in self.stages:
            for name, (spec, letters) in bound_datasets(stage, named).items():
                self._bind(stage, name, spec, resources.plugins)
                self.letters[self.numbers[stage], name] = letters
        try:
            self.definitions = bundle.definitions()
        except Exception as error:
            raise GranulesError(f"a class of this job cannot be pickled: {error}") from error
        self.modules = resources.modules
        self.surroundings = self.modules.surroundings()

    def keep_tasks(self) -> None:
        """Copies what the tasks' pickles share with the host, for deployments after `submit`."""
        self.digests = True
        self.tasks = [[data, *map(bytearray, buffers)] for data, *buffers in self.tasks]

    def lay_out(self, layouts: Mapping[tuple[int, str], Layout]) -> None:
        """Takes those that a checkpoint has."""
        for key, layout in layouts.items():
            if key in self.items and layout.cut != self.layouts[key].cut:
                self._cut_items(key, layout.cut or self.stages[key[0]].instances)
        self.layouts |= layouts

    def refresh(self, plan: JobPlan) -> None:
        """Gives a plan the layouts as they are now."""
        for (number, name), layout in self.layouts.items():
            bound = plan.stages[number].datasets
            bound[name] = bound[name]._replace(layout=layout)

    def alias(self, aliases: Mapping[str, str]) -> None:
        """Lets a checkpoint name classes as they were called before."""
        names = self.definitions.names
        older = {old: names[new] for old, new in aliases.items() if new in names}
        self.definitions = self.definitions._replace(names={**older, **names})

    def rescale(
        self, plan: JobPlan, key: tuple[int, str], positions: list[Position], folder: Path
    ) -> list[Position]:
        """A dataset's positions for the size that its stage has now."""
        ranks = plan.stages[key[0]].ranks
        surroundings = self.modules.part_for(self.surroundings, ranks[0])
        order = orders.Rescale(
            surroundings, self.definitions, self.makers[key], positions, len(ranks)
        )
        moved: list[Position] = self._ask(ranks[0], order)
        self.check_rescale(plan, key, moved, folder)
        return moved

    def check_rescale(
        self, plan: JobPlan, key: tuple[int, str], moved: list[Position], folder: Path
    ) -> None:
        """Raises if a stream has values that no instance would take from these positions."""
        if claim := claims(plan, folder).get(key):
            start = self.layouts[key].start
            start = plan.position if start is None else start
            self.runs.broker.broker().check_rescale(claim, [one.cursor for one in moved], start)

    def lease(self, plan: JobPlan, folder: Path | None) -> list[tuple[int, Lease]]:
        """For the plan's subscriptions, each with its stage."""
        wanted = claims(plan, folder).items()
        return [(key[0], self.runs.broker.broker().lease(claim)) for key, claim in wanted]

    def remember(self, modes: Mapping[tuple[int, str], str]) -> str | None:
        """Takes the directions that a checkpoint has, or says which contradicts the graph's."""
        for key, mode in modes.items():
            asked, what = (
                self.modes[key],
                f"dataset {key[1]!r} of stage {self.stages[key[0]].name!r}",
            )
            if asked and (asked == "read") != (mode == "read"):
                return f"{what} had mode={mode!r}, and has mode={asked!r}"
            if asked not in (None, mode):
                logging.getLogger("granules").warning("%s goes on with mode=%r", what, mode)
            self.modes[key] = mode
        return None

    def new_run(self, kind: type[R]) -> R:
        run = kind(self.runs, self.bundle, self.audience, self.asked)
        run.submitted = self.submitted
        return run

    def plan(self, seed: int, anywhere: bool = False) -> tuple[JobPlan, list[int]]:
        """A plan for the nodes that are up, and their ranks.

        With `anywhere`, a stage whose own nodes are down goes to others.
        """
        cluster, runs = self.runs.cluster, self.runs
        ranks = cluster.ready()
        self.shares.settle()
        with cluster.lock:
            if not cluster.peers.keys() >= set(ranks):
                raise NodeLost("a node was lost a moment ago")
            islands = {rank: cluster.peers[rank].island for rank in ranks}
            nodes = [cluster.peers[rank].settings for rank in ranks]
            load = runs.load.copy()
            placed = [
                place(stage, nodes, cluster.settings, load, anywhere) for stage in self.stages
            ]
            sizes = [2 * stage.instances for stage in self.stages] + list(
                map(_channels, self.edges)
            )
            firsts = list(accumulate(sizes, initial=runs.reserve(sum(sizes))))
            self.claims = self.claims or {key: runs.reserve(1) for key in self.makers}
        stages = [self._stage(n, placed[n], firsts[n]) for n in range(len(self.stages))]
        for key, maker in self.makers.items():
            layout = self.layouts[key]
            size = layout.cut or self.stages[key[0]].instances
            listing = self._survey(key, placed[key[0]][0], size)
            shares = share_out(listing.partitions, size, listing.timed)
            listing = listing._replace(partitions=())
            data = DatasetPlan(maker, listing, shares, key in self.items, self.claims[key], layout)
            stages[key[0]].datasets[key[1]] = data._replace(letters=self.letters[key])
        streams = any(data.listing.topic for stage in stages for data in stage.datasets.values())
        edges = [
            EdgePlan(e.name, *self._ends(e), route, e.feedback, e.capacity, first)
            for e, route, first in zip(self.edges, self.routes, firsts[len(stages) :], strict=False)
        ]
        plan = JobPlan(
            firsts[0],
            seed,
            self.definitions,
            self.surroundings.modules if self.digests else (),
            stages,
            edges,
            self._cycles(self.edges),
            {n.rank: n.machine for n in nodes},
            islands,
            self.traced,
            os.urandom(8).hex(),
            False,
            runs.broker.broker().position() if streams else None,
        )
        return plan, ranks

    def deploy(
        self,
        run: Run,
        plan: JobPlan,
        ranks: list[int],
        drafts: bool = True,
    ) -> None:
        """Has the nodes load the job, whose `leases` must be there.

        It starts the job too, unless something is left to do first: `run.started` tells.
        """
        cluster = self.runs.cluster
        drafts = drafts and any(stage.replaced for stage in plan.stages)
        starts = not (plan.checkpointed or drafts or run.leases or self.audience.listeners)
        if starts and not plan.definitions.pickles:  # which another job's instances may need
            working = {rank for stage in plan.stages for rank in stage.ranks}
            ranks = [r for r in ranks if r in working or not self.modules.has(self.surroundings, r)]
        loading = Loading(run, starts)
        parts = [(r, self.modules.part_for(self.surroundings, r), *dump(plan, r)) for r in ranks]
        with cluster.lock:
            cluster.check_open()
            run.attach(part_for(None, plan), ranks)
            loading.send(parts)
        try:
            loading.wait()
            if drafts:
                run.replace("start")
        except BaseException:
            with cluster.lock:
                run.detach()
            raise

    def _survey(self, key: tuple[int, str], rank: int, size: int) -> Listing:
        if key in self.settled:
            return self.settled[key]
        surroundings = self.modules.part_for(self.surroundings, rank)
        order = orders.Survey(
            surroundings, self.definitions, self.makers[key], self.modes[key], size, self.digests
        )
        listing: Listing = self._ask(rank, order)
        if listing.mode == "read":
            self.modes[key] = "read"
        else:
            self.settled[key] = listing
        return listing

    def _ask(self, rank: int, order: object) -> Any:
        try:
            return self.runs.cluster.ask([(rank, order)])[0]
        except TaskError as error:
            raise error.__cause__ if isinstance(error.__cause__, GranulesError) else error from None

    def _stage(self, number: int, ranks: list[int], first: int) -> StagePlan:
        stage, audience = self.stages[number], self.audience
        return StagePlan(
            name=stage.name,
            task=self.tasks[number],
            ranks=ranks,
            schedule=stage.schedule,
            gang=stage.gang,
            on_error=stage.on_error,
            datasets={},
            saved={},
            observed=audience.transitions | self.asked[number] if audience.listeners else None,
            first=first,
            timeout=stage.timeout,
        )

    def _check(self) -> None:
        if not self.stages:
            raise GraphError("the graph has no stage")
        for cycle in self._cycles(edge for edge in self.edges if not edge.feedback):
            names = ", ".join(repr(self.stages[number].name) for number in sorted(cycle))
            raise GraphError(
                f"the cycle through {names} could deadlock: connect one of its edges with "
                "feedback=True"
            )
        if (channels := sum(map(_channels, self.edges))) > MOST_CHANNELS:
            raise GraphError(
                f"the edges join {channels:,} pairs of instances, and the limit is "
                f"{MOST_CHANNELS:,}: use fewer instances, or route='same'"
            )

    def _ends(self, edge: Edge) -> tuple[int, int]:
        return self.numbers[edge.source], self.numbers[edge.target]

    def _cycles(self, edges: Iterable[Edge]) -> list[frozenset[int]]:
        return cycles(map(self._ends, edges)) if self.edges else []

    def _bind(self, stage: Stage, name: str, spec: DatasetSpec | Items, plugins: Plugins) -> None:
        what, key = f"dataset {name!r} of stage {stage.name!r}", (self.numbers[stage], name)
        maker: Any = datasets.HeldItems
        self.layouts[key] = Layout(str(key[0]))
        if isinstance(spec, Items):
            self.items[key] = spec
            self._cut_items(key, stage.instances)
        else:
            cls = plugins.find("dataset", spec.kind)
            maker = partial(datasets.build, spec.kind, cls, spec.args, dict(spec.options))
            self.modes[key] = datasets.split_mode(spec.options)[0]
        self.makers[key] = self._dumps(maker, what)

    def _cut_items(self, key: tuple[int, str], size: int) -> None:
        records, stage = self.items[key].records, self.stages[key[0]]
        dumps = partial(self._dumps, what=f"dataset {key[1]!r} of stage {stage.name!r}")
        cuts = [len(records) * index // size for index in range(size + 1)]
        partitions = [
            Partition(str(index), 1, datasets.pickle_items(list(records[start:end]), dumps))
            for index, (start, end) in enumerate(pairwise(cuts))
        ]
        self.modes[key], self.settled[key] = "read", Listing("read", partitions)

    def _dumps(self, value: Any, what: str, stage: Stage | None = None) -> Any:
        try:
            if stage is not None:
                return self.bundle.task(value, self.numbers[stage], stage.instances)
            return self.bundle.dumps(value)
        except Exception as error:
            raise GranulesError(
                f"{what} cannot be pickled: {error}. Make what cannot travel in setup()"
            ) from error


def claims(plan: JobPlan, folder: Path | None) -> dict[tuple[int, str], Claim]:
    """By stage and name, its subscriptions. `folder` is that of its checkpoints."""
    found = {}
    for number, stage in enumerate(plan.stages):
        for name, data in stage.datasets.items():
            if data.listing.topic and data.listing.mode == "read":
                own = f"{data.layout.label}-{name.encode(errors='replace').hex()}"
                journal = str(folder / f"stream-{plan.name}-{own}") if folder else None
                found[number, name] = Claim(data.claim, *data.listing.topic, stage.ranks, journal)
    return found


def _channels(edge: Edge) -> int:
    return edge.source.instances * (1 if edge.route == "same" else edge.target.instances)
