"""What benchmarks tend to hide. Spinning must never do worse than a barrier that sleeps."""

from benchmarks import inputs
from benchmarks.harness.workload import Contender, Workload


def workloads(quick):
    def sleeping(module, function, **options):
        return Contender("multiprocessing.Barrier", module, function, options, most=1)

    def scale(work, unit, usual, large):
        contenders = [
            Contender("Granules, ten times", "strain", "scale", {"size": large}),
            Contender("Granules, usual size", "strain", "scale", {"size": usual}, most=1.1),
        ]
        return [
            Workload(
                f"scale-{work}-{figure}",
                f"At ten times the size, {figure} for each {unit}",
                {"work": work, "figure": figure},
                contenders,
                unit="s" if figure == "time" else "B",
                repeats=1,
            )
            for figure in ("time", "memory")
        ]

    n = 2000 if quick else 10_000
    found = [
        Workload(
            "crowded",
            "Empty superstep, eight nodes",
            {"n": n, "size": 8},
            [
                Contender("Granules", "granules", "superstep", {"nodes": 8}),
                sleeping("stdlib", "superstep"),
            ],
        ),
        Workload(
            "gang-64",
            "Empty superstep, a gang of 64 on two nodes",
            {"n": n // 5, "size": 64},
            [Contender("Granules", "granules", "superstep"), sleeping("stdlib", "superstep")],
        ),
        Workload(
            "neighbour",
            "Empty superstep beside a busy process",
            {"n": 5 * n},
            [
                Contender("Granules", "strain", "superstep_beside_neighbour"),
                sleeping("strain", "barrier_beside_neighbour"),
            ],
        ),
        Workload(
            "timer-beside",
            "A 50 ms timer beside a long computation: p99 lateness",
            {"rounds": n // 50},
            [Contender("Granules", "strain", "timer_beside_computation")],
            most=0.05,
            repeats=1,
        ),
    ]
    if not quick:
        found += scale("tasks", "task", 10_000, 100_000)
        found += scale("text", "million words", lambda: inputs.text(200), lambda: inputs.text(2000))
        found += scale("points", "million points", 4_000_000, 40_000_000)
    return found
