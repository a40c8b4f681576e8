"""What a job has done so far."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from granules.wire.plan import JobPlan


@attrs.frozen
class InstanceStats:
    index: int
    node: int
    state: str
    rounds: int
    failures: int


@attrs.frozen
class DatasetStats:
    """Counts of records. `skipped` ones were malformed, or were left in a stream at the end."""

    records: int = 0
    skipped: int = 0


@attrs.frozen
class StageStats:
    instances: list[InstanceStats]
    datasets: dict[str, DatasetStats]

    @property
    def rounds(self) -> int:
        return sum(instance.rounds for instance in self.instances)

    @property
    def failures(self) -> int:
        return sum(instance.failures for instance in self.instances)


@attrs.frozen
class EdgeStats:
    """Counts of messages. `dropped` ones were for a task that had finished, or that left them."""

    name: str
    source: str
    target: str
    sent: int = 0
    received: int = 0
    duplicates: int = 0
    dropped: int = 0


@attrs.frozen
class JobStats:
    stages: dict[str, StageStats]
    edges: list[EdgeStats]


def gather(plan: JobPlan, nodes: Iterable[Mapping[str, Any]], finished: bool) -> JobStats:
    """Adds up the counters of the nodes."""
    instances: list[list[InstanceStats]] = [[] for _ in plan.stages]
    totals = [Counter[str]() for _ in plan.edges]
    read: list[dict[str, DatasetStats]] = [{} for _ in plan.stages]
    for counters in nodes:
        for stage, name, records, skipped in counters["datasets"]:
            was = read[stage].get(name, DatasetStats())
            read[stage][name] = DatasetStats(was.records + records, was.skipped + skipped)
        for stage, *fields in counters["instances"]:
            instances[stage].append(InstanceStats(*fields))
        for total, counts in zip(totals, counters["edges"], strict=True):
            total.update(counts)
    if finished:  # some were still on their way when their receiver's node counted
        for total in totals:
            total["dropped"] = max(total["sent"] - total["received"] - total["duplicates"], 0)
    names = [stage.name for stage in plan.stages]
    return JobStats(
        {
            name: StageStats(sorted(found, key=lambda instance: instance.index), datasets)
            for name, found, datasets in zip(names, instances, read, strict=True)
        },
        [
            EdgeStats(edge.name, names[edge.source], names[edge.target], **total)
            for edge, total in zip(plan.edges, totals, strict=True)
        ],
    )
