import time
from itertools import islice, pairwise

import pytest

from granules import Graph, Runtime, Schedule, Task


def relay(ctx):
    for value in ctx.receive():
        ctx.emit(value)


class Total(Task):
    total = 0

    def run(self, ctx):
        self.total += sum(ctx.receive())
        if ctx.inputs_ended:
            ctx.report(self.total)


def test_the_end_of_input_travels_along_a_chain(rt):
    graph = Graph()
    stages = [graph.add(lambda ctx: ctx.emit(1), 3, schedule=Schedule(count=10))]
    stages += [*(graph.add(relay, 2) for _ in range(4)), graph.add(Total())]
    for a, b in pairwise(stages):
        graph.connect(a, b)
    assert rt.submit(graph).result() == [30]


def test_a_task_that_is_sent_nothing_still_gets_its_last_round(rt, pair):
    assert rt.submit(pair(lambda ctx: None, Total(), 2, 2)).result() == [0, 0]


def test_messages_for_a_finished_task_are_dropped_and_counted(rt, pair):
    def one(ctx):
        ctx.report(ctx.receive(limit=1))
        ctx.finish()

    job = rt.submit(pair(lambda ctx: [ctx.emit(n) for n in range(500)], one, capacity=100))
    assert job.result() == [[0]]
    (edge,) = job.stats().edges
    assert (edge.sent, edge.received, edge.dropped) == (500, 1, 499)


@pytest.mark.parametrize("gang", [False, True])
@pytest.mark.parametrize("threads", [1, 4])
def test_a_cycle_ends_once_it_is_quiet_and_the_end_travels_on(transport, threads, gang):
    def split(ctx):
        for n in ctx.receive():
            if n:
                ctx.emit(n - 1, to="around")
                ctx.emit(n - 1, to="around")
            else:
                ctx.emit(1, to="out")

    graph = Graph()
    a, b = graph.add(split, 3, gang=gang), graph.add(relay, 2)
    graph.connect(graph.add(lambda ctx: ctx.emit(8), 2), a)
    graph.connect(a, b, name="around", capacity=64)
    graph.connect(b, a, feedback=True)
    graph.connect(a, graph.add(Total()), name="out", capacity=64)
    with Runtime(nodes=2, threads=threads, transport=transport) as rt:
        assert rt.submit(graph).result() == [512]


def test_neither_a_slow_round_nor_a_slow_source_ends_a_cycle_early(rt):
    def slow(ctx):
        for n in ctx.receive():
            time.sleep(0.1)
            ctx.report(n)
            if n:
                ctx.emit(n - 1)

    graph = Graph()
    loop = graph.add(slow, 2)
    graph.connect(graph.add(lambda ctx: ctx.emit(1), schedule=Schedule(every=0.3, count=2)), loop)
    graph.connect(loop, loop, feedback=True)
    assert sorted(rt.submit(graph).result()) == [0, 0, 1, 1]


@pytest.mark.parametrize("gang", [False, True])
def test_a_cycle_ends_even_if_its_rounds_outlast_their_period(rt, gang):
    def slow(ctx):
        time.sleep(0.005)
        for n in ctx.receive():
            time.sleep(0.02)
            ctx.report(n)
            if n:
                ctx.emit(n - 1)

    graph = Graph()
    loop = graph.add(slow, 4, gang=gang, schedule=Schedule(on_data=True, every=0.001))
    graph.connect(graph.add(lambda ctx: ctx.emit(9)), loop)
    graph.connect(loop, loop, feedback=True)
    assert sorted(rt.submit(graph).result(30)) == list(range(10))


def test_two_cycles_in_a_row_end_one_after_the_other(rt):
    def count_down(ctx):
        for n in ctx.receive():
            ctx.emit(n - 1 if n else 5, to="again" if n else "out")

    graph = Graph()
    last = graph.add(lambda ctx: ctx.emit(5), 4)
    for _ in range(2):
        loop = graph.add(count_down, 2)
        graph.connect(last, loop, name="out")
        graph.connect(loop, loop, name="again", feedback=True)
        last = loop
    graph.connect(last, graph.add(Total()), name="out")
    assert rt.submit(graph).result() == [20]


def test_finish_ends_a_map_reduce_loop(rt):
    def update(ctx):
        total = sum(ctx.receive()) or 1
        if total > 1000:
            ctx.report(total)
            ctx.finish()
        else:
            ctx.emit(total)

    graph = Graph()
    a = graph.add(relay, 4)
    b = graph.add(update, schedule=Schedule(on_data="all", at_start=True))
    graph.connect(a, b)
    graph.connect(b, a, route="broadcast", feedback=True)
    assert rt.submit(graph).result() == [1024]


@pytest.mark.parametrize("schedule", [Schedule(), Schedule(every=0.002)])
def test_stop_ends_the_sources_and_drains_the_rest(rt, pair, schedule):
    def source(ctx):
        ctx.emit(1)
        ctx.report("sent")

    job = rt.submit(pair(source, Total(), 2, sending=schedule))
    found = list(islice(job, 10))
    job.stop()
    found += job.result()
    assert [value for value in found if value != "sent"] == [found.count("sent")]


def test_stop_ends_a_loop_that_feeds_itself(rt):
    def again(ctx):
        ctx.receive()
        ctx.emit(0)
        ctx.report(ctx.inputs_ended)

    graph = Graph()
    loop = graph.add(again, schedule=Schedule(on_data=True, at_start=True))
    graph.connect(loop, loop, feedback=True)
    job = rt.submit(graph)
    assert list(islice(job, 5)) == [False] * 5
    job.stop()
    assert job.result()[-1] is True
