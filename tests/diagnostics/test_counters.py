"""Each counter, against a job whose answer is known. Load only lengthens times, so they are held
to what the tasks measured themselves, or to a floor."""

import gzip
import json
import os
import sqlite3
import time
from itertools import pairwise

import numpy as np
import pytest

from granules import Cancelled, Graph, NodeLost, Runtime, Schedule, Task, TaskError, dataset
from granules.plugin import Place
from granules_plugins.launchers.thread import ThreadLauncher


def compute(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def until(path, pause=time.sleep):
    while not path.exists():
        pause(0.002)


def pair(source, target, receivers=1, sending=None, **edge):
    graph = Graph()
    a = graph.add(source, name="a", schedule=sending)
    graph.connect(a, graph.add(target, receivers, name="b"), **edge)
    return graph


def test_sleeping_computing_and_queueing_are_told_apart():
    def work(ctx):
        start = time.monotonic()
        (compute if ctx.index else time.sleep)(0.05)
        ctx.report((ctx.index, time.monotonic() - start))

    before = time.time()
    with Runtime(nodes=1, threads=1) as rt:
        job = rt.submit(work, instances=2, schedule=Schedule(count=3), metadata={"run": 7})
        took = job.result()
    stats = job.stats()  # the runtime has been closed
    sleeper, computer = stats.stages["work"].instances
    for one in sleeper, computer:
        assert (one.state, one.rounds, one.reports, one.held) == ("terminate", 3, 3, 0)
        assert sum(t for index, t in took if index == one.index) <= one.busy
        assert one.queued >= 0.1
        assert one.busy + one.queued <= one.resident <= one.total
    assert sleeper.cpu < 0.03
    assert computer.cpu == pytest.approx(0.15, abs=0.03)
    assert stats.nodes[0].cpu >= 0.15 and stats.nodes[0].memory > 5e6
    assert (stats.id, stats.state, stats.metadata) == (job.id, "done", {"run": 7})
    assert before <= stats.submitted <= stats.started <= stats.ended <= time.time()
    assert stats == job.stats()


def test_setup_a_round_and_teardown_count_while_they_run(tmp_path, eventually):
    class Slow(Task):
        def setup(self, ctx):
            until(tmp_path / "setup")

        def run(self, ctx):
            until(tmp_path / "run", compute)

        def teardown(self, ctx):
            until(tmp_path / "teardown")

    with Runtime(nodes=1, threads=1) as rt:
        job = rt.submit(Slow())
        eventually(lambda: job.stats().stages["Slow"].setup > 0.05)
        (tmp_path / "setup").touch()
        eventually(lambda: job.stats().stages["Slow"].cpu > 0.05)
        (live,) = job.stats().stages["Slow"].instances
        assert (live.state, live.rounds) == ("activated", 0) and live.cpu <= live.busy
        (tmp_path / "run").touch()
        eventually(lambda: job.stats().stages["Slow"].teardown > 0.05)
        assert (job.stats().state, job.stats().ended) == ("running", None)
        (tmp_path / "teardown").touch()
        job.result()
    last = job.stats().stages["Slow"]
    assert last.busy >= live.busy and last.setup == live.setup and last.teardown > 0.05


@pytest.mark.parametrize("inside", [True, False], ids=["in emit", "between rounds"])
def test_time_held_back_shows_live_and_survives_a_cancel(inside, eventually):
    def source(ctx):
        for _ in range(3 if inside else 1):
            ctx.emit(b"x" * 1000)

    graph = pair(source, lambda ctx: None, sending=Schedule(count=9), capacity=100)
    with Runtime(nodes=2, transport="inproc") as rt:
        job = rt.submit(graph)
        eventually(lambda: (s := job.stats()).stages["a"].held > 0.1 and s.edges[0].backlog)
        live = job.stats()
        job.cancel()
        with pytest.raises(Cancelled):
            job.result()
    (edge,), last = live.edges, job.stats()
    assert (edge.sent, edge.received, edge.backlog) == (1, 0, 1)
    assert edge.backlog_bytes == edge.bytes >= 1000 and edge.full > 0.1
    assert (live.stages["a"].blocked > 0.1) == inside
    assert last.stages["a"].held >= live.stages["a"].held
    assert (last.state, last.edges[0].backlog) == ("cancelled", 0)
    assert last.edges[0].dropped == last.edges[0].sent == last.stages["a"].messages_out


def test_a_broadcast_counts_once_for_each_receiver_behind_a_relay():
    class TwoMachines(ThreadLauncher):
        def open(self, nodes, secret, timeout):
            return [Place(machine, 1, False) for machine in ("here", "there")]

    def source(ctx):
        for _ in range(10):
            ctx.emit(b"x" * 1000)

    graph = pair(source, lambda ctx: ctx.receive(), 6, route="broadcast")
    with Runtime(nodes=2, transport="inproc", launcher=TwoMachines()) as rt:
        job = rt.submit(graph)
        job.result()
    stats = job.stats()
    (edge,), a, b = stats.edges, stats.stages["a"], stats.stages["b"]
    assert [node.machine for node in stats.nodes] == ["here", "there"]
    assert edge.sent == edge.received == a.messages_out == b.messages_in == 60
    assert edge.bytes == a.bytes_out == b.bytes_in == pytest.approx(60_000, rel=0.1)
    assert [one.messages_in for one in b.instances] == [10] * 6


def test_a_gang_records_its_supersteps_and_who_waited():
    def step(ctx):
        time.sleep(0.2 * ctx.index)
        ctx.send(1 - ctx.index, np.zeros(100_000 * (1 + ctx.index), np.uint8))
        ctx.sync()
        ctx.sync()

    with Runtime(nodes=2) as rt:
        job = rt.submit(step, instances=2, gang=True)
        job.result()
    stage = job.stats().stages["step"]
    first, second, end = stage.gang.supersteps
    assert stage.gang.count == 3 and first.w >= 0.2 and first.w > first.mean_w >= 0.1
    assert (first.h, second.h, end.h) == (pytest.approx(200_000, rel=0.01), 0, 0)
    early, late = stage.instances
    assert late.work >= 0.2 and early.synced > late.synced and early.held == 0


def test_streams_show_what_was_published_read_and_left_waiting(eventually):
    def source(ctx):
        for _ in range(10):
            ctx.publish("t", b"x" * 1000)

    def reader(ctx):
        ctx.read("in", 4)

    with Runtime(nodes=2, transport="inproc") as rt:
        taking = rt.submit(
            reader, datasets={"in": dataset("stream", "t")}, schedule=Schedule(every=1e4, delay=1e4)
        )
        giving = rt.submit(source)
        giving.result()
        eventually(lambda: taking.stats().stages["reader"].datasets["in"].backlog == 10)
        lazy = taking.stats().stages["reader"].datasets["in"]
        assert (lazy.records, lazy.bytes, lazy.share) == (0, 0, None)
        eager = rt.submit(reader, datasets={"in": dataset("stream", "t")})
        rt.submit(source).result()
        eager.stop()
        eager.result()
    given, read = giving.stats().stages["source"], eager.stats().stages["reader"].datasets["in"]
    assert (given.published, read.records, read.backlog) == (10, 10, 0)
    assert given.published_bytes == read.bytes == pytest.approx(10_000, rel=0.1)


def test_counters_outlive_a_failure_and_a_lost_node():
    with Runtime(nodes=2) as rt:
        failed = rt.submit(lambda ctx: 1 / (2 - ctx.round), name="x", schedule=Schedule(count=9))
        with pytest.raises(TaskError):
            failed.result()
        lost = rt.submit(lambda ctx: os._exit(1), name="x")
        with pytest.raises(NodeLost):
            lost.result()
    stats = failed.stats()
    assert (stats.state, stats.stages["x"].rounds, stats.stages["x"].failures) == ("failed", 3, 1)
    assert "lost" in str(lost.stats()) and lost.explain().startswith("Nothing is known")
    assert json.loads(lost.stats().to_json())["stages"]["x"]["instances"] == []


def test_the_share_read_rises_evenly_in_every_kind_of_dataset(tmp_path):
    rows = 60_000
    lines = [f'"{os.urandom(40).hex()}"' for _ in range(rows)]
    text = "\n".join(lines) + "\n"
    (tmp_path / "a.txt").write_text(text)
    (tmp_path / "a.csv").write_text("name\n" + text)
    (tmp_path / "wide.txt").write_text(text, "utf-16")
    (tmp_path / "a.gz").write_bytes(gzip.compress(text.encode(), 1))
    (tmp_path / "empty.txt").touch()
    np.save(tmp_path / "a.npy", np.zeros((rows, 2)))
    database = sqlite3.connect(tmp_path / "a.db")
    with database:
        database.execute("CREATE TABLE t (id INTEGER PRIMARY KEY)")
        database.executemany("INSERT INTO t VALUES (?)", [(n**3,) for n in range(rows)])
    database.close()
    kinds = {
        "text": dataset("text", tmp_path / "a.txt"),
        "gzip": dataset("text", tmp_path / "a.gz"),
        "wide": dataset("text", tmp_path / "wide.txt", encoding="utf-16"),
        "jsonl": dataset("jsonl", tmp_path / "a.txt"),
        "csv": dataset("csv", tmp_path / "a.csv"),
        "npy": dataset("npy", tmp_path / "a.npy"),
        "table": dataset("sqlite", tmp_path / "a.db", table="t"),
        "query": dataset("sqlite", tmp_path / "a.db", query="SELECT id FROM t"),
        "empty": dataset("text", tmp_path / "empty.txt"),
    }

    class Read(Task):
        schedule = Schedule(every=1e4, delay=1e4)

        def setup(self, ctx):
            self.ctx = ctx

        def run(self, ctx):
            pass

        def quarter(self):
            for name in kinds:
                self.ctx.read(name, rows // 4)

    with Runtime(nodes=1, transport="inproc") as rt:
        job, seen = rt.submit(Read(), datasets=kinds), []
        for _ in range(4):
            job.call(job.stage, "quarter").result()
            seen.append(job.stats().stages["Read"].datasets)
    for name in kinds.keys() - {"empty"}:
        shares = [found[name].share for found in seen]
        slack = 0.2 if name == "gzip" else 0.02  # gzip reads ahead
        assert shares == pytest.approx([0.25, 0.5, 0.75, 1], abs=slack), name
        assert all(a < b for a, b in pairwise(shares)) and seen[-1][name].records == rows
    assert seen[-1]["empty"].share == 1


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="only Linux measures it")
def test_nodes_on_one_core_count_the_time_that_they_waited_for_it():
    def work(ctx):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        ctx.sync()
        compute(0.2)

    with Runtime(nodes=2) as rt:
        job = rt.submit(work, instances=2, gang=True)
        job.result()
        later = rt.submit(lambda ctx: None, instances=2)
        later.result()
    assert sum(node.crowded for node in job.stats().nodes) > 0.1
    stats = later.stats()
    assert all(node.crowded < 2 * (stats.ended - stats.submitted) + 0.05 for node in stats.nodes)
