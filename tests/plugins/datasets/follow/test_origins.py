import gzip
import threading
from contextlib import ExitStack, closing
from math import inf

import pytest

from granules.plugin import Position
from granules_plugins.datasets.csv.dataset import CsvDataset
from granules_plugins.datasets.follow import log_reader, rotation
from granules_plugins.datasets.text.plain import TextDataset

removes = pytest.mark.posix("a removed file to lose its name while it is open")


class Timed:
    """Reads lines that are a name and a time, as a source with event time does."""

    def __init__(self, dataset, partition, cursor):
        self.news, self.latest, self.got = threading.Event(), {}, []
        self.reader = dataset.open(partition, cursor, self.news.set)
        self.reader.order_by(lambda origin: self.latest.get(origin, -inf))

    def read(self, limit=None):
        records, self.cursor, more = self.reader.read(limit)
        self.got += records
        if records:
            self.latest[self.reader.origin] = int(records[-1].split()[1])
        return more

    def drain(self, limit=None):
        while self.read(limit):
            pass
        return self

    def watermark(self):
        return min((self.latest.get(one, -inf) for one in self.reader.origins()), default=inf)


@pytest.fixture
def timed():
    with ExitStack() as stack:

        def follow(dataset, partition=None, cursor=None):
            one = Timed(dataset, partition or dataset.partitions(1)[0], cursor)
            stack.callback(one.reader.close)
            return one

        yield follow


def add(path, times, name=None):
    with open(path, "a") as file:
        file.writelines(f"{name or path.name} {time} {'.' * 50}\n" for time in times)


@pytest.mark.parametrize(("limit", "parked"), [(None, 1 << 24), (50, 1 << 24), (50, 1)])
def test_backlogs_are_read_side_by_side_and_nothing_is_behind_the_watermark(
    limit, parked, tmp_path, timed, monkeypatch
):
    monkeypatch.setattr(log_reader, "MOST_PARKED", parked)
    for name in "abc":
        add(tmp_path / name, range(5000))
    one, more, watermark = timed(TextDataset(tmp_path, follow=True)), True, -inf
    while more:
        before = len(one.got)
        more = one.read(limit)
        assert all(int(line.split()[1]) > watermark for line in one.got[before:])
        watermark = one.watermark()
        assert max(one.latest.values()) - max(watermark, 0) < 1200
    assert watermark == 4999
    assert len(one.got) == len(set(one.got)) == 15_000


def test_a_file_that_is_behind_and_grows_does_not_wait_for_a_backlog(tmp_path, timed, monkeypatch):
    monkeypatch.setattr(log_reader, "SLOW_SCAN", inf)  # as a busy machine makes any scan slow
    add(tmp_path / "quiet", [0])
    add(tmp_path / "busy", range(1, 50))
    one = timed(TextDataset(tmp_path, follow=True))
    assert one.news.wait(20)
    for _ in range(5):
        one.read(1)
    one.news.clear()
    add(tmp_path / "quiet", [1])
    assert one.news.wait(20)
    one.read(1)
    assert one.got[-1].startswith("quiet 1 ")
    add(tmp_path / "busy", [50])
    assert len(one.drain(1).drain().got) == len(set(one.got)) == 52


@pytest.mark.parametrize("pattern", ["a.log", "*.log", "*"])
def test_a_rotated_log_keeps_its_origin_and_holds_back_until_it_is_read(pattern, tmp_path, timed):
    add(path := tmp_path / "a.log", [1])
    dataset = TextDataset(tmp_path / pattern, follow=True)
    first = timed(dataset).drain()
    add(path, [2, 3])
    path.rename(tmp_path / "a.log.1")
    add(path, [4])
    (moved,) = dataset.rescale([Position(dataset.partitions(1)[0], first.cursor, False)], 1)
    second = timed(dataset, moved.partition, moved.cursor)
    second.latest |= first.latest
    second.read(1)
    assert second.watermark() == 1
    second.read(1)
    assert second.latest[first.reader.origin] == second.watermark() == 2
    assert second.drain().watermark() == 4


