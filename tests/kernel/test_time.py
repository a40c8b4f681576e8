from fractions import Fraction
from functools import partial
from math import inf, ulp

from hypothesis import given
from hypothesis import strategies as st

from granules.kernel.schedule import Schedule
from granules.kernel.ticks import Grid
from granules.kernel.timers import Timers

periods = st.floats(1e-3, 1e4)
starts = st.floats(0, 1e8)


@given(periods, starts, st.sampled_from(["coalesce", "skip", "all"]), st.floats(0, 0.9))
def test_late_rounds_never_make_the_grid_drift(every, start, missed, lateness):
    grid = Grid(Schedule(every=every, missed=missed), start)
    for _ in range(2000):
        grid.take(grid.due + lateness * every)
    assert abs(Fraction(grid.due) - Fraction(start) - 2001 * Fraction(every)) <= 3 * ulp(grid.due)


@given(periods, starts, st.integers(0, 10**6), st.sampled_from([-1, 0, 1, 1000]))
def test_passing_over_lands_on_the_first_tick_after_now(every, start, ticks, ulps):
    grid = Grid(Schedule(every=every), start)
    now = grid.first + ticks * every
    now += ulps * ulp(now)
    grid.pass_over(now)
    assert now < grid.due <= now + every + 4 * ulp(grid.due)


@given(st.lists(st.tuples(st.sampled_from(["add", "add", "fire", "forget"]), st.integers(0, 9))))
def test_timers_fire_once_in_order_of_time_and_then_of_adding(events):
    timers, waiting, fired = Timers(), [], []
    for serial, (event, value) in enumerate([*events, ("fire", 9)]):
        if event == "add":
            timers.add(value, partial(fired.append, (value, serial)), owner=serial % 3)
            waiting.append((value, serial))
        elif event == "forget":
            timers.forget(value % 3)
            waiting = [entry for entry in waiting if entry[1] % 3 != value % 3]
        else:
            timers.fire(value)
            assert fired == sorted(entry for entry in waiting if entry[0] <= value)
            waiting = [entry for entry in waiting if entry[0] > value]
            fired.clear()
        assert timers.next == min(waiting, default=[inf])[0]


def test_a_timer_may_add_and_forget_others_as_it_fires():
    timers, fired = Timers(), []
    timers.add(1, lambda: timers.add(2, lambda: fired.append("added")))
    timers.add(1, lambda: timers.forget("job"))
    timers.add(3, lambda: fired.append("forgotten"), "job")
    timers.fire(5)
    assert (fired, timers.next) == (["added"], inf)


steps = st.tuples(
    st.sampled_from(["add", "add", "fire", "forget"]),
    st.integers(0, 9),
    st.none() | st.integers(0, 3),
)


@given(st.lists(steps, max_size=60))
def test_forgotten_calls_neither_fire_nor_set_the_next_time(steps):
    timers, waiting, fired = Timers(), [], []
    for order, (step, time, owner) in enumerate(steps):
        if step == "add":
            timers.add(time, partial(fired.append, (time, order, owner)), owner)
            waiting.append((time, order, owner))
        elif step == "forget":
            timers.forget(owner)
            waiting = [entry for entry in waiting if entry[2] != owner]
        else:
            fired.clear()
            timers.fire(time)
            assert fired == sorted(entry for entry in waiting if entry[0] <= time)
            waiting = [entry for entry in waiting if entry[0] > time]
        assert timers.next == min((entry[0] for entry in waiting), default=inf)
