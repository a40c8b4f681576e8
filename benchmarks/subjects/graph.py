"""The graph app: from a text file of undirected edges to a value for each vertex.

The peers read with polars, and rely on the vertices being numbered from 0 without gaps.
"""

import zlib
from functools import cache, partial

import numpy as np

from benchmarks import inputs
from benchmarks.common import warm
from benchmarks.contenders import main, timed
from benchmarks.harness.workload import Contender, Row, Workload

GRAPHS = {"grid": "400x400", "powerlaw": "1.5e6"}


def workloads(size):
    def row(algorithm, shape):
        options = {"algorithm": algorithm, "path": partial(inputs.edges, shape, size)}
        # Building the graph takes most of igraph's time, which one row of the larger is enough for.
        peers = ("scipy", "NetworKit") if shape == "powerlaw" and algorithm != "wcc" else None
        return Row(f"{algorithm} {shape} {GRAPHS[shape]}", options, {"scipy": 1.25}, peers)

    rows = [row(algorithm, shape) for shape in GRAPHS for algorithm in ("bfs", "sssp", "wcc")]
    contenders = [Contender(name, __name__, "solve", {"library": name}) for name in LIBRARIES]
    yield Workload("graph", "The graph app, from the file", {}, contenders, rows=rows)


def _granules(algorithm, path):
    from granules_apps.graph import analyse

    source = None if algorithm == "wcc" else 0
    return analyse(algorithm, path, warm.runtime(), undirected=True, source=source).values


def _read(path):
    import polars as pl

    return pl.read_csv(path, separator=" ", has_header=False)


def _edges(path, vertex_type):
    """The count of vertices, and the edges as (weights, (sources, targets))."""
    *ends, weights = (column.to_numpy() for column in _read(path).get_columns())
    count = int(max(end.max() for end in ends)) + 1
    return count, (weights.astype(float), tuple(end.astype(vertex_type) for end in ends))


def _scipy(algorithm, path):
    from scipy.sparse import csgraph, csr_array

    count, edges = _edges(path, np.int32)
    matrix = csr_array(edges, shape=(count, count))
    if algorithm == "wcc":
        return csgraph.connected_components(matrix, directed=False)[1]
    return csgraph.dijkstra(matrix, directed=False, indices=0, unweighted=algorithm == "bfs")


def _networkit(algorithm, path):
    from networkit import Graph, components, distance

    count, edges = _edges(path, np.uint64)
    graph = Graph(count, weighted=algorithm == "sssp")
    graph.addEdges(edges)
    if algorithm == "wcc":
        return components.ConnectedComponents(graph).run().getPartition().getVector()
    search = (distance.BFS if algorithm == "bfs" else distance.Dijkstra)(graph, 0, storePaths=False)
    return search.run().getDistances(asarray=True).copy()


def _igraph(algorithm, path):
    from igraph import Graph

    table = _read(path).to_numpy(order="c")
    graph = Graph(edges=table[:, :2].copy())
    if algorithm == "wcc":
        return graph.connected_components().membership
    return graph.distances(0, weights=table[:, 2].tolist() if algorithm == "sssp" else None)[0]


LIBRARIES = {"Granules": _granules, "scipy": _scipy, "NetworKit": _networkit, "igraph": _igraph}


@cache
def _warmed(library):
    (path := inputs.folder() / "first.e").write_text("0 1 1\n1 2 1\n")
    LIBRARIES[library]("bfs", str(path))
    return LIBRARIES[library]


def solve(library, algorithm, path):
    """For the check, a component is named by its first vertex, and what is out of reach is -1."""
    seconds, values = timed(_warmed(library), algorithm, path)
    values = np.asarray(values)
    if algorithm == "wcc":
        _, firsts, components = np.unique(values, return_index=True, return_inverse=True)
        values = firsts[components]
    values = np.where(values > 1e18, -1, values).astype(np.int64)
    return seconds, [len(values), zlib.crc32(values)]


if __name__ == "__main__":
    main(globals())
