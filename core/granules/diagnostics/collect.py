"""Adding up the counters of a job's nodes."""

import time
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from granules.diagnostics.counters import JobCounters
from granules.diagnostics.stacks import culprits_first
from granules.diagnostics.view import JobStats
from granules.model.stats import (
    DatasetStats,
    EdgeStats,
    GangStats,
    Holdback,
    InstanceStats,
    NodeStats,
    StageStats,
    Superstep,
)
from granules.model.version import VERSION
from granules.wire.protocol.stacks import round_stack


def gather(job: JobCounters) -> JobStats:
    plan, nodes, ended = job.plan, list(job.nodes.values()), job.ended
    started = job.started or ended or time.time()
    rows: dict[str, list[list[Any]]] = {}
    for kind in "instances", "datasets", "gangs", "watermarks":
        rows[kind] = [[] for _ in plan.stages]
        for node in nodes:
            for stage, *fields in node[kind]:
                rows[kind][stage].append(fields)
    names = [stage.name for stage in plan.stages]
    silent = tuple(round_stack(row, names) for row in job.silent)
    running = [] if ended else [round_stack(r, names) for node in nodes for r in node["running"]]
    oldest = {stack.stage: stack for stack in reversed(culprits_first([*running, *silent]))}
    ages = [] if ended else [*(node["oldest"] for node in nodes), *(one.age for one in silent)]
    marks = {
        name: {index: rest for index, *rest in found}
        for name, found in zip(names, rows["watermarks"], strict=True)
    }
    saved = max((ended or time.time()) - (job.checkpointed or started), 0.0)
    stages = {
        stage.name: StageStats(
            [InstanceStats(*fields) for fields in sorted(rows["instances"][number])],
            _datasets(rows["datasets"][number]),
            _gang(rows["gangs"][number]) if stage.gang else None,
            min((mark[0] for mark in marks[stage.name].values()), default=None),
            None if ended else _holdback(stage.name, marks),
            oldest.get(stage.name),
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
        oldest_round=max(ages, default=0.0),
        checkpoints=job.checkpoints,
        checkpoint_age=saved if plan.checkpointed else None,
        silent=silent,
    )


def _holdback(stage: str, marks: dict[str, dict[int, list[Any]]]) -> Holdback | None:
    """Follows the slowest inputs upstream, from the instance whose timers are furthest behind."""
    waiting = [(mark[0], index) for index, mark in marks[stage].items() if mark[2] and mark[3]]
    if not waiting:
        return None
    index, behind = min(waiting)[1], False
    while (mark := marks[stage].get(index)) and mark[3]:  # feedback is left out, so this ends
        watermark, furthest, _, (kind, *slowest) = mark
        behind |= furthest > watermark
        if kind == "partition":
            dataset, partition, silent = slowest
            text = f"partition {partition!r} of dataset {dataset!r} in {stage}[{index}]"
            return Holdback(text, behind, silent)
        stage, index = slowest
    return Holdback(f"the sender {stage}[{index}]", behind, None)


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
