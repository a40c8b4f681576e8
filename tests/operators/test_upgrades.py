from operator import add

import pytest

from granules import Checkpoint, CheckpointError, Graph, GraphError, Schedule, dataset
from granules.model.keys import index_of
from granules.operators import IntervalJoin, Session, Sliding, Tumbling, Windows
from granules.testing import VirtualRuntime

KEYS = "abcdefgh"
ROUNDS = [
    [*((key, time + n % 3) for n, key in enumerate(KEYS)), time] for time in (0, 4, 8, 30, 99)
]


def itself(record):
    return record


def one(count, record):
    return count + 1


def ten(count, record):
    return count + 10


def counting(shape, merge=None, fold=one):
    return Windows(shape, itself, int, fold, merge)


@pytest.mark.parametrize(("shape", "merge"), [(Sliding(10, 5), add), (Session(5), None)])
def test_open_windows_move_with_their_keys(script, serve, play, shape, merge):
    def graph(instances):
        return script(counting(shape, merge), ROUNDS, instances, service=True)

    found = serve(graph(2), 2, "suspend")
    found += serve(graph(5), 1, "suspend", upgrade=True)
    found += serve(graph(1), 9, "stop", upgrade=True)
    assert sorted(found) == sorted(play(counting(shape, merge), ROUNDS))


def test_held_records_of_a_join_move_with_their_keys(script, serve):
    sides = "left", "right"
    rounds = [[(key, key, side) for key in range(8)] for side in sides]
    join = IntervalJoin(*sides, time=itself)
    assert serve(script(join, rounds, 2, sides, service=True), 1, "suspend") == []
    found = serve(script(join, rounds, 3, sides, service=True), 2, "stop", upgrade=True)
    assert sorted(found) == [(key, key) for key in range(8)]


def test_a_new_fold_goes_on_from_the_saved_value(script, serve):
    def graph(fold):
        return script(counting(Tumbling(10), fold=fold), [[("k", 1)], [("k", 2)]], service=True)

    serve(graph(one), 1, "suspend")
    assert [window.value for window in serve(graph(ten), 2, "stop", upgrade=True)] == [11]


@pytest.mark.parametrize("instances", [1, 2])
@pytest.mark.parametrize("new", [counting(Sliding(20, 5)), counting(Sliding(10, 5), add)])
def test_another_shape_is_refused_and_the_job_stays_as_it_was(script, serve, play, new, instances):
    old = counting(Sliding(10, 5))
    found = serve(script(old, ROUNDS, service=True), 2, "suspend")
    with pytest.raises(CheckpointError, match="would give wrong results as Sliding"):
        serve(script(new, ROUNDS, instances, service=True), 1, "suspend", upgrade=True)
    found += serve(script(old, ROUNDS, service=True), 9, "stop")
    assert sorted(found) == sorted(play(old, ROUNDS))


def test_a_dropped_stage_starts_afresh_with_another_shape(script, serve):
    rounds = [[("k", 1)], [("k", 2)]]
    serve(script(counting(Tumbling(10)), rounds, service=True), 1, "suspend")
    graph = script(counting(Session(5)), rounds, service=True)
    assert serve(graph, 2, "stop", upgrade=True, drop=["it"]) == [("k", 2, 7, 1, False)]


def test_a_running_job_refuses_another_shape_and_takes_another_size(script, play, tmp_path):
    def graph(size, instances):
        return script(counting(Tumbling(size)), ROUNDS, instances, service=True)

    with VirtualRuntime() as rt:
        job = rt.submit(graph(10, 2), checkpoint=Checkpoint(tmp_path / "saved", 1000))
        rt.advance(1.5)
        with pytest.raises(CheckpointError, match="name the stage in drop="):
            job.update(graph(20, 2))
        rt.advance(1)
        job.update(graph(10, 3))
        rt.advance(9)
        job.stop()
        assert sorted(job.result()) == sorted(play(counting(Tumbling(10)), ROUNDS))


