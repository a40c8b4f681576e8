"""A job as the host describes it to the nodes, and a node as the host orders it."""

from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple

from granules.kernel.schedule import Schedule
from granules.plugin.dataset import Partition
from granules.wire.protocol.failure import Failure
from granules.wire.script import Definitions

CAPACITY: Final = 4 << 20
"""Bytes that may wait per sender and receiver, unless the edge says otherwise."""

BACKLOG = 1 << 30  # not `Final`, which would be compiled in: tests lower it
"""Bytes that may wait per sender and receiver where senders are not held back."""

REPORT_WINDOW: Final = 16 << 20
"""Bytes of one instance's reports that may be on their way to the host."""

GRACE: Final = 2.0
"""Seconds that a round has to end after a cancel."""


class Settings(NamedTuple):
    """How a node runs."""

    number: int
    rank: int
    transport: Any
    host: Any  # the host's address
    cores: int  # its share of its machine
    threads: int
    capped: bool  # whether `threads` is a hard cap
    spin: bool  # whether there is a core for each node
    in_host: bool
    virtual: bool  # whether schedules follow a clock that the host moves
    machine: str
    remote: bool
    broker: Any  # makes the plugin that carries the streams

    @property
    def name(self) -> str:
        return f"node {self.number}" + (f" at {self.machine}" if self.remote else "")


class Module(NamedTuple):
    """One of the application's own modules, which the host serves."""

    file: str | None  # a namespace package has none
    is_package: bool
    version: int = 0  # grows when the host loads it again; 0 until the host has imported it
    stamp: tuple[int, int] | None = None  # its file's time and size, when the host read it


class Surroundings(NamedTuple):
    """What the code of a job needs on a node before it can be loaded."""

    path: list[str]
    directory: str | None
    levels: dict[str, int]  # of the host's loggers
    environment: dict[str, str | None]  # the variables that the host has changed or removed
    modules: dict[str, Module]


class Listing(NamedTuple):
    """What a node found a dataset to be."""

    mode: str  # "read", "append", "replace", or "new" for an output because it is missing
    partitions: Sequence[Partition] = ()
    failure: Failure | None = None  # why it cannot be read
    followed: bool = False
    topic: tuple[str, bool] | None = None  # that it claims, and whether records name theirs
    digest: str | None = None  # of an input's records, for a job with checkpoints
    timed: bool = False  # whether it has event time
    may_stall: bool = False  # whether a silent partition of it holds the watermark back for good

    @property
    def is_new(self) -> bool:
        """Whether it is an output only because it is missing. It may yet go through a draft."""
        return self.mode == "new" or (self.mode == "replace" and self.failure is not None)


class Layout(NamedTuple):
    """What a dataset keeps through upgrades. Checkpoints store its fields."""

    label: str  # in the names of its writers and its journal, which stay when stages are renumbered
    cut: int = 0  # the size that its partitions were made for, if the stage has had another since
    start: Any = None  # where its subscription starts, if that was added later than the job's


class TaskUpgrade(NamedTuple):
    """What an upgrade does with one instance's saved attributes."""

    rescheduled: bool = False
    restarts: bool = False  # its state is dropped
    resized: bool = False  # it takes only the attributes that are `shared`
    shared: frozenset[str] = frozenset()  # those that hold a keyed state
    replaced: frozenset[Any] = frozenset()  # which take their new starting values, or go
    renewed: frozenset[Any] = frozenset()  # likewise, unless `setup` has made the same again
    renamed: Mapping[str, str] = {}  # classes
    calls: bool = False  # whether `upgraded` is given its attributes
    earlier: Sequence[tuple[Any, frozenset[Any]]] = ()  # or old instances', with those they altered


class DatasetPlan(NamedTuple):
    maker: bytes  # a pickled function that builds it
    listing: Listing
    shares: dict[int, Sequence[Partition]]  # by index, for the instances of one node
    held: bool  # whether its records came with the job
    claim: int
    layout: Layout
    letters: str | None = None  # the dataset that takes its malformed records


class StagePlan(NamedTuple):
    name: str
    task: Sequence[Any]  # its pickle, and then its large buffers
    ranks: Sequence[int]  # by index
    schedule: Schedule | None
    gang: bool
    on_error: str
    datasets: dict[str, DatasetPlan]
    saved: dict[int, dict[str, Any]]  # from a checkpoint, by index, for the instances of one node
    observed: frozenset[str] | None  # the transitions to tell of; None if there is no observer
    first: int  # names the gang, and starts two runs of channels: for reports, and held publishes
    timeout: float | None = None  # of one round

    @property
    def inputs(self) -> list[DatasetPlan]:
        return [data for data in self.datasets.values() if data.listing.mode == "read"]

    @property
    def subscribes(self) -> bool:
        return any(data.listing.topic for data in self.inputs)

    @property
    def replaced(self) -> list[str]:
        return [name for name, data in self.datasets.items() if data.listing.mode == "replace"]


class EdgePlan(NamedTuple):
    name: str
    source: int
    target: int
    route: str | bytes
    feedback: bool
    capacity: int | None
    first: int

    def channel(self, sender: int, receiver: int, receivers: int) -> int:
        return self.first + (sender if self.route == "same" else sender * receivers + receiver)


class JobPlan(NamedTuple):
    id: int
    seed: int
    definitions: Definitions
    modules: Sequence[str]  # the names of the application's own, in a job with checkpoints
    stages: list[StagePlan]
    edges: list[EdgePlan]
    cycles: list[frozenset[int]]
    machines: dict[int, str]  # by rank
    islands: dict[int, int]  # by rank, the first of those that it can share a board with
    traced: bool
    name: str  # which the job keeps through recoveries
    checkpointed: bool
    position: Any  # where its subscriptions start, on the broker

    def cycle_numbers(self) -> dict[int, int]:
        """By stage, the cycle that it is in."""
        return {stage: number for number, cycle in enumerate(self.cycles) for stage in cycle}

    def entered_cycles(self) -> set[int]:
        """Those that an edge leads into."""
        inside = self.cycle_numbers()
        ends = ((inside.get(edge.source), inside.get(edge.target)) for edge in self.edges)
        return {target for source, target in ends if target is not None and target != source}
