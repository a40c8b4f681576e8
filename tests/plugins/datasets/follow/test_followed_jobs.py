import os
import random
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from granules import Checkpoint, Graph, Runtime, dataset
from granules_plugins.datasets.npy.dataset import NpyDataset


def add(path, sensor, times):
    with open(path, "a") as file:
        file.write("sensor,at\n" * (not file.tell()))
        file.writelines(f"{sensor},{time}\n" for time in times)


def shuffled(times, bound):
    draw = random.Random(times[0])
    return sorted(times, key=lambda time: time + draw.random() * bound)


def read(ctx):
    for row in ctx.read("rows", 100):
        ctx.emit((row["sensor"], row["at"], row["at"] < ctx.watermark), key=row["sensor"])


def judge(ctx):
    """Reports each record with whether it was late, and then the watermark's passing 900."""
    for sensor, at, late in ctx.receive():
        ctx.report((sensor, at, late or at < ctx.watermark))
    if ctx.round == 0:
        ctx.set_timer("end", watermark=900)
    for key in ctx.fired():
        ctx.report(key)


def plant(folder, readers, timed=True):
    timing = {"time": "at", "lateness": 20} if timed else {}
    rows = dataset("csv", folder / "*.csv", follow=True, types={"at": int}, **timing)
    graph = Graph()
    graph.connect(graph.add(read, readers, datasets={"rows": rows}), graph.add(judge), "key")
    return graph


@pytest.fixture
def local():
    with Runtime(nodes=2, transport="inproc") as runtime:
        yield runtime


def until_the_end(job):
    seen = list(iter(iter(job).__next__, "end"))
    job.stop()
    return seen + job.result(30)


@pytest.mark.parametrize("readers", [1, 2, 5])
def test_no_record_of_a_backlog_is_late_however_the_files_fall(local, tmp_path, readers):
    starts = {"a": 0, "b": 700, "c": 300, "d": 0}
    for sensor, start in starts.items():
        add(tmp_path / f"{sensor}.csv", sensor, shuffled(range(start, 921), 20))
    seen = until_the_end(local.submit(plant(tmp_path, readers)))
    assert not any(late for _, _, late in seen)
    assert {(s, at) for s, at, _ in seen} >= {(s, t) for s in starts for t in range(starts[s], 900)}


@pytest.mark.parametrize(("readers", "timed"), [(1, True), (3, True), (2, False), (3, False)])
def test_the_successors_of_a_log_that_lags_are_not_late(local, tmp_path, readers, timed):
    for sensor in "bcdefg":
        add(tmp_path / f"{sensor}.csv", sensor, [800])
    add(path := tmp_path / "a.csv", "a", [0])
    job = local.submit(plant(tmp_path, 2, timed), checkpoint=Checkpoint(tmp_path / "saved", 0.01))
    values = iter(job)
    assert not any(next(values)[2] for _ in range(7))
    job.update(plant(tmp_path, readers))
    for sensor in "bcdefg":
        add(tmp_path / f"{sensor}.csv", sensor, [800])
    assert not any(next(values)[2] for _ in range(6))
    for turn in range(1, 6):
        path.rename(tmp_path / f"a.csv.{turn}")
        add(tmp_path / "b.csv", "b", [800 + turn])
        assert next(values) == ("b", 800 + turn, False)
        add(path, "a", [100 * turn])
        assert next(values) == ("a", 100 * turn, False)


def test_no_log_is_read_again_when_an_upgrade_adds_or_removes_event_time(local, tmp_path):
    def graph(**timing):
        rows = dataset("csv", tmp_path / "*.csv", follow=True, types={"at": int}, **timing)
        made = Graph()
        made.connect(made.add(read, 3, datasets={"rows": rows}), made.add(judge), "key")
        return made

    for first, second in ({}, {"time": "at"}), ({"time": "at"}, {}):
        for sensor in "abcdef":
            (tmp_path / f"{sensor}.csv").write_text(f"sensor,at\n{sensor},1\n")
        job = local.submit(graph(**first), checkpoint=Checkpoint(tmp_path / str(len(first)), 0.01))
        values = iter(job)
        assert [next(values)[1] for _ in range(6)] == [1] * 6
        job.update(graph(**second))
        for sensor in "abcdef":
            add(tmp_path / f"{sensor}.csv", sensor, [2])
        assert [next(values)[1] for _ in range(6)] == [2] * 6
        job.suspend(30)


