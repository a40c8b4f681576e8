import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

from granules import (
    GranulesError,
    Graph,
    GraphError,
    NodeLost,
    NoSubscriber,
    Runtime,
    Schedule,
    Task,
    TaskError,
    dataset,
)

BLOCK = bytes(300_000)


def echo(ctx):
    for value in ctx.read("in"):
        ctx.report((ctx.index, value))


def subscribe(rt, topic, task=echo, topics=False, **options):
    return rt.submit(task, datasets={"in": dataset("stream", topic, topics=topics)}, **options)


def values(job):
    return [value for _, value in job.result(60)]


def fill(stream):
    """Publishes until a subscriber that does not read is full, and returns how many went."""
    for count in range(100):
        try:
            stream.publish(BLOCK, timeout=0)
        except TimeoutError:
            return count
    pytest.fail("nothing held the publisher back")


def test_each_subscribing_job_gets_every_value_in_order_and_close_loses_none(rt):
    jobs = [subscribe(rt, "a", placement=node) for node in (0, 1)]
    spread, other = subscribe(rt, "a", instances=3), subscribe(rt, "b")
    with rt.stream("a") as stream:
        for n in range(3000):
            stream.publish(n)
    assert [values(job) for job in jobs] == [list(range(3000))] * 2
    assert sorted(values(spread)) == list(range(3000))
    assert {index for index, _ in spread.result()} == {0, 1, 2}
    with pytest.raises(GranulesError, match="closed"):
        stream.publish(0)
    other.stop()
    assert other.result(60) == []


def test_a_pattern_outlives_its_topics_and_a_stop_loses_nothing(rt):
    job = subscribe(rt, "plant.*", topics=True)
    sent = [(f"plant.{n % 7}", n) for n in range(500)]
    for topic, n in sent:
        with rt.stream(topic) as stream:
            stream.publish(n)
    with pytest.raises(NoSubscriber, match=r"'plantX1'.*plant\.\*"):
        rt.stream("plantX1").publish(0)
    with pytest.raises(GraphError, match="pattern"):
        rt.stream("plant.*").publish(0)
    job.stop()
    assert values(job) == sent
    with pytest.raises(NoSubscriber):
        rt.stream("plant.1").publish(0)


@pytest.mark.parametrize("closed", [False, True])
def test_a_stop_lets_a_periodic_subscriber_take_what_waits(rt, closed):
    job = subscribe(rt, "t", schedule=Schedule(every=3600))
    stream = rt.stream("t")
    for n in range(5):
        stream.publish(n)
    if closed:
        stream.close()
    job.stop()
    assert values(job) == list(range(5))


def test_each_instance_has_a_topic_of_its_own_that_ends_alone(rt):
    job = subscribe(rt, "row.{index}", instances=12)
    with pytest.raises(NoSubscriber):
        rt.stream("row.12").publish(0)
    for index in range(12):
        with rt.stream(f"row.{index}") as stream:
            stream.publish(-index)
    assert sorted(job.result(60)) == [(index, -index) for index in range(12)]


def test_a_key_reaches_one_instance_from_the_host_and_from_tasks_and_in_calls(rt):
    class Keys(Task):
        def __init__(self):
            self.seen = []

        def run(self, ctx):
            self.seen += ctx.read("in")
            if ctx.inputs_ended:
                ctx.report(self.seen)

        def count(self, key):
            return self.seen.count(key)

    job = subscribe(rt, "keys", Keys(), instances=4)
    with rt.stream("keys") as stream:
        for key in range(20):
            stream.publish(key, key=float(key))
        assert {job.call(job.stage, "count", k, key=k).result(60) for k in range(20)} == {1}
        rt.bsp(lambda ctx: [ctx.publish("keys", k, key=np.int64(k)) for k in range(20)], size=2)
    parts = job.result(60)
    assert sum(len(set(part)) for part in parts) == 20
    assert sorted(key for part in parts for key in part) == sorted([*range(20)] * 3)


def test_a_task_writes_to_a_stream_that_another_job_reads(rt):
    def double(ctx):
        ctx.write("out", [2 * n for n in ctx.read("in")])

    last = subscribe(rt, "doubled", placement=1)
    bound = {"in": dataset("stream", "plain"), "out": dataset("stream", "doubled", mode="write")}
    first = rt.submit(double, datasets=bound, placement=0)
    with rt.stream("plain") as stream:
        for n in range(2000):
            stream.publish(n)
    first.result(60)
    rt.stream("doubled").close()
    assert values(last) == list(range(0, 4000, 2))
    with pytest.raises(TaskError) as caught:
        rt.submit(lambda ctx: ctx.publish("doubled", 1)).result(60)
    assert isinstance(caught.value.__cause__, NoSubscriber)


def test_a_slow_subscriber_holds_the_host_back_and_a_timeout_sends_to_nobody(rt, marks):
    def slow(ctx):
        marks.wait("go")
        echo(ctx)

    quick, held = subscribe(rt, "t", placement=0), subscribe(rt, "t", slow, placement=1)
    with rt.stream("t") as stream:
        count = fill(stream)
        with pytest.raises(TimeoutError):
            stream.publish("lost", timeout=0.05)
        marks.set("go")
        stream.publish("last", timeout=60)
    assert count == 4
    assert values(quick) == values(held) == [BLOCK] * count + ["last"]


