"""From a graph to a plan: checks, placement, the sharing out of data, and deployment."""

from __future__ import annotations

import os
import sys
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import accumulate, count, pairwise
from typing import Any, Final, TypeVar

from granules.host.cluster.console import levels
from granules.host.jobs.observers import Audience
from granules.host.jobs.placement import place, share_out
from granules.host.jobs.run import Run
from granules.host.startup import Engine
from granules.kernel.ending import cycles
from granules.model.errors import (
    DatasetError,
    GranulesError,
    GraphError,
    NodeLost,
    TaskError,
    unknown,
)
from granules.model.graph import Edge, Graph, Stage
from granules.model.task import DatasetSpec, Items, Task
from granules.plugin.dataset import Partition
from granules.plugin.observer import check_states
from granules.plugin.options import check_options
from granules.plugin.registry import Plugins
from granules.wire import datasets
from granules.wire.code import Bundle
from granules.wire.plan import DatasetPlan, EdgePlan, JobPlan, StagePlan, Surroundings
from granules.wire.streams import StreamPlan

MOST_CHANNELS: Final = 2_000_000
R = TypeVar("R", bound=Run)


class Planner:
    """Pickles a graph, which fixes its tasks as they are now, and can then deploy it."""

    def __init__(
        self,
        graph: Graph,
        engine: Engine,
        named: Mapping[str, DatasetSpec],
        audience: Audience,
        traced: bool,
    ) -> None:
        self.submitted, self.traced = time.time(), traced
        self.subscriptions: int | None = None  # the first of their ids, which outlast a recovery
        self.audience, self.engine, plugins = audience, engine, engine.plugins
        bundle = Bundle(engine.shares.tokens)
        self.asked = [
            check_states(s.task.observed if isinstance(s.task, Task) else ()) for s in graph.stages
        ]
        self.stages, self.edges, self.bundle = graph.stages, graph.edges, bundle
        self.numbers = {stage: number for number, stage in enumerate(self.stages)}
        self._check()
        self.tasks = [self._dumps(s.task, f"the task of stage {s.name!r}") for s in self.stages]
        self.routes = [
            e.route if isinstance(e.route, str) else self._dumps(e.route, f"the route of {e!r}")
            for e in self.edges
        ]
        self.makers: dict[tuple[Stage, str], bytes] = {}
        self.streams: dict[tuple[Stage, str], tuple[StreamPlan, bool]] = {}
        self.held: dict[tuple[Stage, str], list[Partition]] = {}
        for stage in self.stages:
            for name, spec in stage.datasets.items():
                self._bind(stage, name, spec or _named(stage, name, named), plugins)
        try:
            definitions = bundle.definitions()
        except Exception as error:
            raise GranulesError(f"a class of this job cannot be pickled: {error}") from error
        self.surroundings = surroundings(engine, definitions)
        self.position: Any = None  # where its subscriptions start, if streams are on a broker
        if engine.outside is not None and self.streams:
            self.position = engine.outside.position()

    def new_run(self, kind: type[R]) -> R:
        run = kind(self.engine.runs, self.bundle, self.audience, self.asked)
        run.submitted = self.submitted
        return run

    def plan(self, seed: int, anywhere: bool = False) -> tuple[JobPlan, list[int]]:
        """A plan for the nodes that are up, and their ranks.

        With `anywhere`, a stage whose own nodes are down goes to others.
        """
        cluster, runs = self.engine.cluster, self.engine.runs
        ranks = cluster.ready()
        self.engine.shares.settle()
        with cluster.lock:
            if not cluster.peers.keys() >= set(ranks):
                raise NodeLost("a node was lost a moment ago")
            nodes = [cluster.peers[rank].settings for rank in ranks]
            load = sum((run.load for run in runs.by_id.values()), Counter[int]())
            placed = [
                place(stage, nodes, cluster.settings, load, anywhere) for stage in self.stages
            ]
            sizes = [stage.instances for stage in self.stages] + list(map(_channels, self.edges))
            firsts = list(accumulate(sizes, initial=runs.reserve(sum(sizes))))
            self.subscriptions = self.subscriptions or runs.reserve(len(self.streams))
            subscriptions = count(self.subscriptions)
        stages = [self._stage(n, placed[n], firsts[n]) for n in range(len(self.stages))]
        for (stage, name), (stream, subscribes) in self.streams.items():
            id = next(subscriptions) if subscribes and self.position is None else None
            stream = stream._replace(position=self.position if subscribes else None)
            stages[self.numbers[stage]].streams[name] = stream._replace(id=id)
        edges = [
            EdgePlan(e.name, *self._ends(e), route, e.feedback, e.capacity, first)
            for e, route, first in zip(self.edges, self.routes, firsts[len(stages) :], strict=False)
        ]
        plan = JobPlan(
            firsts[0],
            seed,
            self.surroundings,
            stages,
            edges,
            self._cycles(self.edges),
            {n.rank: n.machine for n in nodes},
            self.traced,
        )
        try:
            for (stage, name), maker in self.makers.items():
                planned = stages[self.numbers[stage]]
                partitions, failure, followed = self.held.get((stage, name)), None, False
                if partitions is None:
                    question = (planned.ranks[0], (self.surroundings, maker, stage.instances))
                    ((partitions, failure, followed),) = cluster.ask("list", [question])
                shares = share_out(partitions, stage.instances)
                planned.datasets[name] = DatasetPlan(
                    maker, shares, failure, followed, (stage, name) in self.held
                )
        except TaskError as error:
            raise error.__cause__ if isinstance(error.__cause__, DatasetError) else error from None
        return plan, ranks

    def deploy(self, run: Run, plan: JobPlan, ranks: list[int]) -> None:
        """Has every node load the job. It does not start it."""
        cluster = self.engine.cluster
        with cluster.lock:
            cluster.check_open()
            run.attach(_part_for(None, plan), ranks)
        try:
            cluster.ask("deploy", [(rank, (_part_for(rank, plan),)) for rank in ranks])
        except BaseException:
            with cluster.lock:
                run.detach()
            raise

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
            streams={},
            saved={},
            observed=audience.transitions | self.asked[number] if audience.listeners else None,
            first=first,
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
        return cycles(map(self._ends, edges))

    def _bind(self, stage: Stage, name: str, spec: DatasetSpec | Items, plugins: Plugins) -> None:
        what = f"dataset {name!r} of stage {stage.name!r}"
        maker: Any = datasets.HeldItems
        if isinstance(spec, Items):
            records, size = spec.records, stage.instances
            cuts = [len(records) * index // size for index in range(size + 1)]
            self.held[stage, name] = [
                Partition(str(index), 1, self._dumps(list(records[start:end]), what))
                for index, (start, end) in enumerate(pairwise(cuts))
            ]
        elif spec.kind == "stream":
            check_options("dataset('stream')", datasets.stream_options, spec.options, spec.args)
            topic, topics, key, subscribes = datasets.stream_options(*spec.args, **spec.options)
            stream = StreamPlan(topic, topics, key and self._dumps(key, what), None)
            self.streams[stage, name] = stream, subscribes
            return
        else:
            cls = plugins.find("dataset", spec.kind)
            maker = partial(datasets.build, spec.kind, cls, spec.args, spec.options)
        self.makers[stage, name] = self._dumps(maker, what)

    def _dumps(self, value: Any, what: str) -> bytes:
        try:
            return self.bundle.dumps(value)
        except Exception as error:
            raise GranulesError(
                f"{what} cannot be pickled: {error}. Make what cannot travel in setup()"
            ) from error


def _channels(edge: Edge) -> int:
    return edge.source.instances * (1 if edge.route == "same" else edge.target.instances)


def _part_for(rank: int | None, plan: JobPlan) -> JobPlan:
    """The plan without the tasks and data that belong to other nodes."""
    stages = []
    for stage in plan.stages:
        bound = {
            name: data._replace(
                shares={i: share for i, share in data.shares.items() if stage.ranks[i] == rank}
            )
            for name, data in stage.datasets.items()
        }
        saved = {i: record for i, record in stage.saved.items() if stage.ranks[i] == rank}
        task = stage.task if rank in stage.ranks else b""
        stages.append(stage._replace(task=task, datasets=bound, saved=saved))
    return plan._replace(stages=stages)


def _named(stage: Stage, name: str, named: Mapping[str, DatasetSpec]) -> DatasetSpec:
    if name not in named:
        raise GraphError(
            f"a dataset of stage {stage.name!r} is not bound, and no config supplies it: "
            + unknown("dataset", name, named)
        )
    return named[name]


def surroundings(engine: Engine, definitions: bytes) -> Surroundings:
    try:
        directory = os.getcwd()
    except OSError:
        directory = None
    path = [os.path.abspath(entry) for entry in sys.path]
    return Surroundings(path, directory, levels(), engine.modules.offer(engine.remote), definitions)
