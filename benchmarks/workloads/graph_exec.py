"""The `graph` and `exec` commands, beside what people use without them."""

from benchmarks import inputs
from benchmarks.harness.workload import Contender, Workload


@inputs.made_once("edges-{}.txt")
def edge_list(path, edges):
    """Ten edges for each vertex, with targets that are far from evenly popular."""
    import numpy as np

    rng, count = np.random.default_rng(0), edges // 10
    shuffled = rng.permutation(count)
    with path.open("w") as file:
        for _ in range(10):
            sources = rng.integers(0, count, count)
            targets = shuffled[(count * rng.random(count) ** 3).astype(int)]
            file.writelines(map("{}\t{}\n".format, sources.tolist(), targets.tolist()))


def workloads(quick):
    edges = 2_500_000 if quick else 10_000_000
    return [
        Workload(
            "pagerank",
            f"PageRank iteration, {edges:,} edges",
            {"path": lambda: edge_list(edges), "n": 40},
            [
                Contender("Granules", "graph_exec", "pagerank"),
                Contender("scipy.sparse", "graph_exec", "sparse_pagerank", most=1),
            ],
        ),
        Workload(
            "exec",
            "A program on 256 files of uneven cost, whole run",
            {"megabytes": 3 if quick else 12},
            [
                Contender("Granules", "graph_exec", "granules_exec"),
                Contender("xargs -P", "graph_exec", "xargs", most=1.05),
            ],
        ),
    ]
