"""The conformance suite of datasets."""

import pickle
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from copy import deepcopy
from math import isfinite
from time import monotonic, sleep
from typing import Any, ClassVar, Final

import attrs

from granules import DatasetError
from granules.plugin import Batch, Dataset, Partition, Position, Reader, Sink
from granules.testing.checks import Background, held, require, require_freed, skip
from granules.testing.positions import read_by_origin, read_on

INSTANCES: Final = (1, 2, 3, 7, 64)
LONGEST_CURSOR: Final = 4096  # bytes, pickled


@attrs.frozen
class Sample:
    """A dataset to test, and what it holds. Some tens of records, in several partitions, do best.

    `build` makes the dataset, as each node does for itself. `records` are in the order of the data;
    where a batch is an Arrow table, they are its rows as dicts.
    For a followed dataset, `append` adds to the data and returns the records that it added. For one
    that can be written, `blank` makes a dataset on a place that holds nothing at first: the same
    place at every call. For one whose data can change between runs, `rewrite` changes a record.
    """

    build: Callable[[], Dataset] = attrs.field(validator=attrs.validators.is_callable())
    records: Sequence[Any] = attrs.field(validator=attrs.validators.min_len(3))
    append: Callable[[], Sequence[Any]] | None = None
    blank: Callable[[], Dataset] | None = None
    rewrite: Callable[[], object] | None = None


