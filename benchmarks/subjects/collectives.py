"""Collectives of two members, beside MPI on buffers.

In an all-to-all, each member gets the row's size from each. Broadcasts take turns as the root, so
that the root cannot run ahead.
"""

import statistics
from dataclasses import replace
from time import perf_counter

import numpy as np

from benchmarks.common import warm
from benchmarks.contenders import main
from benchmarks.harness.workload import Contender, Row, Workload, mpi

KINDS = "allreduce", "broadcast", "allgather", "alltoall"
DOUBLES = {"1KB": 1 << 7, "64KB": 1 << 13, "1MB": 1 << 17, "32MB": 1 << 22}


def workloads(size):
    lengths = {"scalar": 1} | {label: size.of(n) for label, n in DOUBLES.items()}
    rows = [
        Row(f"{kind} {label}", {"kind": kind, "length": length})
        for kind in KINDS
        for label, length in lengths.items()
    ]
    rows.append(Row("halo 8KB rows", {"kind": "halo", "length": size.of(1024)}))
    options = {"batch": min(max(0.01 * size.scale, 0.001), 0.01)}
    default, single = mpi("mpi4py", module=__name__)
    peers = [default, replace(single, reference=True)]
    ours = Contender("Granules", __name__, "granules")
    yield Workload("collectives", "Collectives, for each step", options, [ours, *peers], rows=rows)

    def in_place(row):
        most = 0.5 if row.name in ("allreduce 32MB", "halo 8KB rows") else 1
        return replace(row, targets={"mpi4py": most}, group=None)

    yield Workload(
        "collectives-out",
        "Collectives with out=, and halos by exchange",
        options,
        [replace(ours, options={"in_place": True}), *peers],
        rows=list(map(in_place, rows)),
        mean_most=0.5,
    )


def _operands(kind, length, index):
    """What a member gives, and the array that takes the result."""
    value = np.arange(length, dtype=float) + index + 1
    if kind == "halo":
        grid = np.tile(value, (66, 1))
        grid[-2] += 2
        return grid, grid
    out = np.zeros((2, length) if kind in ("allgather", "alltoall") else length)
    return np.array([value, value + 2]) if kind == "alltoall" else value, out


def _paced(step, batch, slowest):
    """A step's time, as the median of five batches of `batch` seconds or more, and its sum.

    `step` is a function of the root. `slowest` is a maximum over the members.
    """

    def run(pairs):
        start = perf_counter()
        for _ in range(pairs):
            step(0)
            step(1)
        return slowest(perf_counter() - start)

    pairs = 1
    run(pairs)
    while run(pairs) < batch:
        pairs *= 2
    return statistics.median(run(pairs) for _ in range(5)) / (2 * pairs), float(np.sum(step(1)))


def _returning(ctx, kind, value, out):
    """The plain calls, which return new values. A scalar is a float, and halos go by `sync`."""
    other = 1 - ctx.index
    if value.shape[-1] == 1:
        value = value[..., 0].tolist()
    elif kind == "alltoall":
        value = list(value)

    def halo(_):
        ctx.send(other, value[1])
        ctx.send(other, value[-2])
        out[-1], out[0] = ctx.sync()
        return out

    return {
        "allreduce": lambda _: ctx.allreduce(value),
        "broadcast": lambda root: ctx.broadcast(value, root),
        "allgather": lambda _: ctx.allgather(value),
        "alltoall": lambda _: ctx.alltoall(value),
        "halo": halo,
    }[kind]


def _filling(ctx, kind, value, out):
    """With `out=` wherever MPI is given a buffer."""
    other = 1 - ctx.index

    def halo(_):
        out[-1] = ctx.exchange({other: value[1]})[other]
        out[0] = ctx.exchange({other: value[-2]})[other]
        return out

    def broadcast(root):
        mine = value if root == ctx.index else out
        return ctx.broadcast(mine, root, out=mine)

    return {
        "allreduce": lambda _: ctx.allreduce(value, out=out),
        "broadcast": broadcast,
        "allgather": lambda _: ctx.allgather(value, out=out),
        "alltoall": lambda _: ctx.alltoall(value, out=out),
        "halo": halo,
    }[kind]


def granules(kind, length, batch, in_place=False):
    def program(ctx):
        step = (_filling if in_place else _returning)(
            ctx, kind, *_operands(kind, length, ctx.index)
        )
        return _paced(step, batch, lambda seconds: ctx.allreduce(seconds, "max"))

    return warm.runtime().bsp(program, size=2)[0]


def mpi4py(kind, length, batch):
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    me, other = world.rank, 1 - world.rank
    value, out = _operands(kind, length, me)

    def halo(_):
        world.Sendrecv(value[1], other, 0, out[-1], other, 0)
        world.Sendrecv(value[-2], other, 1, out[0], other, 1)
        return out

    step = {
        "allreduce": lambda _: world.Allreduce(value, out) or out,
        "broadcast": lambda root: world.Bcast(value if root == me else out, root) or out,
        "allgather": lambda _: world.Allgather(value, out) or out,
        "alltoall": lambda _: world.Alltoall(value, out) or out,
        "halo": halo,
    }[kind]
    outcome = _paced(step, batch, lambda seconds: world.allreduce(seconds, MPI.MAX))
    return None if me else outcome


if __name__ == "__main__":
    main(globals())
