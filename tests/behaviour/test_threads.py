import time
from itertools import accumulate

import pytest

from granules import Graph, Runtime


@pytest.mark.parametrize("threads", [1, 3])
def test_threads_is_a_hard_cap_on_running_rounds(transport, marks, threads):
    def nap(ctx):
        began = time.monotonic()
        marks.set("in")
        marks.wait("in", threads)
        time.sleep(0.03)
        ctx.report([(began, 1), (time.monotonic(), -1)])

    with Runtime(nodes=1, threads=threads, transport=transport) as rt:
        events = sorted(e for both in rt.submit(nap, instances=8).result() for e in both)
    assert max(accumulate(step for _, step in events)) == threads


def test_a_pool_grows_while_its_rounds_wait(transport, marks):
    def meet(ctx):
        marks.set("in")
        while marks.count("in") < ctx.size and not ctx.cancelled:
            time.sleep(0.02)
        ctx.report(ctx.index)

    with Runtime(nodes=1, transport=transport) as rt:
        size = rt.cores + 10
        assert len(rt.submit(meet, instances=size).result(60)) == size


def test_a_round_that_waits_in_emit_does_not_count_against_the_cap(transport, pair):
    graph = pair(
        lambda ctx: [ctx.emit(n) for n in range(200)],
        lambda ctx: ctx.report(len(ctx.receive())),
        senders=3,
        capacity=1,
    )
    with Runtime(nodes=1, threads=1, transport=transport) as rt:
        assert sum(rt.submit(graph).result()) == 600


def test_what_a_long_round_emits_arrives_while_it_runs(rt, pair, marks):
    def source(ctx):
        ctx.emit("early")
        marks.wait("arrived")

    def target(ctx):
        for value in ctx.receive():
            marks.set("arrived")
            ctx.report(value)

    assert rt.submit(pair(source, target)).result() == ["early"]


def test_instances_are_placed_evenly_with_neighbours_together(rt):
    found = rt.submit(lambda ctx: ctx.report((ctx.index, ctx.node)), instances=6).result()
    assert [node for _, node in sorted(found)] == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize(("placement", "nodes"), [(1, [1, 1]), ([1, 0], [1, 0])])
def test_placement_names_the_nodes(rt, placement, nodes):
    graph = Graph()
    graph.add(lambda ctx: ctx.report((ctx.index, ctx.node)), 2, placement=placement)
    assert [node for _, node in sorted(rt.submit(graph).result())] == nodes
