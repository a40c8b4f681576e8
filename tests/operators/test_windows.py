from collections import defaultdict
from datetime import UTC, date, datetime, timedelta
from fractions import Fraction
from math import nextafter
from operator import add, itemgetter
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from granules import Graph, GraphError, Runtime, TaskError, dataset
from granules.operators import Session, Sliding, Tumbling, Window, Windows

HOUR, DAY = timedelta(hours=1), timedelta(days=1)
KINDS = {
    "tumbling": (Tumbling(DAY), None),
    "sliding": (Sliding(DAY, 10 * HOUR), None),
    "sliding-merge": (Sliding(DAY, 10 * HOUR), list.extend),
    "session": (Session(3 * HOUR), None),
    "session-merge": (Session(3 * HOUR), list.extend),
}


def itself(record):
    return record


def collecting(shape, merge=None, time=itself, **options):
    return Windows(shape, time=time, start=list, fold=list.append, merge=merge, **options)


def counting(shape, merge=None, time=itself):
    return Windows(shape, time=time, start=int, fold=lambda n, _: n + 1, merge=merge)


def at(*times):
    return [("k", time) for time in times]


def by_pandas(frame, shape):
    if isinstance(shape, Session):
        gap = pd.Timedelta(seconds=shape.gap)
        sessions = frame.groupby("sensor").timestamp.transform(lambda t: (t.diff() > gap).cumsum())
        groups = frame.groupby(["sensor", sessions.rename("session")])
        found = groups.agg(
            start=("timestamp", "min"), last=("timestamp", "max"), all=("value", sorted)
        )
        return [(k, start, last + gap, all) for (k, _), start, last, all in found.itertuples()]
    size, step = (pd.Timedelta(seconds=getattr(shape, n, shape.size)) for n in ("size", "step"))
    latest = frame.timestamp.dt.floor(step)
    copies = pd.concat(frame.assign(start=latest - n * step) for n in range(size // step + 1))
    inside = copies[copies.timestamp < copies.start + size]
    found = inside.groupby(["sensor", "start"]).value.agg(sorted)
    return [(key, start, start + size, values) for (key, start), values in found.items()]


@pytest.mark.parametrize(
    ("kind", "instances", "kill"),
    [(kind, 1 + (number + turn) % 5, False) for number, kind in enumerate(KINDS) for turn in (0, 2)]
    + [("tumbling", 2, True), ("sliding-merge", 3, True), ("session", 2, True)],
)
def test_windows_of_shuffled_readings_are_those_of_pandas(
    temperatures, from_file, kind, instances, kill
):
    (readings, frame), (shape, merge) = temperatures, KINDS[kind]
    windows = Windows(shape, "timestamp", list, lambda all, row: all.append(row["value"]), merge)

    def route(ctx, rows):
        ctx.emit_many(rows, key=itemgetter("sensor"))

    found = from_file(windows, readings, route, instances, kill=kill)
    assert not any(window.late for window in found)
    assert sorted((*w[:3], sorted(w.value)) for w in found) == by_pandas(frame, shape)


# Times and lengths are in tenths of a second, so that the models are exact.
STEPS = st.tuples(st.sampled_from("ab"), st.integers(-30, 60)) | st.integers(-30, 60)
ROUNDS = st.lists(st.lists(STEPS, max_size=10), min_size=1, max_size=6)


def numbered(rounds, drop_late=False):
    """The script, and each record as its key, time, number and the watermark that it meets."""
    script, records, watermark = [], [], -1000
    for steps in rounds:
        script.append([])
        for key, time in (step for step in steps if isinstance(step, tuple)):
            if time >= watermark or not drop_late:
                script[-1].append((key, (time / 10, len(records))))
                records.append((key, time, len(records), watermark))
        watermark = max([watermark, *(step for step in steps if isinstance(step, int))])
        script[-1].append(watermark / 10)
    return script, records


def numbers(window):
    return sorted(number for _, number in window.value)


@settings(max_examples=80)
@given(ROUNDS, st.integers(1, 12), st.integers(0, 15), st.sampled_from([None, list.extend]))
def test_a_record_is_once_in_each_of_its_windows_and_late_only_for_those_that_were_due(
    play, rounds, step, overlap, merge
):
    (script, records), size = numbered(rounds), step + overlap
    expected = defaultdict(list)
    for key, time, number, watermark in records:
        for start in range(time // step * step, time - size, -step):
            expected[key, start / 10, (start + size) / 10, start + size <= watermark].append(number)
    found = defaultdict(list)
    for window in play(collecting(Sliding(size / 10, step / 10), merge, time=0), script, 2):
        assert window.late or (*window[:3], False) not in found
        found[*window[:3], window.late] += numbers(window)
    assert found == expected


@settings(max_examples=60)
@given(ROUNDS, st.integers(1, 15), st.sampled_from([None, list.extend]))
def test_sessions_join_in_whatever_order_their_records_come(play, rounds, gap, merge):
    script, records = numbered(rounds, drop_late=True)
    sessions = []
    for key, time, number, _ in sorted(records):
        if not sessions or sessions[-1][0] != key or time > sessions[-1][2]:
            sessions.append([key, time, None, []])
        sessions[-1][2:] = time + gap, sorted([*sessions[-1][3], number])
    found = play(collecting(Session(gap / 10), merge, time=0), script, 2)
    expected = [(key, start / 10, end / 10, all, False) for key, start, end, all in sessions]
    assert sorted(w._replace(value=numbers(w)) for w in found) == expected


@settings(max_examples=60)
@given(ROUNDS, st.integers(1, 15), st.sampled_from([None, list.extend]))
def test_sessions_lose_no_late_record_and_call_no_other_late(play, rounds, gap, merge):
    script, records = numbered(rounds)
    found = play(collecting(Session(gap / 10), merge, time=0), script)
    assert sorted(n for window in found for n in numbers(window)) == list(range(len(records)))
    late = {n for window in found if window.late for n in numbers(window)}
    assert late <= {number for _, time, number, watermark in records if time < watermark}


def test_a_record_that_a_given_session_lacks_comes_late(play):
    found = play(counting(Session(10)), [[*at(0), 11], at(9), [100], at(50)])
    assert [window[1:] for window in found] == [
        (0, 10, 1, False),
        (9, 19, 1, True),
        (50, 60, 1, True),
    ]


def test_a_bound_belongs_to_the_window_that_it_starts(play):
    times = [n / 10 for n in range(200)]
    script = [at(*times, *(nextafter(time + 0.0, -1) for time in times[1:]), nextafter(20, 0))]
    found = play(collecting(Tumbling(0.1)), script)
    assert [w.value for w in found] == [[w.start, nextafter(w.end, 0)] for w in found]
    assert [window.start for window in found] == times
    assert play(counting(Tumbling(Fraction(1, 3))), [at(3000)])[0].start == 3000


BERLIN = ZoneInfo("Europe/Berlin")
MORNING = datetime(2023, 10, 29, 1)


@pytest.mark.parametrize(
    ("time", "size", "start", "end"),
    [
        (125, 60, 120, 180),
        (np.int64(-1), 60, -60, 0),
        (125.0, 60, 120.0, 180.0),
        (1, 0.75, 0.75, 1.5),
        (MORNING + HOUR / 2, HOUR, MORNING, MORNING + HOUR),
        (pd.Timestamp(MORNING), np.timedelta64(1, "h"), MORNING, MORNING + HOUR),
        (
            np.datetime64("2023-10-29T01:00:00.3"),
            0.1,
            *(MORNING.replace(microsecond=n) for n in (300_000, 400_000)),
        ),
        (
            datetime(2023, 10, 29, 2, 30, fold=1, tzinfo=BERLIN),
            HOUR,
            *(MORNING.replace(hour=n, tzinfo=UTC) for n in (1, 2)),
        ),
        (date(2024, 2, 29), DAY, date(2024, 2, 29), date(2024, 3, 1)),
    ],
)
def test_bounds_are_of_the_kind_of_the_times(play, time, size, start, end):
    assert repr(play(counting(Tumbling(size)), [at(time)])) == repr([Window("k", start, end, 1)])


def test_a_merge_may_change_both_values_and_what_they_hold(play):
    class Bag:
        def __init__(self):
            self.times = []

    def merge(a, b):
        b.times[:0], a.times = a.times, None
        return b

    windows = Windows(Sliding(3, 1), itself, Bag, lambda bag, time: bag.times.append(time), merge)
    found = [window.value.times for window in play(windows, [at(0, 1, 2)])]
    assert found == [[0], [0, 1], [0, 1, 2], [1, 2], [2]]


def test_minutes_add_up_to_hours_and_go_along_any_route(play, script):
    rounds = [[*at(*range(low, low + 50, 10)), low + 50] for low in range(0, 7200, 50)]
    graph = script(counting(Tumbling(60)), rounds, 2)
    hours = graph.add(Windows(Tumbling(3600), "start", int, lambda n, w: n + w.value), 2)
    graph.connect("it", hours, route="key")

    def sink(ctx):
        for message in ctx.messages():
            ctx.report((message.edge, message.key, message.value))

    last = graph.add(sink, 2)
    for route in "spread", "key", "same":
        graph.connect(hours, last, route=route, name=route)
    assert sorted(play(graph)) == [
        (route, key, Window("k", start, start + 3600, 360))
        for route, key in [("key", "k"), ("same", "k"), ("spread", None)]
        for start in (0, 3600)
    ]


@pytest.mark.parametrize("batch", ["list", "arrow"])
@pytest.mark.parametrize(
    ("key", "expected"), [(None, [(None, 2), (None, 1)]), ("who", [("a", 1), ("b", 1), ("a", 1)])]
)
def test_it_reads_a_dataset_itself(play, tmp_path, batch, key, expected):
    (tmp_path / "in.csv").write_text("who,at\na,1\nb,2\na,11\n")
    rows = dataset("csv", tmp_path / "in.csv", types={"at": int}, time="at", batch=batch)
    graph = Graph()
    graph.add(collecting(Tumbling(10), time="at", key=key), datasets={"rows": rows})
    found = sorted(play(graph), key=lambda window: (window.start, window.key))
    assert [(window.key, len(window.value)) for window in found] == expected


def of_table(windows, times, **options):
    graph, table = Graph(), pa.table({"who": list("abab"), "at": times})
    source = graph.add(lambda ctx: ctx.emit_table(table, by="who"))
    graph.connect(source, graph.add(windows, 2, **options), route="key")
    return graph


def test_a_table_counts_as_its_rows_and_a_bad_one_costs_only_itself(play, caplog):
    windows = Windows(Tumbling(10), "at", float, lambda sum, row: sum + 1 / row["at"], key="who")
    found = play(of_table(windows, [None, 0, 2, 4], on_error="continue"))
    assert sorted(found) == [Window("a", 0, 10, 0.5), Window("b", 0, 10, 0.25)]
    with pytest.raises(TaskError, match="come without keys: name their column in key="):
        play(of_table(counting(Tumbling(10), time="at"), [1, 2, 3, 4]))


@pytest.mark.parametrize("merge", [None, add])
@pytest.mark.parametrize("shape", [Tumbling(10), Sliding(10, 5), Session(5)])
def test_going_on_after_bad_records_gives_the_windows_of_the_good_ones(play, shape, merge):
    windows = Windows(shape, time="at", start=int, fold=lambda n, row: n + row["n"], merge=merge)
    good = at({"at": 1, "n": 1}, {"at": 3, "n": 2}, {"at": 61, "n": 4})
    bad = at({"at": 2}, {"at": 30}, {"n": 1}, {"at": float("nan"), "n": 1})
    mixed = [[good[0], *bad, good[1], 50], [*bad, good[2]]]
    assert play(windows, mixed, on_error="continue") == play(windows, [good])


@pytest.mark.parametrize("merge", [None, add])
@pytest.mark.parametrize("shape", [Tumbling(1), Sliding(2, 1), Session(1)])
def test_one_key_holds_many_windows_that_open_in_reverse(play, shape, merge):
    found = play(counting(shape, merge), [at(*range(10_000, 0, -2))])
    assert len(found) == 5000 * (2 if isinstance(shape, Sliding) else 1)
    assert found == sorted(found)


@pytest.mark.parametrize("merge", [None, add])
@pytest.mark.parametrize("shape", [Tumbling(10), Sliding(10, 5), Session(5)])
def test_state_follows_the_open_windows(play, shape, merge):
    class Watched(Windows):
        def run(self, ctx):
            import pickle

            super().run(ctx)
            ctx.report(len(pickle.dumps(ctx.state("entries"))))

    rounds = [[*at(n, n + 1, n + 2), (n, n), n + 3] for n in range(300, 600, 3)]
    found = play(Watched(shape, itself, int, lambda n, _: n + 1, merge), rounds)
    sizes = [size for size in found if isinstance(size, int)]
    assert max(sizes) < 1.2 * max(sizes[:20])
    assert sizes[-1] < 50


@pytest.mark.parametrize(
    ("shape", "merge", "at_stop", "afterwards"),
    [
        (Tumbling(10), None, [(0, 10, 2)], [(0, 10, 1, True), (20, 30, 1, False)]),
        (
            Sliding(20, 10),
            add,
            [(-10, 10, 2), (0, 20, 2)],
            [(-10, 10, 1, True), (0, 20, 1, True), (10, 30, 1, False), (20, 40, 1, False)],
        ),
        (Session(5), None, [(1, 7, 2)], [(3, 8, 1, True), (25, 30, 1, False)]),
    ],
)
def test_a_stop_gives_open_windows_and_their_remainder_comes_late(
    script, serve, shape, merge, at_stop, afterwards
):
    graph = script(counting(shape, merge), [[*at(1, 2), 2], [], [], [*at(3, 25), 50]], service=True)
    assert [window[1:] for window in serve(graph, 1, "stop")] == [(*w, False) for w in at_stop]
    assert [window[1:] for window in serve(graph, 4, "suspend")] == afterwards


def test_a_suspended_job_keeps_its_open_windows(script, serve):
    graph = script(counting(Tumbling(10)), [[*at(1, 2), 2], [*at(3), 10]], service=True)
    assert serve(graph, 1, "suspend") == []
    assert serve(graph, 2, "suspend") == [Window("k", 0, 10, 3)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Tumbling(0), "size must be at least a microsecond"),
        (lambda: Tumbling("1h"), "size is a number of seconds or a timedelta, not '1h'"),
        (lambda: Session(float("inf")), "gap must be finite"),
        (lambda: Sliding(10, 60), r"the order is Sliding\(size, step\)"),
        (lambda: counting(3600), "the shape of windows is Tumbling"),
        (lambda: counting(Tumbling(1), time=None), "time= is a function of the record"),
        (lambda: Windows(Tumbling(1), "at", 0, add), "write start=lambda: 0"),
        (lambda: Windows(Tumbling(1), "at", int, "sum"), "fold= is a function"),
        (lambda: counting(Tumbling(1), merge=True), "merge= is a function"),
    ],
)
def test_a_bad_argument_is_refused_at_once(make, message):
    with pytest.raises(GraphError, match=message):
        make()


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"At": 1}, r"time='at' names no column of a record, which has \['At'\]"),
        ({"at": "2024-03-01"}, "give its column a type"),
        ({"at": float("inf")}, "time must be finite"),
    ],
)
def test_a_bad_time_fails_the_job_and_says_why(play, record, message):
    with pytest.raises(TaskError, match=message):
        play(counting(Tumbling(1), time="at"), [at(record)])


def test_an_output_dataset_that_nothing_would_write_is_refused(tmp_path):
    windows = Windows(Tumbling(10), time="at", start=list, fold=list.append)
    refusal = pytest.raises(TaskError, match=r"Windows does not write .* the dataset 'out'")
    with Runtime(nodes=1, transport="inproc") as rt, refusal:
        rt.submit(windows, datasets={"out": dataset("csv", tmp_path / "o", mode="append")}).result()
