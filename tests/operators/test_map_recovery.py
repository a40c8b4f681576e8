import asyncio
import json
import os
import signal
import sys
import time
from functools import partial

import cloudpickle
import pytest

from granules import Checkpoint, CheckpointError, Graph, Runtime, dataset
from granules.operators import Map, Retry, Tumbling, Windows
from granules.testing import VirtualRuntime

cloudpickle.register_pickle_by_value(sys.modules[__name__])

CLIENT = None


def down(record):
    raise OSError


def test_each_record_ends_once_through_a_kill(tmp_path):
    (tmp_path / "in.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in range(600)))
    saved, killed = tmp_path / "saved", tmp_path / "killed"

    async def call(row):
        n, row["n"] = row["n"], row["n"] + 1000
        await asyncio.sleep(0.002 * (n % 5))
        while n == 200 and not killed.exists():
            await asyncio.sleep(0.02)
            if any(int(f.name[11:19]) > 3 for f in saved.glob("checkpoint-*")):
                killed.touch()
                os.kill(os.getpid(), signal.SIGKILL)
        return row["n"] if n % 7 else 1 / 0

    graph = Graph()
    data = {name: dataset("jsonl", tmp_path / f"{name}.jsonl") for name in ("in", "failed")}
    graph.add(Map(call, Retry(1, 0.01), "failed", concurrency=20, buffer=100), datasets=data)
    with Runtime(nodes=1) as rt:
        found = rt.submit(graph, checkpoint=Checkpoint(saved, 0.02)).result()
    assert killed.exists()
    assert found == [n + 1000 for n in range(600) if n % 7]
    letters = map(json.loads, (tmp_path / "failed.jsonl").read_text().splitlines())
    assert [json.loads(one["record"])["n"] for one in letters] == list(range(0, 600, 7))


@pytest.mark.parametrize(("before", "after"), [(1, 1), (1, 3), (3, 2)])
def test_held_records_go_to_a_new_function_and_new_instances(script, serve, before, after):
    rounds = [[(f"k{n % 5}", n) for n in range(at, at + 20)] for at in (0, 20, 40)]
    old = script(Map(down, Retry(9, 3600), buffer=25), rounds, before, service=True)
    assert serve(old, 2, "suspend") == []
    new = script(Map(lambda n: -n, concurrency=4), rounds, after, service=True)
    found = serve(new, 1, "stop", upgrade=True)
    for key in range(5):
        assert [-n for n in found if -n % 5 == key] == list(range(key, 60, 5))


def test_the_watermark_waits_for_records_from_a_checkpoint(script, serve):
    def service(fn):
        rounds = [[("k", 1), ("k", 2), 50], [("k", 60), 100]]
        graph = script(Map(fn, Retry(9, 3600)), rounds, service=True)
        windows = graph.add(Windows(Tumbling(10), time=float, start=int, fold=lambda n, _: n + 1))
        graph.connect(graph.stages[1], windows, route="key")
        return graph

    assert serve(service(down), 1, "suspend") == []
    found = serve(service(lambda at: time.sleep(0.02) or at), 1, "stop", upgrade=True)
    assert [(w.start, w.value, w.late) for w in found] == [(0, 2, False), (60, 1, False)]


def test_a_call_that_hangs_holds_up_no_checkpoint_or_update(tmp_path):
    def hangs(record):
        (tmp_path / "begun").touch()
        while True:
            time.sleep(0.01)

    def service(fn, instances):
        graph = Graph()
        graph.add(Map(fn), instances, name="it", datasets={"in": dataset("stream", "in")})
        return graph

    with Runtime(nodes=1, transport="inproc") as rt:
        job = rt.submit(service(hangs, 1), checkpoint=Checkpoint(tmp_path / "saved", 0.02))
        rt.stream("in").publish("a")
        while not (tmp_path / "begun").exists():
            time.sleep(0.01)
        job.checkpoint(timeout=10)
        job.update(service(str.upper, 2), timeout=10)
        assert next(iter(job)) == "A"
        job.suspend(timeout=10)


def test_a_client_in_a_global_stops_no_checkpoint_or_rescale(script, serve):
    async def call(record):
        global CLIENT
        CLIENT = CLIENT or asyncio.get_running_loop()
        return record

    rounds = [[("k", 1)], [("k", 2)]]
    assert serve(script(Map(call), rounds, 1, service=True), 1, "suspend") == [1]
    assert serve(script(Map(call), rounds, 2, service=True), 1, "stop", upgrade=True) == [2]


def test_a_finished_job_does_not_stand_for_another_function(tmp_path):
    def run(fn):
        graph = Graph()
        graph.connect(graph.add(lambda ctx: ctx.emit(2)), graph.add(Map(fn)))
        with VirtualRuntime() as rt:
            return rt.submit(graph, checkpoint=tmp_path / "saved").result()

    assert run(partial(pow, 2)) == [4]
    with pytest.raises(CheckpointError):
        run(partial(pow, 3))


def test_a_subclass_may_name_transient_attributes_of_its_own(script, serve):
    class Mine(Map):
        transient = ("lines",)

        def setup(self, ctx):
            self.lines = (line for line in ())
            super().setup(ctx)

    assert serve(script(Mine(abs), [[("k", -1)]], service=True), 1, "suspend") == [1]


def test_a_map_whose_every_record_fails_replaces_no_output(tmp_path):
    (out := tmp_path / "out.jsonl").write_text("1\n")
    graph = Graph()
    source = graph.add(lambda ctx: ctx.emit_many(range(3)), name="source")
    operator = graph.add(Map(down), on_error="continue")
    data = {"out": dataset("jsonl", out, mode="replace")}
    sink = graph.add(lambda ctx: ctx.write("out", ctx.receive()), datasets=data)
    graph.connect(source, operator)
    graph.connect(operator, sink)
    with VirtualRuntime() as rt, pytest.raises(Exception, match="OSError"):
        rt.submit(graph).result()
    assert out.read_text() == "1\n"
