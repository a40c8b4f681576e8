"""The checks of a dataset's partitions, readers and cursors."""

import pickle
import sys
from contextlib import ExitStack, closing
from math import isfinite
from time import monotonic
from typing import Any, Final

from granules import DatasetError
from granules.plugin import Batch, Position
from granules.testing.checks import held, require, require_freed, skip
from granules.testing.datasets.positions import read_by_origin, read_on
from granules.testing.datasets.sample import (
    Sample,
    SampleChecks,
    is_table,
    opened,
    partitions_of,
    records_of,
    rows_of,
    travelled,
)

INSTANCES: Final = (1, 2, 3, 7, 64)
LONGEST_CURSOR: Final = 4096  # bytes, pickled


class ReadingChecks(SampleChecks):
    def test_partitions_have_unique_names_and_usable_weights(self, sample: Sample) -> None:
        for instances in INSTANCES:
            partitions = partitions_of(sample.build(), instances)
            names = [partition.name for partition in partitions]
            require(all(isinstance(name, str) for name in names), f"names are not text: {names}")
            require(len(set(names)) == len(names), f"partitions share a name: {names}")
            for name, weight, *_ in partitions:
                require(isfinite(weight) and weight >= 0, f"{name!r} has the weight {weight}")

    def test_names_and_versions_stay_while_the_data_does(self, sample: Sample) -> None:
        first = _versions(sample)
        self.load_batches(sample.build, 2, None)
        require(_versions(sample) == first, "two listings of the same data differ")

    def test_a_version_changes_with_the_data(self, sample: Sample) -> None:
        if sample.rewrite is None:
            skip("the sample has no `rewrite`, so versions are not checked")
        first = _versions(sample)
        sample.rewrite()
        require(_versions(sample) != first, "the data changed, and no partition's version did")

    def test_every_record_is_read_once_by_any_number_of_instances(self, sample: Sample) -> None:
        for instances in INSTANCES:
            batches = self.load_batches(sample.build, instances, None)
            self.compare_records(
                records_of(batches), sample.records, f"with {instances} instance(s)"
            )

    def test_a_read_keeps_to_its_limit(self, sample: Sample) -> None:
        for limit in (1, 2, 7, len(sample.records), sys.maxsize):
            batches = self.load_batches(sample.build, 2, limit)
            most = max((len(batch.records) for batch in batches), default=0)
            require(most <= limit, f"read({limit}) gave {most} records")
            self.compare_records(records_of(batches), sample.records, f"with a limit of {limit}")

    def test_a_reader_opened_at_any_cursor_goes_on_from_there(self, sample: Sample) -> None:
        step = len(sample.records) // 100 + 1
        for instances, limit in ((1, step), (3, 3 * step), (2, None)):
            for partition in partitions_of(sample.build(), instances):
                batches = self.read_partition(sample.build(), partition, None, limit)
                for done, batch in enumerate(batches, 1):
                    cursor = travelled(batch.cursor, "a cursor")
                    rest = self.read_partition(sample.build(), partition, cursor, None)
                    where = f"in {partition.name!r}, reopened at {cursor!r}"
                    self.compare_records(records_of(rest), records_of(batches[done:]), where)

    def test_positions_move_to_any_number_of_instances(self, sample: Sample) -> None:
        positions = [Position(one, None, False) for one in partitions_of(sample.build(), 3)]
        wanted, found = list(sample.records), list[Any]()
        for turn, instances in enumerate((5, 2, 2, 1, 4, 3)):
            for number, position in enumerate(positions):  # each gets to another place
                reads = (number + turn) % 3
                positions[number], batches = read_on(
                    sample.build(), position, self.batches_of, reads
                )
                found += records_of(batches)
            try:
                moved = sample.build().rescale(travelled(positions, "a position"), instances)
            except DatasetError as error:
                skip(f"the dataset refuses a change of size: {error}")
            positions = travelled(list(moved), "a position")
            names = [position.partition.name for position in positions]
            require(len(set(names)) == len(names), f"partitions share a name: {names}")
            wanted += sample.append() if sample.append else ()
        deadline, more = monotonic() + self.patience, True
        while more:
            for number, position in enumerate(positions):
                positions[number], batches = read_on(
                    sample.build(), position, self.batches_of, None
                )
                found += records_of(batches)
            more = bool(sample.append) and len(found) < len(wanted) and monotonic() < deadline
        self.compare_records(found, wanted, "after changes of size", ordered=False)

    def test_origins_are_announced_and_read_least_time_first(self, sample: Sample) -> None:
        def read(instances: int, limit: int | None) -> dict[str, list[Any]]:
            partitions = partitions_of(sample.build(), instances)
            found = read_by_origin(sample.build(), partitions, self.batches_of, limit)
            return {name: [r for one in each for r in rows_of(one)] for name, each in found.items()}

        if not (singly := read(1, 1)):
            skip("each partition is one sequence")
        for instances, limit in (1, None), (1, 7), (3, 2):
            found = read(instances, limit)
            require(found.keys() == singly.keys(), f"the origins' names differ: {[*found]}")
            for origin, records in found.items():
                self.compare_records(records, singly[origin], f"from the origin {origin!r}")
        records = [record for each in singly.values() for record in each]
        self.compare_records(records, sample.records, "in the order of time", ordered=False)

    def test_cursors_are_small(self, sample: Sample) -> None:
        for batch in self.load_batches(sample.build, 1, len(sample.records) // 10 + 1):
            size = len(pickle.dumps(travelled(batch.cursor, "a cursor")))
            require(size <= LONGEST_CURSOR, f"a cursor takes {size} bytes")

    def test_readers_that_are_open_together_do_not_disturb_each_other(self, sample: Sample) -> None:
        dataset = sample.build()
        partitions = partitions_of(dataset, 3) * 2
        found: list[list[Batch]] = [[] for _ in partitions]
        with ExitStack() as stack:
            readers = [stack.enter_context(opened(dataset, p, None)) for p in partitions]
            turns = {n: self.batches_of(reader, 2) for n, reader in enumerate(readers)}
            while turns:
                for number, batches in list(turns.items()):
                    if (batch := next(batches, None)) is None:
                        del turns[number]
                    else:
                        found[number].append(batch)
        records = [record for batches in found for record in records_of(batches)]
        self.compare_records(records, [*sample.records] * 2, "with each partition open twice")

    def test_join_makes_one_batch_of_several_or_of_none(self, sample: Sample) -> None:
        dataset = sample.build()
        require(len(dataset.join([])) == 0, "the join of no batches is not empty")
        for limit in (2, sys.maxsize):
            batches = [batch.records for batch in self.load_batches(sample.build, 3, limit)]
            self.compare_records(dataset.join(batches), sample.records, "after join")

    def test_all_tables_have_one_schema_even_if_they_are_empty(self, sample: Sample) -> None:
        empty = sample.build().join([])
        batches = [
            batch.records
            for instances, limit in ((1, None), (7, 2))
            for batch in self.load_batches(sample.build, instances, limit)
        ]
        if not any(map(is_table, [empty, *batches])):
            skip("the dataset's batches are not tables")
        require(is_table(empty), f"the join of no batches is a {type(empty).__name__}")
        for batch in batches:
            require(is_table(batch), f"a batch of {len(batch)} is a {type(batch).__name__}")
            require(
                batch.schema == empty.schema,
                f"a batch has the columns {_columns(batch)}, but an empty one {_columns(empty)}",
            )

    def test_close_frees_threads_and_descriptors(self, sample: Sample) -> None:
        self.load_batches(sample.build, 1, None)  # whatever is made once for a process
        dataset = sample.build()
        partitions = partitions_of(dataset, 2)
        before = held()
        readers = [dataset.open(partition, None, lambda: None) for partition in partitions]
        for reader in readers:
            with closing(reader):
                next(self.batches_of(reader, 1))
        require_freed(before, self.patience)


def _versions(sample: Sample) -> list[tuple[str, Any]]:
    return [(partition.name, partition.version) for partition in partitions_of(sample.build(), 2)]


def _columns(table: Any) -> str:
    return ", ".join(f"{field.name}: {field.type}" for field in table.schema)
