import threading
import time
from functools import partial
from operator import getitem
from types import SimpleNamespace

import numpy as np
import pytest

from granules import Cancelled, CheckpointError, Graph, Schedule, Task, dataset
from granules.testing import VirtualRuntime


class Idle(Task):
    """Waits for calls, and has the attributes that `make` gives it."""

    schedule = Schedule(on_data=True)
    transient = ("own",)

    def __init__(self, make=vars, **attributes):
        self.make = make
        vars(self).update(attributes)

    def setup(self, ctx):
        self.make(self)

    def run(self, ctx):
        pass

    def apply(self, function):
        return function(self)


def across(rt, scene, task, before, after):
    """What `after` finds in a task that was suspended once `before` had changed it."""
    job = rt.submit(task, checkpoint=scene.saved)
    job.call(job.stage, "apply", before).result(30)
    job.suspend(30)
    assert job.state == "suspended"
    job = rt.submit(task, checkpoint=scene.saved)
    return job.call(job.stage, "apply", after).result(30)


def views(task):
    task.whole = np.zeros(10)
    task.part = task.whole[2:]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda task: setattr(task, "lock", threading.Lock()), "'lock' of Idle.0. cannot be pick"),
        (views, "'whole' and 'part' of Idle.0. are views"),
    ],
)
def test_state_that_would_come_back_wrong_is_refused_by_name(local, scene, make, message):
    with pytest.raises(CheckpointError, match=message):
        local.submit(Idle(make), checkpoint=scene.checkpoint()).result(30)


def test_state_that_a_transient_attribute_points_to_is_kept(local, scene):
    def make(task):
        task.models = [SimpleNamespace(n=0), SimpleNamespace(n=0)]
        task.own = task.models[0]

    def train(task):
        task.own.n = 7

    assert across(local, scene, Idle(make), train, lambda t: [m.n for m in t.models]) == [7, 0]


def test_a_reference_to_a_transient_resource_comes_back_as_the_new_one(local, scene):
    def make(task):
        task.own = threading.Lock()
        task.locks = [task.own]

    assert across(local, scene, Idle(make), id, lambda task: task.locks[0] is task.own)


def test_a_shared_array_is_not_saved_wherever_a_task_holds_it(local, scene):
    def look(task):
        return task.pick(5), task.plain[6], task.pick.args[0].flags.writeable

    shared = local.share(np.arange(100_000))
    task = Idle(pick=partial(getitem, shared), plain=local.share(np.arange(100_000) * 2))
    assert across(local, scene, task, id, look) == (5, 12, False)
    assert sum(file.stat().st_size for file in scene.saved.rglob("*") if file.is_file()) < 50_000


def test_a_task_with_no_schedule_still_runs_once_if_saved_before_its_round(local, scene):
    class Once(Task):
        def setup(self, ctx):
            scene.wait("go")

        def run(self, ctx):
            ctx.write("out", ["once"])
            ctx.write("empty", [])

    outputs = {name: dataset("text", scene.folder / name) for name in ("out", "empty")}
    job = local.submit(Once(), datasets=outputs, checkpoint=scene.saved)
    with pytest.raises(TimeoutError):
        job.suspend(0.2)
    scene.note("go")
    job.suspend(30)
    local.submit(Once(), datasets=outputs, checkpoint=scene.saved).result(30)
    assert scene.notes("out") == "once\n" and (scene.folder / "empty").exists()


def test_resuming_keeps_the_time_to_the_next_tick_and_brings_no_round_of_its_own(scene):
    def graph():
        graph = Graph()
        tick = graph.add(lambda ctx: ctx.emit(ctx.report(ctx.now)), schedule=Schedule(every=10))
        graph.connect(tick, graph.add(lambda ctx: ctx.report("leaves it"), name="lazy"))
        return graph

    for wait, tick in (13, 10), (8, 7):
        with VirtualRuntime() as rt:
            job = rt.submit(graph(), checkpoint=scene.checkpoint(3600))
            rt.advance(wait)
            job._run.suspending = True  # `suspend` would move the clock while it waits
            assert job._run.wait(30)
            assert list(job) == [tick, "leaves it"]


