"""What the host knows of a job at one moment, from which its stats and its trace are made."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from granules.wire.protocol.plan import JobPlan
from granules.wire.protocol.stacks import Running


class JobCounters(NamedTuple):
    """`nodes` has the counters of each rank. Times are in seconds since the epoch."""

    id: str
    state: str
    metadata: Mapping[str, Any]
    cores: int
    plan: JobPlan
    submitted: float
    started: float
    ended: float | None
    nodes: dict[int, dict[str, Any]]
    silent: Sequence[Running] = ()  # what runs on the nodes that do not answer
    checkpoints: int = 0
    checkpointed: float = 0.0
