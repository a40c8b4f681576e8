"""Cost is counted in the lines of the engine that run, in the host and on nodes in its threads."""

import sys
import threading
from itertools import count

import pytest

from granules import Graph, Runtime, Schedule, dataset

WAITING = ("granules.node.pool", "granules.host.cluster.pump", "granules.host.cluster.interrupts")


def forward(ctx):
    for value in ctx.receive():
        ctx.emit(value)


def take(ctx):
    ctx.receive()


def chain(rt, size):
    graph = Graph()
    last = graph.add(lambda ctx: ctx.emit(1))
    for task in [forward] * size + [take]:
        last = graph.connect(last, graph.add(task)).target
    rt.submit(graph).result(100)


def loops(rt, size):
    graph = Graph()
    source = graph.add(lambda ctx: ctx.emit(1))
    for _ in range(size):
        loop = graph.connect(source, graph.add(take)).target
        graph.connect(loop, loop, feedback=True)
    job = rt.submit(graph)
    job.stop()
    job.result(100)


def jobs_with_timers(rt, size):
    jobs = [rt.submit(take, schedule=Schedule(every=900), stop_after=900) for _ in range(size)]
    for job in jobs:
        job.stop()
        job.result(100)


def stages_that_publish(rt, size):
    def pass_on(number):
        def run(ctx):
            for value in ctx.read("in"):
                ctx.publish(f"t{number + 1}", value) if number < size else ctx.report(value)

        return run

    graph = Graph()
    for number in range(size + 1):
        graph.add(pass_on(number), datasets={"in": dataset("stream", f"t{number}")})
    job = rt.submit(graph)
    rt.stream("t0").publish(7)
    assert next(iter(job)) == 7


def lines(work, size):
    counter = count()

    def line(frame, event, _):
        next(counter)
        return line

    def call(frame, event, _):
        name = frame.f_globals.get("__name__", "")
        return line if name.startswith("granules.") and name not in WAITING else None

    before = sys.gettrace(), threading.gettrace()
    sys.settrace(call)
    threading.settrace(call)
    try:
        with Runtime(nodes=1, threads=1, transport="inproc") as rt:
            work(rt, size)
    finally:
        sys.settrace(before[0])
        threading.settrace(before[1])
    return next(counter)


@pytest.mark.parametrize("work", [chain, loops, jobs_with_timers, stages_that_publish])
def test_each_further_job_or_stage_costs_no_more_than_the_first(work):
    assert lines(work, 600) / 600 < 1.4 * lines(work, 30) / 30
