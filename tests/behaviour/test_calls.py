import os
import time
from collections import deque

import numpy as np
import pytest

from granules import GranulesError, GraphError, NodeLost, Runtime, Schedule, Task, TaskError


class Service(Task):
    schedule = Schedule(on_data=True)

    def setup(self, ctx):
        self.index, self.busy, self.items = ctx.index, False, []

    def run(self, ctx):
        ctx.report((ctx.index, ctx.round))

    def add(self, item, times=1):
        self.items += [item] * times
        return self.index, len(self.items)

    def apply(self, function, *args):
        return function(*args)


def test_calls_reach_one_instance_in_order_and_an_exception_fails_only_its_call(rt):
    job = rt.submit(Service(), instances=3, name="service")
    futures = [job.call("service", "add", n, index=2) for n in range(200)]
    assert [future.result(60) for future in futures] == [(2, n + 1) for n in range(200)]
    error = job.call(job.stage, "apply", lambda: 1 / 0, index=1).exception(60)
    assert (type(error), error.index, type(error.__cause__)) == (TaskError, 1, ZeroDivisionError)
    assert "ad" in str(job.call(job.stage, "ad", index=1).exception(60))
    assert job.call(job.stage, "add", 0, times=2, index=1).result(60) == (1, 2)
    array = np.arange(500_000)
    assert (job.call(job.stage, "apply", np.negative, array, key="a").result(60) == -array).all()
    assert job.call(job.stage, "apply", np.sum, rt.share(array), key="a").result(60) == array.sum()
    with pytest.raises(GraphError, match="key= or index="):
        job.call(job.stage, "add", 0)
    with pytest.raises(GraphError, match="did you mean 'service'"):
        job.call("servise", "add", 0, index=0)


@pytest.mark.parametrize("gang", [False, True])
def test_a_call_runs_between_rounds_that_never_pause(rt, gang):
    class Busy(Service):
        schedule = Schedule()

        def run(self, ctx):
            self.busy = True
            ctx.sync() if gang else time.sleep(0)
            self.busy = False

        def is_busy(self):
            return self.busy

    job = rt.submit(Busy(), instances=3, gang=gang)
    assert not any(job.call(job.stage, "is_busy", index=n % 3).result(60) for n in range(60))
    job.stop()
    assert job.result(60) == []


def test_wake_brings_one_round_to_one_instance_or_to_all_or_to_a_whole_gang(rt):
    job = rt.submit(Service(), instances=3)
    reports = iter(job)
    job.wake(index=1)
    assert next(reports) == (1, 0)
    job.wake(job.stage)
    assert sorted(next(reports) for _ in range(3)) == [(0, 0), (1, 1), (2, 0)]
    gang = rt.submit(Service(), instances=3, gang=True)
    reports = iter(gang)
    for round, index in enumerate([2, None]):
        gang.wake(index=index)
        assert sorted(next(reports) for _ in range(3)) == [(n, round) for n in range(3)]
    gang.stop()
    assert sorted(gang.result(60)) == [(n, 2) for n in range(3)]


def test_calls_made_before_a_stop_are_answered_and_later_ones_refused(rt):
    job = rt.submit(Service())
    futures = [job.call(job.stage, "add", n) for n in range(50)]
    job.stop()
    job.result(60)
    assert [future.result(60)[1] for future in futures] == list(range(1, 51))
    with pytest.raises(GranulesError, match="has ended"):
        job.call(job.stage, "add", 0)
    job.wake()


def test_a_steady_flow_of_calls_does_not_keep_a_stopped_job_alive(rt):
    job = rt.submit(Service())
    futures = deque(job.call(job.stage, "apply", time.sleep, 0.02) for _ in range(4))
    job.stop()
    with pytest.raises(GranulesError, match="ended"):
        for _ in range(500):
            futures.append(job.call(job.stage, "apply", time.sleep, 0.02))
            futures.popleft().result(60)
    assert job.result(60) == [(0, 0)]


def test_a_cancel_fails_the_calls_that_wait(rt, marks):
    def hold(ctx):
        marks.set("running")
        while not ctx.cancelled:
            time.sleep(0.002)

    job = rt.submit(hold)
    marks.wait("running")
    future = job.call(job.stage, "__repr__")
    job.cancel()
    assert isinstance(future.exception(60), GranulesError)


def test_a_lost_node_fails_its_calls():
    with Runtime(nodes=1) as rt:
        job = rt.submit(Service())
        future = job.call(job.stage, "apply", lambda: os.kill(os.getpid(), 9))
        assert isinstance(future.exception(60), NodeLost)


def test_a_value_that_the_host_cannot_unpickle_is_a_granules_error(rt):
    class Bad:
        def __reduce__(self):
            return os.stat, ("/no/such/file",)

    job = rt.submit(lambda ctx: [ctx.report(value) for value in (Bad(), 2)])
    with pytest.raises(GranulesError, match=r"unpickled.*FileNotFoundError"):
        job.result(60)
    with pytest.raises(GranulesError, match="unpickled"):
        list(job)
    assert list(job) == [2]
    job = rt.submit(Service())
    assert isinstance(job.call(job.stage, "apply", Bad).exception(60), GranulesError)


def test_with_on_error_continue_a_failed_round_is_counted_and_logged(rt, caplog):
    job = rt.submit(
        lambda ctx: ctx.report(1 // (ctx.round % 2)),
        name="odd",
        schedule=Schedule(count=6),
        on_error="continue",
    )
    assert job.result(60) == [1, 1, 1]
    stats = job.stats().stages["odd"]
    assert (stats.rounds, stats.failures) == (6, 3)
    assert caplog.messages == [f"odd[0] failed in round {n}" for n in (0, 2, 4)]
    assert "ZeroDivisionError" in caplog.text