class DatasetSuite:
    """Checks a dataset against the contract of `granules.plugin.Dataset`.

    Supply a fixture named `sample`:

        class TestLedger(DatasetSuite):
            @pytest.fixture
            def sample(self, tmp_path):
                path = write_ledger(tmp_path, ENTRIES)
                return Sample(lambda: LedgerDataset(path), ENTRIES)
    """

    patience: ClassVar[float] = 30.0
    """The seconds after which what has not happened is taken never to happen."""

    def plain(self, record: Any) -> Any:
        """A record in a form that `==` can compare. Arrays become lists."""
        return record.tolist() if hasattr(record, "tolist") else record

    def test_partitions_have_unique_names_and_usable_weights(self, sample: Sample) -> None:
        for instances in INSTANCES:
            partitions = _partitions(sample.build(), instances)
            names = [partition.name for partition in partitions]
            require(all(isinstance(name, str) for name in names), f"names are not text: {names}")
            require(len(set(names)) == len(names), f"partitions share a name: {names}")
            for name, weight, *_ in partitions:
                require(isfinite(weight) and weight >= 0, f"{name!r} has the weight {weight}")

    def test_names_and_versions_stay_while_the_data_does(self, sample: Sample) -> None:
        first = _versions(sample)
        self._load(sample.build, 2, None)
        require(_versions(sample) == first, "two listings of the same data differ")

    def test_a_version_changes_with_the_data(self, sample: Sample) -> None:
        if sample.rewrite is None:
            skip("the sample has no `rewrite`, so versions are not checked")
        first = _versions(sample)
        sample.rewrite()
        require(_versions(sample) != first, "the data changed, and no partition's version did")

    def test_every_record_is_read_once_by_any_number_of_instances(self, sample: Sample) -> None:
        for instances in INSTANCES:
            batches = self._load(sample.build, instances, None)
            self._compare(_flat(batches), sample.records, f"with {instances} instance(s)")

    def test_a_read_keeps_to_its_limit(self, sample: Sample) -> None:
        for limit in (1, 2, 7, len(sample.records), sys.maxsize):
            batches = self._load(sample.build, 2, limit)
            most = max((len(batch.records) for batch in batches), default=0)
            require(most <= limit, f"read({limit}) gave {most} records")
            self._compare(_flat(batches), sample.records, f"with a limit of {limit}")

    def test_a_reader_opened_at_any_cursor_goes_on_from_there(self, sample: Sample) -> None:
        step = len(sample.records) // 100 + 1
        for instances, limit in ((1, step), (3, 3 * step), (2, None)):
            for partition in _partitions(sample.build(), instances):
                batches = self._read(sample.build(), partition, None, limit)
                for done, batch in enumerate(batches, 1):
                    cursor = _travelled(batch.cursor, "a cursor")
                    rest = self._read(sample.build(), partition, cursor, None)
                    where = f"in {partition.name!r}, reopened at {cursor!r}"
                    self._compare(_flat(rest), _flat(batches[done:]), where)

    def test_positions_move_to_any_number_of_instances(self, sample: Sample) -> None:
        positions = [Position(one, None, False) for one in _partitions(sample.build(), 3)]
        wanted, found = list(sample.records), list[Any]()
        for turn, instances in enumerate((5, 2, 2, 1, 4, 3)):
            for number, position in enumerate(positions):  # each gets to another place
                reads = (number + turn) % 3
                positions[number], batches = read_on(sample.build(), position, self._batches, reads)
                found += _flat(batches)
            try:
                moved = sample.build().rescale(_travelled(positions, "a position"), instances)
            except DatasetError as error:
                skip(f"the dataset refuses a change of size: {error}")
            positions = _travelled(list(moved), "a position")
            names = [position.partition.name for position in positions]
            require(len(set(names)) == len(names), f"partitions share a name: {names}")
            wanted += sample.append() if sample.append else ()
        deadline, more = monotonic() + self.patience, True
        while more:
            for number, position in enumerate(positions):
                positions[number], batches = read_on(sample.build(), position, self._batches, None)
                found += _flat(batches)
            more = bool(sample.append) and len(found) < len(wanted) and monotonic() < deadline
        self._compare(found, wanted, "after changes of size", ordered=False)

    def test_origins_are_announced_and_read_least_time_first(self, sample: Sample) -> None:
        def read(instances: int, limit: int | None) -> dict[str, list[Any]]:
            partitions = _partitions(sample.build(), instances)
            found = read_by_origin(sample.build(), partitions, self._batches, limit)
            return {name: [r for one in each for r in _rows(one)] for name, each in found.items()}

        if not (singly := read(1, 1)):
            skip("each partition is one sequence")
        for instances, limit in (1, None), (1, 7), (3, 2):
            found = read(instances, limit)
            require(found.keys() == singly.keys(), f"the origins' names differ: {[*found]}")
            for origin, records in found.items():
                self._compare(records, singly[origin], f"from the origin {origin!r}")
        records = [record for each in singly.values() for record in each]
        self._compare(records, sample.records, "in the order of time", ordered=False)

    def test_cursors_are_small(self, sample: Sample) -> None:
        for batch in self._load(sample.build, 1, len(sample.records) // 10 + 1):
            size = len(pickle.dumps(_travelled(batch.cursor, "a cursor")))
            require(size <= LONGEST_CURSOR, f"a cursor takes {size} bytes")

    def test_readers_that_are_open_together_do_not_disturb_each_other(self, sample: Sample) -> None:
        dataset = sample.build()
        partitions = _partitions(dataset, 3) * 2
        found: list[list[Batch]] = [[] for _ in partitions]
        with ExitStack() as stack:
            readers = [stack.enter_context(_open(dataset, p, None)) for p in partitions]
            turns = {n: self._batches(reader, 2) for n, reader in enumerate(readers)}
            while turns:
                for number, batches in list(turns.items()):
                    if (batch := next(batches, None)) is None:
                        del turns[number]
                    else:
                        found[number].append(batch)
        records = [record for batches in found for record in _flat(batches)]
        self._compare(records, [*sample.records] * 2, "with each partition open twice")

    def test_join_makes_one_batch_of_several_or_of_none(self, sample: Sample) -> None:
        dataset = sample.build()
        require(len(dataset.join([])) == 0, "the join of no batches is not empty")
        for limit in (2, sys.maxsize):
            batches = [batch.records for batch in self._load(sample.build, 3, limit)]
            self._compare(dataset.join(batches), sample.records, "after join")

    def test_all_tables_have_one_schema_even_if_they_are_empty(self, sample: Sample) -> None:
        empty = sample.build().join([])
        batches = [
            batch.records
            for instances, limit in ((1, None), (7, 2))
            for batch in self._load(sample.build, instances, limit)
        ]
        if not any(map(_is_table, [empty, *batches])):
            skip("the dataset's batches are not tables")
        require(_is_table(empty), f"the join of no batches is a {type(empty).__name__}")
        for batch in batches:
            require(_is_table(batch), f"a batch of {len(batch)} is a {type(batch).__name__}")
            require(
                batch.schema == empty.schema,
                f"a batch has the columns {_columns(batch)}, but an empty one {_columns(empty)}",
            )

    def test_close_frees_threads_and_descriptors(self, sample: Sample) -> None:
        self._load(sample.build, 1, None)  # whatever is made once for a process
        dataset = sample.build()
        partitions = _partitions(dataset, 2)
        before = held()
        readers = [dataset.open(partition, None, lambda: None) for partition in partitions]
        for reader in readers:
            with closing(reader):
                next(self._batches(reader, 1))
        require_freed(before, self.patience)

    def test_a_followed_dataset_notifies_and_gives_new_records_once(self, sample: Sample) -> None:
        dataset, append = _followed(sample)
        partitions = _partitions(dataset, 2)
        bells = [threading.Event() for _ in partitions]
        with ExitStack() as stack:
            readers = [
                stack.enter_context(_open(dataset, partition, None, bell.set))
                for partition, bell in zip(partitions, bells, strict=True)
            ]
            old = [batch for reader in readers for batch in self._batches(reader, None)]
            self._compare(_flat(old), sample.records, "before any append")
            for _ in range(3):
                added, deadline = append(), monotonic() + self.patience
                found: list[Any] = []
                while len(found) < len(added):
                    require(monotonic() < deadline, "no notify led to the appended records")
                    sleep(0.001)
                    for reader, bell in zip(readers, bells, strict=True):
                        if bell.is_set():
                            bell.clear()
                            found += _flat(list(self._batches(reader, None)))
                self._compare(found, added, "after an append", ordered=False)
            extra = [batch for reader in readers for batch in self._batches(reader, None)]
            self._compare(_flat(extra), [], "with nothing appended")

    def test_what_is_appended_while_closed_is_read_from_the_cursor(self, sample: Sample) -> None:
        dataset, append = _followed(sample)
        partitions = _partitions(dataset, 2)
        cursors = [self._read(dataset, p, None, None)[-1].cursor for p in partitions]
        added, deadline = append(), monotonic() + self.patience
        found: list[Any] = []
        with ExitStack() as stack:
            readers = [
                stack.enter_context(_open(sample.build(), partition, cursor))
                for partition, cursor in zip(partitions, cursors, strict=True)
            ]
            while len(found) < len(added) and monotonic() < deadline:
                found += _flat([b for reader in readers for b in self._batches(reader, None)])
                sleep(0.001)
        self._compare(found, added, "reopened after an append", ordered=False)

    def test_no_notify_follows_close(self, sample: Sample) -> None:
        dataset, append = _followed(sample)
        bell = threading.Event()
        for partition in _partitions(dataset, 2):
            with _open(dataset, partition, None, bell.set) as reader:
                list(self._batches(reader, None))
        bell.clear()
        append()
        require(not bell.wait(0.2), "notify was called after close")

    def test_a_sink_takes_records_as_they_are_and_shows_them_on_flush(self, sample: Sample) -> None:
        blank = _blank(sample)
        dataset, records = blank(), sample.records
        with ExitStack() as stack:
            sinks = [stack.enter_context(closing(dataset.sink(index, 2))) for index in range(2)]
            for sink, share in zip(sinks, (records[:1], records[1:-1]), strict=True):
                batch = _batch(sample, deepcopy(share))
                sink.write(batch)
                _spoil(batch)
                sink.flush()
            flushed = _flat(self._load(blank, 1, None))
            self._compare(flushed, records[:-1], "after flush", ordered=False)
            sinks[0].write(_batch(sample, records[-1:]))
        closed = _flat(self._load(blank, 1, None))
        self._compare(closed, records, "after close", ordered=False)

    def test_a_named_writer_is_told_what_it_has_flushed_before(self, sample: Sample) -> None:
        blank, records = _blank(sample), sample.records
        for writer, done, record in (("one", 0, 0), ("one", 1, 1), ("other", 0, 2), ("one", 2, 0)):
            dataset = blank()
            with closing(dataset.sink(0, 1, writer)) as sink:
                require(sink.done == done, f"{writer!r} flushed {done}, but `done` is {sink.done}")
                sink.write(_batch(sample, records[record : record + 1]))
                sink.flush()

    def test_a_rehearsal_takes_good_records_and_stores_none(self, sample: Sample) -> None:
        blank = _blank(sample)
        _write(blank().sink(0, 1), _batch(sample, sample.records[:1]))
        if (rehearsal := blank().rehearsal(0, 1)) is None:
            skip("the dataset has no `rehearsal`")
        _write(rehearsal, _batch(sample, sample.records[1:]))
        self._compare(_flat(self._load(blank, 1, None)), sample.records[:1], "after a rehearsal")

    def test_it_exists_once_it_has_been_written(self, sample: Sample) -> None:
        if type(sample.build()).exists is Dataset.exists:
            skip("the dataset has no `exists` of its own")
        require(sample.build().exists(2), "a dataset with records does not exist")
        blank = _blank(sample)
        require(not blank().exists(2), "a dataset exists before it is written")
        _write(blank().sink(0, 1), _batch(sample, sample.records[:1]))
        require(blank().exists(2), "a dataset that was written does not exist")

    def test_a_replacement_shows_only_at_its_commit(self, sample: Sample) -> None:
        blank, records = _replaceable(sample), sample.records
        for index, share in enumerate((records[1:2], records[2:])):
            blank().replacement("job", 2).start()  # as each machine does
            _write(blank().replacement("job", 2).sink(index), _batch(sample, share))
        self._compare(_flat(self._load(blank, 1, None)), records[:1], "before commit")
        for when in "after commit", "after a second commit":
            blank().replacement("job", 2).commit()
            self._compare(_flat(self._load(blank, 1, None)), records[1:], when, ordered=False)

    def test_a_discarded_draft_is_gone_and_an_empty_one_empties(self, sample: Sample) -> None:
        blank = _replaceable(sample)
        replacement = blank().replacement("job", 1)
        replacement.start()
        _write(replacement.sink(0), _batch(sample, sample.records[1:]))
        for call in replacement.discard, replacement.discard, replacement.commit:
            call()
        self._compare(_flat(self._load(blank, 1, None)), sample.records[:1], "after discard")
        replacement.start()
        replacement.commit()
        self._compare(_flat(self._load(blank, 1, None)), [], "replaced by nothing")

    def _load(self, build: Callable[[], Dataset], instances: int, limit: int | None) -> list[Batch]:
        """Lists on one dataset and reads on another, as two nodes would."""
        partitions, dataset = _partitions(build(), instances), build()
        return [batch for part in partitions for batch in self._read(dataset, part, None, limit)]

    def _read(
        self, dataset: Dataset, partition: Partition, cursor: Any, limit: int | None
    ) -> list[Batch]:
        with _open(dataset, partition, cursor) as reader:
            return list(self._batches(reader, limit))

    def _batches(self, reader: Reader, limit: int | None) -> Iterator[Batch]:
        """Each read is on another thread, as rounds may be."""
        more, deadline = True, monotonic() + self.patience
        while more:
            require(monotonic() < deadline, "the reader never stops saying that there is more")
            batch = Batch(
                *Background(lambda: reader.read(limit)).result(self.patience, "read waits")
            )
            more = batch.more
            yield batch

    def _compare(self, got: Any, wanted: Any, when: str, ordered: bool = True) -> None:
        found, expected = list(map(self.plain, _rows(got))), list(map(self.plain, wanted))
        require(len(found) == len(expected), f"{when}: {len(found)} records, not {len(expected)}")
        if not ordered:
            for record in expected:
                require(record in found, f"{when}: {record!r} is missing")
                found.remove(record)
            return
        for number, (one, other) in enumerate(zip(found, expected, strict=True)):
            require(one == other, f"{when}: record {number} is {one!r}, not {other!r}")


def _open(
    dataset: Dataset, partition: Partition, cursor: Any, notify: Callable[[], None] = lambda: None
) -> "closing[Reader]":
    return closing(dataset.open(partition, cursor, notify))


def _partitions(dataset: Dataset, instances: int) -> list[Partition]:
    return [_travelled(partition, "a partition") for partition in dataset.partitions(instances)]


def _versions(sample: Sample) -> list[tuple[str, Any]]:
    return [(partition.name, partition.version) for partition in _partitions(sample.build(), 2)]


def _blank(sample: Sample) -> Callable[[], Dataset]:
    if sample.blank is None:
        skip("the sample has no `blank`, so writing is not checked")
    return sample.blank


def _replaceable(sample: Sample) -> Callable[[], Dataset]:
    """The blank dataset, with the first record written to it."""
    blank = _blank(sample)
    if type(blank()).replacement is Dataset.replacement:
        skip("the dataset has no `replacement`, so replacing is not checked")
    _write(blank().sink(0, 1), _batch(sample, sample.records[:1]))
    return blank


def _write(sink: Sink, records: Any) -> None:
    with closing(sink):
        sink.write(records)


def _followed(sample: Sample) -> tuple[Dataset, Callable[[], Sequence[Any]]]:
    if sample.append is None:
        skip("the sample has no `append`, so following is not checked")
    dataset = sample.build()
    require(dataset.follow, "the sample has an `append`, but its dataset's `follow` is false")
    return dataset, sample.append


def _travelled(value: Any, what: str) -> Any:
    try:
        return pickle.loads(pickle.dumps(value))
    except Exception as error:
        raise AssertionError(f"{what} cannot be pickled: {error}") from error


def _flat(batches: Sequence[Batch]) -> list[Any]:
    return [record for batch in batches for record in _rows(batch.records)]


def _is_table(batch: Any) -> bool:
    return hasattr(batch, "to_pylist") and hasattr(batch, "schema")


def _columns(table: Any) -> str:
    return ", ".join(f"{field.name}: {field.type}" for field in table.schema)


def _rows(batch: Any) -> Any:
    return batch.to_pylist() if _is_table(batch) else batch


def _batch(sample: Sample, records: Sequence[Any]) -> Any:
    """Records in the form of the dataset's batches."""
    if _is_table(empty := (dataset := sample.build()).join([])):
        return type(empty).from_pylist(list(records), empty.schema)
    return dataset.join([records])


def _spoil(batch: Any) -> None:
    """Changes a batch in place, as a task that reuses it would."""
    if hasattr(batch, "fill"):
        batch.fill(0)
    elif isinstance(batch, list):
        for record in batch:
            if isinstance(record, dict | list):
                record.clear()
        batch.clear()
