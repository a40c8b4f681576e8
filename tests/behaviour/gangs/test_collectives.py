import time
from itertools import pairwise

import numpy as np
import pytest

from granules import Cancelled, GraphError, Schedule, TaskError

LENGTHS = 3, 12_000, 24_000, 70_000  # of doubles: several to a slot, two, one, and more than a slot


@pytest.mark.parametrize("size", [2, 3])
def test_out_may_be_the_input(rt, size):
    def member(ctx):
        me = ctx.index
        for length in LENGTHS:
            whole = np.arange(size * size * length, dtype=float).reshape(size, size, length)
            x = whole[me].copy()
            assert ctx.alltoall(x, out=x) is x
            assert (x == whole[:, me]).all()
            x = whole[me].copy()
            assert (ctx.alltoall(x[::-1], out=x) == whole[:, size - 1 - me]).all()
            for order in "CF":
                for row in me, (me + 1) % size:
                    x = np.zeros((size, length), order=order)
                    x[row] = whole[0, me]
                    assert (ctx.allgather(x[row], out=x) == whole[0]).all()
            x = whole[me].copy()
            assert ctx.allreduce(x, out=x) is x
            assert (x == whole.sum(0)).all()
            x = whole[me].ravel().copy()
            assert (ctx.allreduce(x[:-1], out=x[1:]) == whole.sum(0).ravel()[:-1]).all()
            x = whole[me].copy()
            assert ctx.broadcast(x, root=1, out=x) is x
            assert (x == whole[1]).all()

    rt.bsp(member, size=size)


def test_results_are_each_members_own_and_outlast_later_collectives(rt):
    def member(ctx):
        kept = []
        for length in 5, 270_000:
            for step in range(2):
                given = np.full(length, step)
                kept += [(ctx.allreduce(given), 3 * step), (ctx.allgather(given)[1], step)]
                kept.append((ctx.exchange({ctx.index: given})[ctx.index], step))
                kept.append((ctx.allreduce(given, "max")[::2], step))
                given[:] = -1
        for array, _ in kept:
            array += ctx.index
        ctx.sync()
        return all((array == value + ctx.index).all() for array, value in kept)

    assert rt.bsp(member, size=3) == [True] * 3


@pytest.mark.parametrize("size", [1, 3])
def test_the_mean_of_narrow_numbers_does_not_overflow(rt, size):
    def member(ctx):
        for length in 2, 70_000:
            for dtype, value in ("u1", 200), ("i8", 2**62), ("f2", 60_000):
                given = np.full(length, value, dtype)
                assert (ctx.allreduce(given, "mean") == value).all()
                assert (ctx.scan(given, "mean") == value).all()
                assert ctx.allreduce({"a": given[0]}, "mean") == {"a": value}

    rt.bsp(member, size=size)


@pytest.mark.parametrize("size", [2, 5])
def test_sums_and_products_of_narrow_integers_do_not_wrap_around(rt, size):
    def member(ctx):
        for length in 2, 70_000:
            for dtype, value in ("u1", 200), ("i1", -100), ("i4", 2**30), ("u4", 2**31):
                given = np.full(length, value, dtype)
                assert (ctx.allreduce(given) == size * value).all()
                assert (ctx.reduce_scatter(given) == size * value).all()
                assert (ctx.scan(given) == (ctx.index + 1) * value).all()
                assert ctx.allreduce({"a": given[0]}) == {"a": size * value}
            assert (ctx.allreduce(np.full(length, 100, "i1"), "prod") == 100**size).all()
            small = np.ones(length, "u1")
            assert ctx.allreduce(small, out=small) is small and (small == size).all()
            assert (ctx.allreduce(np.full(length, 200, "u1"), np.add) == size * 200 % 256).all()

    rt.bsp(member, size=size)


def test_dicts_are_reduced_key_by_key_though_members_have_other_keys(rt):
    def member(ctx):
        large = np.full(20_000, ctx.index + 1)
        value = {"all": large, ctx.index: large, "pair": (1, [large, 2.0])}
        return ctx.allreduce(dict(reversed(value.items())) if ctx.index else value)

    for total in rt.bsp(member, size=3):
        sums = {"all": 6, 0: 1, 1: 2, 2: 3}
        expected = {key: np.full(20_000, one) for key, one in sums.items()}
        np.testing.assert_equal(total, expected | {"pair": (3, [expected["all"], 6.0])})


@pytest.mark.parametrize("size", [2, 5])
def test_arrays_of_other_shapes_fail_every_member_and_the_gang_goes_on(rt, size):
    def member(ctx):
        for usual, odd in (3, 4), (3, 40_000), (40_000, 40_001), ((2, 3), (3, 2)):
            with pytest.raises(GraphError, match="cannot combine arrays of shapes"):
                ctx.allreduce(np.ones(odd if ctx.index == 1 else usual))
        return ctx.allreduce(1)

    assert rt.bsp(member, size=size) == [size] * size


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda ctx: ctx.allreduce(np.ones(3), out=np.ones(4)), "room for the shape"),
        (lambda ctx: ctx.allreduce(np.ones(3), out=np.ones(3, int)), "cannot take the result"),
        (lambda ctx: ctx.allgather(1, out=[0, 0]), "takes an array"),
        (lambda ctx: ctx.alltoall([1, 2], out=np.ones(3)), "first axis of 2"),
        (lambda ctx: ctx.reduce_scatter(1.0), "axis to split"),
        (lambda ctx: ctx.exchange([1]), "dict of values"),
        (lambda ctx: ctx.exchange({2: 0}), "no member"),
        (lambda ctx: ctx.shared(3, object), "fixed size"),
        (lambda ctx: ctx.exchange({1: 0} if ctx.index == 0 else {}), "0 called exchange"),
        (lambda ctx: ctx.reduce(1, root=ctx.index), "root=0.* but .*root=1"),
        (lambda ctx: ctx.shared(ctx.index + 1), r"shared\(\(1,\).* but .*shared\(\(2,\)"),
    ],
)
def test_misuse_is_named(rt, program, message):
    with pytest.raises(TaskError, match=message):
        rt.bsp(program, size=2, timeout=60)


