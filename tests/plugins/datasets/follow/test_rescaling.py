import random
import shutil
import sqlite3
from contextlib import closing
from math import inf

import pytest

from granules import DatasetError
from granules.plugin import Position
from granules_plugins.datasets.csv.dataset import CsvDataset
from granules_plugins.datasets.files import FilesDataset
from granules_plugins.datasets.follow import watcher
from granules_plugins.datasets.follow.cursors import merged
from granules_plugins.datasets.npy.dataset import NpyDataset
from granules_plugins.datasets.sqlite.dataset import SqliteDataset
from granules_plugins.datasets.text.plain import TextDataset


@pytest.fixture(autouse=True)
def unpaced(monkeypatch):
    monkeypatch.setattr(watcher, "CHEAP_SCAN", inf)


class Stage:
    def __init__(self, dataset, size):
        self.dataset, self.got = dataset, []
        self.positions = [Position(one, None, False) for one in dataset.partitions(size)]

    def read(self, index, limit=None):
        partition, cursor, _ = self.positions[index]
        with closing(self.dataset.open(partition, cursor, lambda: None)) as reader:
            records, cursor, more = reader.read(limit)
        self.got.extend(records)
        self.positions[index] = Position(partition, cursor, False)
        return more

    def read_unevenly(self, rng):
        for index in range(len(self.positions)):
            for _ in range(rng.randrange(3)):
                self.read(index, rng.randint(1, 6))

    def drain(self):
        for index in range(len(self.positions)):
            while self.read(index):
                pass
        return self.got

    def resize(self, size):
        self.positions = list(self.dataset.rescale(self.positions, size))
        assert len(self.positions) == size


def add(path, *lines):
    with open(path, "a") as file:
        file.writelines(f"{line}\n" for line in lines)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("named", [False, True])
def test_logs_that_rotate_between_changes_of_size_are_read_once(named, seed, tmp_path):
    rng, paths, wanted = random.Random(seed), [tmp_path / f"{n}.log" for n in "abcd"], []
    for path in paths:
        add(path, f"first of {path.name}")
        add(f"{path}.9", f"rotated before the job, {path.name}")
        wanted.append(f"first of {path.name}")
    stage = Stage(TextDataset(*paths if named else [tmp_path / "*.log"], follow=True), 2)
    stage.drain()
    for turn in range(12):
        for path in paths:
            add(path, *(lines := [f"{path.name} {turn} {n}" for n in range(3)]))
            wanted += lines
        stage.read_unevenly(rng)
        path = rng.choice(paths)
        if rng.random() < 0.5:
            path.rename(f"{path}-202401{turn:02}")
        else:
            shutil.copy(path, f"{path}-202401{turn:02}")
        path.write_text("")
        stage.resize(rng.randint(1, 5))
    assert sorted(stage.drain()) == sorted(wanted)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("cursor", [None, "at"])
def test_rows_with_ties_and_twins_come_once_through_changes_of_size(cursor, seed, tmp_path):
    rng, at, wanted = random.Random(seed), 0, []
    with closing(sqlite3.connect(tmp_path / "a.db", isolation_level=None)) as db:
        db.executescript("PRAGMA synchronous = OFF; CREATE TABLE t (at, v)")
        stage = Stage(SqliteDataset(tmp_path / "a.db", table="t", cursor=cursor, follow=True), 3)
        for _ in range(15):
            for _ in range(rng.randrange(8)):
                at += rng.random() < 0.3
                wanted.append((at if at < 8 else f"é{at:03}", rng.randrange(2)))
                db.execute("INSERT INTO t VALUES (?, ?)", wanted[-1])
            stage.read_unevenly(rng)
            stage.resize(rng.randint(1, 4))
    assert sorted(repr((row["at"], row["v"])) for row in stage.drain()) == sorted(map(repr, wanted))
    assert not any(position.cursor["earlier"] for position in stage.positions)


def test_a_row_behind_the_fastest_old_instance_fails_and_is_not_missed(tmp_path):
    with closing(sqlite3.connect(tmp_path / "a.db", isolation_level=None)) as db:
        db.executescript("CREATE TABLE t (at); INSERT INTO t VALUES (1), (3), (5)")
        stage = Stage(SqliteDataset(tmp_path / "a.db", table="t", cursor="at", follow=True), 2)
        stage.read(0)
        stage.resize(3)
        db.execute("INSERT INTO t VALUES (4)")
    with pytest.raises(DatasetError, match="new row whose 'at' is below 5"):
        stage.drain()


def fill(kind, folder, numbers):
    for n in numbers:
        if kind == "sqlite":
            with closing(SqliteDataset(folder / "a.db", table="t").sink(0, 1)) as sink:
                sink.write([{"n": n}])
        elif kind == "files":
            (folder / str(n)).write_text("x")
        else:
            with closing(KINDS[kind](folder / "{index}.x").sink(n % 4, 4)) as sink:
                sink.write([n if kind == "npy" else {"n": n}])


def numbers(records):
    return sorted(int(r["n"] if isinstance(r, dict) else getattr(r, "name", r)) for r in records)


KINDS = {
    "csv": CsvDataset,
    "npy": NpyDataset,
    "files": lambda path, **options: FilesDataset(path, settle=0, **options),
    "sqlite": lambda path, **options: SqliteDataset(f"{path}/a.db", table="t", **options),
}


@pytest.mark.parametrize("kind", KINDS)
def test_what_start_end_passed_over_stays_so_for_instances_that_never_read(kind, tmp_path):
    fill(kind, tmp_path, range(8))
    stage = Stage(KINDS[kind](tmp_path, follow=True, start="end"), 3)
    fill(kind, tmp_path, range(8, 16))
    stage.read(1, 1)
    stage.resize(2)
    stage.resize(5)
    assert numbers(stage.drain()) == list(range(8, 16))


@pytest.mark.parametrize("kind", ["csv", "npy", "files"])
def test_a_folder_may_be_copied_elsewhere_and_resized_at_once(kind, tmp_path, monkeypatch):
    (tmp_path / "old/in").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "old")
    fill(kind, tmp_path / "old/in", range(8))
    stage = Stage(KINDS[kind]("in", follow=True), 3)
    stage.drain()
    monkeypatch.chdir(shutil.copytree(tmp_path / "old", tmp_path / "new"))
    fill(kind, tmp_path / "new/in", range(8, 16))
    stage.dataset = KINDS[kind]("in", follow=True)
    stage.read(0, 1)
    stage.resize(2)
    assert numbers(stage.drain()) == list(range(16))


def as_format_1(kind, cursor):
    if kind == "sqlite":
        return {name: cursor[name] for name in ("last", "ties", "below", "width")}
    files = merged(cursor["layers"])
    if kind == "files":
        return {"given": b"".join(t for t, file in files.items() if file[2] == 2), "missing": b""}
    marks = [mark[:7] for mark in files.values()]
    return {"files": files} if kind == "npy" else {"files": marks, "old": cursor["old"]}


@pytest.mark.parametrize("kind", KINDS)
def test_cursors_of_format_1_move_too(kind, tmp_path):
    fill(kind, tmp_path, range(12))
    stage = Stage(KINDS[kind](tmp_path, follow=True), 2)
    for index in 0, 1:
        stage.read(index, 2 + 3 * index)
        partition, cursor, _ = stage.positions[index]
        partition = partition._replace(detail={"index": index, "of": 2})
        stage.positions[index] = Position(partition, as_format_1(kind, cursor), False)
    stage.resize(3)
    assert numbers(stage.drain()) == list(range(12))
