"""Jobs that sleep have the same bottleneck under any load. Where it would hang on the machine's
speed, a real job supplies the counts and the test states the times."""

import time
from itertools import pairwise

import attrs
import numpy as np
import pytest

from granules import Graph, Runtime, Schedule, Task, dataset


@pytest.fixture
def run():
    with Runtime(nodes=2, transport="inproc") as rt:

        def run(work, **options):
            job = rt.submit(work, **options)
            job.result()
            return job

        run.rt = rt
        yield run


def timed(job, total, used, cores=4, processes=None, gang=None, crowded=0, first=None, **stages):
    """The job's stats, had it taken `total` s on `used` cores, with these times in each stage."""
    stats, changed = job.stats(), {}
    for name, stage in stats.stages.items():
        zero = dict.fromkeys(["busy", "setup", "teardown", "queued", "blocked", "synced"], 0)
        times = {**zero, "cpu": stages[name].get("busy", 0), "total": total, **stages[name]}
        instances = [attrs.evolve(one, **times) for one in stage.instances]
        instances[0] = attrs.evolve(instances[0], **first or {})
        steps = stage.gang and attrs.evolve(stage.gang, **gang)
        changed[name] = attrs.evolve(stage, instances=instances, gang=steps)
    count = processes or cores
    node = attrs.evolve(stats.nodes[0], cpu=used * total / count, crowded=crowded)
    nodes = [attrs.evolve(node, pid=pid) for pid in range(count)]
    edges = [attrs.evolve(edge, full=0) for edge in stats.edges]
    return attrs.evolve(stats, stages=changed, nodes=nodes, edges=edges, cores=cores).explain()


def chain(*tasks, **edge):
    graph = Graph()
    stages = [graph.add(task) for task in tasks]
    for a, b in pairwise(stages):
        graph.connect(a, b, **edge)
    return graph


def sink(ctx):
    ctx.receive()


@pytest.mark.parametrize("gang", [False, True])
def test_a_straggler_is_named(run, gang):
    def work(ctx):
        time.sleep(0.6 if ctx.index == 2 else 0.01)
        if gang:
            ctx.sync()

    assert run(work, instances=4, gang=gang).explain().startswith("A straggler: 'work'[2] on node")


def test_a_chain_of_full_edges_leads_to_the_slow_stage(run):
    def source(ctx):
        for _ in range(30):
            ctx.emit(b"x" * 1000)

    def middle(ctx):
        for value in ctx.receive(limit=1):
            ctx.emit(value)

    def slow(ctx):
        time.sleep(0.03 * len(ctx.receive(limit=1)))

    said = run(chain(source, middle, slow, capacity=500)).explain()
    assert said.startswith("A full edge: 'middle->slow' was full for")
    assert "held back 'middle', 'source', as the slow stage 'slow' worked" in said


def test_a_receiver_that_leaves_its_messages_and_a_full_stream_are_named(run, eventually):
    def source(ctx):
        while True:
            ctx.emit(b"x" * 1000)

    def publisher(ctx):
        while True:
            ctx.publish("t", bytes(1 << 20))

    job = run.rt.submit(chain(source, lambda ctx: None, capacity=500))
    eventually(lambda: "leaves its messages waiting" in job.explain())
    run.rt.submit(sink, datasets={"in": dataset("stream", "t")}, schedule=Schedule(every=1e4))
    job = run.rt.submit(publisher)
    eventually(lambda: job.explain().startswith("A full stream: 'publisher'"))


def test_waiting_in_rounds_in_setup_and_for_input_are_told_apart(run, eventually):
    class Load(Task):
        def setup(self, ctx):
            time.sleep(0.5)

        def run(self, ctx):
            pass

    said = run(lambda ctx: time.sleep(0.5), instances=2, name="fetch").explain()
    assert said.startswith("Rounds that wait rather than compute: 'fetch'")
    assert run(Load(), instances=2).explain().startswith("Setup: 'Load'")
    job = run.rt.submit(lambda ctx: ctx.read("in"), datasets={"in": dataset("stream", "t")})
    eventually(lambda: job.explain().startswith("Waiting for input"))


