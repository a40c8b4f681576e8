"""Adding up the counters of a job's nodes."""

import time
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from granules.diagnostics.counters import JobCounters
from granules.diagnostics.view import JobStats
from granules.model.stats import (
    DatasetStats,
    EdgeStats,
    GangStats,
    InstanceStats,
    NodeStats,
    StageStats,
    Superstep,
)
from granules.model.version import VERSION


def gather(job: JobCounters) -> JobStats:
    plan, nodes, ended = job.plan, list(job.nodes.values()), job.ended
    started = job.started or ended or time.time()
    rows: dict[str, list[list[Any]]] = {}
    for kind in "instances", "datasets", "gangs":
        rows[kind] = [[] for _ in plan.stages]
        for node in nodes:
            for stage, *fields in node[kind]:
                rows[kind][stage].append(fields)
    stages = {
        stage.name: StageStats(
            [InstanceStats(*fields) for fields in sorted(rows["instances"][number])],
            _datasets(rows["datasets"][number]),
            _gang(rows["gangs"][number]) if stage.gang else None,
        )
        for number, stage in enumerate(plan.stages)
    }
    edges = []
    for number, edge in enumerate(plan.edges):
        total: Any = Counter()
        for node in nodes:
            total.update(node["edges"][number])
        if ended:  # some were still on their way when their receiver's node counted
            total["dropped"] = max(total["sent"] - total["received"] - total["duplicates"], 0)
        ends = plan.stages[edge.source].name, plan.stages[edge.target].name
        edges.append(EdgeStats(edge.name, *ends, **total))
    return JobStats(
        id=job.id,
        version=VERSION,
        state=job.state,
        metadata=job.metadata,
        submitted=job.submitted,
        started=started,
        ended=ended,
        elapsed=max((ended or time.time()) - started, 0.0),
        stages=stages,
        edges=edges,
        nodes=[
            NodeStats(node["node"][0], plan.machines[rank], *node["node"][1:])
            for rank, node in sorted(job.nodes.items(), key=lambda item: item[1]["node"])
        ],
        cores=job.cores,
    )


def _datasets(rows: Sequence[Sequence[Any]]) -> dict[str, DatasetStats]:
    by_name: dict[str, list[Sequence[Any]]] = {}
    for name, *fields in rows:
        by_name.setdefault(name, []).append(fields)
    found = {}
    for name, feeds in by_name.items():
        progress, *counts = zip(*feeds, strict=True)
        records, skipped, size, backlog = map(sum, counts)
        share = None
        if None not in progress:
            done, weight = map(sum, zip(*progress, strict=True))
            share = done / weight if weight else 1.0
        found[name] = DatasetStats(records, skipped, share, size, backlog)
    return found


def _gang(nodes: Sequence[Sequence[Any]]) -> GangStats:
    steps = []
    for step in zip(*(kept for kept, _, _ in nodes), strict=False):
        _, work, wait, h = zip(*step, strict=True)
        steps.append(Superstep(max(work), max(h), min(wait), sum(work) / len(work)))
    # Of later steps each node has only totals, and their maximum is a little under the true sum.
    work, wait, h = zip(*([rest for _, _, rest in nodes] or [(0, 0, 0)]), strict=True)
    every = [*steps, Superstep(max(work), int(max(h)), min(wait), fmean(work))]
    count = len(steps) + min((count for _, count, _ in nodes), default=0)
    return GangStats(steps, count, *(sum(column) for column in zip(*every, strict=True)))
