"""The records of what a job has done so far. Times are in seconds."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs


@attrs.frozen
class InstanceStats:
    """`busy` is the time in rounds, of which `cpu` was computing and `synced` in a gang's calls.

    `held` is the time that a full output kept it back, of which `blocked` was inside rounds.
    `resident` counts from its setup, and `total` from the job's start. `messages_in` and its kin
    count what travels along edges.
    """

    index: int
    node: int
    state: str
    rounds: int
    failures: int
    queued: float
    cpu: float
    busy: float
    setup: float
    held: float
    synced: float
    resident: float
    total: float
    messages_in: int
    bytes_in: int
    messages_out: int
    bytes_out: int
    blocked: float = 0.0
    teardown: float = 0.0
    reports: int = 0
    report_bytes: int = 0
    published: int = 0
    published_bytes: int = 0

    @property
    def work(self) -> float:
        """The time in its own code, less that spent waiting for other instances."""
        return self.setup + max(self.busy - self.synced - self.blocked, 0) + self.teardown


@attrs.frozen
class DatasetStats:
    """`skipped` records were malformed, or were left in a stream at the end.

    `share` is the part that has been read, from 0 to 1, or None for input with no end. For a
    stream, `bytes` have been read and a `backlog` of values waits.
    """

    records: int
    skipped: int
    share: float | None
    bytes: int = 0
    backlog: int = 0


class Superstep(NamedTuple):
    """`w` is the most time that a node computed, and `h` the most bytes that a member sent or
    received. `wait` is the least that a node then waited: the cost of the exchange itself.
    """

    w: float
    h: int
    wait: float
    mean_w: float


@attrs.frozen
class GangStats:
    """The first 20,000 `supersteps`, and totals over all `count` of them. A round's end is one."""

    supersteps: list[Superstep] = attrs.field(repr=False)
    count: int
    w: float
    h: int
    wait: float
    mean_w: float


TOTALS = [field.name for field in attrs.fields(InstanceStats)[3:]] + ["work"]


@attrs.frozen
class StageStats:
    """It has each number of `InstanceStats` too: summed, or for `resident` and `total` the most."""

    instances: list[InstanceStats] = attrs.field(repr=False)
    datasets: dict[str, DatasetStats]
    gang: GangStats | None

    def __getattr__(self, name: str) -> Any:
        if name not in TOTALS:
            raise AttributeError(name)
        values = [getattr(instance, name) for instance in self.instances]
        return max(values, default=0) if name in ("resident", "total") else sum(values)


@attrs.frozen
class EdgeStats:
    """Counts of messages. `dropped` ones were for a task that had finished, or that left them.

    `backlog` is what waits now, and `full` the time that it was full, summed over its senders.
    """

    name: str
    source: str
    target: str
    sent: int = 0
    bytes: int = 0
    received: int = 0
    duplicates: int = 0
    dropped: int = 0
    backlog: int = 0
    backlog_bytes: int = 0
    full: float = 0.0


@attrs.frozen
class NodeStats:
    """The process's `cpu` time since the job began, for any job, and its resident `memory`.

    `crowded` is the time that its workers waited for a core, summed. Only Linux measures it.
    """

    node: int
    machine: str
    pid: int
    cpu: float
    memory: int
    crowded: float = 0.0


@attrs.frozen
class JobRecord:
    """`submitted`, `started` and `ended` are in seconds since the epoch."""

    id: str
    version: str
    state: str
    metadata: Mapping[str, Any]
    submitted: float
    started: float
    ended: float | None
    elapsed: float
    stages: dict[str, StageStats]
    edges: list[EdgeStats]
    nodes: list[NodeStats]
    cores: int = 1
