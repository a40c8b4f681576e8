"""Calls from the host, and what a step takes as a gang grows."""

from benchmarks.harness.workload import Contender, Row, Workload, mpi


def workloads(quick):
    def ours(function):
        return Contender("Granules", "gangs", function)

    sizes = [2, 4, 8] if quick else [2, 4, 8, 16, 32, 64]
    counts = [
        Row(f"{step}, {unit}, {n} members", {"step": step, "unit": unit, "size": n}, group=None)
        for unit in ("calls", "bytes")
        for step in ("empty superstep", "allreduce 16x8", "allreduce 1MB", "halo 8KB")
        for n in sizes
    ]
    return [
        Workload(
            "gang-call",
            "gang.call of nothing",
            {"n": 500 if quick else 2000},
            [ours("gang_call"), Contender("Pool.map of two", "stdlib", "pool_map", most=0.4)],
        ),
        Workload(
            "allreduce-memory",
            "Peak memory of all processes in an all-reduce of 16 MB on eight nodes",
            {"ranks": 8, "length": 1 << 21},
            [ours("allreduce_memory"), *mpi("allreduce_memory", 1.25)],
            unit="B",
            repeats=1,
        ),
        Workload(
            "scaling",
            "The calls that one member makes in a step, and the bytes that it copies or folds",
            {"nodes": max(sizes)},
            [Contender("Granules", "counts", "scaling")],
            unit="count",
            rows=counts,
            repeats=1,
        ),
    ]
