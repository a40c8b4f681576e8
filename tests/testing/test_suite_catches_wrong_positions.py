from collections import Counter

import pytest

from granules import DatasetError
from granules.plugin import Batch, Dataset, Partition, Position, Reader
from granules.testing import DatasetSuite, Sample

SHELVES = {name: [f"{name}{n}" for n in range(9)] for name in "abcdef"}


class Shelves(Dataset):
    """Followed lists that are dealt out among the instances, with at most one named fault."""

    follow = True

    def __init__(self, fault):
        self.fault = fault

    def partitions(self, instances):
        names = list(SHELVES)
        return [Partition(f"{n}/{instances}", 1, names[n::instances]) for n in range(instances)]

    def rescale(self, positions, instances):
        cursors = [position.cursor or {} for position in positions]
        if self.fault == "keeps one cursor":
            cursors = cursors[:1]
        places = {name: at for cursor in cursors for name, at in cursor.items()}
        if self.fault == "goes by the fastest":
            places = dict.fromkeys(SHELVES, max(places.values(), default=0))
        return [
            Position(one, {name: places.get(name, 0) for name in one.detail}, False)
            for one in self.partitions(instances)
        ]

    def open(self, partition, cursor, notify):
        return ShelfReader(partition, cursor or {}, self.fault)


class ShelfReader(Reader):
    latest = None

    def __init__(self, partition, cursor, fault):
        self.at, self.fault = Counter({n: cursor.get(n, 0) for n in partition.detail}), fault
        self.prefix = partition.name * (fault == "names origins by partition")

    def read(self, limit):
        if not (waiting := [name for name, at in self.at.items() if at < len(SHELVES[name])]):
            return Batch([], dict(self.at), False)
        if self.latest and self.fault != "ignores the order":
            waiting.sort(key=lambda name: self.latest(self.prefix + name))
        records = []
        for name in waiting[: 2 if self.fault == "mixes origins" and not limit else 1]:
            records += (taken := SHELVES[name][self.at[name] :][:limit])
            self.at[name] += len(taken)
        self.origin = self.prefix + waiting[0]
        return Batch(records, dict(self.at), True)

    def origins(self):
        return [self.prefix + n for n, at in self.at.items() if at or self.fault != "hides origins"]

    def order_by(self, latest):
        self.latest = latest

    def close(self):
        pass


def check(name, fault):
    records = [record for shelf in SHELVES.values() for record in shelf]
    getattr(DatasetSuite(), name)(Sample(lambda: Shelves(fault), records))


MOVING = "test_positions_move_to_any_number_of_instances"
ORIGINS = "test_origins_are_announced_and_read_least_time_first"


@pytest.mark.parametrize(
    ("fault", "name", "complaint"),
    [
        ("keeps one cursor", MOVING, "after changes of size"),
        ("goes by the fastest", MOVING, "after changes of size"),
        ("ignores the order", ORIGINS, "was further behind"),
        ("hides origins", ORIGINS, "not among the origins"),
        ("mixes origins", ORIGINS, "names differ|from the origin"),
        ("names origins by partition", ORIGINS, "names differ"),
    ],
)
def test_the_suite_passes_a_sound_dataset_and_catches_one_that(fault, name, complaint):
    check(name, None)
    with pytest.raises(AssertionError, match=complaint):
        check(name, fault)


def test_partitions_that_depend_on_the_size_do_not_move_without_rescale():
    dataset = Shelves(None)
    positions = [Position(one, None, False) for one in dataset.partitions(2)]
    with pytest.raises(DatasetError, match="Shelves cannot move its positions to 3 instances"):
        Dataset.rescale(dataset, positions, 3)
