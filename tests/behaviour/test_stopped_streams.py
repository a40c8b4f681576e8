"""A stop ends subscriptions in an order that lets a job's own publishes arrive."""

import itertools
import threading
import time
from contextlib import contextmanager, suppress

import pytest

from granules import Checkpoint, Graph, NoSubscriber, Runtime, Schedule, Task, dataset
from granules.operators import Map


def on(topic):
    return {"in": dataset("stream", topic)}


def passing(to, slow=0.0, limit=None):
    def run(ctx):
        for value in ctx.read("in", limit):
            time.sleep(slow)
            ctx.publish(to, value) if to else ctx.report(value)
        if ctx.inputs_ended and to:
            ctx.publish(to, f"end before {to}")

    return run


def forward(ctx):
    for value in ctx.receive():
        time.sleep(0.02)
        ctx.publish("b", value)


def chain(order=(2, 1, 0), **options):
    graph = Graph()
    for topic, to in ([("a", "b"), ("b", "c"), ("c", None)][n] for n in order):
        graph.add(passing(to, **options), name=topic, datasets=on(topic))
    return graph


@contextmanager
def publishing(stream, pause=0.001):
    def publish():
        with suppress(NoSubscriber):
            for n in itertools.takewhile(lambda _: not over.wait(pause), itertools.count()):
                stream.publish(n)
                sent.append(n)

    sent, over = [], threading.Event()
    (thread := threading.Thread(target=publish)).start()
    try:
        yield sent
    finally:
        over.set()
        thread.join()


@pytest.fixture(params=[False, True], ids=["plain", "checkpointed"])
def checkpoint(request, tmp_path):
    return Checkpoint(tmp_path / "saved") if request.param else None


@pytest.mark.parametrize("order", [*itertools.permutations(range(3))], ids=str)
def test_what_stages_publish_to_each_other_arrives(rt, order):
    job, stream = rt.submit(chain(order)), rt.stream("a")
    for n in range(200):
        stream.publish(n)
    job.stop()
    assert job.result(60) == [*range(200), "end before b", "end before c"]


def test_it_arrives_where_later_stages_have_had_values_first(rt, checkpoint):
    job = rt.submit(chain(slow=0.05), checkpoint=checkpoint)
    rt.stream("c").publish("outside")
    rt.stream("a").publish(1)
    job.stop()
    assert job.result(60) == ["outside", 1, "end before b", "end before c"]


def test_it_arrives_where_only_the_last_of_many_values_is_passed_on(rt, checkpoint):
    def pick(ctx):
        for value in ctx.read("in", 1):
            time.sleep(0.002)
            if value == 39:
                ctx.emit(value)

    graph = Graph()
    graph.add(passing(None), name="b", datasets=on("b"))
    graph.connect(graph.add(pick, datasets=on("a")), graph.add(forward))
    job = rt.submit(graph, checkpoint=checkpoint)
    rt.stream("b").publish("outside")
    rt.stream("a").publish_many(range(40))
    job.stop()
    assert job.result(60) == ["outside", 39]


@pytest.mark.parametrize(("written", "read"), [("b", "b*"), ("b.{index}", "b.0")])
def test_a_declared_output_may_first_be_written_in_the_last_round(rt, written, read):
    def total(ctx):
        ctx.read("in")
        if ctx.inputs_ended:
            ctx.write("out", ["total"])

    graph = Graph()
    graph.add(passing(None), name="b", datasets=on(read))
    graph.add(total, datasets=on("a") | {"out": dataset("stream", written, mode="write")})
    job = rt.submit(graph)
    rt.stream("b.0").publish("outside")
    job.stop()
    assert job.result(60) == ["outside", "total"]


def test_a_publisher_that_goes_on_does_not_hold_a_stop_up(rt, eventually, checkpoint):
    graph = chain()
    graph.add(lambda ctx: ctx.read("in") and None, name="apart", datasets=on("*"))
    graph.add(lambda ctx: ctx.read("in") and None, name="idle", datasets=on("d"))
    job = rt.submit(graph, checkpoint=checkpoint)
    with publishing(rt.stream("a")) as sent:
        eventually(lambda: len(sent) > 20)
        before = len(sent)
        job.stop()
        *values, first, second = job.result(60)
    assert len(values) >= before and values == list(range(len(values)))
    assert (first, second) == ("end before b", "end before c")


def test_a_publisher_that_outruns_checkpoints_does_not_hold_a_stop_up(eventually, tmp_path):
    def relay(to):
        return lambda ctx: [ctx.publish(to, n) for n in ctx.read("in")] and None

    graph = Graph()
    for n in range(8):
        graph.add(relay(f"t{n + 1}"), name=f"t{n}", datasets=on(f"t{n}"))
    graph.add(lambda ctx: [*map(ctx.report, ctx.read("in"))] and None, datasets=on("t8"))
    with Runtime(nodes=2) as rt:
        job = rt.submit(graph, checkpoint=Checkpoint(tmp_path))
        with publishing(rt.stream("t0"), pause=0) as sent:
            eventually(lambda: len(sent) > 2000)
            job.stop()
            values = job.result()
    assert values == sent


