import enum
import sys
import threading
import time

import pytest

from granules import Cancelled, GranulesError, Graph, Runtime, Schedule, Task, TaskError


class Unloadable(Exception):
    def __init__(self, a, b):
        super().__init__(f"{a} and {b}")


def test_an_exception_reaches_the_host_with_its_place_and_cause(rt):
    def divide(ctx):
        return 1 / ((ctx.index, ctx.round) != (1, 2))

    with pytest.raises(TaskError) as caught:
        rt.submit(divide, instances=2, schedule=Schedule()).result()
    error = caught.value
    assert (error.stage, error.index, error.round) == ("divide", 1, 2)
    assert "return 1 / " in error.traceback
    assert isinstance(error.__cause__, ZeroDivisionError)


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: Unloadable(1, 2), "Unloadable: 1 and 2"),
        (lambda: ValueError(threading.Lock()), "ValueError"),
        (lambda: sys.exit(3), "SystemExit: 3"),
        (KeyboardInterrupt, "KeyboardInterrupt"),
    ],
)
def test_an_awkward_exception_still_arrives_as_text(rt, make, text):
    def fail(ctx):
        raise make()

    with pytest.raises(TaskError, match=text):
        rt.submit(fail).result()
    assert rt.bsp(lambda ctx: ctx.index, size=2) == [0, 1]


def test_a_stage_named_by_an_enum_fails_like_any_other(rt):
    with pytest.raises(TaskError) as caught:
        rt.submit(lambda ctx: 1 / 0, name=enum.StrEnum("Names", "sums").sums).result()
    assert caught.value.stage == "sums"


def test_what_was_reported_before_a_failure_is_delivered_first(rt):
    values = iter(rt.submit(lambda ctx: ctx.report(1 // (1 - ctx.round)), schedule=Schedule()))
    assert next(values) == 1
    with pytest.raises(TaskError):
        next(values)


def test_a_failure_stops_the_other_tasks_of_its_job(rt, marks):
    class Endless(Task):
        def run(self, ctx):
            marks.set(f"running {ctx.index}")

        def teardown(self, ctx):
            marks.set("teardown")

    def fail(ctx):
        marks.wait("running 0")
        marks.wait("running 1")
        raise ValueError

    graph = Graph()
    graph.add(Endless(), 2, schedule=Schedule(every=0.005))
    graph.add(fail)
    with pytest.raises(TaskError):
        rt.submit(graph).result()
    assert marks.count("teardown") == 2


def test_on_error_continue_counts_a_failed_round_and_goes_on(rt):
    job = rt.submit(
        lambda ctx: ctx.report(ctx.round // (ctx.round % 2)),
        schedule=Schedule(count=6),
        on_error="continue",
        name="odd",
    )
    assert job.result() == [1, 3, 5]
    stage = job.stats().stages["odd"]
    assert (stage.rounds, stage.failures) == (6, 3)


def test_a_task_that_cannot_be_pickled_is_refused_at_submit(rt):
    lock = threading.Lock()
    with pytest.raises(GranulesError, match="cannot be pickled"):
        rt.submit(lambda ctx: lock.acquire())


@pytest.mark.parametrize("call", ["emit", "sync"])
def test_after_a_cancel_a_waiting_call_raises(rt, marks, call):
    def member(ctx):
        marks.set("in")
        while ctx.index and not ctx.cancelled:
            time.sleep(0.002)
        try:
            while True:
                ctx.emit(0) if call == "emit" else ctx.sync()
        except Cancelled:
            marks.set("raised")
            raise

    graph = Graph()
    asleep = graph.add(lambda ctx: None, schedule=Schedule(every=3600))
    graph.connect(graph.add(member, 2, gang=True), asleep, capacity=10)
    job = rt.submit(graph)
    marks.wait("in", 2)
    job.cancel()
    with pytest.raises(Cancelled):
        list(job)
    assert marks.count("raised") == 2


def test_only_a_round_that_outlasts_the_grace_period_is_abandoned_and_named(transport, marks):
    def member(ctx):
        if ctx.index == 0:
            ctx.sync()
        marks.set("in")
        while True:
            time.sleep(0.005)

    with Runtime(nodes=1, threads=1, transport=transport) as rt:
        job = rt.submit(member, instances=2, gang=True)
        marks.wait("in")
        job.cancel()
        with pytest.raises(Cancelled, match=r"abandoned.* time: round 0 of member\[1\]$"):
            job.result()
        assert rt.bsp(lambda ctx: ctx.allreduce(1), size=3) == [3, 3, 3]


def test_an_abandoned_setup_is_named_as_one(marks):
    class Slow(Task):
        def setup(self, ctx):
            marks.set("in")
            marks.wait("never")

    with Runtime(nodes=1) as rt:
        job = rt.submit(Slow())
        marks.wait("in")
        job.cancel()
        with pytest.raises(Cancelled, match=r"abandoned.*: setup of Slow\[0\]"):
            job.result()


def test_cancelled_rounds_that_still_queue_for_a_thread_end_with_the_runtime(marks):
    def produce(ctx):
        try:
            marks.set("in")
            while True:
                ctx.emit(0)
        finally:
            marks.set("unwinding")
            marks.wait("closed")

    graph = Graph()
    asleep = graph.add(lambda ctx: None, schedule=Schedule(every=3600))
    graph.connect(graph.add(produce, 5), asleep, capacity=10)
    with Runtime(nodes=1, threads=1, transport="inproc") as rt:
        rt.submit(graph)
        marks.wait("in", 5)
    marks.set("closed")
    marks.wait("unwinding", 5)
