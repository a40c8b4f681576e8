"""A job that is done has taken all its input, or says what it left."""

import sqlite3
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

from granules import Graph, Runtime, Schedule, Task, TaskError, dataset
from granules.node.edges import duplicates


@pytest.fixture
def lines(tmp_path):
    def make(values, **options):
        (tmp_path / "in.txt").write_text("".join(f"{value}\n" for value in values))
        return {"in": dataset("text", tmp_path / "in.txt", **options)}

    return make


class Late(Task):
    """Counts what it takes, in the rounds that `when` picks."""

    def __init__(self, when, edge=False):
        self.when, self.edge, self.count = when, edge, 0

    def run(self, ctx):
        if self.when(ctx):
            self.count += len(ctx.receive() if self.edge else ctx.read("in"))
        if ctx.inputs_ended:
            ctx.report(self.count)


HABITS = {
    "after a warm-up": (lambda ctx: ctx.round >= 40, None),
    "in every third round": (lambda ctx: ctx.round % 3 == 2, None),
    "on ticks": (lambda ctx: ctx.trigger.timer, Schedule(on_data=True, every=0.01)),
}


@pytest.mark.parametrize("gang", [False, True])
@pytest.mark.parametrize("habit", HABITS)
def test_records_wait_for_a_task_that_reads_later(rt, lines, habit, gang):
    when, schedule = HABITS[habit]
    bound = lines(range(60_000))
    job = rt.submit(Late(when), instances=2, gang=gang, schedule=schedule, datasets=bound)
    assert sum(job.result(60)) == 60_000


@pytest.mark.parametrize("habit", HABITS)
def test_messages_wait_for_a_task_that_receives_later_though_its_sender_is_held(rt, habit):
    when, schedule = HABITS[habit]
    graph = Graph()
    source = graph.add(lambda ctx: [ctx.emit(n) for n in range(30)])
    graph.connect(source, graph.add(Late(when, edge=True), schedule=schedule), capacity=500)
    assert rt.submit(graph).result(60) == [30]


def test_a_task_that_waits_for_the_end_may_take_everything_then(rt, pair):
    job = rt.submit(pair(lambda ctx: ctx.emit(1), Late(lambda ctx: ctx.inputs_ended, edge=True)))
    assert job.result(60) == [1]


def test_input_that_is_never_taken_fails_the_job_by_name(rt, lines, pair):
    reader = rt.submit(lambda ctx: None, datasets=lines([1]), name="idle")
    receiver = rt.submit(pair(lambda ctx: ctx.emit(1), lambda ctx: None))
    with pytest.raises(TaskError, match=r"idle\[0\].*never took what waits on dataset 'in'"):
        reader.result(60)
    with pytest.raises(TaskError, match="never took what waits on edge"):
        receiver.result(60)


def test_values_that_wait_on_a_closed_stream_are_taken_later_or_fail_the_job(rt):
    bound = {"in": dataset("stream", "t")}
    late = rt.submit(Late(lambda ctx: ctx.round >= 40), datasets=bound)
    idle = rt.submit(lambda ctx: None, datasets=bound)
    with rt.stream("t") as stream:
        stream.publish(1)
    assert late.result(60) == [1]
    with pytest.raises(TaskError, match="never took what waits on dataset 'in'"):
        idle.result(60)


def test_what_a_count_or_a_finish_leaves_is_logged(rt, lines, pair, caplog):
    rt.submit(
        lambda ctx: ctx.read("in", 2), schedule=Schedule(count=1), datasets=lines("ab")
    ).result()
    assert caplog.messages == []
    rt.submit(
        lambda ctx: ctx.read("in", 1), schedule=Schedule(count=1), datasets=lines("ab")
    ).result()
    rt.submit(pair(lambda ctx: [ctx.emit(n) for n in range(9)], lambda ctx: ctx.finish())).result()
    records, messages = caplog.messages
    assert "left records of dataset 'in' unread" in records
    assert "without taking 9 of the messages on edge" in messages


@pytest.mark.parametrize("gang", [False, True])
def test_a_task_that_loads_and_reports_runs_once(rt, lines, gang):
    def total(ctx):
        part = sum(map(int, ctx.load("in")))
        whole = ctx.allreduce(part) if gang else part
        if ctx.index == 0 or not gang:
            ctx.report(whole)

    found = rt.submit(total, instances=3, gang=gang, datasets=lines(range(100))).result(60)
    assert (sum(found), len(found)) == (4950, 1 if gang else 3)


def test_a_task_that_loads_and_looks_for_the_end_still_sees_it(rt, lines):
    def both(ctx):
        ctx.report((ctx.load("in"), ctx.inputs_ended))

    assert rt.submit(both, datasets=lines("a")).result(60) == [(["a"], False), ([], True)]


