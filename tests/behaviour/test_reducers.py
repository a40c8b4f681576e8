import itertools
from operator import add

from granules import Graph, Schedule, Task, dataset


class Collect(Task):
    """Reports all its messages, and what it then knows of its senders."""

    def __init__(self):
        self.messages = []

    def run(self, ctx):
        self.messages += ctx.messages()
        if ctx.inputs_ended:
            ctx.report((self.messages, ctx.upstream))


def test_messages_carry_their_sender_sequence_number_and_final_flag(rt, pair):
    def results(ctx):
        for n in range(3 * (ctx.index > 0)):
            ctx.emit(n, final=n == 2 and ctx.index == 2)

    ((messages, upstream),) = rt.submit(pair(results, Collect(), senders=3, name="e")).result(60)
    assert sorted((m.sender, m.sequence, m.value, m.final, m.edge) for m in messages) == [
        (sender, n, n, (sender, n) == (2, 2), "e") for sender in (1, 2) for n in range(3)
    ]
    assert [(u.stage, u.sender, u.partial, u.final, u.ended) for u in upstream] == [
        ("source", 0, False, False, True),
        ("source", 1, True, False, True),
        ("source", 2, True, True, True),
    ]


def test_a_reducer_can_finish_on_final_results_while_its_maps_live_on(rt, pair):
    def reduce(ctx):
        ctx.receive()
        if all(sender.final for sender in ctx.upstream):
            ctx.report([sender.ended for sender in ctx.upstream])
            ctx.finish()

    waiting = Schedule(on_data=True, at_start=True)
    job = rt.submit(pair(lambda ctx: ctx.emit(1, final=True), reduce, 2, sending=waiting))
    assert next(iter(job)) == [False, False]


def test_redundant_maps_count_once_at_each_of_several_reducers(rt):
    def chunks(ctx):
        for chunk in range(50):
            ctx.emit(chunk, id=("chunk", chunk))

    graph = Graph()
    maps = graph.add(chunks, 3)
    for name, route, size in ("all", "broadcast", 2), ("some", "spread", 3):
        graph.connect(maps, graph.add(Collect(), size, name=name), route=route, name=name)
    job = rt.submit(graph)
    got = [message for messages, _ in job.result(60) for message in messages]
    assert sorted(m.value for m in got if m.edge == "all") == sorted([*range(50)] * 2)
    assert sorted(m.value for m in got if m.edge == "some") == list(range(50))
    assert [(e.received, e.duplicates) for e in job.stats().edges] == [(100, 200), (50, 100)]


def test_a_stage_reduces_one_edge_and_maps_onto_the_next(rt):
    class Sum(Task):
        total = 0

        def run(self, ctx):
            self.total += sum(ctx.receive())
            if ctx.inputs_ended:
                ctx.emit(self.total, final=True)

    graph = Graph()
    stages = [graph.add(lambda ctx: ctx.emit(ctx.index), 8)]
    stages += [graph.add(Sum(), size, name=f"sum{size}") for size in (4, 2, 1)]
    for a, b in itertools.pairwise([*stages, graph.add(Collect())]):
        graph.connect(a, b)
    (((message,), _),) = rt.submit(graph).result(60)
    assert (message.value, message.final) == (28, True)


def test_feedback_loops_of_several_spans_overlap_and_end(rt):
    def step(ctx):
        for path in ctx.receive():
            ctx.emit(path, to="on")

    def turn(ctx):
        for path in ctx.receive():
            if len(path) == 4:
                ctx.report(path)
            else:
                for edge in "abc":
                    ctx.emit(path + edge, to=edge)

    graph = Graph()
    a, b, c = (
        graph.add(task, 2, name=n) for n, task in zip("abc", (step, step, turn), strict=True)
    )
    graph.connect(graph.add(lambda ctx: ctx.emit("")), a)
    graph.connect(a, b, name="on")
    graph.connect(b, c, name="on")
    for stage in a, b, c:
        graph.connect(c, stage, feedback=True, name=stage.name)
    paths = rt.submit(graph).result(60)
    assert sorted(paths) == ["".join(path) for path in itertools.product("abc", repeat=4)]


def test_a_join_takes_one_edge_first_while_the_other_waits(rt):
    class Join(Task):
        def __init__(self):
            self.names = {}

        def run(self, ctx):
            self.names.update(ctx.receive("names"))
            if all(sender.ended for sender in ctx.upstream if sender.edge == "names"):
                for key in ctx.receive("orders"):
                    ctx.report(self.names[key])

    graph = Graph()
    join = graph.add(Join(), 3)
    names = graph.add(lambda ctx: [ctx.emit((n, f"n{n}"), key=n) for n in range(10)], name="n")
    orders = graph.add(lambda ctx: [ctx.emit(n % 10, key=n % 10) for n in range(500)], name="o")
    graph.connect(orders, join, route="key", name="orders", capacity=500)
    graph.connect(names, join, route="key", name="names")
    assert sorted(rt.submit(graph).result(60)) == sorted(f"n{n % 10}" for n in range(500))


def test_what_an_all_round_leaves_is_there_for_the_next(rt, pair):
    def one(ctx):
        for value in ctx.receive(limit=1):
            ctx.report(value)

    def three(ctx):
        for n in range(3):
            ctx.emit((ctx.index, n))

    got = rt.submit(pair(three, one, 2, receiving=Schedule(on_data="all"))).result(60)
    assert got == [(sender, n) for sender in (0, 1) for n in range(3)]


def test_stop_after_gives_what_there_is_and_marks_it_partial(rt):
    whole = rt.map_reduce(lambda n: [("sum", n)], add, range(10), stop_after=600)
    assert (whole, whole.partial) == ({"sum": 45}, False)
    endless = rt.map_reduce(lambda n: [("sum", n)], add, dataset("stream", "t"), stop_after=0.05)
    assert (endless, endless.partial) == ({}, True)

    def spin(ctx):
        for n in ctx.receive():
            ctx.emit(n + 1)
        if ctx.inputs_ended:
            ctx.report("best so far")

    graph = Graph()
    loop = graph.add(spin)
    graph.connect(graph.add(lambda ctx: ctx.emit(0)), loop)
    graph.connect(loop, loop, feedback=True)
    job = rt.submit(graph, stop_after=0.1)
    assert (job.result(60), job.partial) == (["best so far"], True)
