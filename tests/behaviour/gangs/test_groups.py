import os

import numpy as np
import pytest

from granules import TaskError


def test_a_group_is_ordered_by_key_and_may_be_split_again(rt):
    def member(ctx):
        group = ctx.split(None if ctx.index == 2 else ctx.index % 2, key=-ctx.index)
        if group is None:
            return None
        pair = group.split(group.index // 2)
        return group.index, group.allgather(ctx.index), pair.allreduce(np.array([ctx.index]))[0]

    odd, even = [5, 3, 1], [6, 4, 0]
    assert rt.bsp(member, size=7) == [
        (2, even, 0), (2, odd, 1), None, (1, odd, 8), (1, even, 10), (0, odd, 8), (0, even, 10),
    ]  # fmt: skip


def test_a_groups_letters_are_its_own(rt):
    def member(ctx):
        twin = ctx.split(0)
        for length in 1, 40_000:
            ctx.send(1 - ctx.index, ["gang"] * length)
            twin.send(1 - ctx.index, ["twin"] * length)
        return [x[0] for x in twin.sync()], twin.sync(), [x[0] for x in ctx.sync()]

    assert rt.bsp(member, size=2) == [(["twin"] * 2, [], ["gang"] * 2)] * 2


def test_groups_meet_without_each_other(rt, marks):
    def member(ctx):
        group = ctx.split(ctx.index % 2)
        if ctx.index % 2:
            marks.wait("done", 2)
        totals = [group.allreduce(ctx.index) for _ in range(3 + ctx.index % 2)]
        marks.set("done")
        return totals

    assert rt.bsp(member, size=4) == [[2] * 3, [4] * 4] * 2


def test_members_of_different_groups_that_wait_for_each_other_are_named(rt):
    def member(ctx):
        groups = ctx.split(0), ctx.split(0)
        groups[ctx.index].sync()

    with pytest.raises(TaskError, match=r"member 0 called sync.* but member 1 called sync"):
        rt.bsp(member, size=2, timeout=60)


def test_a_group_works_though_its_first_member_has_dropped_it(rt):
    def member(ctx):
        group = ctx.split(0)
        if ctx.index == 0:
            del group
        ctx.split(None)
        ctx.split(0)
        ctx.sync()
        return ctx.index and group.exchange({3 - ctx.index: ctx.index})

    assert rt.bsp(member, size=3, placement=[0, 1, 1], timeout=60) == [0, {2: 2}, {1: 1}]


@pytest.mark.posix("/dev/fd")
def test_groups_and_arrays_made_in_a_loop_give_their_memory_back(rt):
    def member(ctx):
        held = []
        for step in range(60):
            group = ctx.split((ctx.index + step) % 4 // 2)
            assert group.allreduce(1) == 2
            group.shared(10)[:] = step
            held.append(len(os.listdir("/dev/fd")))
        return min(held[-10:]) - max(held[:10])

    assert max(rt.bsp(member, size=4)) < 10
