"""Stream values to and from jobs with checkpoints, through kills of nodes and hosts."""

import os
import random
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path

import pytest

from granules import Checkpoint, CheckpointError, Graph, NoSubscriber, Runtime, Schedule, dataset

COUNT = 120


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("kills")


def reach(point):
    """Kills this process, if that has been asked for."""
    try:
        os.remove(f"kills/{point}")
    except FileNotFoundError:
        return
    os.kill(os.getpid(), 9)


def source(ctx):
    reach(f"source {ctx.round}")
    ctx.publish("own", ctx.round, key=ctx.round)


def relay(ctx):
    for n in ctx.read("in"):
        reach(f"relay {n}")
        ctx.publish("out", n)


def store(ctx):
    for n in ctx.read("in"):
        reach(f"store {n}")
        ctx.write("out", [str(n)])


def submit_store(rt, every=0.02):
    bound = {"in": dataset("stream", "out"), "out": dataset("text", "out.txt")}
    return rt.submit(store, instances=2, datasets=bound, checkpoint=Checkpoint("down", every, 9))


def written():
    return (
        sorted(map(int, Path("out.txt").read_text().split())) if os.path.exists("out.txt") else []
    )


def chain(rt):
    """One job publishes to itself, and on to another."""
    down, graph = submit_store(rt), Graph()
    graph.add(source, schedule=Schedule(count=COUNT, every=0.003))
    graph.add(relay, 2, datasets={"in": dataset("stream", "own")})
    up = rt.submit(graph, checkpoint=Checkpoint("up", 0.03, 9))
    deadline = time.monotonic() + 60
    while len(written()) < COUNT and not up.done() and time.monotonic() < deadline:
        time.sleep(0.01)
    for topic, job in ("own", up), ("out", down):
        rt.stream(topic).close()
        job.result(60)


def in_a_host(call):
    script = f"import os, runpy, granules; globals().update(runpy.run_path({__file__!r}))\n"
    script += f"rt = granules.Runtime(2, transport='inproc')\n{call}\nrt.close()"
    return subprocess.run([sys.executable, "-c", script]).returncode


@pytest.mark.parametrize("victim", ["node", "host"])
@pytest.mark.parametrize("seed", range(int(os.environ.get("GRANULES_CHAOS_RUNS", 1))))
def test_each_value_arrives_once_whoever_is_killed(victim, seed):
    rng = random.Random(seed)
    for stage in "source", "relay", "store":
        Path(f"kills/{stage} {rng.randrange(COUNT)}").touch()
    if victim == "host":
        while status := in_a_host("chain(rt)"):
            assert abs(status) == 9
    else:
        with Runtime(nodes=2) as rt:
            chain(rt)
    assert written() == list(range(COUNT)) and not os.listdir("kills")


def test_a_subscriber_without_checkpoints_gets_each_value_once(rt):
    def collect(ctx):
        for value in ctx.read("in"):
            ctx.report(value)

    Path("kills/source 30").touch()
    down = rt.submit(collect, datasets={"in": dataset("stream", "own")}, placement=0)
    schedule, saving = Schedule(count=50, every=0.003), Checkpoint("up", 0.04)
    rt.submit(source, schedule=schedule, placement=1, checkpoint=saving).result(60)
    rt.stream("own").close()
    assert down.result(30) == list(range(50)) and not os.listdir("kills")


PUBLISH_AND_DIE = """submit_store(rt, 3600)
for n in range(100): rt.stream("out").publish(n)
os.kill(os.getpid(), 9)"""


def test_what_the_host_published_outlasts_it_and_a_torn_record(local):
    assert abs(in_a_host(PUBLISH_AND_DIE)) == 9
    with open(next(Path("down").glob("stream-*")), "ab") as journal:
        journal.write(b"\x40" + bytes(7) + b"half a record")
    job = submit_store(local)
    with local.stream("out") as stream:
        stream.publish(100)
    job.result(30)
    assert written() == list(range(101))


def test_damage_inside_a_journal_is_refused(local):
    assert abs(in_a_host(PUBLISH_AND_DIE)) == 9
    journal = next(Path("down").glob("stream-*"))
    journal.write_bytes(journal.read_bytes().replace(b"value", b"valve", 1))
    with pytest.raises(CheckpointError, match="a value of the stream is lost"):
        submit_store(local)


def test_values_whose_subscriber_has_gone_wait_for_it(local, scene):
    def publish(ctx):
        ctx.publish("out", 7)
        scene.note("published")
        scene.wait("gone")

    down = submit_store(local)
    up = local.submit(publish, checkpoint="up")
    scene.wait("published")
    down.suspend(30)
    scene.note("gone")
    with pytest.raises(NoSubscriber, match="its values wait in"):
        up.result(30)
    down = submit_store(local)
    local.submit(publish, checkpoint="up").result(30)
    local.stream("out").close()
    down.result(30)
    assert written() == [7] and scene.notes("published") == "."


def test_a_job_that_is_paused_for_its_publishes_goes_on_if_their_subscriber_waits_for_it(local):
    def flood(ctx):
        ctx.publish("back", b"")
        for _ in range(80):
            ctx.publish("there", bytes(100_000))

    def echo(ctx):
        for value in ctx.read("in", 1):
            ctx.publish("back", value)

    def measure(ctx):
        for value in ctx.read("in"):
            ctx.report(len(value))

    local.submit(echo, datasets={"in": dataset("stream", "there")})
    graph = Graph()
    graph.add(flood)
    graph.add(measure, datasets={"in": dataset("stream", "back")})
    job = local.submit(graph, checkpoint=Checkpoint("saved", 0.2))
    assert list(islice(job, 81)) == [0] + [100_000] * 80


def discard(ctx):
    ctx.read("in")


def test_a_stop_counts_although_the_job_is_paused_for_its_publishes(local):
    def flood(ctx):
        for n in range(40_000):
            ctx.publish("own", n)
        ctx.publish("out", 0)
        ctx.report("stored")

    graph = Graph()
    graph.add(flood)
    graph.add(discard, datasets={"in": dataset("stream", "own")})
    down = local.submit(discard, datasets={"in": dataset("stream", "out")})
    up = local.submit(graph, checkpoint=Checkpoint("saved", 0.2))
    assert next(iter(up)) == "stored"
    up.stop()
    down.stop()
    assert up.result(60) == []


def test_values_are_spread_over_instances_that_have_no_room(local):
    def flood(ctx):
        for _ in range(6000):
            ctx.publish("own", bytes(4000))

    def note(ctx):
        for _ in ctx.read("in"):
            ctx.report(ctx.index)

    graph = Graph()
    graph.add(flood)
    graph.add(note, 3, datasets={"in": dataset("stream", "own")})
    job = local.submit(graph, checkpoint=Checkpoint("saved", 0.2))
    takers = list(islice(job, 6000))
    assert min(map(takers.count, range(3))) > 1200