@pytest.mark.parametrize("node", [0, 1])
def test_a_slow_subscriber_holds_a_task_back(rt, marks, node):
    def slow(ctx):
        marks.wait("sent", 4)
        taken = len(ctx.read("in", limit=1))
        ctx.report((taken, marks.count("sent")))

    def flood(ctx):
        for _ in range(30):
            ctx.publish("t", BLOCK)
            marks.set("sent")

    job = subscribe(rt, "t", slow, placement=node)
    rt.submit(flood, placement=0).result(60)
    job.stop()
    total = 0
    for taken, sent in job.result(60):
        total += taken
        assert sent - total <= 5
    assert total == 30


def test_publishers_that_wait_are_told_when_their_subscriber_fails(rt, marks):
    def fail(ctx):
        marks.wait("go")
        raise ValueError("no")

    def flood(ctx):
        while True:
            ctx.publish("t", BLOCK)
            marks.set("sent")

    subscribe(rt, "t", fail, placement=1)
    task, stream = rt.submit(flood, placement=0), rt.stream("t")
    fill(stream)
    marks.wait("sent", 4)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(stream.publish, BLOCK)
        marks.set("go")
        assert isinstance(waiting.exception(60), NoSubscriber)
    with pytest.raises(TaskError, match="NoSubscriber"):
        task.result(60)


def test_a_killed_node_frees_its_publishers_and_its_replacement_can_publish(marks):
    def stall(ctx):
        ctx.report(os.getpid())
        marks.wait("never")

    with Runtime(nodes=2) as rt, ThreadPoolExecutor() as threads:
        doomed, survivor = subscribe(rt, "t", stall, placement=1), subscribe(rt, "u", placement=0)
        stream = rt.stream("t")
        fill(stream)
        waiting = threads.submit(stream.publish, BLOCK)
        os.kill(next(iter(doomed)), 9)
        assert isinstance(waiting.exception(60), NoSubscriber)
        with pytest.raises(NodeLost):
            doomed.result(60)
        rt.submit(lambda ctx: ctx.publish("u", "new"), placement=1).result(60)
        rt.stream("u").close()
        assert values(survivor) == ["new"]


def test_closing_the_runtime_frees_a_publisher(transport):
    with Runtime(nodes=1, transport=transport) as rt, ThreadPoolExecutor() as threads:
        subscribe(rt, "t", lambda ctx: None, schedule=Schedule(on_data=True))
        stream = rt.stream("t")
        fill(stream)
        waiting = threads.submit(stream.publish, BLOCK)
        rt.close()
        assert isinstance(waiting.exception(60), GranulesError)


def test_values_go_only_to_nodes_with_a_subscriber():
    from granules.plugin import hookimpl
    from granules_transports.inproc import InprocTransport

    class Plugin:
        @hookimpl
        def granules_transports(self):
            return {"spy": Spy}

    class Spy(InprocTransport):
        reached = set()  # noqa: RUF012

        def send(self, rank, frame, buffers=()):
            if b"needle" in frame:
                self.reached.add(rank)
            super().send(rank, frame, buffers)

    with Runtime(nodes=3, transport="spy", plugins=[Plugin()]) as rt:
        job = subscribe(rt, "t", lambda ctx: ctx.report(len(ctx.read("in"))), placement=2)
        with rt.stream("t") as stream:
            stream.publish("needle")
            rt.submit(lambda ctx: ctx.publish("t", "eldeen"[::-1]), placement=0).result(60)
        assert sum(job.result(60)) == 2
    assert len(Spy.reached) == 1


def test_large_arrays_and_local_classes_arrive_as_they_were_when_published(rt):
    @dataclass
    class Reading:
        value: int

    def change(ctx):
        for topic, value in ctx.read("in"):
            if isinstance(value, Reading):
                value.value += 1
            else:
                value += 1
            ctx.report((topic, value))

    jobs = [subscribe(rt, "t", change, topics=True, instances=2) for _ in range(2)]
    array = np.zeros(1_000_000)
    with rt.stream("t") as stream:
        stream.publish(array, key=0)
        array[:] = 7
        stream.publish(Reading(1), key=0)
    for job in jobs:
        large, reading = values(job)
        assert (large.shape, large.min(), large.max(), reading) == (array.shape, 1, 1, Reading(2))


def test_a_stream_feeds_a_cycle_until_it_is_closed(rt):
    def count_down(ctx):
        for n in [*ctx.read("in"), *ctx.receive()]:
            ctx.emit(n - 1) if n else ctx.report("zero")

    graph = Graph()
    loop = graph.add(count_down, 2, datasets={"in": dataset("stream", "t")})
    graph.connect(loop, loop, feedback=True)
    job = rt.submit(graph)
    with rt.stream("t") as stream:
        stream.publish(50)
        assert next(iter(job)) == "zero"
        stream.publish(200)
    assert job.result(60) == ["zero"]


@pytest.mark.timeout(600)  # each stream wakes several threads, which a busy machine makes slow
def test_one_node_serves_32000_streams():
    with Runtime(nodes=1) as rt:
        job = subscribe(rt, "sensor.{index}", instances=32_000)
        for index in range(32_000):
            with rt.stream(f"sensor.{index}") as stream:
                stream.publish(index)
        assert sorted(job.result()) == [(index, index) for index in range(32_000)]
