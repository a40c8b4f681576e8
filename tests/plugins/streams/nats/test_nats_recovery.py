import json
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress

import pytest

from granules import Checkpoint, CheckpointError, Runtime, Task, TaskError, dataset


class Store(Task):
    """Numbers what it stores, so a row that is lost, doubled or out of order shows."""

    count = 0

    def setup(self, ctx):
        with open("pid", "w") as file:
            file.write(str(os.getpid()))

    def run(self, ctx):
        values = ctx.read("in")
        ctx.write("out", [{"at": at, "n": n} for at, n in enumerate(values, self.count)])
        self.count += len(values)


def submit(rt, every=0.05):
    bound = {"in": dataset("stream", "t"), "out": dataset("sqlite", "out.db", table="out")}
    return rt.submit(Store(), datasets=bound, checkpoint=Checkpoint("saved", every=every))


def rows():
    if os.path.exists("out.db"):
        with closing(sqlite3.connect("out.db")) as db, suppress(sqlite3.OperationalError):
            return db.execute("SELECT at, n FROM out ORDER BY rowid").fetchall()
    return []


def numbers(*span):
    return [("granules.t", b"%d" % n) for n in range(*span)]


def once(count):
    return [(n, n) for n in range(count)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_nothing_is_lost_or_doubled_when_a_node_and_then_the_broker_are_killed(
    server, on, eventually, tmp_path
):
    with Runtime(nodes=1, streams=on(server)) as rt:
        job = submit(rt)
        server.send(*numbers(100))
        eventually(rows)
        server.send(*numbers(100, 200))
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
        server.send(*numbers(200, 300))
        eventually(lambda: len(rows()) >= 300)
        source = rt.submit(lambda ctx: [ctx.publish("t", n) for n in range(300, 800)])
        eventually(lambda: server.info().state.last_seq > 350)
        server.kill()
        server.start()
        source.result()
        rt.stream("t").close()
        job.result()
    assert rows() == once(800)


@pytest.mark.parametrize("every", [0.05, 600], ids=["after a checkpoint", "before any"])
def test_nothing_is_lost_or_doubled_when_the_host_is_killed(server, on, eventually, every):
    script = (
        f"import runpy, time, granules; job = runpy.run_path({__file__!r})\n"
        f"job['submit'](granules.Runtime(1, transport='inproc', streams={on(server)}), {every})\n"
        "print(flush=True); time.sleep(100)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as host:
        try:
            assert host.stdout.readline()
            server.send(*numbers(100))
            eventually(lambda: every > 1 or rows())
            server.send(*numbers(100, 200))
        finally:
            host.kill()
    server.send(*numbers(200, 300))
    with Runtime(nodes=1, transport="inproc", streams=on(server)) as rt:
        job = submit(rt)
        rt.stream("t").close()
        job.result()
    assert rows() == once(300)


def test_a_cluster_routes_messages_and_outlives_the_streams_leader(serve, on, eventually):
    servers = serve(count=3)
    with Runtime(nodes=1, streams=on(*servers, timeout=90)) as rt:
        job = submit(rt)
        servers[0].send(*numbers(50))
        servers[1].send(*numbers(50, 100))
        source = rt.submit(lambda ctx: [ctx.publish("t", n) for n in range(100, 500)])
        eventually(lambda: servers[0].info().state.last_seq > 120)
        servers[int(servers[0].info().cluster.leader[1])].kill()
        source.result()
        rt.stream("t").close()
        job.result()
    assert rows() == once(500)


async def remake(js):
    await js.delete_stream("GRANULES")
    await js.add_stream(name="GRANULES", subjects=["granules.>"])
    for n in range(9):
        await js.publish("granules.t", json.dumps(n).encode())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda js: js.purge_stream("GRANULES", seq=6), "dropped sequence 4 before it was read"),
        (lambda js: js.delete_msg("GRANULES", 5), "dropped sequence 5 before it was read"),
        (remake, "made anew, so what followed sequence 3 is lost"),
    ],
    ids=["trimmed", "deleted", "made anew"],
)
def test_messages_that_left_the_stream_unread_fail_the_job(server, on, eventually, damage, message):
    with Runtime(nodes=1, transport="inproc", streams=on(server)) as rt:
        job = submit(rt)
        server.send(*numbers(3))
        eventually(lambda: rows() == once(3))
        job.suspend()
        server.send(*numbers(3, 7))
        server.outside(damage)
        with pytest.raises(TaskError, match=message):
            submit(rt).result(30)


def test_a_job_that_failed_resumes_with_nothing_lost(server, on, eventually):
    with Runtime(nodes=1, transport="inproc", streams=on(server, timeout=2)) as rt:
        job = submit(rt)
        server.send(*numbers(3))
        eventually(lambda: rows() == once(3))
        server.outside(lambda js: js.purge_stream("GRANULES"))  # all of which it has read
        server.send(*numbers(3, 5))
        server.kill()
        with pytest.raises(TimeoutError, match="did not confirm"):
            rt.stream("t").publish(99, timeout=0.1)
        with pytest.raises(TaskError, match=r"reading granules\.t failed for 2 s on NATS at"):
            job.result(30)
    server.start()
    server.send(("granules.t", b"{"), *numbers(5, 8))
    with Runtime(1, transport="inproc") as rt, pytest.raises(CheckpointError, match="on a broker"):
        submit(rt)
    with Runtime(1, transport="inproc", streams=on(server)) as rt:
        job = submit(rt)
        with pytest.raises(TaskError, match="sequence 6 is malformed"):
            job.result(30)
    with Runtime(1, transport="inproc", streams=on(server, on_malformed="skip")) as rt:
        job = submit(rt)
        job.stop()
        job.result()
    assert rows() == once(8)
