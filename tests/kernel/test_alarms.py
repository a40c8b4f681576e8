from math import inf

from hypothesis import given
from hypothesis import strategies as st

from granules.kernel.alarms import Alarms
from granules.kernel.watermark import least

times = st.sampled_from([0.0, 1.0, 2.5, 3.0, 7.0, inf])


@given(st.lists(st.tuples(st.sampled_from(["set", "cancel", "take"]), st.integers(0, 5), times)))
def test_each_key_fires_once_at_its_last_time(steps):
    alarms, model = Alarms(), {}
    for step, key, time in steps:
        if step == "set":
            alarms.set(key, time)
            model[key] = time
        elif step == "cancel":
            assert alarms.cancel(key) == (model.pop(key, None) is not None)
        else:
            due = alarms.take(time)
            assert sorted(due) == sorted(key for key in model if model[key] <= time)
            fired = [model.pop(key) for key in due]
            assert fired == sorted(fired)
        assert (alarms.times, alarms.next) == (model, min(model.values(), default=inf))


def test_inputs_that_are_idle_or_have_ended_hold_nothing_back():
    assert least([(5, False), (3, True), (inf, False), (9, False)]) == (5, False)
    assert least([(5, True), (3, True), (inf, False)]) == (5, True)
    assert least([(inf, False)]) == (inf, False)