def test_the_watermark_goes_on_through_the_rotations_of_a_log(local, tmp_path, eventually):
    job, path = local.submit(plant(tmp_path, 4)), tmp_path / "a.csv"
    values = iter(job)
    for turn in range(6):
        add(path, "a", [100 * turn])
        assert next(values) == ("a", 100 * turn, False)
        path.rename(f"{path}-2024010{turn}")
    add(path, "a", [1000])
    assert until_the_end(job) == [("a", 1000, False)]


def test_no_record_is_late_lost_or_repeated_through_updates(local, tmp_path):
    starts = {"a": 0, "b": 400, "c": 200}
    for sensor, start in starts.items():
        add(tmp_path / f"{sensor}.csv", sensor, shuffled(range(start, 600), 20))
    job = local.submit(plant(tmp_path, 2), checkpoint=Checkpoint(tmp_path / "saved", 0.02))
    for turn, readers in enumerate([4, 1, 3]):
        job.update(plant(tmp_path, readers))
        add(tmp_path / f"{'abc'[turn]}.csv", "abc"[turn], shuffled(range(600, 900), 20))
    for sensor in starts:
        add(tmp_path / f"{sensor}.csv", sensor, [920])
    wanted = [(s, t, False) for s in starts for t in [*range(starts[s], 900), 920]]
    assert sorted(until_the_end(job)) == wanted


def copy(ctx):
    with open("pid", "w") as file:
        file.write(str(os.getpid()))
    for name in ctx.input_names:
        records = ctx.read(name, 1 + ctx.index)
        ctx.write("out", [f"{name} {getattr(one, 'name', one)}" for one in records])


def test_every_followed_dataset_goes_on_through_upgrades_and_kills(
    tmp_path, monkeypatch, eventually
):
    monkeypatch.chdir(tmp_path)
    os.mkdir("inbox"), os.mkdir("logs"), os.mkdir("arrays")
    bound = {
        "log": dataset("text", "logs/*.log", follow=True),
        "file": dataset("files", "inbox", follow=True, settle=0),
        "row": dataset("sqlite", "in.db", table="t", follow=True),
        "array": dataset("npy", "arrays", follow=True),
        "out": dataset("text", "out.txt", mode="append"),
    }
    wanted = []

    def feed(numbers):
        for n in numbers:
            with open(f"logs/{n % 3}.log", "a") as log:
                print(n, file=log)
            Path(f".{n}").write_text("x")
            os.rename(f".{n}", f"inbox/{n}")
            db.execute("INSERT INTO t VALUES (?)", [n])
            with closing(NpyDataset("arrays/{index}.npy").sink(n % 3, 3)) as sink:
                sink.write([n])
            wanted.extend([f"log {n}", f"file {n}", f"row {{'n': {n}}}", f"array {n}"])

    def written():
        return sorted(Path("out.txt").read_text().splitlines()) if Path("out.txt").exists() else []

    with closing(sqlite3.connect("in.db", isolation_level=None)) as db:
        db.executescript("PRAGMA synchronous = OFF; CREATE TABLE t (n)")
        with Runtime(nodes=1) as rt:
            for turn, size in enumerate([2, 4, 1, 3]):
                feed(range(20 * turn, 20 * turn + 20))
                checkpoint, before = Checkpoint("saved", 0.01, upgrade=True), written()
                job = rt.submit(copy, instances=size, datasets=bound, checkpoint=checkpoint)
                eventually(lambda before=before: written() != before)
                if turn == 1:
                    os.kill(int(eventually(Path("pid").read_text)), 9)
                if turn == 3:
                    eventually(lambda: len(written()) >= len(wanted))
                job.suspend()
                os.rename(f"logs/{turn % 3}.log", f"logs/{turn % 3}.log.{turn + 1}")
    assert written() == sorted(wanted)
