"""The contract of a dataset."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from itertools import chain
from typing import Any, NamedTuple

from granules.model.errors import DatasetError


class Partition(NamedTuple):
    """A part of a dataset that one instance reads. All its fields are pickled.

    Attributes:
        name: A name that is unique in the dataset.
        weight: The cost of reading it, in any unit, such as bytes.
        detail: Whatever `Dataset.open` needs.
        version: A value that changes when the records do, unless the dataset is followed. A
            checkpoint of other data is then refused.
    """

    name: str
    weight: float = 1
    detail: Any = None
    version: Any = None


class Position(NamedTuple):
    """How far a partition has been read.

    Attributes:
        partition: The partition.
        cursor: The cursor of its last batch, or None if it has never been read.
        ended: Whether it has been read to its end.
    """

    partition: Partition
    cursor: Any
    ended: bool


class Batch(NamedTuple):
    """The result of a read.

    Attributes:
        records: The records, such as a list, an array or a table.
        cursor: A small value that can be pickled. A reader that is opened there goes on after
            `records`.
        more: Whether another read may give records now. If not, the partition has ended or, if the
            dataset is followed, waits for `notify`.
    """

    records: Any
    cursor: Any
    more: bool


def _storable(raw: str | bytes) -> str:
    """Text that any format can hold. What is not UTF-8 is written as escapes."""
    data = raw.encode(errors="backslashreplace") if isinstance(raw, str) else bytes(raw)
    return data.decode(errors="backslashreplace")


class Reader(ABC):
    """An open partition. One thread uses it at a time."""

    skipped: int = 0
    """The malformed records that it has left out, as it was asked to."""

    dead_letters: list[dict[str, str]] | None = None
    """Where `reject` puts them. The runtime sets it after `open` if they are to be kept."""

    progress: float = 0.0
    """The share of the partition that it has passed, from 0 to 1, if it can tell."""

    origin: str | None = None
    """Which of its `origins` the last batch came from."""

    @abstractmethod
    def read(self, limit: int | None) -> Batch:
        """At most `limit` records, or with None a batch of a handy size. It never waits."""

    def reject(self, place: str, raw: str | bytes, error: object) -> None:
        """Counts a malformed record as `skipped`, and keeps it if the user asked for dead letters.

        A dataset that was given `on_malformed="skip"` calls it in the `read` whose cursor passes
        the record, so that each is kept once.
        """
        self.skipped += 1
        if self.dead_letters is not None:
            letter = {"record": raw, "error": str(error), "place": place}
            self.dead_letters.append({key: _storable(text) for key, text in letter.items()})

    def origins(self) -> Collection[str] | None:
        """For a partition that mixes sequences, such as files: all that may still give records.

        Event time is kept for each, so those that have not been read yet are among them. A name
        stays the same across restarts, changes of size and log rotations. It is asked after each
        read. None means that the partition is one sequence.
        """
        return None

    def order_by(self, latest: Callable[[str], float]) -> None:  # noqa: B027 (most are one sequence)
        """Follows `open` if the dataset has event time. `latest` gives an origin's latest time.

        From then on each batch has one `origin`: of those with records waiting, the one whose
        latest time is least.
        """

    def committed(self, cursor: Any) -> None:  # noqa: B027 (most keep nothing for a recovery)
        """The job no longer needs the records before `cursor`, so they may be acknowledged.

        With checkpoints, one that holds the cursor has been stored. Without, the round that took
        them is over. Later records may have been read by then, and those are still needed. A cursor
        may come twice. The last comes before `close`, unless the job fails or is cancelled.

        It may come from another thread, during a `read`, and must not wait.
        """

    def wants_commit(self) -> bool:
        """Whether its source sends no more until `committed`. That brings a checkpoint forward.

        It is asked after each read, and of a `Feed` at each `notify` too. It must not wait.
        """
        return False

    @abstractmethod
    def close(self) -> None:
        """Frees files and threads. No `notify` follows."""


class Feed(Reader):
    """An open partition that records are pushed to, as from a broker. See `Dataset.pushed`.

    Its own methods may be called from any thread. None calls `notify`, and only `wait_ready` waits.
    """

    def wait_ready(self) -> None:
        """Waits, for a bounded time, until what is sent from now on will reach it, or raises.

        `submit` waits for it. A feed that is opened at a checkpoint's cursor is not asked.
        """

    def traffic(self) -> tuple[int, int]:
        """The bytes that have been taken and the records that wait, if it can tell."""
        return 0, 0

    @abstractmethod
    def state(self) -> tuple[bool, bool]:
        """Whether records or a failure wait, and whether more may yet come."""

    @abstractmethod
    def stop(self) -> None:
        """Makes it end after all that has been sent to it by now."""


class Sink(ABC):
    """One instance's output. One thread uses it at a time.

    An error is taken for the records' fault, unless it stems from an `OSError`, a database's
    `OperationalError` or a `DatasetError(..., outage=True)`. Those always fail the job.
    """

    done: int = 0
    """For a named writer, the records that all its earlier sinks flushed. See `Dataset.sink`."""

    @abstractmethod
    def write(self, records: Any) -> None:
        """Takes records, as they are now: whatever the task gave to `ctx.write`."""

    @abstractmethod
    def flush(self) -> None:
        """Lets other processes see its records."""

    def end_round(self) -> None:
        """A round that wrote has ended. A format that needs large blocks may flush later."""
        self.flush()

    @abstractmethod
    def close(self) -> None:
        """Flushes, and frees what is open."""


class Replacement(ABC):
    """An output that takes the place of a dataset's records, whole, once its job is done.

    `start`, `commit` and `discard` are called on each machine that has an instance, one call at a
    time. The machines may or may not share their files, and a crash may repeat any call. An upgrade
    may change the number of instances: what those that have gone wrote is committed with the rest.
    """

    @abstractmethod
    def start(self) -> None:
        """Makes an empty draft, unless there is one. A job that resumes calls it again."""

    @abstractmethod
    def sink(self, index: int, writer: str | None = None) -> Sink:
        """As `Dataset.sink`, into the draft."""

    def rehearsal(self, index: int) -> Sink | None:
        """As `Dataset.rehearsal`, for the draft."""
        return None

    @abstractmethod
    def commit(self) -> None:
        """Puts the draft in the old records' place. With no draft, that has been done."""

    @abstractmethod
    def discard(self) -> None:
        """Removes the draft, if there is one."""


