"""Every later release must resume fixtures/format-2. Never write it again: add a new one beside it.

It is what running this file left in an empty folder, less `busy` and `in.db`. Its host was killed
while stream values waited in their journal, and a call and a wake in their log.
"""

import os
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

from granules import Checkpoint, Graph, Runtime, Schedule, Task, dataset
from granules.host.recovery.identity.fingerprint import Fingerprint

FIXTURE = Path(__file__).parent / "fixtures" / "format-2"


class Ledger(Task):
    schedule = Schedule(on_data=True)

    def __init__(self):
        self.total, self.ring = 0, [list(range(100))]
        self.ring.append(self.ring)

    def run(self, ctx):
        for value in ctx.read("in"):
            self.total += value
            ctx.write("out", [{"value": value}])
            ctx.report(value)

    def add(self, amount):
        self.total += amount
        return self.total


def rows(ctx):
    ctx.report(ctx.read("rows", limit=1))
    while ctx.round and os.path.exists("busy"):
        time.sleep(0.01)


def submit(rt):
    with closing(sqlite3.connect("in.db")) as database, database:
        database.execute("CREATE TABLE t AS VALUES ('a'), ('b')")
    graph = Graph()
    graph.add(Ledger(), datasets={"in": dataset("stream", "t"), "out": dataset("csv", "out.csv")})
    table, schedule = dataset("sqlite", "in.db", table="t"), Schedule(every=3600, count=2)
    graph.add(rows, schedule=schedule, datasets={"rows": table})
    return rt.submit(graph, checkpoint=Checkpoint("saved", every=3600))


def test_a_checkpoint_of_format_2_resumes_with_all_that_was_acknowledged(
    local, tmp_path, monkeypatch, eventually
):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "service"))
    assert Path("out.csv").read_text().split() == ["value", "1"]
    job = submit(local)
    local.stream("t").publish(8)
    eventually(lambda: job.call("Ledger", "add", 0).result(30) == 1115)
    local.stream("t").close()
    reports = job.result(30)
    assert [r for r in reports if isinstance(r, int)] == [1, 2, 4, 8]
    assert [r[0]["column1"] for r in reports if isinstance(r, list)] == ["a", "b"]
    assert Path("out.csv").read_text().split() == ["value", "1", "2", "4", "8"]


def test_a_user_name_that_it_stored_is_no_difference_even_in_a_finished_job(tmp_path):
    graph = Graph()
    graph.add(print, datasets={"in": dataset("sensor", username="plant")})
    fingerprint = Fingerprint(graph, {}, 2)
    stored = fingerprint.stored(tmp_path)
    stored["datasets"][0, "in"][2].update(username="'plant'", rate="5")
    assert [one.option for one in fingerprint.differences(stored, tmp_path, ())] == ["rate"]


def test_it_can_be_upgraded_with_its_journal_and_its_logged_calls(local, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "service"))
    ledger, graph = Ledger(), Graph()
    ledger.ring = "gone"
    graph.add(lambda ctx: None, name="first")
    graph.add(ledger, datasets={"in": dataset("stream", "t"), "out": dataset("csv", "out.csv")})
    job = local.submit(graph, checkpoint=Checkpoint("saved", upgrade=True))
    assert job.call("Ledger", "__getattribute__", "ring").result(30) == "gone"
    job.checkpoint(30)
    assert job.call("Ledger", "add", 0).result(30) == 1107
    assert Path("out.csv").read_text().split() == ["value", "1", "2", "4"]


if __name__ == "__main__":
    Path("busy").touch()
    runtime = Runtime(1, transport="inproc")
    run = submit(runtime)
    runtime.stream("t").publish(1)
    run.wake("rows")
    time.sleep(1)
    run.call("Ledger", "add", 100).result()
    run.wake("rows")  # a round that never ends, so no checkpoint follows
    time.sleep(2)
    runtime.stream("t").publish(2)
    runtime.stream("t").publish(4)
    run.call("Ledger", "add", 1000).result()

    os.kill(os.getpid(), 9)
