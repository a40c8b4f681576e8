import numpy as np
import pytest

from granules import GranulesError, Graph, Runtime, Schedule
from granules.node.edges import wiring


def test_an_empty_edge_admits_a_message_of_any_size(rt, pair):
    graph = pair(
        lambda ctx: [ctx.emit(np.ones(1_000_000)) for _ in range(3)],
        lambda ctx: [ctx.report(array.sum()) for array in ctx.receive()],
        capacity=10,
    )
    assert rt.submit(graph).result() == [1e6] * 3


@pytest.mark.parametrize("route", ["spread", "broadcast", "same"])
def test_what_is_left_queued_holds_the_sender_back(rt, pair, marks, route):
    def source(ctx):
        for _ in range(300):
            ctx.emit(bytes(1000))
            marks.set("sent")

    def target(ctx):
        ctx.report(marks.count("sent") - ctx.round)
        ctx.receive(limit=1)

    leads = rt.submit(pair(source, target, route=route, capacity=10_000)).result()
    assert len(leads) == 301
    assert max(leads) <= 12


def test_no_round_starts_while_an_output_is_full(rt, pair, marks):
    def source(ctx):
        marks.set("round")
        ctx.emit(bytes(1000))

    def target(ctx):
        ctx.report(marks.count("round"))
        ctx.receive()

    late = Schedule(on_data=True, delay=0.2)
    graph = pair(source, target, sending=Schedule(count=5), receiving=late, capacity=100)
    found = rt.submit(graph).result()
    assert found[0] <= 1
    assert found[-1] == 5


def test_a_feedback_edge_never_makes_its_sender_wait(rt):
    def loop(ctx):
        if ctx.round == 0:
            for _ in range(200):
                ctx.emit(bytes(100_000))
        ctx.report(len(ctx.receive()))

    graph = Graph()
    stage = graph.add(loop, schedule=Schedule(on_data=True, at_start=True))
    graph.connect(stage, stage, feedback=True)
    assert sum(rt.submit(graph).result()) == 200


def test_a_feedback_edge_past_its_cap_fails_the_job_and_is_named(rt):
    graph = Graph()
    stage = graph.add(lambda ctx: ctx.emit(bytes(1000)), schedule=Schedule())
    graph.connect(stage, stage, feedback=True, capacity=50_000, name="again")
    with pytest.raises(GranulesError, match="50,000 bytes wait on edge 'again'"):
        rt.submit(graph).result()


def test_the_senders_of_an_all_task_that_lacks_a_message_do_not_wait(rt):
    def source(ctx):
        for edge in ("first", "second"):
            for n in range(300):
                ctx.emit(n, to=edge)

    graph = Graph()
    a = graph.add(source)
    b = graph.add(lambda ctx: ctx.report(ctx.receive()), schedule=Schedule(on_data="all"))
    for edge in ("first", "second"):
        graph.connect(a, b, name=edge, capacity=100)
    assert rt.submit(graph).result() == [*([n, n] for n in range(300)), []]


def test_the_backlog_of_an_all_task_has_a_cap_too(monkeypatch):
    monkeypatch.setattr(wiring, "BACKLOG", 100_000)
    graph = Graph()
    joined = graph.add(lambda ctx: None, schedule=Schedule(on_data="all"))
    graph.connect(graph.add(lambda ctx: None, schedule=Schedule(every=3600)), joined)
    flood = graph.add(lambda ctx: ctx.emit(bytes(1000)), schedule=Schedule())
    graph.connect(flood, joined, name="flood", capacity=5000)
    with Runtime(nodes=2, transport="inproc") as rt:
        job = rt.submit(graph)
        with pytest.raises(GranulesError, match="100,000 bytes wait on edge 'flood'"):
            job.result()


@pytest.mark.parametrize("late", [False, True])
def test_two_tasks_that_hold_each_other_fail_a_job_whose_timers_go_on(marks, late, monkeypatch):
    def send(ctx):
        for _ in range(3):
            ctx.emit(b"x" * 1000, key=0)

    def reads_after_word(ctx):
        if "word" in marks:
            ctx.receive()

    def tick(ctx):
        if late and ctx.round == 100:  # long after a deadlock would have been found
            marks.set("word")
            ctx.emit("word")
            ctx.finish()

    monkeypatch.setattr("granules.host.cluster.members.BEAT", 0.03)
    graph = Graph()
    sender, receiver = graph.add(send), graph.add(reads_after_word, name="deaf")
    ticker = graph.add(tick, schedule=Schedule(every=0.02))
    graph.connect(sender, receiver, "key", capacity=100)
    if late:
        graph.connect(ticker, receiver)
    with Runtime(nodes=2, transport="inproc") as rt:
        job = rt.submit(graph)
        if late:
            assert job.result(60) == []
        else:
            with pytest.raises(
                GranulesError, match=r"is stuck.*send\[0\] waits for room"
            ) as caught:
                job.result(60)
            assert "deaf[0] takes nothing" in str(caught.value)


def test_a_job_that_can_never_move_again_fails_and_says_why(rt, pair):
    graph = pair(lambda ctx: ctx.emit(1), lambda ctx: None, sending=Schedule(), capacity=100)
    with pytest.raises(GranulesError, match=r"the job is stuck.*source\[0\] waits for room"):
        rt.submit(graph).result(60)
