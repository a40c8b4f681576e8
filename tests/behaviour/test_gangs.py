import numpy as np
import pytest

from granules import Graph, Runtime, Schedule, TaskError


def every_collective(ctx, length):
    me, size = ctx.index, ctx.size

    def block(n):
        return np.full(length, n)

    def read(blocks):
        assert all(b.shape == (length,) and b.min() == b.max() for b in blocks)
        found = [int(b[0]) for b in blocks]
        for b in blocks:
            b += 1000  # shows if another member has the same memory
        return found

    for step in range(3):
        root = (step * 5) % size
        for to in {(me + 1) % size, 0}:
            ctx.send(to, block(me))
        assert read(ctx.sync()) == ([me - 1] if me else list(range(size)))
        assert ctx.sync() == []
        assert read([ctx.allreduce(block(me))]) == [sum(range(size))]
        assert read([ctx.broadcast(block(me), root=root)]) == [root]
        assert read(ctx.allgather(block(me))) == list(range(size))
        gathered = ctx.gather(block(me), root=root)
        assert read(gathered) == list(range(size)) if me == root else gathered is None
        parts = [block(n) for n in range(size)] if me == root else None
        assert read([ctx.scatter(parts, root=root)]) == [me]
        swapped = ctx.alltoall(block(me * size + to) for to in range(size))
        assert read(swapped) == [sender * size + me for sender in range(size)]
    return me


@pytest.mark.parametrize("size", [1, 2, 7])
def test_every_collective_gives_each_member_its_own_result(rt, size):
    for length in (2, 30_000):
        assert rt.bsp(every_collective, length, size=size) == list(range(size))


def test_collectives_work_on_more_than_eight_nodes(transport):
    with Runtime(nodes=10, transport=transport) as rt:
        for size, length in [(10, 2), (9, 5000), (23, 2)]:
            assert rt.bsp(every_collective, length, size=size) == list(range(size))
        with pytest.raises(TaskError, match="disagree"):
            rt.bsp(lambda ctx: ctx.index == 4 or ctx.sync(), size=10)


def test_a_gang_may_have_more_members_than_there_are_threads(transport):
    with Runtime(nodes=2, threads=1, transport=transport) as rt:
        assert rt.bsp(every_collective, 2, size=24) == list(range(24))


@pytest.mark.parametrize("local", [False, True])
def test_sync_returns_its_own_superstep_by_sender_and_then_by_order_of_sending(rt, local):
    def program(ctx):
        for step in range(100):
            for n in range(3):
                for to in range(ctx.size):
                    ctx.send(to, (step, n))
            expected = [(sender, (step, n)) for sender in range(ctx.size) for n in range(3)]
            assert ctx.sync(senders=True, local=local) == expected
        return step

    assert rt.bsp(program, size=5) == [99] * 5


@pytest.mark.parametrize("size", [3, 300_000])
def test_send_takes_the_value_as_it_is_then(rt, size):
    def program(ctx):
        array = np.zeros(size)
        ctx.send(0, array)
        array += 1
        return [got.max() for got in ctx.sync()]

    assert rt.bsp(program, size=2) == [[0, 0], []]


def test_allreduce_knows_each_operation_and_reduces_tuples_by_element(rt):
    def program(ctx):
        n = ctx.index
        named = [ctx.allreduce((n + 1, n), op) for op in ("sum", "prod", "min", "max")]
        truths = [ctx.allreduce(n > 0, op) for op in ("any", "all")]
        return named, truths, ctx.allreduce(str(n), op=lambda a, b: a + b)

    expected = [(10, 6), (24, 0), (1, 0), (4, 3)], [True, False], "0123"
    assert rt.bsp(program, size=4) == [expected] * 4


@pytest.mark.parametrize("size", [1, 2])
def test_the_type_of_a_reduction_does_not_depend_on_the_size_of_the_gang(rt, size):
    def program(ctx):
        return ctx.allreduce(5, "any"), ctx.allreduce(np.array([True])).dtype.kind

    assert rt.bsp(program, size=size) == [(True, "i")] * size


def test_a_float_sum_has_the_same_bits_wherever_the_members_are(rt):
    def program(ctx):
        return ctx.allreduce(ctx.rng.random() * 10.0 ** (3 * ctx.index % 7))

    found = [rt.bsp(program, size=7, seed=1, placement=where) for where in (0, [0, 1], [1, 0])]
    assert len({total for totals in found for total in totals}) == 1