def test_large_and_tiny_messages_are_communication_unless_the_work_outweighs_them(run):
    def arrays(ctx):
        for _ in range(20):
            ctx.emit(np.zeros(1_000_000, np.uint8))

    def numbers(ctx):
        for number in range(100_000):
            ctx.emit(number)

    job, light = run(chain(arrays, sink)), {"busy": 0.02}
    said = timed(job, 0.03, 1.5, arrays=light, sink=light)
    assert said.startswith("Communication: edge 'arrays->sink' carried 20 MB in 30 ms")
    assert timed(job, 9, 1, arrays=light, sink={"busy": 9}).startswith("A serial stage: 'sink'")
    job = run(chain(numbers, sink))
    said = timed(job, 0.05, 1, numbers={"busy": 0.04}, sink={"busy": 0.01})
    assert "carried 100,000 messages, with 500 ns of work for each" in said


def test_a_gangs_exchanges_are_weighed_against_its_work(run):
    def step(ctx, size=0, count=299):
        for _ in range(count):
            ctx.send(1 - ctx.index, bytes(size))
            ctx.sync()

    def said(job, w, wait, mean_w=None):
        gang = {"w": w, "wait": wait, "mean_w": mean_w or w}
        return timed(job, w + wait, 2, 2, gang=gang, step={"busy": mean_w or w})

    small = run(step, instances=2, gang=True)
    large = run(lambda ctx: step(ctx, 1_000_000, 9), instances=2, gang=True, name="step")
    assert said(small, 0.006, 0.03).startswith(
        "Steps too small to gain from more nodes: the 300 supersteps of 'step' had 20 us of work"
    )
    assert said(large, 0.01, 0.05).startswith("Communication: gang 'step' moved 900 kB in 5 ms")
    assert said(small, 3, 0.03, mean_w=1.6).startswith("A straggler in each superstep")
    assert said(small, 3, 0.03).startswith("No one bottleneck")
    assert said(large, 3, 0.05).startswith("No one bottleneck")


def test_small_rounds_matter_only_when_they_follow_each_other_closely(run):
    job = run(lambda ctx: None, name="x", schedule=Schedule(count=5000))
    assert "the 5,000 rounds of 'x' had 2 us of work" in timed(job, 0.05, 1, x={"busy": 0.01})
    assert timed(job, 50, 0, x={"busy": 0.01}).startswith("Waiting for input")
    assert timed(job, 50, 1, x={"busy": 0.01, "queued": 40}).startswith("Waiting for a thread")
    assert timed(job, 0.001, 1, x={}).startswith("Too short to judge")


def test_idle_cores_are_blamed_on_too_few_instances_or_the_global_lock(run):
    job, busy, turns = (
        run(lambda ctx: None, name="x", instances=2),
        {"busy": 1},
        {"busy": 1, "cpu": 0.5},
    )
    assert timed(job, 1, 2, 8, x=busy).startswith("Too few instances: 'x' worked for 100% of 1 s")
    assert timed(job, 1, 2, 2, x=busy).startswith("No one bottleneck: the tasks kept 2.0 of 2")
    assert timed(job, 1, 7.5, 8, x=busy).startswith("No one bottleneck")  # a library's threads
    assert timed(job, 1, 1, 2, processes=1, x=turns).startswith("Python's global lock")


def test_rounds_that_are_crowded_out_are_not_taken_for_sleepers(run):
    job, slow = run(lambda ctx: None, name="x", instances=2), {"busy": 1, "cpu": 0.2}
    assert timed(job, 1, 0.4, 2, x=slow).startswith("Rounds that wait")
    assert timed(job, 1, 0.4, 2, crowded=0.8, x=slow).startswith("A crowded machine")
    quick = {"busy": 0.4, "cpu": 0.2}
    assert timed(job, 1, 0.4, 2, crowded=0.5, first=slow, x=quick).startswith("A crowded machine")
    heavy = {"busy": 1, "cpu": 0.5}
    assert timed(job, 1, 0.7, 2, crowded=0.4, first=heavy, x=quick).startswith("A straggler")
