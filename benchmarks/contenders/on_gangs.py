"""A call to a resident gang, and the memory that a large all-reduce takes."""

from benchmarks.contenders import each, main
from benchmarks.contenders.on_granules import runtime


class Idle:
    def nothing(self, ctx):
        return 1


def gang_call(n):
    with runtime() as rt, rt.gang(Idle(), size=2) as gang:
        return each(lambda: gang.call("nothing"), n)


def allreduce_memory(ranks, length):
    from benchmarks.common.usage import peak_memory

    def program(ctx):
        import numpy as np

        value, out = np.arange(length) + float(ctx.index), np.zeros(length)
        for _ in range(3):
            ctx.allreduce(value, out=out)
        return float(out.sum())

    with runtime(nodes=ranks) as rt:
        total = rt.bsp(program, size=ranks)[0]
        return peak_memory(), total


if __name__ == "__main__":
    main(globals())
