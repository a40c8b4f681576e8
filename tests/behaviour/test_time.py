import time
from datetime import timedelta

import pytest

from granules import Schedule, Task


class Clock(Task):
    """Reports how long after its setup each round began. Its first round lasts `pause`."""

    def __init__(self, pause=0.0):
        self.pause = pause

    def setup(self, ctx):
        self.began = time.perf_counter()

    def run(self, ctx):
        ctx.report((time.perf_counter() - self.began, ctx.trigger.timer))
        if ctx.round == 0:
            time.sleep(self.pause)


def times(rt, task, **schedule):
    return [at for at, _ in rt.submit(task, schedule=Schedule(**schedule)).result()]


def test_no_tick_comes_before_its_place_on_the_grid(rt):
    found = times(rt, Clock(), every=timedelta(milliseconds=20), count=8)
    assert len(found) == 8
    assert all(at >= 0.02 * tick for tick, at in enumerate(found, 1))


def test_the_first_tick_is_at_the_delay(rt):
    (at,) = times(rt, Clock(), every=3600, delay=0.1, count=1)
    assert at >= 0.1


def test_a_delay_holds_back_a_round_that_data_brings(rt, pair):
    graph = pair(
        lambda ctx: ctx.emit(1), Clock(), receiving=Schedule(on_data=True, delay=0.2, count=1)
    )
    assert rt.submit(graph).result()[0][0] >= 0.2


def test_at_start_adds_a_round_that_is_no_tick(rt):
    found = rt.submit(Clock(), schedule=Schedule(every=0.3, at_start=True, count=2)).result()
    assert found[1][1]
    assert found[1][0] >= 0.3
    job = rt.submit(Clock(), schedule=Schedule(every=3600, at_start=True, count=1))
    assert [timer for _, timer in job.result()] == [False]


def test_coalesced_ticks_give_one_round_and_the_next_is_on_the_grid(rt):
    found = times(rt, Clock(0.35), every=0.1, count=4)
    assert found[2] >= 0.5
    assert found[3] >= 0.6


def test_skipped_ticks_give_no_round(rt):
    assert times(rt, Clock(0.35), every=0.1, count=2, missed="skip")[1] >= 0.5


def test_missed_all_gives_a_round_for_each_tick(rt):
    # Ten rounds fit into eight periods only where missed ticks are being made up for.
    found = times(rt, Clock(1.0), every=0.005, count=200, missed="all")
    assert len(found) == 200
    assert min(b - a for a, b in zip(found[1:], found[11:], strict=False)) < 0.04


def test_the_trigger_tells_data_from_time(rt, pair, marks):
    def source(ctx):
        marks.wait("ticked")
        ctx.emit(1)

    def target(ctx):
        ctx.report((ctx.trigger, ctx.receive() if ctx.trigger.data else []))
        marks.set("ticked")

    found = rt.submit(pair(source, target, receiving=Schedule(on_data=True, every=0.02))).result()
    assert found[0] == ((True, False), [])
    assert [batch for _, batch in found if batch] == [[1]]


@pytest.mark.parametrize("gang", [False, True])
def test_many_timers_all_get_their_rounds(rt, gang):
    job = rt.submit(Clock(), instances=300, gang=gang, schedule=Schedule(every=0.02, count=3))
    assert len(job.result()) == 900
