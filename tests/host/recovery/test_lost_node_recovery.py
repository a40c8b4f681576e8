import json
import os
import sqlite3
import subprocess
import sys
import time
from contextlib import ExitStack, closing

import numpy as np
import psutil
import pytest

from granules import Graph, NodeLost, Runtime, Schedule, Task, TaskError, dataset


class Sum(Task):
    """Adds up its rounds, and ends five rounds after it has been restored."""

    schedule = Schedule(every=0.002)
    transient = ("pid",)

    def __init__(self, scene):
        self.scene, self.rounds, self.left = scene, [], None

    def setup(self, ctx):
        self.pid = os.getpid()
        ctx.report("setup")
        self.scene.note(f"calls {ctx.index}", f"setup:{bool(self.rounds)} ")

    def restored(self, ctx):
        self.left = 5
        self.scene.note(f"calls {ctx.index}", f"restored:{bool(self.rounds)} ")

    def run(self, ctx):
        assert self.pid == os.getpid()
        self.rounds.append(ctx.round)
        ctx.report((ctx.index, ctx.round))
        if self.left is not None:
            self.left -= 1
            if not self.left:
                assert self.rounds == list(range(ctx.round + 1))
                ctx.finish()
        elif ctx.index == 0:
            self.scene.crash_after_a_checkpoint()

    def teardown(self, ctx):
        self.scene.note(f"calls {ctx.index}", "teardown ")


def test_a_periodic_task_goes_on_from_its_checkpoint_and_observers_hear(rt, scene):
    events = []
    job = rt.submit(Sum(scene), instances=2, checkpoint=scene.checkpoint(), observer=events.append)
    reports = job.result(60)
    assert reports.count("setup") == 2
    for index in 0, 1:
        rounds = [report[1] for report in reports if report[0] == index]
        assert rounds == list(range(len(rounds))) and len(rounds) > 5
    assert scene.notes("calls 0") == "setup:False setup:False restored:True teardown "
    assert scene.notes("calls 1") == "setup:False teardown setup:False restored:True teardown "
    kinds = [event.kind for event in events]
    assert kinds.index("checkpoint") < kinds.index("node lost") < kinds.index("recovered")


def test_restarts_are_used_up_and_a_tasks_own_exception_is_not_retried(rt, scene):
    def die(ctx):
        scene.note("deaths")
        os._exit(1)

    def fail(ctx):
        scene.note("failures")
        raise ValueError("mine")

    with pytest.raises(NodeLost, match="used its 1 restarts"):
        rt.submit(die, checkpoint=scene.checkpoint(restarts=1)).result(60)
    with pytest.raises(TaskError, match="mine"):
        rt.submit(fail, checkpoint=scene.folder / "other").result(60)
    assert (scene.notes("deaths"), scene.notes("failures")) == ("..", ".")


def test_full_edges_finished_instances_and_every_sink_survive(rt, scene):
    def source(ctx):
        ctx.emit(1000 * ctx.index + ctx.round)
        if ctx.index == 0:
            ctx.report("once")
            ctx.finish()

    def store(ctx):
        for n in ctx.receive(limit=1):
            ctx.write("text", [str(n)])
            ctx.write("npy", np.array([[n]]))
            for name in "csv", "jsonl", "sqlite":
                ctx.write(name, [{"n": n}])
            if n > 1003:
                scene.crash_after_a_checkpoint()

    files = {kind: scene.folder / f"out.{kind}" for kind in ("text", "csv", "jsonl", "npy")}
    sinks = {kind: dataset(kind, file) for kind, file in files.items()}
    sinks["sqlite"] = dataset("sqlite", scene.folder / "out.db", table="t")
    graph = Graph()
    first = graph.add(source, 2, schedule=Schedule(count=400))
    graph.connect(first, graph.add(store, datasets=sinks), capacity=200)
    assert rt.submit(graph, checkpoint=scene.checkpoint()).result(90) == ["once"]
    assert scene.notes("crashed")
    lines = {kind: files[kind].read_text().split("\n")[:-1] for kind in ("text", "csv", "jsonl")}
    with closing(sqlite3.connect(scene.folder / "out.db")) as database:
        written = [n for (n,) in database.execute("SELECT n FROM t")]
    assert sorted(written) == [0, *range(1000, 1400)]
    assert list(map(int, lines["text"])) == list(map(int, lines["csv"][1:])) == written
    assert [json.loads(line)["n"] for line in lines["jsonl"]] == written
    assert np.load(files["npy"]).ravel().tolist() == written


