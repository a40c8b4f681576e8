"""The checks of a source that goes on: new records, and acknowledging the old."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from time import monotonic, sleep
from typing import Any

from granules.plugin import Batch, Dataset, Reader
from granules.testing.checks import Background, require, skip
from granules.testing.datasets.sample import (
    Sample,
    SampleChecks,
    opened,
    partitions_of,
    records_of,
)


class FollowingChecks(SampleChecks):
    def test_a_followed_dataset_notifies_and_gives_new_records_once(self, sample: Sample) -> None:
        dataset, append = _followed(sample)
        partitions = partitions_of(dataset, 2)
        bells = [threading.Event() for _ in partitions]
        with ExitStack() as stack:
            readers = [
                stack.enter_context(opened(dataset, partition, None, bell.set))
                for partition, bell in zip(partitions, bells, strict=True)
            ]
            old = [batch for reader in readers for batch in self.batches_of(reader, None)]
            self.compare_records(records_of(old), sample.records, "before any append")
            for _ in range(3):
                added, deadline = append(), monotonic() + self.patience
                found: list[Any] = []
                while len(found) < len(added):
                    require(monotonic() < deadline, "no notify led to the appended records")
                    sleep(0.001)
                    for reader, bell in zip(readers, bells, strict=True):
                        if bell.is_set():
                            bell.clear()
                            found += records_of(list(self.batches_of(reader, None)))
                self.compare_records(found, added, "after an append", ordered=False)
            extra = [batch for reader in readers for batch in self.batches_of(reader, None)]
            self.compare_records(records_of(extra), [], "with nothing appended")

    def test_what_is_appended_while_closed_is_read_from_the_cursor(self, sample: Sample) -> None:
        dataset, append = _followed(sample)
        partitions = partitions_of(dataset, 2)
        cursors = [self.read_partition(dataset, p, None, None)[-1].cursor for p in partitions]
        added, deadline = append(), monotonic() + self.patience
        found: list[Any] = []
        with ExitStack() as stack:
            readers = [
                stack.enter_context(opened(sample.build(), partition, cursor))
                for partition, cursor in zip(partitions, cursors, strict=True)
            ]
            while len(found) < len(added) and monotonic() < deadline:
                found += records_of(
                    [b for reader in readers for b in self.batches_of(reader, None)]
                )
                sleep(0.001)
        self.compare_records(found, added, "reopened after an append", ordered=False)

    def test_no_notify_follows_close(self, sample: Sample) -> None:
        dataset, append = _followed(sample)
        bell = threading.Event()
        for partition in partitions_of(dataset, 2):
            with opened(dataset, partition, None, bell.set) as reader:
                list(self.batches_of(reader, None))
        bell.clear()
        append()
        require(not bell.wait(0.2), "notify was called after close")

    def test_a_crash_loses_nothing_that_was_not_committed(self, sample: Sample) -> None:
        partitions = partitions_of(sample.build(), 2)
        cursors: list[Any] = [None] * len(partitions)
        owed = list(sample.records)
        for when in "at first", "after a crash before any commit", "after a crash past a commit":
            with ExitStack() as stack:
                dataset = sample.build()
                readers = [
                    stack.enter_context(opened(dataset, partition, cursor))
                    for partition, cursor in zip(partitions, cursors, strict=True)
                ]
                found = self._gather(readers, len(owed), dataset.follow)
                records = [record for batches in found for record in records_of(batches)]
                self.compare_records(records, owed, when, ordered=False)
                if when == "after a crash before any commit":
                    halves = [(len(batches) - 1) // 2 for batches in found]
                    cursors = [one[at].cursor for one, at in zip(found, halves, strict=True)]
                    owed = [
                        record
                        for batches, at in zip(found, halves, strict=True)
                        for record in records_of(batches[at + 1 :])
                    ]
                    for reader, cursor in [*zip(readers, cursors, strict=True)] * 2:
                        if cursor is not None:
                            commit = Background(partial(reader.committed, cursor))
                            commit.result(self.patience, "committed waits")

    def _gather(self, readers: list[Reader], count: int, follow: bool) -> list[list[Batch]]:
        """Each reader's batches, which are small, until they hold so many records in all."""
        found: list[list[Batch]] = [[] for _ in readers]
        deadline, limit = monotonic() + self.patience, count // 20 + 1
        while True:
            for reader, batches in zip(readers, found, strict=True):
                new = list(self.batches_of(reader, limit))
                batches += [batch for batch in new if len(batch.records) or not batches]
            enough = sum(len(batch.records) for batches in found for batch in batches) >= count
            if enough or not follow or monotonic() > deadline:
                return found
            sleep(0.001)


def _followed(sample: Sample) -> tuple[Dataset, Callable[[], Sequence[Any]]]:
    if sample.append is None:
        skip("the sample has no `append`, so following is not checked")
    dataset = sample.build()
    require(dataset.follow, "the sample has an `append`, but its dataset's `follow` is false")
    return dataset, sample.append