def test_a_round_that_never_ends_holds_up_neither_the_others_nor_a_stop(local, scene, caplog):
    def forever(ctx):
        scene.note("began")
        while not ctx.stopping:
            time.sleep(0.005)
        ctx.report("ended")

    def tick(ctx):
        if scene.notes("put off"):
            scene.note("went on")

    graph = Graph()
    graph.add(forever)
    graph.add(tick, schedule=Schedule(every=0.01))
    job = local.submit(graph, checkpoint=scene.checkpoint(0.1))
    while "put off until the end of the round of forever[0]" not in caplog.text:
        assert not job.done()
        time.sleep(0.01)
    scene.note("put off")
    scene.wait("went on")
    job.stop()
    assert job.result(30) == ["ended"]


def test_rounds_longer_than_the_first_patience_are_still_checkpointed(local, scene):
    job = local.submit(
        lambda ctx: ctx.report(time.sleep(1.3)), schedule=Schedule(), checkpoint=scene.checkpoint()
    )
    assert next(iter(job)) is None
    job.cancel()


@pytest.mark.parametrize("act", ["stop", "suspend", "cancel", "close"])
def test_a_job_can_be_ended_during_a_checkpoint(local, scene, act, eventually):
    class Slow:
        def __reduce__(self):
            scene.note("saving")
            time.sleep(0.2)
            return int, ()

    task = Idle(lambda task: setattr(task, "slow", Slow()))
    job = local.submit(task, checkpoint=scene.checkpoint())
    scene.wait("saving")
    local.close() if act == "close" else getattr(job, act)()
    eventually(job.done)
    assert job.state == {"stop": "done", "suspend": "suspended"}.get(act, "cancelled")


def test_a_cancelled_job_leaves_its_effects_to_the_next_run(local, scene):
    def write(ctx):
        ctx.write("out", [str(ctx.round)])
        ctx.report(ctx.round)
        if ctx.round == 2:
            scene.note("third")
            scene.wait("go")

    out = {"out": dataset("text", scene.folder / "out")}
    submit = partial(local.submit, write, schedule=Schedule(count=4), datasets=out)
    job = submit(checkpoint=scene.checkpoint(3600))
    scene.wait("third")
    job.cancel()
    scene.note("go")
    with pytest.raises(Cancelled):
        next(iter(job))
    assert scene.notes("out") == ""
    assert submit(checkpoint=scene.saved).result(30) == [0, 1, 2, 3]
    assert scene.notes("out") == "0\n1\n2\n3\n"


def test_suspend_loses_no_stream_value_and_remembers_a_close(local, scene):
    def take(ctx):
        if scene.notes("go"):
            for value in ctx.read("in"):
                ctx.report(value)

    submit = partial(local.submit, take, datasets={"in": dataset("stream", "t")})
    job = submit(checkpoint=scene.saved)
    with local.stream("t") as stream:
        for n in range(50):
            stream.publish(n)
        job.suspend(30)
    scene.note("go")
    job = submit(checkpoint=scene.saved)
    local.stream("t").publish(50)
    local.stream("t").close()
    job.suspend(30)
    assert [*job, *submit(checkpoint=scene.saved).result(30)] == list(range(51))


class Poll(Task):
    schedule = Schedule(every=3600)

    def setup(self, ctx):
        self.ctx = ctx

    def run(self, ctx):
        ctx.report(ctx.round)

    def change(self, schedule):
        self.ctx.reschedule(schedule)


@pytest.mark.parametrize("gang", [False, True])
def test_a_call_that_reschedules_takes_effect_at_once(local, gang):
    job = local.submit(Poll(), gang=gang)
    job.call(job.stage, "change", Schedule(every=0.01, count=3)).result(30)
    assert job.result(30) == [0, 1, 2]


def test_a_call_that_reschedules_is_saved_and_a_wake_outlasts_the_restore(local, scene):
    job = local.submit(Poll(), checkpoint=scene.saved)
    job.call(job.stage, "change", Schedule(every=3600, count=1)).result(30)
    job.suspend(30)
    job = local.submit(Poll(), checkpoint=scene.saved)
    job.wake()
    assert job.result(30) == [0]
