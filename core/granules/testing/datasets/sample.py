"""A dataset to test, and the ways of reading it that all the checks share."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from time import monotonic
from typing import Any, ClassVar

import attrs

from granules.plugin import Batch, Dataset, Partition, Reader
from granules.testing.checks import Background, require


@attrs.frozen
class Sample:
    """A dataset to test, and what it holds. Some tens of records, in several partitions, do best.

    Attributes:
        build: Makes the dataset, as each node does for itself.
        records: What it holds, in order. Where a batch is an Arrow table, they are its rows as
            dicts.
        append: For a followed dataset: adds to the data, and returns the records that it added.
        blank: For a dataset that can be written: makes one on a place that holds nothing at first.
            It must be the same place at every call.
        rewrite: For a dataset whose data can change between runs: changes a record.
    """

    build: Callable[[], Dataset] = attrs.field(validator=attrs.validators.is_callable())
    records: Sequence[Any] = attrs.field(validator=attrs.validators.min_len(3))
    append: Callable[[], Sequence[Any]] | None = None
    blank: Callable[[], Dataset] | None = None
    rewrite: Callable[[], object] | None = None


class SampleChecks:
    patience: ClassVar[float] = 30.0
    """The seconds after which what has not happened is taken never to happen."""

    def plain(self, record: Any) -> Any:
        """A record in a form that `==` can compare. Arrays become lists."""
        return record.tolist() if hasattr(record, "tolist") else record

    def load_batches(
        self, build: Callable[[], Dataset], instances: int, limit: int | None
    ) -> list[Batch]:
        """Lists on one dataset and reads on another, as two nodes would."""
        partitions, dataset = partitions_of(build(), instances), build()
        return [
            batch
            for part in partitions
            for batch in self.read_partition(dataset, part, None, limit)
        ]

    def read_partition(
        self, dataset: Dataset, partition: Partition, cursor: Any, limit: int | None
    ) -> list[Batch]:
        """Reads a partition from a cursor to its end, and returns the batches."""
        with opened(dataset, partition, cursor) as reader:
            return list(self.batches_of(reader, limit))

    def batches_of(self, reader: Reader, limit: int | None) -> Iterator[Batch]:
        """Each read is on another thread, as rounds may be."""
        more, deadline = True, monotonic() + self.patience
        while more:
            require(monotonic() < deadline, "the reader never stops saying that there is more")
            batch = Batch(
                *Background(lambda: reader.read(limit)).result(self.patience, "read waits")
            )
            more = batch.more
            yield batch

    def compare_records(self, got: Any, wanted: Any, when: str, ordered: bool = True) -> None:
        """Fails unless the records are those wanted. `when` starts the message."""
        found, expected = list(map(self.plain, rows_of(got))), list(map(self.plain, wanted))
        require(len(found) == len(expected), f"{when}: {len(found)} records, not {len(expected)}")
        if not ordered:
            for record in expected:
                require(record in found, f"{when}: {record!r} is missing")
                found.remove(record)
            return
        for number, (one, other) in enumerate(zip(found, expected, strict=True)):
            require(one == other, f"{when}: record {number} is {one!r}, not {other!r}")


def opened(
    dataset: Dataset, partition: Partition, cursor: Any, notify: Callable[[], None] = lambda: None
) -> "closing[Reader]":
    return closing(dataset.open(partition, cursor, notify))


def partitions_of(dataset: Dataset, instances: int) -> list[Partition]:
    return [travelled(partition, "a partition") for partition in dataset.partitions(instances)]


def travelled(value: Any, what: str) -> Any:
    try:
        return pickle.loads(pickle.dumps(value))
    except Exception as error:
        raise AssertionError(f"{what} cannot be pickled: {error}") from error


def records_of(batches: Sequence[Batch]) -> list[Any]:
    return [record for batch in batches for record in rows_of(batch.records)]


def is_table(batch: Any) -> bool:
    return hasattr(batch, "to_pylist") and hasattr(batch, "schema")


def rows_of(batch: Any) -> Any:
    return batch.to_pylist() if is_table(batch) else batch