def test_when_one_member_is_due_all_run_and_all_end_together(rt):
    def member(ctx):
        got = ctx.allreduce(len(ctx.receive()))
        ctx.report((ctx.index, ctx.round, got, ctx.inputs_ended))

    graph = Graph()
    source = graph.add(lambda ctx: ctx.emit(1), schedule=Schedule(every=0.01, count=5))
    graph.connect(source, graph.add(member, 4, gang=True), route=lambda key, size: 3)
    found = rt.submit(graph).result()
    first, *others = ([rest for i, *rest in found if i == index] for index in range(4))
    assert others == [first] * 3
    assert sum(got for _, got, _ in first) == 5
    assert [ended for *_, ended in first] == [False] * (len(first) - 1) + [True]


def test_data_that_arrives_as_a_gangs_tick_starts_still_brings_a_round(rt):
    def source(ctx):
        for n in ctx.receive() if ctx.round else [0]:
            ctx.emit(n + 1) if n < 200 else ctx.finish()

    def member(ctx):
        for n in ctx.receive() if ctx.trigger.data else []:
            ctx.report(n)
            ctx.emit(n)

    graph = Graph()
    a = graph.add(source, schedule=Schedule(on_data=True, at_start=True))
    b = graph.add(member, 4, gang=True, schedule=Schedule(on_data=True, every=0.00001))
    graph.connect(a, b)
    graph.connect(b, a, feedback=True)
    assert sorted(rt.submit(graph).result(60)) == list(range(1, 201))


def test_all_holds_only_when_it_holds_for_every_member(rt):
    graph = Graph()
    source = graph.add(lambda ctx: ctx.emit(ctx.round), 3, schedule=Schedule(count=20))
    gang = graph.add(
        lambda ctx: ctx.report(ctx.allgather(ctx.receive())),
        3,
        gang=True,
        schedule=Schedule(on_data="all"),
    )
    graph.connect(source, gang, route="same")
    expected = [[[]] * 3, *([[n]] * 3 for n in range(20))]
    assert sorted(rt.submit(graph).result()) == sorted(expected * 3)


def test_a_gang_ends_after_the_round_in_which_any_member_finishes(rt):
    def member(ctx):
        if (ctx.index, ctx.round) == (2, 3):
            ctx.finish()
        ctx.sync()
        ctx.report(ctx.round)

    found = rt.submit(member, instances=4, gang=True, schedule=Schedule()).result()
    assert sorted(found) == sorted([0, 1, 2, 3] * 4)


@pytest.mark.parametrize("size", [2, 5])
@pytest.mark.parametrize(
    ("odd", "named"),
    [(lambda ctx: None, "returned from program"), (lambda ctx: ctx.allreduce(1), "allreduce")],
    ids=["returns", "another collective"],
)
def test_members_that_disagree_fail_the_job_with_both_call_sites(rt, odd, named, size):
    def program(ctx):
        ctx.sync()
        return odd(ctx) if ctx.index == 1 else ctx.sync()

    with pytest.raises(TaskError, match="disagree") as caught:
        rt.bsp(program, size=size)
    assert named in str(caught.value)
    assert "called sync()" in str(caught.value)
    assert str(caught.value).count("test_gangs.py:") == 2
    assert rt.bsp(lambda ctx: ctx.allreduce(1), size=size) == [size] * size


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda ctx: ctx.send(2, 0), "no member"),
        (lambda ctx: ctx.alltoall([1]), "a value for each"),
        (lambda ctx: ctx.allreduce(1, op="median"), "unknown op"),
        (lambda ctx: ctx.allreduce(np.ones(ctx.index + 1)), "shapes"),
    ],
)
def test_a_collective_that_is_misused_says_how(rt, program, message):
    with pytest.raises(TaskError, match=message):
        rt.bsp(program, size=2)


def test_sync_outside_a_gang_is_refused(rt):
    with pytest.raises(TaskError, match="gang=True"):
        rt.submit(lambda ctx: ctx.sync()).result()


def test_reports_inside_bsp_stay_out_of_its_result(rt):
    def solve(ctx):
        ctx.report((1 - ctx.index, "progress"))
        return f"solution {ctx.index}"

    heard, expected = [], ["solution 0", "solution 1"]
    assert rt.bsp(solve, size=2) == rt.bsp(solve, size=2, on_report=heard.append) == expected
    job = rt.start_bsp(solve, size=2)
    assert sorted(job) == sorted(heard) == [(0, "progress"), (1, "progress")]
    assert job.returns() == expected


def test_a_bsp_that_times_out_is_cancelled(rt, marks):
    def endless(ctx):
        try:
            while True:
                ctx.sync()
        finally:
            marks.set("ended")

    with pytest.raises(TimeoutError):
        rt.bsp(endless, size=2, timeout=0.3, on_report=print)
    marks.wait("ended", 2)
