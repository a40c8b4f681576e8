import pytest

from granules import Graph, Schedule, TaskError


def tell(ctx):
    for value in ctx.receive():
        ctx.report((ctx.index, value))


def test_spread_delivers_each_message_to_one_instance_and_uses_all(rt, pair):
    found = rt.submit(pair(lambda ctx: [ctx.emit(n) for n in range(300)], tell, 1, 3)).result()
    assert sorted(value for _, value in found) == list(range(300))
    assert {index for index, _ in found} == {0, 1, 2}


def test_spread_passes_over_an_instance_that_is_behind(rt, pair, marks):
    def source(ctx):
        for n in range(200):
            ctx.emit(n)
        marks.set("sent")

    def target(ctx):
        if ctx.index == 0:
            marks.wait("sent")
        tell(ctx)

    found = rt.submit(pair(source, target, 1, 2, capacity=200)).result()
    assert len(found) == 200
    assert sum(index == 0 for index, _ in found) <= 10


@pytest.mark.parametrize(
    ("route", "expected"),
    [
        ("broadcast", [(to, sender) for to in range(3) for sender in range(3)]),
        ("same", [(0, 0), (1, 1), (2, 2)]),
        (lambda key, size: (key + 1) % size, [(0, 2), (1, 0), (2, 1)]),
    ],
    ids=["broadcast", "same", "function"],
)
def test_a_route_picks_the_receivers(rt, pair, route, expected):
    graph = pair(lambda ctx: ctx.emit(ctx.index, key=ctx.index), tell, 3, 3, route=route)
    assert sorted(rt.submit(graph).result()) == expected


@pytest.mark.parametrize(
    ("route", "options", "message"),
    [
        ("spread", {"key": 1}, "would ignore the key"),
        ("key", {}, "pass key="),
        (lambda key, size: size, {}, "no index"),
        ("spread", {"to": "nowhere"}, "unknown edge 'nowhere'"),
    ],
)
def test_an_emit_that_does_not_fit_its_edge_fails(rt, pair, route, options, message):
    with pytest.raises(TaskError, match=message):
        rt.submit(pair(lambda ctx: ctx.emit(0, **options), tell, route=route)).result()


def test_edges_are_picked_by_name_at_both_ends(rt):
    def source(ctx):
        ctx.emit("both")
        ctx.emit("one", to="left")

    def target(ctx):
        for edge in ("left", "right"):
            for value in ctx.receive(edge):
                ctx.report((edge, value))

    graph = Graph()
    a, b = graph.add(source), graph.add(target)
    edges = [graph.connect(a, b, name=name) for name in ("left", "right", "removed")]
    graph.disconnect(edges[2])
    assert graph.edges == edges[:2]
    found = sorted(rt.submit(graph).result())
    assert found == [("left", "both"), ("left", "one"), ("right", "both")]


def test_messages_carry_their_envelope(rt, pair):
    def source(ctx):
        ctx.emit("a", key=("k", 1))
        ctx.emit("b", key=2, final=True)

    graph = pair(source, lambda c: [c.report(m) for m in c.messages()], route="key", name="e")
    assert rt.submit(graph).result() == [
        ("a", "e", ("k", 1), 0, 0, False),
        ("b", "e", 2, 0, 1, True),
    ]


def test_a_second_message_with_the_same_id_is_dropped(rt, pair):
    job = rt.submit(pair(lambda ctx: [ctx.emit(n, id=n) for n in range(50)], tell, 3, 2))
    assert sorted(value for _, value in job.result()) == list(range(50))
    assert job.stats().edges[0].duplicates == 100


def test_upstream_tells_partial_results_from_final_ones(rt, pair):
    def source(ctx):
        if ctx.index:
            ctx.emit(0, final=ctx.index == 2)

    def target(ctx):
        ctx.receive()
        if ctx.inputs_ended:
            ctx.report([(u.sender, u.partial, u.final, u.ended) for u in ctx.upstream])

    (found,) = rt.submit(pair(source, target, 3, receiving=Schedule(on_data=True))).result()
    assert found == [(0, False, False, True), (1, True, False, True), (2, False, True, True)]
