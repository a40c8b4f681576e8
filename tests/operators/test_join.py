from datetime import timedelta

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from granules import Graph, GraphError, Schedule, TaskError, dataset
from granules.operators import IntervalJoin, Tumbling, Windows

SIDES = "left", "right"
HOUR = timedelta(hours=1)


def joining(before=0, after=0):
    return IntervalJoin(*SIDES, before=before, after=after, time=lambda time: time)


@pytest.mark.parametrize(("instances", "kill"), [(1, False), (3, True), (5, False)])
def test_pairs_of_shuffled_readings_are_those_of_pandas(temperatures, from_file, instances, kill):
    readings, frame = temperatures

    def route(ctx, rows):
        for row in rows:
            ctx.emit(row, row["sensor"], SIDES[row["timestamp"].hour % 2])

    join = IntervalJoin(*SIDES, before=HOUR, after=3 * HOUR, time="timestamp")
    found = from_file(join, readings, route, instances, SIDES, kill)
    left, right = (frame[frame.timestamp.dt.hour % 2 == side] for side in (0, 1))
    moved = pd.concat(left.assign(to=left.timestamp + hours * HOUR) for hours in range(-1, 4))
    pairs = moved.merge(right, left_on=["sensor", "to"], right_on=["sensor", "timestamp"])
    expected = sorted(zip(pairs.timestamp_x, pairs.timestamp_y, strict=True))
    assert sorted((a["timestamp"], b["timestamp"]) for a, b in found) == expected


RECORDS = st.tuples(st.sampled_from("ab"), st.integers(0, 30), st.sampled_from(SIDES))
ROUNDS = st.lists(
    st.tuples(st.lists(RECORDS, max_size=10), st.integers(0, 20)), min_size=1, max_size=6
)


@settings(max_examples=60)
@given(ROUNDS, st.integers(-15, 15), st.integers(0, 20))
def test_records_that_are_on_time_find_every_partner(play, rounds, before, width):
    script, records, watermark = [], [], -20  # in tenths of a second
    for steps, advance in rounds:
        records += (new := [(key, watermark + ahead, side) for key, ahead, side in steps])
        watermark += advance
        script.append([*((key, time / 10, side) for key, time, side in new), watermark / 10])
    expected = [
        (a / 10, b / 10)
        for key, a, side in records
        for other, b, other_side in records
        if (side, other_side) == SIDES and key == other and 0 <= b - a + before <= width
    ]
    found = play(joining(before / 10, (width - before) / 10), script, 2, SIDES)
    assert sorted(found) == sorted(expected)


def test_late_records_meet_what_is_still_held_and_are_counted(play, caplog):
    first = [("k", 0, "left"), ("k", 99, "left"), 100]
    late = [[("k", time, "right")] for time in (1, 99.5)]
    assert play(joining(after=5), [first, *late], 1, SIDES) == [(99, 99.5)]
    assert "late records in the join of 'left' and 'right': 2 so far" in caplog.text


@pytest.mark.parametrize(("size", "starts"), [(60, [0, 60, 120]), (180, [])])
def test_windows_are_joined_by_their_starts_or_counted_as_late(play, caplog, size, starts):
    def clock(ctx):
        ctx.emit(ctx.round * 10, key="k")
        ctx.advance_watermark(ctx.round * 10)

    graph = Graph()
    join = graph.add(IntervalJoin(*SIDES, time="start"))
    for side, length, delay in ("left", 60, 1), ("right", size, 1.5):
        source = graph.add(clock, schedule=Schedule(every=1, count=18, delay=delay))
        windows = graph.add(Windows(Tumbling(length), lambda time: time, list, list.append))
        graph.connect(source, windows, route="key")
        graph.connect(windows, join, route="key", name=side)
    assert [left.start for left, _ in play(graph)] == starts
    assert ("late records" in caplog.text) == (not starts)


def test_a_stopped_service_still_holds_its_records_when_it_is_revived(script, serve):
    rounds = [[("k", 1, "left"), 1], [], [], [("k", 2, "right"), 100], [("k", 3, "right")]]
    graph = script(joining(after=5), rounds, 1, SIDES, service=True)
    assert serve(graph, 1, "stop") == []
    assert serve(graph, 5, "suspend") == [(1, 2)]


def test_it_joins_two_datasets_whose_columns_differ(play, tmp_path):
    (tmp_path / "left.jsonl").write_text('{"id": 1, "at": 5}\n{"id": 2, "at": 5}\n')
    (tmp_path / "right.jsonl").write_text('{"order": 2, "paid": 6}\n')
    graph, join = Graph(), IntervalJoin(*SIDES, after=1, time=("at", "paid"), key=("id", "order"))
    graph.add(join, datasets={s: dataset("jsonl", tmp_path / f"{s}.jsonl") for s in SIDES})
    assert play(graph) == [({"id": 2, "at": 5}, {"order": 2, "paid": 6})]


def test_inputs_of_other_names_fail_the_job(play):
    with pytest.raises(TaskError, match=r"its inputs are \['left', 'rigth'\]"):
        play(joining(), [[]], 1, ("left", "rigth"))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: IntervalJoin("a", "a", time="at"), "both are named 'a'"),
        (lambda: IntervalJoin("a", 2, time="at"), "right is the name of an edge"),
        (lambda: joining(-2, 1), "no time is from -2 before"),
        (lambda: joining(after="1m"), "after is a number of seconds"),
    ],
)
def test_a_bad_argument_is_refused_at_once(make, message):
    with pytest.raises(GraphError, match=message):
        make()
