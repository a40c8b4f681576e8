"""The contract of a dataset."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

from granules.model.errors import DatasetError


class Partition(NamedTuple):
    """A part of a dataset that one instance reads.

    `name` is unique in the dataset. `weight` is its cost in any unit, such as bytes, and `detail`
    is whatever `open` needs. `version` changes when the records of a partition that is not followed
    do, so that a checkpoint of other data is refused. All are pickled.
    """

    name: str
    weight: float = 1
    detail: Any = None
    version: Any = None


class Batch(NamedTuple):
    """The result of a read.

    `cursor` is a small value that can be pickled: a reader opened there goes on after `records`.
    `more` says that another read may give records now. Without it, the partition has ended or, if
    the dataset is followed, waits for `notify`.
    """

    records: Any
    cursor: Any
    more: bool


class Reader(ABC):
    """An open partition. One thread uses it at a time."""

    skipped: int = 0
    """The malformed records that it has left out, as it was asked to."""

    progress: float = 0.0
    """The share of the partition that it has passed, from 0 to 1, if it can tell."""

    @abstractmethod
    def read(self, limit: int | None) -> Batch:
        """At most `limit` records, or with None a batch of a handy size. It never waits."""

    @abstractmethod
    def close(self) -> None:
        """Frees files and threads. No `notify` follows."""


class Sink(ABC):
    """One instance's output. One thread uses it at a time."""

    done: int = 0
    """For a named writer, the records that all its earlier sinks flushed. See `Dataset.sink`."""

    @abstractmethod
    def write(self, records: Any) -> None:
        """Takes records, as they are now."""

    @abstractmethod
    def flush(self) -> None:
        """A round that wrote has ended: lets other processes see its records."""

    @abstractmethod
    def close(self) -> None:
        """Flushes, and frees what is open."""


class Dataset(ABC):
    """Data that is read in partitions.

    It is built on each node from the arguments of `dataset(kind, ...)`, in the directory that the
    host had at `submit`: make paths absolute there. Whether a task reads or writes it shows only
    when the task does, so the constructor checks its arguments and touches nothing. Bad input
    raises `DatasetError`, with one line that names the place and the cause.
    """

    follow: bool = False
    """Whether partitions stay open for more records, until the job is stopped."""

    @abstractmethod
    def partitions(self, instances: int) -> Sequence[Partition]:
        """The partitions for a stage of that size, in the order of the data.

        It is called on one node. Each instance gets a run of neighbours, of about equal weight.
        """

    @abstractmethod
    def open(self, partition: Partition, cursor: Any, notify: Callable[[], None]) -> Reader:
        """Opens a partition at a cursor, or with None at its start.

        A followed partition calls `notify`, from any thread, when there may be more to read.
        """

    def join(self, batches: Sequence[Any]) -> Any:
        """The records of several batches as one batch. Of no batches, an empty one."""
        return list(chain.from_iterable(batches))

    def sink(self, index: int, instances: int, writer: str | None = None) -> Sink:
        """The output of one instance, opened at its first `ctx.write`.

        A job with checkpoints names the `writer`, the same after every recovery, and does not write
        again the first `Sink.done` records. So each is written once if a flush is durable, and
        stores its records and that count together or not at all.
        """
        raise DatasetError(f"a {type(self).__name__} cannot be written")
