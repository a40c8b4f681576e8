"""Records that wait for a checkpoint: refusals, replaced outputs, and falling back."""

import os
import pickle
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest

from granules import (
    Cancelled,
    Checkpoint,
    CheckpointError,
    DatasetError,
    Graph,
    Runtime,
    Schedule,
    dataset,
)
from granules.plugin import Dataset, Sink, hookimpl
from granules_plugins.datasets.write.append import Appender


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sql(statement):
    with closing(sqlite3.connect("out.db")) as database, database:
        return [row[0] for row in database.execute(statement)]


@pytest.fixture
def tables():
    sql("CREATE TABLE parent (n PRIMARY KEY)")
    sql("CREATE TABLE child (n REFERENCES parent)")
    return {t: dataset("sqlite", "out.db", table=t, mode="append") for t in ("child", "parent")}


@pytest.mark.parametrize("checkpoint", [None, "saved"])
def test_a_round_whose_flush_is_refused_loses_only_its_rows(local, tables, checkpoint):
    def write(ctx):
        ctx.write("parent", [{"n": ctx.round + 10}])
        ctx.write("parent", [{"n": ctx.round // 2}])

    options = {"datasets": tables, "on_error": "continue", "checkpoint": checkpoint}
    local.submit(write, schedule=Schedule(count=4), **options).result(30)
    assert sorted(sql("SELECT n FROM parent")) == [0, 1, 10, 12]


def test_parents_reach_their_table_before_children_of_any_stage(rt, tables):
    def parents(ctx):
        ctx.write("parent", [{"n": ctx.round}])
        ctx.write("child", [{"n": ctx.round}])
        ctx.emit(ctx.round)

    graph = Graph()
    last = graph.add(
        lambda ctx: ctx.write("child", [{"n": n} for n in ctx.receive()]),
        datasets=tables,
        placement=0,
    )
    graph.connect(
        graph.add(parents, schedule=Schedule(count=20), datasets=tables, placement=0), last
    )
    rt.submit(graph, checkpoint="saved").result(30)
    assert sorted(sql("SELECT n FROM child")) == sorted([*range(20)] * 2)


@pytest.mark.parametrize("remedy", ["output", "code", "on_error"])
def test_a_job_resumes_after_its_sink_refused_a_record_at_the_commit(local, tables, remedy):
    def write(ctx):
        ctx.write("parent", [{"n": ctx.round}] * (ctx.round != 2))
        ctx.write("child", [{"n": ctx.round}])

    def submit(task, **options):
        options |= {"datasets": tables, "checkpoint": "saved", "schedule": Schedule(count=5)}
        local.submit(task, **options).result(30)

    for _ in range(2):
        with pytest.raises(DatasetError, match=r"FOREIGN KEY.*Mend the output"):
            submit(write)
    if remedy == "output":
        sql("INSERT INTO parent VALUES (2)")
    elif remedy == "code":

        def write(ctx):
            ctx.write("parent", [{"n": ctx.round}])

    for _ in range(2):
        submit(write, on_error="continue" if remedy == "on_error" else "fail")
    aside = [
        row["n"] for f in Path("saved").glob("refused-*") for row in pickle.loads(f.read_bytes())
    ]
    assert aside == ([] if remedy == "output" else [2])
    assert sql("SELECT n FROM child") == [n for n in range(5) if n not in aside]


class Lines(Sink):
    """It has no rehearsal, takes a write's records up to a bad one, and may count them."""

    def __init__(self, counts):
        if counts:
            self.done = len(Path("lines").read_text().split())

    def write(self, records):
        if os.path.exists("outage"):
            raise ConnectionError("the store is down")
        for record in records:
            with open("lines", "a") as file:
                file.write(f"{int(record)}\n")

    def flush(self):
        pass

    close = flush


class Store(Dataset):
    def __init__(self, counts):
        self.counts = counts

    def partitions(self, instances):
        return []

    def open(self, partition, cursor, notify):
        raise AssertionError

    def sink(self, index, instances, writer=None):
        return Lines(self.counts)


class Plugin:
    @hookimpl
    def granules_datasets(self):
        return {"store": Store}


@pytest.mark.parametrize("counts", [False, True])
def test_a_plugins_refusal_costs_one_write_and_its_outage_none(counts):
    writes = [[0, 1], [2, "bad"] if counts else ["bad"], [3], ["worse"], [4]]
    with Runtime(1, transport="inproc", plugins=[Plugin()]) as rt:

        def submit():
            options = {"datasets": {"out": dataset("store", counts)}, "on_error": "continue"}
            options |= {"checkpoint": "saved", "schedule": Schedule(count=5)}
            rt.submit(lambda ctx: ctx.write("out", writes[ctx.round]), **options).result(30)

        Path("lines").touch()
        Path("outage").touch()
        with pytest.raises(CheckpointError, match="the store is down"):
            submit()
        os.remove("outage")
        submit()
    assert Path("lines").read_text().split() == list("01234" if counts else "0134")


def test_a_new_output_that_two_stages_share_stays_an_output_for_both(local, scene):
    def early(ctx):
        ctx.write("out", ["early"])
        scene.note("written")

    def submit():
        graph, bound = Graph(), {"out": dataset("text", "out")}
        graph.add(early, datasets=bound)
        late = lambda ctx: ctx.write("out", ["late"])  # noqa: E731
        graph.add(late, name="late", schedule=Schedule(every=3600, count=1), datasets=bound)
        return local.submit(graph, checkpoint="saved")

    for _ in range(2):
        job = submit()
        scene.wait("written")
        job.suspend(30)
    job = submit()
    job.wake("late")
    job.result(30)
    assert Path("out").read_text() == "early\nlate\n"


def replace(rt):
    def write(ctx):
        ctx.write("text", [str(ctx.round)])
        ctx.write("table", [{"n": ctx.round}])
        assert Path("out.txt").read_text() == "old\n"
        if str(ctx.round) in os.listdir("kills"):
            with suppress(FileNotFoundError):
                os.remove(f"kills/{ctx.round}")
                os.kill(os.getpid(), 9)

    bound = {
        "text": dataset("text", "out.txt", mode="replace"),
        "table": dataset("sqlite", "out.db", table="t", mode="replace"),
    }
    options = {"datasets": bound, "checkpoint": Checkpoint("saved", 0.01)}
    rt.submit(write, instances=2, schedule=Schedule(count=30, every=0.01), **options).result(60)


def test_outputs_are_replaced_once_and_whole_through_kills_of_the_host_and_a_node(rt):
    Path("out.txt").write_text("old\n")
    sql("CREATE TABLE t AS SELECT -1 AS n")
    os.mkdir("kills")
    Path("kills/10").touch()
    script = f"import runpy, granules; test = runpy.run_path({__file__!r})\n"
    script += "test['replace'](granules.Runtime(1, transport='inproc'))"
    assert subprocess.run([sys.executable, "-c", script]).returncode == (
        9 if os.name == "nt" else -9
    )
    assert sql("SELECT n FROM t") == [-1]
    Path("kills/20").touch()
    for _ in range(2):
        replace(rt)
        written = sorted(map(int, Path("out.txt").read_text().split()))
        assert written == sorted(sql("SELECT n FROM t")) == sorted([*range(30)] * 2)
    assert not os.listdir("kills") and not list(Path().glob(".granules-draft*"))


@pytest.mark.parametrize("harm", [os.remove, lambda file: os.truncate(file, 99)])
@pytest.mark.parametrize("effect", ["write", "report", "publish", "call"])
def test_a_fall_back_that_would_repeat_an_effect_is_refused(local, scene, effect, harm):
    def act(ctx):
        if effect == "write":
            ctx.write("out", ["row"])
        elif effect == "report":
            ctx.report(0)
        elif effect == "publish":
            ctx.publish("t", 0)
        scene.note("acted")

    def submit():
        options = {
            "datasets": {"out": dataset("text", "out")},
            "checkpoint": scene.checkpoint(3600),
        }
        return local.submit(act, schedule=Schedule(every=3600, at_start=True), **options)

    local.submit(lambda ctx: ctx.read("in"), datasets={"in": dataset("stream", "t")})
    job = submit()
    scene.wait("acted")
    if effect == "call":
        job.call(job.stage, "__repr__").result(30)
        job.cancel()
    else:
        job.suspend(30)
        list(job)
    assert job._run.wait(30)
    harm(scene.file(scene.numbers()[-1]))
    with pytest.raises(CheckpointError, match="would repeat its effects"):
        submit()


def test_an_iterator_that_is_left_until_python_exits_goes_quietly(output):
    source = """
        from granules import Runtime

        with Runtime(1, transport="inproc") as rt:
            job = rt.submit(lambda ctx: [ctx.report(n) for n in range(9)], checkpoint="saved")
            values = iter(job)
            print(next(values), next(values))
    """
    assert output(source) == ["0 1"]
    assert output(source) in (["2 3"], ["1 2"])  # not every Python closes it, and 1 was in hand


def test_a_job_that_is_cancelled_in_a_commit_writes_nothing_after_its_end(tmp_path, monkeypatch):
    def slowly(appender, *arguments):
        steps.append("begun")
        begun.set()
        time.sleep(0.3)
        append(appender, *arguments)
        steps.append("written")

    append, begun, steps = Appender.append, threading.Event(), []
    monkeypatch.setattr(Appender, "append", slowly)
    with Runtime(nodes=1, transport="inproc") as rt:
        job = rt.submit(
            lambda ctx: ctx.write("out", ["a line"]),
            schedule=Schedule(every=0.01),
            datasets={"out": dataset("text", tmp_path / "out.txt")},
            checkpoint=Checkpoint(tmp_path / "saved", every=0.01),
        )
        assert begun.wait(20), job.result(0)
        job.cancel()
        with pytest.raises(Cancelled):
            job.result()
        assert steps.count("written") == steps.count("begun")