@pytest.mark.parametrize("merge", [None, add])
def test_no_window_is_given_twice_when_a_rescaling_takes_the_watermark_back(serve, merge):
    def graph(instances, times, watermark):
        def source(ctx):
            try:
                sent = ctx.state("sent").setdefault("k", set())
            except GraphError:  # the key is the other instance's
                ctx.advance_watermark(0)
            else:
                ctx.emit_many(sorted({*times} - sent), key=lambda _: "k")
                sent.update(times)
                ctx.advance_watermark(watermark)

        made = Graph()
        first = made.add(source, instances, schedule=Schedule(every=1))
        made.connect(first, made.add(counting(Sliding(10, 5), merge), instances), route="same")
        return made

    found = serve(graph(2, [1, 6], 10), 1, "suspend")
    assert found == [("k", -5, 5, 1, False), ("k", 0, 10, 2, False)]
    found = serve(graph(1, [7], 0), 1, "stop", upgrade=True)
    assert found == [("k", 0, 10, 1, True), ("k", 5, 15, 2, False)]


@pytest.mark.parametrize(
    ("shape", "merge", "sizes"),
    [
        (Tumbling(10), None, [3, 1]),
        (Sliding(10, 5), None, [1]),
        (Sliding(10, 5), add, [5]),
        (Session(5), None, [1]),
    ],
)
def test_a_rescaling_changes_for_no_key_which_records_are_late(tmp_path, shape, merge, sizes):
    ahead, behind = (next(key for key in KEYS if index_of(key, 2) == index) for index in (0, 1))

    def graph(instances):
        made, operator = Graph(), Windows(shape, 1, int, one, merge, key=0)
        made.add(operator, instances, datasets={"in": dataset("stream", "t", time=1)})
        return made

    def windows(folder, sizes):
        with VirtualRuntime() as rt:
            job = rt.submit(graph(2), checkpoint=Checkpoint(tmp_path / folder, 1000))

            def publish(*records):
                for record in records:
                    rt.stream("t").publish(record, key=record[0])
                job.checkpoint()
                while job.stats().stages["Windows"].datasets["in"].backlog:
                    rt.advance(1)
                rt.advance(1)

            publish((ahead, 21), (behind, 1))
            publish((next(k for k in KEYS if k != ahead and index_of(k, 2) == 0), 100))
            for size in sizes:
                job.update(graph(size))
            publish((ahead, 21), (behind, 21))
            job.stop()
            return sorted(job.result())

    found = windows("rescaled", sizes)
    assert {(w.key, w.late) for w in found if w.start <= 21 < w.end} == {
        (ahead, False),
        (ahead, True),
        (behind, False),
    }
    assert found == windows("unchanged", [])


@pytest.mark.parametrize("drop", [["read"], ["read", "Windows"]])
@pytest.mark.parametrize("shape", [Tumbling(10), Sliding(10, 5), Session(5)], ids=repr)
def test_a_window_comes_again_as_late_after_a_drop_unless_its_own_stage_goes(tmp_path, shape, drop):
    graph = Graph()
    rows = {"in": dataset("stream", "t", time=1)}
    read = graph.add(lambda ctx: ctx.emit_many(ctx.read("in")), name="read", datasets=rows)
    graph.connect(read, graph.add(Windows(shape, 1, int, one, key=0)))
    with VirtualRuntime() as rt:
        job = rt.submit(graph, checkpoint=Checkpoint(tmp_path / "saved", 1000))
        for record in ("a", 21), ("b", 100), None, ("a", 21), ("a", 121):
            if record is None:
                job.update(graph, drop=drop)
            else:
                rt.stream("t").publish(record)
            rt.advance(1)
            job.checkpoint()
        job.stop()
        found = [w for w in job.result() if w.key == "a"]
    twice = [w.late for w in found if w.start == found[0].start]
    assert twice == [False, "Windows" not in drop]
    assert {w.late for w in found if w.start > 100} == {False}
