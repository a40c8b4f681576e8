"""Single numbers, which a board carries as words."""

import numpy as np
import pytest

NUMBERS = [0.5, -0.0, 0, -1, 2**61 - 1, -(2**61), 2**63, True, np.float64(1.5), np.float32(2), None]


@pytest.mark.parametrize("size", [2, 3, 5])
def test_each_kind_of_number_arrives_as_it_was_beside_any_other(rt, size):
    def member(ctx):
        found = []
        for shift in range(len(NUMBERS)):
            mine = NUMBERS[(ctx.index + shift) % len(NUMBERS)]
            found += [ctx.allgather(mine), ctx.alltoall([mine] * size), ctx.broadcast(mine, 1)]
        return repr(found)

    expected = []
    for shift in range(len(NUMBERS)):
        each = [NUMBERS[(index + shift) % len(NUMBERS)] for index in range(size)]
        expected += [each, each, each[1]]
    assert rt.bsp(member, size=size) == [repr(expected)] * size


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_a_lone_float_is_reduced_as_one_inside_a_tuple_is(rt, size):
    def member(ctx):
        lone, inside = [], []
        odd = ctx.index % 2
        for kind in (float, np.float64, [float, np.float64][odd], [float, int][odd]):
            for op in ("sum", "mean", "prod", "min", "max", "any"):
                value = kind([1e16, 3.1, -1e16, 0.7, 1.3][ctx.index])
                lone.append(ctx.allreduce(value, op))
                inside.append(ctx.allreduce((value,), op)[0])
        return repr(lone), repr(inside)

    found = rt.bsp(member, size=size)
    assert len({text for pair in found for text in pair}) == 1
