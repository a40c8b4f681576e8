"""What a job has published to itself outlasts a cancel, and a stop that follows its resuming."""

import threading
import time

import pytest

from granules import Cancelled, Checkpoint, Graph, dataset
from granules.host.recovery.recorder import Recorder

ON = {"in": dataset("stream", "a")}


def publish(ctx):
    for n in range(50):
        ctx.publish("a", n)


def report(ctx):
    for value in ctx.read("in"):
        ctx.report(value)


@pytest.mark.parametrize("others", [0, 1])
def test_a_cancel_between_a_checkpoint_and_its_publishes_loses_none(
    others, rt, tmp_path, monkeypatch
):
    def submit():
        graph = Graph()
        graph.add(publish)
        graph.add(report, datasets=ON)
        return rt.submit(graph, checkpoint=Checkpoint(tmp_path / "own"))

    def cancel_first(recorder, *arguments):
        submitted.wait()
        job.cancel()
        release(recorder, *arguments)

    listeners = [
        rt.submit(report, datasets=ON, checkpoint=tmp_path / "other") for _ in range(others)
    ]
    release, submitted = Recorder._publish, threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(Recorder, "_publish", cancel_first)
        job = submit()
        submitted.set()
        with pytest.raises(Cancelled):
            job.result()

    def release_late(recorder, *arguments):
        time.sleep(0.2)  # in which a stop that did not wait would end the subscription
        release(recorder, *arguments)

    monkeypatch.setattr(Recorder, "_publish", release_late)
    for subscriber in submit(), *listeners:
        subscriber.stop()
        assert subscriber.result() == list(range(50))