@pytest.mark.parametrize(
    "rotated", ["a.log.1", "a.log.old", "a.log-20240131", pytest.param(None, marks=removes)]
)
def test_a_rotated_log_holds_back_until_its_successor_comes(rotated, tmp_path, timed, monkeypatch):
    monkeypatch.setattr(rotation, "GRACE", 1e4)  # for which a removed file may still be written
    add(path := tmp_path / "a.log", [1])
    add(tmp_path / "b.log", [100])
    one = timed(TextDataset(tmp_path / "*.log", follow=True)).drain()
    path.rename(tmp_path / rotated) if rotated else path.unlink()
    assert one.drain().watermark() <= 1
    add(path, [2])
    assert one.drain().watermark() == (2 if rotated else 1)


@removes
def test_a_log_that_is_only_compressed_has_no_successor_to_wait_for(tmp_path, timed):
    add(path := tmp_path / "a.log", [1])
    add(tmp_path / "b.log", [100])
    one = timed(TextDataset(tmp_path, follow=True)).drain()
    (tmp_path / "a.log.gz").write_bytes(gzip.compress(path.read_bytes()))
    path.unlink()
    assert one.drain().watermark() == 100


def test_old_copies_in_a_folder_hold_nothing_back_once_they_are_read(tmp_path, timed):
    (tmp_path / "a.log.2.gz").write_bytes(gzip.compress(b"a 1\n"))
    (tmp_path / "a.log.3").touch()
    add(tmp_path / "a.log.1", [2])
    add(tmp_path / "a.log", [3])
    assert timed(TextDataset(tmp_path, follow=True)).drain().watermark() == 3


def test_files_that_start_alike_are_different_origins(tmp_path, timed):
    add(tmp_path / "a", [0, 9], "same")
    add(tmp_path / "b", [0, 5], "same")
    assert sorted(timed(TextDataset(tmp_path, follow=True)).drain().latest.values()) == [5, 9]


def test_all_instances_wait_for_a_file_with_no_row_and_then_only_its_owner(tmp_path):
    (path := tmp_path / "a.csv").write_text("name,time\n")
    dataset = CsvDataset(tmp_path / "*.csv", follow=True)
    with ExitStack() as stack:
        opened = (dataset.open(one, None, lambda: None) for one in dataset.partitions(3))
        readers = [stack.enter_context(closing(reader)) for reader in opened]

        def origins():
            for reader in readers:
                reader.read(None)
            return sorted(len(reader.origins()) for reader in readers)

        assert origins() == [1, 1, 1]
        path.write_text("name,time\na,1\n")
        assert origins() == [0, 0, 1]


def test_a_named_file_that_is_yet_to_come_holds_back(tmp_path, timed):
    add(tmp_path / "a", [7])
    one = timed(TextDataset(tmp_path / "a", tmp_path / "b", follow=True))
    assert one.drain().watermark() == -inf
    add(tmp_path / "b", [3])
    assert one.drain().watermark() == 3


def test_a_rotated_log_that_one_scan_misses_is_not_read_again(tmp_path, timed, monkeypatch):
    monkeypatch.setattr(rotation, "MOST_OPEN", 1)
    monkeypatch.setattr(rotation, "COARSE_NS", 10**10)
    (tmp_path / "logs").mkdir()
    add(path := tmp_path / "logs" / "a.log", [1])
    one = timed(TextDataset(path, follow=True)).drain()
    path.rename(rotated := path.with_name("a.log.1"))
    add(path, [2])
    one.drain()
    add(path, [3])  # so that the rotated file is no longer the one that is open
    one.drain()
    rotated.rename(tmp_path / "unseen")  # as a listing finds it in the middle of a rotation
    one.drain()
    (tmp_path / "unseen").rename(path.with_name("a.log.2"))
    assert [line.split()[1] for line in one.drain().got] == ["1", "2", "3"]
