"""A service that was stopped goes on when it is submitted again."""

from collections import Counter

import pytest

from granules import Graph, Schedule, Task, dataset


class Total(Task):
    total = 0

    def run(self, ctx):
        for value in ctx.receive():
            self.total += int(value)
            ctx.write("out", [str(self.total)])
            ctx.report(self.total)


def forward(ctx):
    for value in ctx.read("in"):
        ctx.emit(value)


def once(ctx):
    ctx.emit(100)
    ctx.finish()


@pytest.mark.parametrize("mode", [None, "replace"])
@pytest.mark.parametrize("kind", ["text", "stream"])
def test_a_stopped_service_keeps_its_state_place_and_output(rt, scene, kind, mode):
    scene.note("log", "")
    source = (
        dataset("text", scene.folder / "log", follow=True)
        if kind == "text"
        else dataset("stream", "t")
    )
    for value, expected in (1, [101]), (2, [103]), (3, [106]):
        graph = Graph()
        total = graph.add(
            Total(), datasets={"out": dataset("text", scene.folder / "out", mode=mode)}
        )
        graph.connect(graph.add(forward, 2, datasets={"in": source}), total, name="values")
        graph.connect(graph.add(once, schedule=Schedule(every=0.001)), total, name="start")
        job = rt.submit(graph, checkpoint=scene.checkpoint())
        reports = iter(job)
        assert value > 1 or next(reports) == 100
        scene.note("log", f"{value}\n") if kind == "text" else rt.stream("t").publish(value)
        first = next(reports)
        assert not job.partial
        job.stop()
        assert [first, *reports] == expected and job.state == "done"
    assert scene.notes("out") == "100\n101\n103\n106\n"


@pytest.mark.parametrize("gang", [False, True])
def test_stopped_timers_go_on_though_a_node_is_lost_around_the_stop(rt, scene, gang):
    def tick(ctx):
        if scene.notes("resumed"):
            scene.crash("after")
        ctx.emit(ctx.round)

    def take(ctx):
        for value in ctx.receive():
            ctx.report(value)
        if ctx.inputs_ended and not scene.notes("during"):
            scene.crash("during")

    reports = []
    for _ in range(2):
        graph = Graph()
        graph.connect(
            graph.add(tick, 2, schedule=Schedule(every=0.005), gang=gang), graph.add(take)
        )
        job = rt.submit(graph, checkpoint=scene.checkpoint(0.05))
        reports.append(next(iter(job)))
        job.stop()
        reports += job
        scene.note("resumed")
    counts = Counter(reports)
    assert sorted(counts) == list(range(len(counts))) and max(counts.values()) == 2
    assert scene.notes("during") and scene.notes("after")


def test_a_stopped_job_over_finite_input_stays_stopped(local, scene, caplog):
    def slow(ctx):
        ctx.report(ctx.read("in", limit=1))
        scene.note("began")
        scene.wait("stopped")

    scene.note("in", "a\nb\nc\n")
    bound = {"in": dataset("text", scene.folder / "in")}
    job = local.submit(slow, datasets=bound, checkpoint=scene.saved)
    scene.wait("began")
    job.stop()
    job.stats()  # the node has heard
    scene.note("stopped")
    reports = job.result(30)
    job = local.submit(slow, datasets=bound, checkpoint=scene.saved)
    assert job.result(30) == reports and job.partial and "was stopped, and stays so" in caplog.text
