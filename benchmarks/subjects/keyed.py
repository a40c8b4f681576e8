"""Records from two sources to two sinks, by 1,000 keys."""

import zlib
from time import perf_counter

from benchmarks.common import warm
from benchmarks.common.records import shaped, summing
from benchmarks.contenders import main, timed
from benchmarks.harness.workload import EXTRA, Contender, Row, Workload

COUNTS = {"tuple": 400_000, "dict": 200_000, "array": 60_000}
STRIDE = 4000  # of the records of both sources, so that a list for one sink has about 1,000


def workloads(size):
    def options(shape, many=False):
        return {"shape": shape, "n": size.of(COUNTS[shape]), "many": many}

    contenders = [
        Contender("Granules", __name__, "granules"),
        Contender("mpi4py", __name__, "mpi4py", under_mpi=True),
        Contender("Bytewax", __name__, "bytewax", {"processes": 1}),
        Contender("Bytewax, 2 processes", __name__, "bytewax", {"processes": 2}),
    ]
    rows = [Row(shape, options(shape), {"Bytewax": 0.5}) for shape in ("tuple", "dict")]
    rows.append(Row("16-float array", options("array")))
    rows += [
        Row(f"{shape}, emit_many", options(shape, True), {"mpi4py": 1.25}, ("mpi4py",), EXTRA)
        for shape in ("tuple", "dict")
    ]
    title = "Keyed records along an edge, for each record"
    yield Workload("keyed", title, {"seed": size.seed}, contenders, rows=rows)


def graph(shape, n, seed, many):
    from granules import Graph

    keys, make, number, key = shaped(shape, seed)

    def singly(ctx):
        emit = ctx.emit
        for i in range(ctx.index, n, ctx.size):
            emit(make(i), key=keys[i % 1000])

    def in_lists(ctx):
        for low in range(0, n, STRIDE):
            mine = range(low + ctx.index, min(low + STRIDE, n), ctx.size)
            ctx.emit_many([make(i) for i in mine], key=key)

    made = Graph()
    sources = made.add(in_lists if many else singly, instances=2)
    made.connect(sources, made.add(summing(number), instances=2), route="key")
    return made


def granules(shape, n, seed, many):
    rt, job = warm.runtime(), graph(shape, n, seed, many)
    seconds, totals = timed(lambda: rt.submit(job).result())
    return seconds / n, sum(totals)


def mpi4py(shape, n, seed, many):
    """Batched by hand in every row: it pickles lists, and knows each key's rank beforehand."""
    from mpi4py.MPI import COMM_WORLD as world

    keys, make, number, _ = shaped(shape, seed)
    rank_of = {key: zlib.adler32(key.encode()) // 2 % 2 for key in keys}
    me, other, total = world.rank, 1 - world.rank, 0
    world.Barrier()
    start = perf_counter()
    for low in range(0, n, STRIDE):
        lists = [], []
        for i in range(low + me, min(low + STRIDE, n), 2):
            lists[rank_of[keys[i % 1000]]].append(make(i))
        received = world.sendrecv(lists[other], other, source=other)
        total += sum(map(number, lists[me])) + sum(map(number, received))
    total = world.allreduce(total)
    return None if me else ((perf_counter() - start) / n, total)


def bytewax(shape, n, seed, many, processes):
    from benchmarks.common import dataflow

    keys, make, number, _ = shaped(shape, seed)

    def records(index, size):
        return ((keys[i % 1000], make(i)) for i in range(index, n, size))

    def add(state, values):
        state[1] += sum(map(number, values))
        return ()

    seconds, _, total = dataflow.run(processes, records, dataflow.folding(add, final=True))
    return seconds / n, total


if __name__ == "__main__":
    main(globals())
