"""Granules on Ray and on MPI, each beside what it runs on."""

from benchmarks.harness.workload import Contender, Workload, mpi


def workloads(quick):
    def scaled(n):
        return n // 4 if quick else n

    return [
        Workload(
            "superstep-ray",
            "Empty superstep, on nodes that Ray placed",
            {"n": scaled(100_000)},
            [
                Contender("Granules", "ray", "granules_superstep"),
                Contender("Ray, compiled graph", "ray", "superstep_compiled", most=0.3),
            ],
        ),
        Workload(
            "kmeans-mpi",
            "k-means iteration over MPI, 1,000,000 x 8, k = 16",
            {"count": 1_000_000, "n": scaled(80)},
            [
                Contender("Granules", "granules", "kmeans_gang", {"transport": "mpi"}),
                *mpi("kmeans", 1.1),
            ],
        ),
    ]
