"""What checkpoints cost, and how long a recovery takes."""

from benchmarks.harness.workload import Contender, Workload


def workloads(quick):
    return [
        Workload(
            "checkpoint",
            "k-means iteration, with 10 MB of changing state saved every second",
            {"count": 1_000_000, "n": 150 if quick else 600},
            [
                Contender("Granules", "recovery", "kmeans", {"every": 1}),
                Contender("without checkpoints", "recovery", "kmeans", {"every": None}, most=1.05),
            ],
        ),
        Workload(
            "recovery",
            "From kill -9 of a node to the next round, with 10 MB of state",
            {},
            [Contender("Granules", "recovery", "recovery")],
            most=1,
        ),
    ]