def test_letters_that_overflow_a_slot_keep_their_order(rt):
    lengths = [1, 9000, 2, 9000, 3, 40_000, 4, *[50] * 400]

    def member(ctx):
        for step in range(3):
            for number, length in enumerate(lengths[step:]):
                for to in range(ctx.size):
                    ctx.send(to, np.full(length, number))
            got = [(sender, len(x), x[-1]) for sender, x in ctx.sync(senders=True)]
            assert got == [(s, n, k) for s in range(3) for k, n in enumerate(lengths[step:])]
            assert ctx.sync() == []

    rt.bsp(member, size=3)


def test_an_exchange_waits_only_for_the_members_it_names(rt, marks):
    def member(ctx):
        if ctx.index == 0:
            return marks.wait("swapped")
        other = 3 - ctx.index
        for step, length in enumerate([1, 10, 5000, 1, 20_000, 100_000, 7] * 3):
            (got,) = ctx.exchange({other: np.full(length, step + ctx.index)}).values()
            assert got.tolist() == [step + other] * length
        return marks.set("swapped")

    rt.bsp(member, size=3, placement=[0, 0, 1])


def test_members_that_sleep_are_woken_by_whichever_comes_last(rt):
    def member(ctx):
        for step in range(12):
            time.sleep(0.003 * (step % 4 == ctx.index))
            assert ctx.allreduce(step) == 4 * step
            time.sleep(0.003 * (step % 4 == ctx.index))
            peer = ctx.index ^ (1 + step % 3)
            assert ctx.exchange({peer: ctx.index}) == {peer: peer}

    rt.bsp(member, size=4, timeout=60)


def test_a_shared_array_is_one_zeroed_memory_for_the_machine(rt):
    def member(ctx):
        first, second = ctx.shared((ctx.size, 2), "i4"), ctx.shared(3)
        assert ctx.shared((0, 2)).shape == (0, 2)
        first[ctx.index] += ctx.index + 1
        ctx.sync()
        return first[:, 0].tolist(), str(first.dtype), second.tolist()

    assert rt.bsp(member, size=3) == [([1, 2, 3], "int32", [0, 0, 0])] * 3


@pytest.mark.parametrize("waits", [False, True], ids=["spinning", "sleeping"])
def test_other_jobs_run_beside_members_in_collectives_and_a_cancel_frees_those(rt, marks, waits):
    def member(ctx):
        try:
            ctx.sync()
            marks.set("met")
            if waits and ctx.index == 0:
                marks.wait("cancelled")
            while True:
                ctx.allreduce(np.ones(4))
        finally:
            marks.set("left")

    job = rt.start_bsp(member, size=2, placement=[0, 1])
    marks.wait("met", 2)
    ticks = Schedule(every=0.002, count=5)
    timer = rt.submit(lambda ctx: ctx.report(ctx.round), schedule=ticks, placement=1)
    assert timer.result(60) == [0, 1, 2, 3, 4]
    assert rt.bsp(lambda ctx: ctx.allreduce(1), size=2, timeout=60) == [2, 2]
    job.cancel()
    marks.wait("left")
    marks.set("cancelled")
    marks.wait("left", 2)
    with pytest.raises(Cancelled):
        job.result(60)


def test_arrays_of_other_shapes_are_never_taken_for_alike(rt):
    shapes = [(65, 1), (1, 6), (6, 1), (6,), (2, 3), (3, 2)]

    def member(ctx):
        for pair in pairwise(shapes):
            found = ctx.allgather(np.full(pair[ctx.index], ctx.index))
            assert [(one.shape, one.max()) for one in found] == [(pair[0], 0), (pair[1], 1)]
        out = np.zeros(3, "f8" if ctx.index else "f4")
        return ctx.broadcast(np.arange(3, dtype="f4"), out=out).tolist()

    assert rt.bsp(member, size=2) == [[0, 1, 2]] * 2


def test_a_result_that_out_cannot_hold_is_refused(rt):
    def member(ctx, each):
        return int(ctx.allreduce(np.array([each]), out=np.zeros(1, "i1"))[0])

    assert rt.bsp(member, 20, size=2) == [40, 40]
    with pytest.raises(TaskError, match="does not fit in int8"):
        rt.bsp(member, 200, size=2)


@pytest.mark.parametrize("op", [sum, np.max])
def test_a_function_that_reduces_a_whole_array_is_no_operation(rt, op):
    with pytest.raises(TaskError, match=f"pass '{op.__name__}'"):
        rt.bsp(lambda ctx: ctx.allreduce(ctx.index, op), size=2)


def test_a_standstill_names_the_partner_and_the_group_that_are_waited_for(rt):
    with pytest.raises(TaskError, match=r"member 0 called exchange.*waits for member 1 to name it"):
        rt.bsp(lambda ctx: ctx.exchange({(ctx.index + 1) % 3: 1}), size=3)

    def crossed(ctx):
        group = ctx.split(0)
        (group if ctx.index else ctx).sync()

    with pytest.raises(TaskError, match=r"member 1 called sync\(\) on the group \[0, 1\]"):
        rt.bsp(crossed, size=2)