@pytest.mark.parametrize(
    ("schedule", "limit"), [(None, None), (None, 7), (Schedule(on_data=True, every=0.01), None)]
)
def test_a_bad_record_or_message_costs_only_itself(rt, lines, schedule, limit):
    def parse(ctx):
        for line in ctx.read("in", limit):
            ctx.emit(int(line), id=line)

    def invert(ctx):
        for value in ctx.receive(limit=limit):
            ctx.report(value + 0 // (value % 10))

    graph, options = Graph(), {"on_error": "continue", "schedule": schedule}
    bound = lines("bad" if n % 9 == 0 else n for n in range(60))
    graph.connect(graph.add(parse, datasets=bound, **options), graph.add(invert, **options))
    assert rt.submit(graph).result(60) == [n for n in range(60) if n % 9 and n % 10]


def test_a_bad_record_costs_only_itself_where_a_batch_is_converted_whole(rt, lines):
    def parse(ctx):
        ctx.report([int(line) for line in ctx.read("in")])

    job = rt.submit(parse, on_error="continue", datasets=lines([1, 2, "bad", 4]))
    assert [n for batch in job.result(60) for n in batch] == [1, 2, 4]


def test_an_array_that_fails_as_one_is_logged_with_its_number_of_rows(rt, tmp_path, caplog):
    np.save(tmp_path / "in.npy", np.arange(5))
    bound = {"in": dataset("npy", tmp_path / "in.npy")}

    def fail(ctx):
        assert not len(ctx.read("in", 9))

    rt.submit(fail, on_error="continue", datasets=bound).result(60)
    assert "had 5 records in hand" in caplog.text


def test_an_input_that_cannot_be_read_is_not_continued_past(rt, tmp_path):
    (tmp_path / "in.jsonl").write_text("1\n{\n3\n")
    bound = {"in": dataset("jsonl", tmp_path / "in.jsonl")}
    with pytest.raises(TaskError, match="on_malformed"):
        rt.submit(lambda ctx: ctx.read("in"), on_error="continue", datasets=bound).result(60)


def looped(task, **options):
    graph = Graph()
    loop = graph.add(task, **options)
    graph.connect(graph.add(lambda ctx: [ctx.emit(2) for _ in range(3)]), loop)
    graph.connect(loop, loop, feedback=True, name="again")
    return graph


def test_feedback_that_waits_for_later_ticks_arrives(rt):
    class Backoff(Task):
        schedule = Schedule(on_data=True, every=0.02)

        def setup(self, ctx):
            self.later = []

        def run(self, ctx):
            for n in ctx.receive():
                self.later.append((ctx.now + 0.1, n - 1)) if n else ctx.report("done")
            while ctx.trigger.timer and self.later and self.later[0][0] < ctx.now:
                ctx.emit(self.later.pop(0)[1])

    assert rt.submit(looped(Backoff(), instances=2)).result(60) == ["done"] * 3


def test_feedback_after_its_cycle_has_closed_fails_the_job(rt):
    def late(ctx):
        ctx.receive()
        if ctx.inputs_ended:
            ctx.emit("lost")

    with pytest.raises(TaskError, match="edge 'again' has closed"):
        rt.submit(looped(late)).result(60)


def test_an_exception_does_not_end_a_stream(rt, caplog):
    job = rt.submit(Late(bool), datasets={"in": dataset("stream", "t")})
    with pytest.raises(ConnectionError), rt.stream("t") as stream:
        stream.publish(1)
        raise ConnectionError
    with rt.stream("t") as stream:
        stream.publish(2)
    assert job.result(60) == [2]
    assert "stays open" in caplog.text


def test_a_gang_on_all_waits_for_each_members_stream(rt):
    bound, schedule = {"in": dataset("stream", "w.{index}")}, Schedule(on_data="all", count=2)
    take = lambda ctx: ctx.report((ctx.round, *ctx.read("in", 1)))  # noqa: E731
    job = rt.submit(take, instances=2, gang=True, schedule=schedule, datasets=bound)
    for topic, value in ("w.0", "a"), ("w.0", "c"), ("w.1", "b"), ("w.1", "d"):
        rt.stream(topic).publish(value)
        time.sleep(0.02)
    assert sorted(job.result(60)) == [(0, "a"), (0, "b"), (1, "c"), (1, "d")]


def test_ids_that_have_left_memory_are_still_known(monkeypatch):
    monkeypatch.setattr(duplicates, "IN_MEMORY", 4)
    seen, ids = duplicates.SeenIds(), [*range(20), "plumless", ("a", 1)]
    assert all(map(seen.add, ids)) and len(seen.latest) <= 4
    assert not any(map(seen.add, [*ids, 3.0]))
    assert seen.add("buckeroo")  # which has the digest of "plumless"
    seen.remove(3)
    assert seen.all() == {*ids, "buckeroo"} - {3}
    seen.close()


@pytest.mark.parametrize("gang", [False, True])
@pytest.mark.parametrize("holder", [SimpleNamespace, threading.local])
def test_a_connection_made_in_setup_works_on_a_busy_node(rt, holder, gang):
    class Lookup(Task):
        schedule = Schedule(every=0.002, count=10)

        def setup(self, ctx):
            self.pool = [holder()]
            self.pool[0].db = sqlite3.connect(":memory:")

        def run(self, ctx):
            time.sleep(0.005)
            ctx.report(self.query())

        def query(self):
            return self.pool[0].db.execute("SELECT 1").fetchone()[0]

        def teardown(self, ctx):
            self.pool[0].db.close()

    assert rt.submit(Lookup(), instances=8, gang=gang).result(60) == [1] * 80


@pytest.mark.parametrize("receives", [False, True])
def test_all_rounds_that_use_up_messages_without_receiving_say_so_once(pair, caplog, receives):
    def send(ctx):
        ctx.emit_many(range(3))

    def wake(ctx):
        if receives:
            ctx.receive()

    with Runtime(nodes=1, transport="inproc") as rt:
        job = rt.submit(pair(send, wake, receiving=Schedule(on_data="all")))
        job.result()
        assert job.stats().edges[0].dropped == (0 if receives else 3)
    assert sum("received none of the messages" in line for line in caplog.messages) == 1 - receives