def test_followed_files_and_tables_are_read_once(rt, scene):
    log, path = scene.folder / "log", scene.folder / "in.db"

    def add(n):
        scene.note("log", f"{n}\n")
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("CREATE TABLE IF NOT EXISTS t (n)")
            database.execute("INSERT INTO t VALUES (?)", [n])

    def follow(ctx):
        for value in ctx.read("log") + [row["n"] for row in ctx.read("table")]:
            if value == 2:
                scene.crash()
            ctx.report(value)

    add(0)
    inputs = {
        "log": dataset("text", log, follow=True),
        "table": dataset("sqlite", path, table="t", follow=True),
    }
    job = rt.submit(follow, datasets=inputs, checkpoint=scene.checkpoint())
    values = iter(job)
    for n in range(4):
        assert {next(values), next(values)} == {n, str(n)}
        if n < 3:
            add(n + 1)
    job.stop()
    assert list(values) == [] and scene.notes("crashed")


def test_values_from_the_host_and_from_another_job_are_replayed(rt, scene):
    def take(ctx):
        for value in ctx.read("in"):
            ctx.report(int(np.max(value)))
            if np.max(value) == 25:
                scene.crash()

    def publish(ctx):
        for n in range(10, 20):
            ctx.publish("t", np.full(10_000, n))

    inputs = {"in": dataset("stream", "t")}
    job = rt.submit(take, datasets=inputs, placement=[0], checkpoint=scene.checkpoint(0.2))
    with rt.stream("t") as stream:
        for n in range(10):
            stream.publish(n)
        rt.submit(publish, placement=[1]).result(60)
        for n in range(20, 30):
            stream.publish(n)
    assert sorted(job.result(60)) == list(range(30)) and scene.notes("crashed")


def own_stream(last, rounds, every=None):
    def source(ctx):
        ctx.publish("own", ctx.round)

    def take(ctx):
        for value in ctx.read("in"):
            ctx.report(value)
            if value == rounds - 1:
                ctx.finish()

    graph = Graph()
    graph.add(source, schedule=Schedule(count=rounds, every=every))
    taker = graph.add(take, datasets={"in": dataset("stream", "own")})
    graph.connect(taker, graph.add(last, name="last"))
    return graph


def test_a_subscriber_that_had_finished_subscribes_again(rt, scene):
    def last(ctx):
        time.sleep(0.1)  # the host hears of the subscriber's end
        scene.crash()

    job = rt.submit(own_stream(last, 20), checkpoint=scene.checkpoint(3600))
    assert job.result(60) == list(range(20))


def test_a_job_that_publishes_to_itself_can_be_suspended(local, scene):
    reports = []
    for _ in range(3):
        job = local.submit(own_stream(lambda ctx: None, 20_000), checkpoint=scene.checkpoint(3600))
        job.suspend(60)
        reports += job
    reports += local.submit(own_stream(lambda ctx: None, 20_000), checkpoint=scene.saved)
    assert reports == list(range(20_000))


def test_map_reduce_and_bsp_give_the_unbroken_answer(rt, scene):
    def mapper(n):
        if n % 1024 == 0 and 0 < n < 50_000:
            scene.crash_after_a_checkpoint()
        if n == 49_999:
            scene.crash()
        yield n % 3, n

    def program(ctx):
        total = ctx.allreduce(ctx.index + 1)
        if ctx.index == 1:
            scene.crash("in bsp")
        return ctx.allreduce(total)

    data = range(100_000)
    totals = rt.map_reduce(mapper, int.__add__, data, 2, 2, checkpoint=scene.checkpoint())
    assert totals == {key: sum(data[key::3]) for key in range(3)}
    assert rt.bsp(program, size=3, checkpoint=scene.folder / "bsp") == [18] * 3


