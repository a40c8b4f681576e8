import os
import threading
import time

import pytest

from granules import Checkpoint, CheckpointError, Graph, Schedule, Task, dataset
from granules.operators import Tumbling, Windows


def test_values_that_change_in_place_come_back_however_they_were_reached(rt, tmp_path):
    class Grow(Task):
        schedule = Schedule(count=60, every=0.005)

        def run(self, ctx):
            if ctx.round == 0:
                self.state = ctx.state("s", default=list)
                self.kept = self.state["kept"]
                self.state["gone"] = 1
            self.kept.append(ctx.round)
            self.state[ctx.round % 3].append(ctx.round)
            ctx.state("t").setdefault("got", [])
            for value in ctx.state("t").values():
                value.append(ctx.round)
            if ctx.round == 20:
                del self.state["gone"]
            if ctx.round == 45 and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os._exit(1)
            if ctx.round == 59:
                ctx.report((dict(self.state), dict(ctx.state("t")), self.state["new"]))

    job = rt.submit(Grow(), checkpoint=Checkpoint(tmp_path / "saved", every=0.01))
    every = list(range(60))
    by_three = {key: every[key::3] for key in range(3)}
    assert job.result() == [({"kept": every} | by_three, {"got": every}, [])]


def test_a_checkpoint_writes_only_the_keys_that_changed(rt, tmp_path):
    def task(ctx):
        state = ctx.state("s")
        state.update({key: str(key) * 5 for key in range(50_000)} if not ctx.round else {7: "x"})
        ctx.report(len(state))

    def blobs():
        return {file.name: file.stat().st_size for file in (tmp_path / "blobs").iterdir()}

    saving = Checkpoint(tmp_path, every=0.02)
    job = rt.submit(task, schedule=Schedule(on_data=True, at_start=True), checkpoint=saving)
    values = iter(job)
    assert next(values) == 50_000
    job.wake()
    assert next(values) == 50_000
    job.suspend()
    *small, whole = sorted(blobs().values())
    assert whole > 1_000_000
    assert sum(small) < 1000


def test_a_timer_that_fell_due_while_the_job_was_down_fires_at_once(rt, tmp_path):
    def task(ctx):
        if ctx.round == 0:
            ctx.set_timer("soon", after=1)
            ctx.set_timer("later", after=3600)
            ctx.state("s", ttl=1)["short"] = ctx.state("t", ttl=3600)["long"] = 1
        ctx.report((ctx.fired(), list(ctx.state("s", ttl=1)), list(ctx.state("t"))))

    job = rt.submit(task, checkpoint=Checkpoint(tmp_path, every=0.01))
    assert next(iter(job)) == ([], ["short"], ["long"])
    job.suspend()
    time.sleep(1)
    job = rt.submit(task, checkpoint=Checkpoint(tmp_path, every=0.01))
    assert next(iter(job)) == (["soon"], [], ["long"])
    job.suspend()


def test_the_watermark_goes_on_after_a_suspend_and_after_a_stop(rt, tmp_path):
    def task(ctx):
        for value in ctx.read("in"):
            ctx.set_timer(value, watermark=value - 5)
        for key in ctx.fired():
            ctx.report((key, ctx.watermark))

    def submit():
        source = {"in": dataset("stream", "times", time=float, lateness=5)}
        return rt.submit(task, datasets=source, checkpoint=Checkpoint(tmp_path, every=0.01))

    job = submit()
    rt.stream("times").publish(100)
    assert next(iter(job)) == (100, 95)
    for value in 50, 60:
        job.suspend() if value == 50 else (job.stop(), job.result())
        job = submit()
        rt.stream("times").publish(value)
        assert next(iter(job)) == (value, 95)
    job.suspend()


def test_a_value_that_cannot_be_saved_is_named(rt, tmp_path):
    def task(ctx):
        ctx.state("locks")["door"] = threading.Lock()

    job = rt.submit(task, schedule=Schedule(every=0.01), checkpoint=Checkpoint(tmp_path, 0.01))
    with pytest.raises(CheckpointError, match="the key 'door' in the keyed state 'locks'"):
        job.result(30)


def test_now_does_not_wait_for_a_checkpoint_and_loses_no_other_report(rt, tmp_path):
    def task(ctx):
        ctx.report("held"), ctx.report("held too")
        ctx.report(b"x" * 100_000, now=True)
        ctx.publish("alarms", "loud", now=True)

    def submit():
        schedule = Schedule(on_data=True, at_start=True)
        return rt.submit(task, schedule=schedule, checkpoint=Checkpoint(tmp_path, every=3600))

    def listen(ctx):
        for value in ctx.read("in"):
            ctx.report(value)

    listener = rt.submit(listen, datasets={"in": dataset("stream", "alarms")})
    job = submit()
    assert next(iter(job)) == b"x" * 100_000
    assert next(iter(listener)) == "loud"
    job.suspend()
    assert next(iter(job)) == "held"
    job = submit()
    job.suspend()
    assert job.result() == ["held too"]
    listener.stop()


def test_result_takes_the_reports_of_a_service_that_will_go_on(rt, scene):
    def echo(ctx):
        for value in ctx.read("in"):
            ctx.report(value)

    for value in 1, 2:
        job = rt.submit(
            echo, datasets={"in": dataset("stream", "s")}, checkpoint=scene.checkpoint()
        )
        rt.stream("s").publish(value)
        job.stop()
        assert job.result() == [value]


@pytest.mark.parametrize("cure", [{"drop": ["read"]}, {"time": "mended"}])
def test_an_upgrade_takes_back_a_watermark_that_a_bad_time_has_moved(rt, scene, cure):
    def read(ctx):
        ctx.emit_many(ctx.read("in"))

    def judge(ctx):
        for row in ctx.receive():
            ctx.report(row["mended"] < ctx.watermark)

    def graph(time):
        made, rows = Graph(), {"in": dataset("stream", "s", time=time)}
        made.connect(made.add(read, datasets=rows), made.add(judge))
        return made

    def is_late(at, mended):
        rt.stream("s").publish({"at": at, "mended": mended})
        return next(iter(job))

    job = rt.submit(graph("at"), checkpoint=scene.checkpoint())
    assert [is_late(5000, 5), is_late(6, 6)] == [False, True]
    job.update(graph(cure.get("time", "at")), drop=cure.get("drop", ()))
    assert [is_late(7, 7), is_late(8, 8), is_late(1, 1)] == [False, False, True]
    job.suspend()


def test_another_task_does_not_inherit_an_operators_state_unasked(rt, scene):
    def graph(task):
        made = Graph()
        made.add(task, name="w", datasets={"in": dataset("stream", "s", time=float)})
        return made

    job = rt.submit(graph(Windows(Tumbling(9), float, float, max)), checkpoint=scene.checkpoint())
    rt.stream("s").publish(1)
    while not job.stats().stages["w"].rounds:
        job.checkpoint()
    with pytest.raises(CheckpointError, match="the keyed state of Windows"):
        job.update(graph(lambda ctx: ctx.read("in")))
    job.suspend()
