import sys
import time
from datetime import UTC, datetime, timedelta

import pytest

from granules import GraphError, Schedule, TaskError
from granules.testing import VirtualRuntime


def test_state_is_a_mapping_whose_default_makes_missing_values(rt, pair):
    def send(ctx):
        for number in range(100):
            ctx.emit(number, key=number % 7)

    def collect(ctx):
        lists = ctx.state("lists", default=list)
        for message in ctx.messages():
            lists[message.key].append(message.value)
        if ctx.inputs_ended:
            ctx.report(lists)

    parts = rt.submit(pair(send, collect, receivers=3, route="key")).result()
    assert {type(part) for part in parts} == {dict}
    assert {k: v for part in parts for k, v in part.items()} == {
        key: list(range(key, 100, 7)) for key in range(7)
    }


@pytest.mark.parametrize(
    "use",
    [
        lambda ctx, key: ctx.state("s").update({key: 1}),
        lambda ctx, key: ctx.state("s").get(key),
        lambda ctx, key: key in ctx.state("s"),
        lambda ctx, key: ctx.set_timer(key, after=0),
        lambda ctx, key: ctx.cancel_timer(key),
    ],
)
def test_a_key_of_another_instance_is_an_error_that_names_it(rt, use):
    with pytest.raises(TaskError, match=r"the key 'pump' belongs to \S+\[\d\]") as caught:
        rt.submit(lambda ctx: use(ctx, "pump"), instances=2).result()
    assert isinstance(caught.value.__cause__, GraphError)


def test_an_entry_expires_a_ttl_after_it_was_last_written():
    def task(ctx):
        state = ctx.state("s", ttl=timedelta(seconds=25))
        if ctx.round == 0:
            state.update(once=1, again=1, grown=[])
        if ctx.round == 2:
            state["again"] += state["once"]
            state["grown"].append(1)
        state.get("grown")
        ctx.report(sorted(state))

    with VirtualRuntime() as rt:
        seen = rt.submit(task, schedule=Schedule(every=10, count=6)).result()
    assert seen == [["again", "grown", "once"]] * 3 + [["again", "grown"]] * 2 + [[]]


def test_a_timer_brings_a_round_and_a_key_has_one():
    def task(ctx):
        if ctx.round == 0:
            for key, after in ("a", 30), ("b", 10), ("c", 20), ("a", 5), ("d", 10):
                ctx.set_timer(key, after=after)
            ctx.set_timer("e", at=ctx.now + 40)
            ctx.set_timer("f", at=datetime(1970, 1, 1, 0, 1))
            ctx.cancel_timer("c")
        ctx.report((ctx.now, ctx.fired()))

    with VirtualRuntime() as rt:
        rounds = rt.submit(task).result()
    assert rounds == [(0, []), (5, ["a"]), (10, ["b", "d"]), (40, ["e"]), (60, ["f"])]


def test_a_timer_at_a_time_of_day_fires_no_sooner(rt):
    def task(ctx):
        if ctx.round == 0:
            ctx.set_timer(due := time.time() + 0.05, at=due)
            ctx.set_timer(due + 0.01, at=datetime.fromtimestamp(due + 0.01, UTC))
        for due in ctx.fired():
            ctx.report(time.time() - due)

    first, second = rt.submit(task).result()
    assert min(first, second) > -0.001


def test_nor_does_it_if_the_thread_loses_its_core_between_two_clocks(rt):
    def task(ctx):
        def lose_the_core(frame, event, called):
            if event == "c_return" and called.__name__ == "monotonic":
                time.sleep(0.02)

        if ctx.round == 0:
            sys.setprofile(lose_the_core)
            ctx.set_timer(due := time.time() + 0.2, at=due)
            sys.setprofile(None)
        for due in ctx.fired():
            ctx.report(time.time() - due)

    [late] = rt.submit(task).result()
    assert late > -0.001


def test_a_timer_outlasts_the_input_and_comes_before_the_last_round(rt, pair):
    def watch(ctx):
        for value in ctx.receive():
            ctx.set_timer(value, after=0.05)
        for key in ctx.fired():
            ctx.report(key)
        if ctx.inputs_ended:
            ctx.report("end")

    assert rt.submit(pair(lambda ctx: ctx.emit("x"), watch)).result() == ["x", "end"]


def test_a_stop_does_not_wait_for_timers(rt, pair):
    def watch(ctx):
        for value in ctx.receive():
            ctx.set_timer(value, after=3600)
            ctx.report("set")

    job = rt.submit(pair(lambda ctx: ctx.emit("x"), watch))
    assert next(iter(job)) == "set"
    job.stop()
    assert job.result(30) == []


def test_a_timer_that_is_never_taken_brings_one_round(rt, pair):
    def careless(ctx):
        for value in ctx.receive():
            ctx.set_timer(value, after=0)
        if ctx.inputs_ended:
            ctx.report((ctx.round, ctx.fired()))

    assert rt.submit(pair(lambda ctx: ctx.emit("x"), careless)).result() == [(2, ["x"])]


def test_a_timer_keeps_its_cycle_open(rt, pair):
    def delay(ctx):
        for value in ctx.receive():
            ctx.report(value)
            if value:
                ctx.set_timer(value, after=0.02)
        for value in ctx.fired():
            ctx.emit(value - 1)

    graph = pair(lambda ctx: ctx.emit(3), delay)
    graph.connect("target", "target", feedback=True)
    assert rt.submit(graph).result() == [3, 2, 1, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ctx: ctx.set_timer(1), "one of after=, at= and watermark="),
        (lambda ctx: ctx.set_timer(1, after=1, watermark=2), "one of after="),
        (lambda ctx: ctx.set_timer(1, after=-1.0), "not negative"),
        (lambda ctx: ctx.set_timer(1, at="noon"), "seconds or a datetime"),
        (lambda ctx: ctx.set_timer([1], after=1), "list cannot be a key"),
        (lambda ctx: ctx.state("s", default=0), "default= makes a missing value"),
        (lambda ctx: ctx.state("s")["missing"], "KeyError"),
    ],
)
def test_a_mistake_is_named(call, message):
    with VirtualRuntime() as rt, pytest.raises(TaskError, match=message):
        rt.submit(call).result()
