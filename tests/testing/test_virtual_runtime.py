from datetime import timedelta

import pytest

from granules import Graph, Schedule, Task, TaskError, dataset
from granules.testing import VirtualRuntime


@pytest.fixture
def rt():
    with VirtualRuntime() as runtime:
        yield runtime


def clock(ctx):
    ctx.report(ctx.now)


def test_waiting_for_a_result_moves_the_clock_from_tick_to_tick(rt):
    job = rt.submit(clock, schedule=Schedule(every=timedelta(days=1), delay=5, count=3))
    assert job.result(60) == [5, 86_405, 172_805]
    assert rt.now == 172_805


def test_published_values_fall_in_the_window_that_the_test_is_in(rt):
    class Window(Task):
        schedule = Schedule(on_data=True, every=60)
        total = 0

        def run(self, ctx):
            self.total += sum(ctx.read("in"))
            if ctx.trigger.timer:
                ctx.report((ctx.now, self.total))
                self.total = 0

    job = rt.submit(Window(), datasets={"in": dataset("stream", "t")})
    with rt.stream("t") as stream:
        for value in 1, 2, 4, 8:
            stream.publish(value)
            rt.advance(45)
    assert job.result(60) == [(60, 3), (120, 4), (180, 8)]


def test_a_gang_and_its_reducer_run_before_the_clock_moves(rt):
    graph = Graph()
    hourly = Schedule(every=3600, count=2)
    gang = graph.add(lambda ctx: ctx.emit(ctx.allreduce(1)), 3, schedule=hourly, gang=True)
    reduce = graph.add(
        lambda ctx: ctx.report((ctx.now, ctx.receive())),
        name="reduce",
        schedule=Schedule(on_data="all", count=2),
    )
    graph.connect(gang, reduce)
    assert rt.submit(graph).result(60) == [(3600, [3, 3, 3]), (7200, [3, 3, 3])]


def test_stop_after_follows_the_virtual_clock(rt):
    job = rt.submit(clock, schedule=Schedule(every=1000), stop_after=3500)
    assert (job.result(60), job.partial) == ([1000, 2000, 3000], True)
    job = rt.submit(clock, schedule=Schedule(every=1000), stop_after=1500)
    assert (rt.advance(10_000), job.result(60)) == (13_500, [4500])


def test_a_failure_is_raised_at_its_time(rt):
    job = rt.submit(lambda ctx: 1 / (ctx.now - 30), schedule=Schedule(every=10))
    with pytest.raises(TaskError, match="round 2"):
        job.result(60)
    assert rt.now == 30
