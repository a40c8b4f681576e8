import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import pytest

from granules import Checkpoint, Graph, Runtime, Task, dataset


class Store(Task):
    def setup(self, ctx):
        Path("pid").write_text(str(os.getpid()))

    def run(self, ctx):
        values = ctx.read("in")
        ctx.write("out", [{"n": n} for n in values])
        if values:
            Path("seen").write_text(str(values[-1]))


def graph(source, instances=1):
    built, out = Graph(), dataset("sqlite", "out.db", table="out", mode="append")
    built.add(Store(), instances, datasets={"in": source, "out": out})
    return built


def rows():
    if os.path.exists("out.db"):
        with closing(sqlite3.connect("out.db")) as db, suppress(sqlite3.OperationalError):
            return [n for (n,) in db.execute("SELECT n FROM out ORDER BY rowid")]
    return []


def seen(n):
    return lambda: os.path.exists("seen") and Path("seen").read_text() == str(n)


def test_nothing_is_lost_or_doubled_when_a_node_and_the_broker_are_killed(broker, eventually):
    with Runtime(nodes=1) as rt:
        job = rt.submit(graph(broker.dataset()), checkpoint=Checkpoint("saved", every=3600))
        broker.send(range(100))
        os.kill(int(Path("pid").read_text()), 9)  # before any checkpoint
        broker.send(range(100, 200))
        eventually(seen(199))
        broker.saved()  # with these unacknowledged, so it will send them again
        with broker.frozen():  # a message whose acknowledgement it has confirmed may repeat
            job.checkpoint()
            broker.kill()
        broker.start()
        broker.send(range(200, 300))
        eventually(seen(299))
        job.stop()
        job.result()
    assert rows() == list(range(300))


def test_nothing_is_lost_or_doubled_when_the_host_is_killed(broker, host, eventually):
    script = f"""
        import sys
        from granules import Checkpoint, Runtime, dataset

        def store(ctx):
            ctx.write("out", [{{"n": n}} for n in ctx.read("in")])

        bound = {{
            "in": dataset("mqtt", "t", host="127.0.0.1", port={broker.port}),
            "out": dataset("sqlite", "out.db", table="out"),
        }}
        with Runtime(nodes=1, launcher="thread") as rt:
            job = rt.submit(store, datasets=bound, checkpoint=Checkpoint("saved", every=0.02))
            print("subscribed")
            sys.stdin.readline()
            job.suspend()
    """
    first = host(script)
    assert first.stdout.readline() == "subscribed\n"
    broker.send(range(100))
    eventually(rows)
    broker.send(range(100, 200))
    first.kill()
    first.wait()
    broker.send(range(200, 300))
    second = host(script)
    eventually(lambda: 299 in rows())
    second.communicate("\n", timeout=20)
    assert rows() == list(range(300))


@pytest.mark.parametrize("cap", [2, 20])
def test_it_keeps_flowing_under_a_cap_on_messages_in_flight(serve, eventually, cap):
    broker = serve(f"max_inflight_messages {cap}")
    with Runtime(nodes=1, launcher="thread") as rt:
        source = broker.dataset(protocol="3.1.1")
        job = rt.submit(graph(source), checkpoint=Checkpoint("saved", every=3600))
        broker.send(range(10 * cap))
        eventually(seen(10 * cap - 1))
        job.stop()
        job.result()
    assert rows() == list(range(10 * cap))


def test_the_session_outlasts_a_change_of_size_and_is_not_another_jobs(broker, eventually):
    with Runtime(nodes=1, launcher="thread") as rt:
        job = rt.submit(graph(broker.dataset()), checkpoint="saved")
        other = rt.submit(
            lambda ctx: [ctx.report(n) for n in ctx.read("in")],
            datasets={"in": broker.dataset()},
            checkpoint="other",
        )
        broker.send(range(50))
        job.update(graph(broker.dataset(), 3))
        broker.send(range(50, 100))
        job.suspend()
        broker.send(range(100, 150))
        job = rt.submit(graph(broker.dataset(), 2), checkpoint=Checkpoint("saved", upgrade=True))
        for one in job, other:
            one.stop()
        assert list(other) == list(range(150))
        job.result()
    assert sorted(rows()) == list(range(150))


@pytest.mark.parametrize("checkpoint", [None, "saved"])
def test_an_absent_broker_is_waited_for_and_the_job_can_be_ended(
    broker, eventually, caplog, checkpoint
):
    with Runtime(nodes=1, launcher="thread") as rt:
        stopped = rt.submit(graph(broker.dataset()), checkpoint=checkpoint)
        cancelled = rt.submit(lambda ctx: ctx.read("in"), datasets={"in": broker.dataset()})
        broker.kill()
        eventually(lambda: caplog.text.count("is waited for") >= 2)
        broker.start()
        eventually(lambda: caplog.text.count("is back") >= 2)
        assert "has lost the session for 't'" in caplog.text
        broker.send([1])
        eventually(seen(1))
        broker.kill()
        cancelled.cancel()
        stopped.stop()
        stopped.result(timeout=10)
    assert rows() == [1]
