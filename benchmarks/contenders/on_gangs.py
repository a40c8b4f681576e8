"""Granules' collectives, with `out=` wherever MPI is given a buffer, and calls from the host."""

from functools import partial

from benchmarks.contenders import each, main
from benchmarks.contenders.on_granules import runtime


def _step(ctx, kind, value, out):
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


def collectives(cases, batch):
    def program(ctx):
        from benchmarks.contenders.collectives import time_cases

        slowest = partial(ctx.allreduce, op="max")
        return time_cases(cases, batch, ctx.index, partial(_step, ctx), slowest)

    with runtime() as rt:
        return rt.bsp(program, size=2)[0]


class Idle:
    def nothing(self, ctx):
        return 1


def gang_call(n):
    with runtime() as rt, rt.gang(Idle(), size=2) as gang:
        return each(lambda: gang.call("nothing"), n)


def bsp_call(n):
    def nothing(ctx):
        return 1

    with runtime() as rt:
        return each(lambda: rt.bsp(nothing, size=2), n)


def allreduce_memory(ranks):
    from benchmarks.contenders.usage import peak_memory

    def program(ctx):
        from benchmarks.contenders.collectives import operands

        value, out = operands("allreduce", "16MB", ctx.index)
        for _ in range(3):
            ctx.allreduce(value, out=out)
        return float(out.sum())

    with runtime(nodes=ranks) as rt:
        total = rt.bsp(program, size=ranks)[0]
        return peak_memory(), total


if __name__ == "__main__":
    main(globals())
