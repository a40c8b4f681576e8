"""Drawn programs of collectives, at drawn placements, beside plain numpy."""

from functools import reduce

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from granules import Runtime

UFUNCS = {
    "sum": np.add, "mean": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum,
    "any": np.logical_or, "all": np.logical_and,
}  # fmt: skip
SHAPES = [(), (0,), (2, 0), (1,), (3,), (5, 4), (2, 3, 2), (1, 9000), (3, 4001), (171, 211)]
DTYPES = ["f8", "f4", "?", "i1", "u1", "i8", "c16", ">i4"]
REDUCTIONS = ["allreduce", "allreduce", "reduce", "reduce_scatter", "scan", "exclusive"]
MOVES = ["broadcast", "gather", "allgather", "scatter", "alltoall", "sync", "exchange"]

steps = st.fixed_dictionaries(
    {
        "name": st.sampled_from(REDUCTIONS + MOVES),
        "op": st.sampled_from(list(UFUNCS)),
        "shape": st.sampled_from(SHAPES),
        "dtypes": st.lists(st.sampled_from(DTYPES), min_size=1, max_size=2),
        "layouts": st.lists(st.sampled_from(["C", "F", "strided"]), min_size=1, max_size=2),
        "out": st.booleans(),
        "seed": st.integers(0, 99),
    }
)


def value(step, index, to=0):
    rng, shape = np.random.default_rng([step["seed"], index, to]), step["shape"]
    dtype, layout = (step[key][index % len(step[key])] for key in ("dtypes", "layouts"))
    if dtype[0] in "fc":
        numbers = rng.uniform(0.5, 2, shape) * (1 + 0.3j if dtype == "c16" else 1)
    else:
        numbers = rng.integers(0, 2 if dtype == "?" else 128, shape)
    array = np.array(numbers, dtype, order="F" if layout == "F" else "C")
    return np.repeat(array, 2, -1)[..., ::2] if layout == "strided" and shape else array


def folded(op, values):
    """In pairs, then pairs of pairs, and what is left over from the left."""
    size = 1 << len(values).bit_length() - 1
    if size == 1:
        return values[0]
    if size == len(values):
        return UFUNCS[op](folded(op, values[: size // 2]), folded(op, values[size // 2 :]))
    blocks = []
    while values:
        size = 1 << len(values).bit_length() - 1
        blocks.append(folded(op, values[:size]))
        values = values[size:]
    return reduce(UFUNCS[op], blocks)


def reduction(op, values, from_left=False):
    if op == "mean":
        values = [x if x.dtype.kind in "fc" else x.astype(float) for x in values]
    widened = {"sum": "biu", "prod": "iu"}.get(op, "")
    values = [x.astype("i8") if x.dtype.kind in widened else x for x in values]
    if len(values) == 1 and op in ("any", "all"):
        return values[0].astype(bool)
    total = reduce(UFUNCS[op], values) if from_left else folded(op, values)
    return total / len(values) if op == "mean" else total


def expected(step, me, size):
    name, op, root = step["name"], step["op"], step["seed"] % size
    values = [value(step, index) for index in range(size)]
    if name in ("reduce", "gather") and me != root:
        return None
    match name:
        case "allreduce" | "reduce":
            return reduction(op, values)
        case "reduce_scatter":
            return np.array_split(reduction(op, [np.atleast_1d(x) for x in values]), size)[me]
        case "scan" | "exclusive":
            count = me + (name == "scan")
            return reduction(op, values[:count], from_left=True) if count else None
        case "broadcast":
            return values[root]
        case "gather" | "allgather":
            return values
        case "scatter":
            return value(step, root, me)
        case "exchange":
            return [value(step, peer, me) for peer in neighbours(me, size)]
    return [value(step, index, me) for index in range(size)]


def neighbours(me, size):
    return sorted({(me - 1) % size, (me + 1) % size})


def perform(ctx, step, like):
    name, op, root, me = step["name"], step["op"], step["seed"] % ctx.size, ctx.index
    mine, each = value(step, me), [value(step, me, to) for to in range(ctx.size)]
    out = None
    if step["out"] and (len(step["dtypes"]) == 1 or not isinstance(like, list)):
        out = np.zeros_like(like, None if isinstance(like, np.ndarray | np.generic) else mine.dtype)
    match name:
        case "allreduce":
            return ctx.allreduce(mine, op, out=out)
        case "reduce":
            return ctx.reduce(mine, op, root)
        case "reduce_scatter":
            return ctx.reduce_scatter(np.atleast_1d(mine), op)
        case "scan" | "exclusive":
            return ctx.scan(mine, op, exclusive=name == "exclusive")
        case "broadcast":
            return ctx.broadcast(mine, root, out=out)
        case "gather":
            return ctx.gather(mine, root)
        case "allgather":
            return list(ctx.allgather(mine, out=out))
        case "scatter":
            return ctx.scatter(each, root)
        case "alltoall":
            return list(ctx.alltoall(each, out=out))
        case "exchange":
            return list(ctx.exchange({to: each[to] for to in neighbours(me, ctx.size)}).values())
    for to, letter in enumerate(each):
        ctx.send(to, letter)
    return ctx.sync()


def bits(found):
    if found is None or isinstance(found, list):
        return found and [bits(one) for one in found]
    array = np.asarray(found)
    array = array.astype(array.dtype.newbyteorder("="))
    return array.dtype.str, array.shape, array.tobytes()


def member(ctx, program):
    with np.errstate(all="ignore"):
        for step in program:
            like = expected(step, ctx.index, ctx.size)
            same = bits(perform(ctx, step, like)) == bits(like)
            assert same, step


@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_any_program_gives_the_models_bits_at_any_placement(transport):
    placements = st.sampled_from([2, 3, 4, 5, 7, 8, 1]).flatmap(
        lambda size: st.lists(st.integers(0, 2), min_size=size, max_size=size)
    )

    @settings(max_examples=25)
    @given(placements, st.lists(steps, min_size=4, max_size=10))
    def check(placement, program):
        rt.bsp(member, program, size=len(placement), placement=placement, timeout=60)

    with Runtime(nodes=3, transport=transport) as rt:
        check()