@pytest.mark.parametrize("act", ["stop", "stop_after", "suspend", "cancel", "close"])
def test_a_job_can_be_ended_while_it_recovers(rt, scene, act, eventually):
    def tick(ctx):
        scene.crash()

    events = []
    job = rt.submit(
        tick,
        schedule=Schedule(every=0.01),
        checkpoint=scene.checkpoint(),
        observer=events.append,
        stop_after=0.1 if act == "stop_after" else None,
    )
    if act != "stop_after":
        eventually(lambda: any(event.kind == "node lost" for event in events))
        rt.close() if act == "close" else getattr(job, act)()
    eventually(job.done)
    states = {"suspend": "suspended", "cancel": "cancelled", "close": "cancelled"}
    assert job.state == states.get(act, "done")


@pytest.mark.posix("granules node")
@pytest.mark.usefixtures("as_installed")
def test_tasks_move_to_the_survivors_when_a_server_is_gone(scene, monkeypatch):
    def tick(ctx):
        ctx.report((ctx.index, ctx.round))
        if scene.notes("killed"):
            ctx.finish()

    monkeypatch.setenv("GRANULES_SECRET", os.urandom(32).hex())
    command = [sys.executable, "-m", "granules_apps", "node", "--nodes=1", "--listen=127.0.0.1:0"]
    with ExitStack() as stack:
        servers = []
        for _ in range(2):
            server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
            servers.append(stack.enter_context(server))
            stack.callback(server.terminate)
        addresses = [server.stdout.readline().split()[2].rstrip(",") for server in servers]
        with Runtime(nodes=addresses) as rt:
            options = {"schedule": Schedule(every=0.01), "placement": [0, 1]}
            job = rt.submit(tick, instances=2, checkpoint=scene.checkpoint(), **options)
            reports = [next(iter(job))]
            doomed = psutil.Process(servers[1].pid)
            for process in [doomed, *doomed.children(recursive=True)]:
                process.kill()
            scene.note("killed")
            reports += job.result(60)
    for index in 0, 1:
        rounds = [round for of, round in reports if of == index]
        assert rounds and rounds == list(range(len(rounds)))


def test_a_large_value_sent_for_a_gangs_next_round_is_saved(rt, scene):
    def member(ctx):
        assert [int(value[-1]) for value in ctx.sync()] == [ctx.round - 1] * 2 * bool(ctx.round)
        for _ in range(2):
            ctx.send(1 - ctx.index, value := np.full(20_000, ctx.round))
            value[:] = -1
        if ctx.index == 0 and ctx.round:
            scene.crash_after_a_checkpoint()
            if scene.notes("crashed"):
                ctx.report("recovered")
                ctx.finish()

    options = {"instances": 2, "gang": True, "schedule": Schedule()}
    assert rt.submit(member, checkpoint=scene.checkpoint(), **options).result(60) == ["recovered"]


def test_messages_that_were_dropped_before_a_recovery_are_still_logged(rt, scene, caplog):
    def source(ctx):
        if ctx.round < 5:
            ctx.emit(ctx.round)
        elif scene.notes("crashed"):
            ctx.finish()
        if ctx.round == 0:
            scene.wait("finished")
        elif ctx.round >= 5:
            scene.crash_after_a_checkpoint()

    def target(ctx):
        if ctx.receive():
            ctx.finish()
            scene.note("finished")

    graph = Graph()
    graph.connect(graph.add(source, schedule=Schedule(every=0.02)), graph.add(target))
    rt.submit(graph, checkpoint=scene.checkpoint()).result(60)
    assert "target ended without taking 4 of the messages" in caplog.text


def test_a_recovery_before_any_checkpoint_has_the_array_as_it_was_submitted(tmp_path):
    import numpy as np

    array, changed, lost = np.ones(50_000), tmp_path / "changed", tmp_path / "lost"

    def task(ctx):
        while not changed.exists():
            time.sleep(0.005)
        if not lost.exists():
            lost.touch()
            os._exit(1)
        ctx.report(float(array.sum()))

    with Runtime(nodes=1) as rt:
        job = rt.submit(task, checkpoint=tmp_path / "saved")
        array[:] = 0
        changed.touch()
        assert job.result(60) == [50_000]
