"""Values for the `{index}` topic of an instance that an update removes."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from granules import (
    Checkpoint,
    CheckpointError,
    Graph,
    NoSubscriber,
    Schedule,
    Task,
    TaskError,
    dataset,
)
from granules.host.recovery.store import Store


def test_a_value_for_an_instance_that_would_go_is_not_lost(local, upgrade):
    def graph(size):
        new, bound = Graph(), {"in": dataset("stream", "row.{index}")}
        new.add(lambda ctx: None, size, name="main", datasets=bound, schedule=Schedule(every=3600))
        return new

    upgrade.start(graph(3))
    local.stream("row.2").publish("last")
    with pytest.raises(CheckpointError, match="cannot move to 2 instances"):
        upgrade(graph(2))


class Row(Task):
    def __init__(self, scene=None):
        self.scene = scene

    def upgraded(self, ctx, old):
        self.scene.note("upgrading")
        self.scene.wait("go on")

    def run(self, ctx):
        for value in ctx.read("in"):
            ctx.report((ctx.index, value))


def rows(size, scene=None):
    graph = Graph()
    graph.add(Row(scene), size, datasets={"in": dataset("stream", "row.{index}")})
    return graph


@pytest.mark.parametrize("publisher", ["host", "task"])
def test_a_value_that_comes_for_an_instance_as_it_is_removed_refuses_the_update(
    local, scene, publisher
):
    job = local.submit(rows(3), checkpoint=scene.checkpoint())
    with ThreadPoolExecutor(1) as pool:
        updating = pool.submit(job.update, rows(2, scene))
        scene.wait("upgrading")
        if publisher == "host":
            local.stream("row.2").publish("during")
        else:
            local.submit(lambda ctx: ctx.publish("row.2", "during")).result(30)
        scene.note("go on")
        with pytest.raises(CheckpointError, match=r"values wait on the topic 'row\.2'"):
            updating.result(30)
    values = iter(job)
    assert next(values) == (2, "during")
    local.stream("row.2").publish("after")
    assert next(values) == (2, "after")


@pytest.mark.parametrize("saved", [False, True])
def test_a_value_that_comes_while_an_instances_removal_is_stored_is_refused(
    local, scene, monkeypatch, saved
):
    def write(store, content):
        if len(content["instances"]) == 2 and not scene.notes("storing"):
            scene.note("storing")
            scene.wait("store")
        return original(store, content)

    original = Store.write
    monkeypatch.setattr(Store, "write", write)
    job = local.submit(rows(3), checkpoint=scene.checkpoint())
    scene.note("go on")
    with ThreadPoolExecutor(1) as pool:
        updating = pool.submit(job.update, rows(2, scene))
        scene.wait("storing")
        try:
            with pytest.raises((NoSubscriber, TaskError), match="no running task subscribes"):
                local.submit(
                    lambda ctx: ctx.publish("row.2", "lost"),
                    checkpoint=Checkpoint(scene.folder / "other") if saved else None,
                ).result(30)
            local.stream("row.1").publish("kept")
        finally:
            scene.note("store")
        updating.result(30)
    values = iter(job)
    assert next(values) == (1, "kept")
    job.update(rows(3, scene))
    local.stream("row.2").publish("back")
    assert next(values) == (2, "back")
