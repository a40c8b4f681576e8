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


class StackFrame(NamedTuple):
    """One line of a Python stack. `code` is its text, if the host has the file."""

    file: str
    line: int
    function: str
    code: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}" + (self.code and f" ({self.code})")


@attrs.frozen
class RoundStack:
    """A running round, setup, call or teardown, as `what` says, and its `age` in seconds.

    `frames` is its stack, outermost first, and `line` the innermost of those in the user's code.
    `waits` says how it waits for other instances, if it does. While C code holds a node's GIL,
    `stage` and `index` may be unknown, and `age` is how long the node has been silent.
    """

    stage: str | None
    index: int | None
    node: int
    what: str
    age: float
    frames: tuple[StackFrame, ...]
    line: StackFrame | None
    waits: str | None

    @property
    def summary(self) -> str:
        """The instance, its age and its line."""
        who = self.what
        if self.stage is not None:
            who += f" of {self.stage}[{'?' if self.index is None else self.index}]"
        waits = f", and waits {self.waits}" if self.waits else ""
        where = f", at {self.line}" if self.line else ""
        return f"{who} on node {self.node} has run for {self.age:,.1f} s{waits}{where}"

    def __str__(self) -> str:
        lines = [self.summary]
        for file, line, function, code in self.frames:
            lines += [f'  File "{file}", line {line}, in {function}', f"    {code}"]
        return "\n".join(filter(str.strip, lines))


@attrs.frozen
class Holdback:
    """The `input` that keeps a stage's timers waiting: a sender or a partition, in words.

    `behind` is whether another input is ahead of it, and `silent` a partition's seconds without a
    record.
    """

    input: str
    behind: bool
    silent: float | None


@attrs.frozen
class Bottleneck:
    """What `explain()` says, and the names of the `stage` and `edge` that it blames, if any."""

    text: str
    stage: str | None = None
    edge: str | None = None


TOTALS = [field.name for field in attrs.fields(InstanceStats)[3:]] + ["work"]


@attrs.frozen
class StageStats:
    """It has each number of `InstanceStats` too: summed, or for `resident` and `total` the most.

    `watermark` is the least of its instances', or None without event time. `oldest` is its oldest
    running round, of those that wait for no other instance if there are such.
    """

    instances: list[InstanceStats] = attrs.field(repr=False)
    datasets: dict[str, DatasetStats]
    gang: GangStats | None
    watermark: float | None = None
    holdback: Holdback | None = None
    oldest: RoundStack | None = None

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
    """A job's numbers at one moment.

    Attributes:
        id: The job's id.
        version: The version of Granules.
        state: The job's state.
        metadata: What it was submitted with.
        submitted: When it was submitted, in seconds since the epoch.
        started: When it started.
        ended: When it ended, or None.
        elapsed: The seconds from its start to its end, or to now.
        stages: Each stage's numbers, by its name.
        edges: Each edge's numbers.
        nodes: The numbers of each node that has a part in the job.
        cores: The runtime's cores.
        oldest_round: The age of the oldest running round, or 0.
        checkpoints: How many checkpoints it has taken since it was submitted.
        checkpoint_age: The seconds since the last of those, or else since its start. It is None
            for a job that takes no checkpoints.
        silent: What runs on nodes that do not answer. Their counters are the last that they gave.
    """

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
    oldest_round: float = 0.0
    checkpoints: int = 0
    checkpoint_age: float | None = None
    silent: tuple[RoundStack, ...] = ()
