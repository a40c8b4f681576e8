import pytest

from granules.plugin import Batch, Dataset, Partition, Reader
from granules.testing import DatasetSuite, Sample


class Queue(Dataset):
    """Numbers that are forgotten once they are acknowledged, with at most one named fault."""

    def __init__(self, fault):
        self.numbers, self.fault = list(range(40)), fault

    def partitions(self, instances):
        return [Partition("queue")]

    def open(self, partition, cursor, notify):
        return Consumer(self, cursor or 0)

    def forget(self, below):
        self.numbers = [number for number in self.numbers if number >= below]


class Consumer(Reader):
    def __init__(self, queue, at):
        self.queue, self.at = queue, at

    def read(self, limit):
        records = [number for number in self.queue.numbers if number >= self.at][:limit]
        self.at = records[-1] + 1 if records else self.at
        if self.queue.fault == "in read":
            self.queue.forget(self.at)
        return Batch(records, self.at, bool(records))

    def committed(self, cursor):
        self.queue.forget(self.at if self.queue.fault == "past the cursor" else cursor)

    def close(self):
        if self.queue.fault == "in close":
            self.queue.forget(self.at)


def check(queue):
    sample = Sample(lambda: queue, range(40))
    DatasetSuite().test_a_crash_loses_nothing_that_was_not_committed(sample)


def test_the_suite_passes_a_source_that_acknowledges_what_is_committed():
    check(queue := Queue(None))
    assert 0 < len(queue.numbers) < 40


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [("in read", "before any commit"), ("in close", "before any"), ("past the cursor", "past a")],
)
def test_the_suite_catches_a_source_that_acknowledges(fault, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check(Queue(fault))
