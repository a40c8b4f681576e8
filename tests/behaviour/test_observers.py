import os
import threading

import pytest

from granules import GraphError, NodeLost, Runtime, Schedule, Task, dataset
from granules.plugin import Observer


class Log(Observer):
    def __init__(self, *transitions):
        self.transitions, self.events, self.ended = transitions, [], threading.Event()

    def on_event(self, event):
        self.events.append(event)
        if event.kind == "ended":
            self.ended.set()

    def kinds(self):
        assert self.ended.wait(60)
        return [event.kind for event in self.events]


def test_an_observer_hears_the_transitions_that_it_or_the_task_asks_for(rt):
    class Twice(Task):
        schedule = Schedule(count=2)
        observed = ("terminate",)

        def run(self, ctx):
            assert ctx.round == 0

    full, plain = Log("initialize", "activated", "dormant"), Log()
    job = rt.submit(Twice(), observer=[full, plain], on_error="continue", metadata={"by": "me"})
    assert plain.kinds() == ["started", "error", "terminate", "ended"]
    assert " ".join(full.kinds()) == (
        "started initialize dormant activated dormant activated error dormant terminate ended"
    )
    started, error, *_ = plain.events
    assert (started.detail.metadata, error.job, error.stage) == ({"by": "me"}, job.id, "Twice")
    with pytest.raises(GraphError, match="did you mean 'dormant'"):
        rt.submit(Twice(), observer=Log("dormand"))


def test_an_observer_hears_of_a_stream_opening_having_data_and_closing(rt):
    log, bound = Log(), {"in": dataset("stream", "t")}
    job = rt.submit(lambda ctx: ctx.report(ctx.read("in")), datasets=bound, observer=log)
    with rt.stream("t") as stream:
        stream.publish(1)
    assert job.result(60)[0] == [1]
    assert log.kinds()[1:-1] == ["dataset opened", "dataset has data", "dataset closed"]


def test_a_slow_or_failing_observer_harms_neither_the_job_nor_the_others(rt, caplog, eventually):
    go, log = threading.Event(), Log()
    job = rt.submit(lambda ctx: ctx.report(1), observer=[lambda e: go.wait(), lambda e: 1 / 0, log])
    assert log.kinds() == ["started", "ended"]
    go.set()
    assert job.result(60) == [1]
    assert ["observer" in message for message in eventually(lambda: caplog.messages)] == [True]


def test_an_observer_hears_of_a_lost_node():
    log = Log()
    with Runtime(nodes=1) as rt, pytest.raises(NodeLost):
        rt.submit(lambda ctx: os.kill(os.getpid(), 9), observer=log).result(60)
    assert log.kinds() == ["started", "node lost", "ended"]