def test_values_that_go_round_for_ever_do_not_hold_a_stop_up(rt, caplog):
    def bounce(to):
        return lambda ctx: [ctx.publish(to, n + 1) for n in ctx.read("in")] and None

    graph = Graph()
    for topic, to in "ab", "ba":
        graph.add(bounce(to), name=topic, datasets=on(topic))
    for n in range(40):
        graph.add(passing(None), name=f"idle-{n}", datasets=on(f"idle.{n}"))
    job = rt.submit(graph)
    rt.stream("a").publish(0)
    job.stop()
    assert job.result(60) == []
    assert "published 1 values that no subscriber took" in caplog.text


def test_a_stage_that_reads_only_at_its_end_does_not_hold_a_stop_up(rt, eventually):
    def late(ctx):
        time.sleep(0.002)
        if ctx.inputs_ended:
            ctx.report(len(ctx.read("in")))

    graph = Graph()
    graph.add(late, datasets=on("a"))
    graph.add(passing(None), datasets=on("b"))
    job = rt.submit(graph)
    with publishing(rt.stream("a")) as sent:
        eventually(lambda: len(sent) > 20)
        job.stop()
        (count,) = job.result(60)
    assert count == len(sent)


def test_the_results_of_calls_that_are_under_way_arrive(rt, checkpoint):
    graph = Graph()
    graph.add(passing(None), name="b", datasets=on("b"))
    slow = graph.add(Map(lambda n: time.sleep(0.1) or n), datasets=on("a"))
    graph.connect(slow, graph.add(forward))
    job = rt.submit(graph, checkpoint=checkpoint)
    rt.stream("b").publish(0)
    rt.stream("a").publish_many([1, 2])
    job.stop()
    assert sorted(job.result(60)) == [0, 1, 2]


@pytest.mark.parametrize("on_data", [True, "all"])
def test_it_arrives_where_one_member_of_a_gang_has_the_values_and_another_publishes(rt, on_data):
    def member(ctx):
        got = ctx.allgather(list(ctx.read("in", 1)))
        if ctx.index == 0 and got[1] == [2]:
            time.sleep(0.05)
            ctx.publish("b", 2)

    graph, schedule = Graph(), Schedule(on_data=on_data)
    graph.add(passing(None), name="b", datasets=on("b"))
    graph.add(member, instances=2, gang=True, schedule=schedule, datasets=on("a.{index}"))
    for _ in range(30 if on_data == "all" else 1):  # the stop may find the gang in a ballot
        job = rt.submit(graph)
        rt.stream("b").publish("outside")
        rt.stream("a.0").publish_many([1, 2] if on_data == "all" else [])
        rt.stream("a.1").publish_many([1, 2])
        job.stop()
        assert job.result(60) == ["outside", 2]


def test_a_value_may_go_once_more_round_a_cycle(rt, checkpoint):
    def retry(ctx):
        for n, again in ctx.read("in"):
            ctx.report(n) if again else ctx.write("again", [(n, True)])

    bound = on("a") | {"again": dataset("stream", "a", mode="write")}
    job = rt.submit(retry, datasets=bound, checkpoint=checkpoint)
    rt.stream("a").publish_many((n, False) for n in range(100))
    job.stop()
    assert job.result(60) == list(range(100))


def test_a_reply_arrives_at_the_stage_that_asked(rt, checkpoint):
    def ask(ctx):
        for value in ctx.read("in"):
            ctx.report(value) if value < 0 else ctx.publish("b", value)

    graph = Graph()
    graph.add(ask, datasets=on("a"))
    graph.add(lambda ctx: [ctx.publish("a", -n) for n in ctx.read("in")] and None, datasets=on("b"))
    job = rt.submit(graph, checkpoint=checkpoint)
    rt.stream("a").publish_many(range(1, 50))
    job.stop()
    assert job.result(60) == [-n for n in range(1, 50)]


def test_checkpoints_do_not_keep_a_stop_waiting_for_a_stage_that_only_the_end_frees(tmp_path):
    def last_word(ctx):
        ctx.read("in")
        if ctx.inputs_ended:
            ctx.emit("go")

    def rows(ctx):
        for value in ctx.read("in", 1):
            ctx.emit(value)

    class Gate(Task):
        open = False

        def run(self, ctx):
            self.open |= bool(list(ctx.receive("side")))
            for value in ctx.receive("rows") if self.open else time.sleep(0.01) or ():
                ctx.report(len(value))

    graph = Graph()
    gate = graph.add(Gate())
    graph.connect(graph.add(last_word, datasets=on("c")), gate, name="side")
    graph.connect(graph.add(rows, datasets=on("a")), gate, name="rows", capacity=1000)
    with Runtime(nodes=1) as rt:
        job = rt.submit(graph, checkpoint=Checkpoint(tmp_path, 0.5))
        rt.stream("c").publish(0)
        rt.stream("a").publish_many([bytes(2000)] * 5)
        job.stop()
        assert job.result(60) == [2000] * 5
