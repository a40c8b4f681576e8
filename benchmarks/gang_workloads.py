"""Large collectives, calls from the host, and what a step takes as a gang grows."""

from benchmarks.harness import Contender, Workload, mpi


def workloads(quick):
    def ours(function):
        return Contender("Granules", "gangs", function)

    def collectives(name, title, cases, worst=None):
        options = {"cases": cases, "batch": 0.001 if quick else 0.01}
        peers = mpi("collectives", 0.5, worst=worst)
        return Workload(name, title, options, [ours("collectives"), *peers])

    def from_host(name, title, function, n, most):
        pool = Contender("Pool.map of two", "stdlib", "pool_map", most=most)
        return Workload(name, title, {"n": n // 4 if quick else n}, [ours(function), pool])

    kinds = "allreduce", "broadcast", "allgather", "alltoall"
    sizes = "scalar", "1KB", "64KB", "1MB", "32MB"
    every = [*(f"{kind} {size}" for kind in kinds for size in sizes), "halo 8KB"]
    return [
        collectives("allreduce-large", "All-reduce of 32 MB", ["allreduce 32MB"]),
        collectives("halo", "Halo exchange of two 8 KB rows", ["halo 8KB"]),
        collectives("collectives", f"{len(every)} collectives, geometric mean", every, worst=1),
        from_host("gang-call", "gang.call of nothing", "gang_call", 2000, 0.4),
        from_host("bsp-call", "rt.bsp of nothing", "bsp_call", 500, 1.5),
        Workload(
            "allreduce-memory",
            "Peak memory of all processes in an all-reduce of 16 MB on eight nodes",
            {"ranks": 8},
            [ours("allreduce_memory"), *mpi("allreduce_memory", 1.25)],
            unit="B",
            repeats=1,
        ),
        Workload(
            "scaling",
            "The calls that one member makes in a step, and the bytes that it copies or folds",
            {"sizes": [2, 4, 8] if quick else [2, 4, 8, 16, 32, 64]},
            [Contender("Granules", "counts", "scaling")],
            unit="count",
            repeats=1,
        ),
    ]
