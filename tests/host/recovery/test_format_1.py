"""Every later release must resume fixtures/format-1. Never write it again: add a new one beside it.

It was written by running this file, in an empty folder.
"""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from granules import Checkpoint, CheckpointError, Graph, Schedule, Task, dataset
from granules.testing import VirtualRuntime


class Tally:
    def __init__(self):
        self.total = 0


class Member(Task):
    schedule = Schedule(count=6, every=10)

    def __init__(self):
        self.tally = Tally()

    def run(self, ctx):
        (row,) = ctx.read("rows", limit=1)
        drawn = ctx.rng.bit_generator.random_raw() % 1000
        self.tally.total += row["n"] + sum(ctx.sync()) + ctx.allreduce(drawn)
        ctx.send(1 - ctx.index, self.tally.total)
        ctx.emit(np.array([self.tally.total]), key=ctx.index)
        ctx.report((ctx.round, ctx.index, self.tally.total))


class Late(Task):
    schedule = Schedule(count=1, delay=100)

    def setup(self, ctx):
        self.table = np.zeros(8192)

    def run(self, ctx):
        values = sorted(int(value[0]) for value in ctx.receive())
        ctx.report((100, values, ctx.read("notes"), int(self.table.sum())))

    def fill(self):
        self.table += np.arange(8192) % 7


def make_input():
    with closing(sqlite3.connect("in.db")) as database, database:
        database.execute("CREATE TABLE t (n)")
        database.executemany("INSERT INTO t VALUES (?)", [(n * n,) for n in range(12)])


def submit(rt, **options):
    graph, rows = Graph(), dataset("sqlite", "in.db", table="t")
    members = graph.add(Member(), 2, gang=True, datasets={"rows": rows})
    graph.connect(members, graph.add(Late(), datasets={"notes": dataset("stream", "notes")}), "key")
    return rt.submit(graph, seed=1, **options)


def first_half(rt, **options):
    job = submit(rt, **options)
    rt.stream("notes").publish("a note")
    job.call("Late", "fill").result(30)
    rt.advance(35)
    return job


def test_a_checkpoint_of_format_1_resumes_to_the_unbroken_answer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_input()
    shutil.copytree(Path(__file__).parent / "fixtures" / "format-1", "saved")
    with VirtualRuntime() as rt:
        expected = sorted(first_half(rt).result(30))
    with VirtualRuntime() as rt:
        assert sorted(submit(rt, checkpoint="saved").result(30)) == expected
    assert len(expected) == 13 and expected[-1][2:] == (["a note"], 24571)


def test_it_can_be_upgraded_where_its_state_allows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_input()
    shutil.copytree(Path(__file__).parent / "fixtures" / "format-1", "saved")

    def graph(size):
        new, late = Graph(), Late()
        late.unit = "kg"
        new.add(late, size, datasets={"notes": dataset("stream", "notes")})
        new.add(Member(), 2, gang=True, datasets={"rows": dataset("sqlite", "in.db", table="t")})
        new.connect("Member", "Late", "key")
        return new

    with VirtualRuntime() as rt:
        expected = sorted(first_half(rt).result(30))
    with VirtualRuntime() as rt:
        with pytest.raises(CheckpointError, match="'table' cannot be divided"):
            rt.submit(graph(2), checkpoint=Checkpoint("saved", upgrade=True))
        job = rt.submit(graph(1), checkpoint=Checkpoint("saved", upgrade=True))
        assert sorted(job.result(30)) == expected


if __name__ == "__main__":
    make_input()
    with VirtualRuntime() as runtime:
        run = first_half(runtime, checkpoint=Checkpoint("format-1", 3600))._run
        run.suspending = True  # `suspend` would move the clock while it waits
        run.wait(30)
