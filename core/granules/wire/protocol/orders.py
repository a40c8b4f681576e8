"""The host's requests to a node that may take time. Each is answered from a thread of its own."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from granules.plugin.dataset import Position
from granules.wire.script import Definitions


class Enter(NamedTuple):
    """Take on the host's surroundings."""

    surroundings: bytes  # pickled


class Survey(NamedTuple):
    """Give a dataset's `Listing`, with the mode that was asked for, and perhaps its digest."""

    surroundings: bytes
    definitions: Definitions
    maker: bytes
    mode: str | None
    instances: int
    digest: bool


class Rescale(NamedTuple):
    """Give a dataset's positions for a stage of a new size."""

    surroundings: bytes
    definitions: Definitions
    maker: bytes
    positions: Sequence[Position]
    instances: int


class Replace(NamedTuple):
    """Take a step with each `Replacement` of a job."""

    job: int
    step: Literal["start", "commit", "discard"]
    stages: Sequence[int]


class Count(NamedTuple):
    """Give a job's counters, with or without the spans of its trace."""

    job: int
    spans: bool


class Look(NamedTuple):
    """Give the stacks of a job's running rounds."""

    job: int


class Record(NamedTuple):
    """Give a job's `Track`s since the last such order, and record up to `room` spans more."""

    job: int
    room: int


class Measure(NamedTuple):
    """Give the process's use of processor and memory."""


class Advance(NamedTuple):
    """Move the virtual clock to a time, or to the next tick before it."""

    until: float
    one_tick: bool


class SetClock(NamedTuple):
    """Step the virtual wall clock to a time."""

    time: float


class Pause(NamedTuple):
    """Let these stages start no more rounds. Name those still in one after `patience`."""

    job: int
    stages: Sequence[int]
    patience: float


class Drain(NamedTuple):
    """Wait until these stages have taken their messages, for `patience` at most."""

    job: int
    stages: Sequence[int]
    patience: float


class Prepare(NamedTuple):
    """Wait until each instance has been set up."""

    job: int


class Outlast(NamedTuple):
    """Wait for the end of the rounds that the last `Pause` could not wait for.

    Say whether any is still running after `patience`.
    """

    job: int
    patience: float


class Traffic(NamedTuple):
    """Give the messages sent and received, if all has paused."""

    job: int


class Save(NamedTuple):
    """Give each instance's part of a checkpoint. With `whole`, the last one was not stored."""

    job: int
    whole: bool


class Commit(NamedTuple):
    """The checkpoint is on disk, so write what it holds, unless that has been `applied`.

    The answer lists `Refusal`s. `refused` has, by output, the `batch` of its last, and those that
    are to be left out, with their `stored`.
    """

    job: int
    applied: bool
    refused: dict[tuple[int, int, str], tuple[int, dict[int, int]]]


class Refusal(NamedTuple):
    """A write that a sink did not take at a commit."""

    output: tuple[int, int, str]  # its stage, index and dataset
    batch: int  # its number among the writes in the checkpoint
    stored: int  # its first records, which the sink has all the same
    why: str
    records: bytes