class Dataset(ABC):
    """Data that is read in partitions.

    It is built on each node from the arguments of `dataset(kind, ...)`, in the directory that the
    host had at `submit`: make paths absolute there. It may turn out an input or an output, so the
    constructor checks its arguments and touches nothing. `mode=` is the runtime's, and is not
    passed on. Bad input raises `DatasetError`, with one line that names the place and the cause.
    """

    follow: bool = False
    """Whether partitions stay open for more records, until the job is stopped."""

    pushed: bool = False
    """Whether its followed partitions are `Feed`s, which open at once and without waiting.

    They bring a round only when records wait, can end by themselves, and drain after a stop.
    """

    has_event_time: bool = False
    """Whether it was given the runtime's `time=`. That is set just after the constructor."""

    reader_name: str | None = None
    """In a job with checkpoints, a name for this input that outlasts recoveries and upgrades.

    The runtime sets it before `open`, for a source that keeps a session for each of its readers.
    """

    is_cancelled: Callable[[], bool] = staticmethod(lambda: False)
    """For a sink that waits: whether to give up, as its job was cancelled or has failed."""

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

    def rescale(self, positions: Sequence[Position], instances: int) -> Sequence[Position]:
        """The positions for a stage of a new size, given those of all its old instances, in order.

        Readers that are opened at them give each record that was still to come, once. They are
        shared out as `partitions` are: if there are exactly `instances`, each goes to the instance
        of its number. It is called on one node, and changes nothing, since the upgrade may yet be
        refused. A followed dataset whose partitions depend on the size must override it. Such a
        dataset is also asked, with the same size, when its `time` changes.
        """
        if self.follow:
            names = [partition.name for partition in self.partitions(instances)]
            if sorted(names) != sorted(position.partition.name for position in positions):
                raise DatasetError(
                    f"a followed {type(self).__name__} cannot move its positions to {instances} "
                    "instances, since it has no rescale(): keep the stage's size"
                )
        return positions

    def exists(self, instances: int) -> bool:
        """Whether any of it is there, though it be empty. Without `mode=`, that makes it an input.

        By default, whether it has partitions. One that cannot be written is always an input.
        """
        try:
            return type(self).sink is Dataset.sink or bool(self.partitions(instances))
        except DatasetError:
            return False

    def digest(self, partitions: Sequence[Partition]) -> str | None:
        """Text that stands for all that it holds, wherever that lies. Checkpoints ask for it.

        While it stays the same, so does the input, whatever its arguments and its partitions' names
        and versions: each cursor passes to the partition that has the same place in the order.
        """
        return None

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

    def rehearsal(self, index: int, instances: int) -> Sink | None:
        """A sink that refuses what `sink` would, with the same errors, and stores nothing.

        With checkpoints, records reach the real sink only after one commits. They pass through
        this at once, so that a bad one raises where it would without. It is flushed as the real
        one would be. It lasts as long as the instance, so its memory must not grow with
        the records.
        """
        return None

    def replacement(self, name: str, instances: int) -> Replacement:
        """The output for `mode="replace"`. `name` is the job's own, and outlasts a recovery."""
        raise DatasetError(f"a {type(self).__name__} cannot be replaced: use mode='append'")

    def creation(self, name: str, instances: int) -> Replacement | None:
        """For a dataset that is missing and has no `mode=`: a draft, if it is to appear whole.

        It may yet prove to be a missing input, so nothing is made unless a sink or a rehearsal is
        opened. A job that resumes after that goes on with the `replacement` of the same name.
        """
        return None
