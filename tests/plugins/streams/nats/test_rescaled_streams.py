"""On both brokers."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from granules import Checkpoint, CheckpointError, Graph, Runtime, Schedule, dataset


@pytest.fixture(params=["direct", "nats"])
def runtime(request, on):
    streams = on(request.getfixturevalue("server")) if request.param == "nats" else None
    with Runtime(nodes=2, transport="inproc", streams=streams) as rt:
        yield rt


def count(ctx):
    counts = ctx.state("counts", int)
    for number in ctx.read("in", limit=1 + 3 * ctx.index):
        counts[number % 7] += 1
        ctx.report((number, counts[number % 7]))


def echo(ctx):
    for value in ctx.read("in"):
        ctx.report((ctx.index, value))


def stage(task, size, topic="t", **options):
    graph = Graph()
    graph.add(task, size, datasets={"in": dataset("stream", topic)}, **options)
    return graph


@pytest.mark.parametrize("publisher", ["host", "task"])
def test_publishers_go_on_through_updates(runtime, tmp_path, publisher):
    job = runtime.submit(stage(count, 2), checkpoint=Checkpoint(tmp_path / "saved", 0.02))
    over = tmp_path / "over"

    def feed(publish):
        number = 0
        while not over.exists():
            publish(number, key=number % 7)
            number += 1
            time.sleep(0.001)
        return number

    def task(ctx):
        ctx.report(feed(lambda value, key: ctx.publish("t", value, key=key)))

    with ThreadPoolExecutor() as pool:
        if publisher == "host":
            sent = pool.submit(lambda: [feed(runtime.stream("t").publish)])
        else:
            sent = runtime.submit(task)
        try:
            for size in 5, 1, 3:
                time.sleep(0.03)
                job.update(stage(count, size))
        finally:
            over.touch()
        (total,) = sent.result(30)
    runtime.stream("t").close()
    assert sorted(job.result(30)) == [(n, n // 7 + 1) for n in range(total)]


def test_an_instance_with_a_topic_of_its_own_is_removed_only_if_nothing_waits(
    runtime, tmp_path, eventually
):
    def rows(size):
        return stage(echo, size, "row.{index}", schedule=Schedule(every=3600))

    job = runtime.submit(rows(3), checkpoint=Checkpoint(tmp_path / "saved", 0.02))
    values = iter(job)
    runtime.stream("row.2").publish("first")
    with pytest.raises(CheckpointError, match=r"values wait on the topic 'row\.2'"):
        job.update(rows(2))
    job.update(stage(echo, 3, "row.{index}"))
    assert next(values) == (2, "first")
    for size in 1, 4:
        job.update(stage(echo, size, "row.{index}"))
    for index in 2, 3:
        runtime.stream(f"row.{index}").publish("second")
    runtime.stream("row.{index}").close()
    assert sorted(values) == [(2, "second"), (3, "second")]
