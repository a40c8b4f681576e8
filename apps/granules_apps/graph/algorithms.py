"""One member's part of each algorithm. All that changes between steps is in a `state`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from scipy.sparse import csgraph, csr_array

from granules_apps.arrays import Array
from granules_apps.graph.layout import Edges, by_target, matrix, pooled

if TYPE_CHECKING:
    from granules import Context

DAMPING = 0.85
TOLERANCE = 1e-10


class Algorithm(Protocol):
    own: slice
    """The vertices whose values this member reports."""

    def step(self, ctx: Context, state: Any) -> tuple[Any, bool]:
        """The next state, and whether it is the last, which all members agree on.

        The state starts as None, and ends as the values of the member's `own` vertices.
        """


class PageRank:
    """Each member holds the edges into a run of vertices. The state is their ranks."""

    def __init__(self, ctx: Context, edges: Edges, count: int, iterations: int | None) -> None:
        self.count, self.iterations = count, iterations
        degrees = ctx.allreduce(np.bincount(edges.sources, minlength=count))
        self.own, edges = by_target(ctx, edges, count)
        self.dangling = np.flatnonzero(degrees == 0)
        height = self.own.stop - self.own.start
        self.links = matrix(edges.targets, edges.sources, None, (height, count))
        self.links.data *= (DAMPING / np.maximum(degrees, 1)).take(self.links.indices)
        self.all_ranks = np.full(count, 1 / count)

    def step(self, ctx: Context, state: Array | None) -> tuple[Array, bool]:
        if state is not None:
            np.concatenate(ctx.allgather(state), out=self.all_ranks)
        ranks = self.links @ self.all_ranks
        ranks += (1 - DAMPING + DAMPING * self.all_ranks.take(self.dangling).sum()) / self.count
        if self.iterations is not None:
            return ranks, ctx.round + 1 >= self.iterations
        change = np.abs(ranks - self.all_ranks[self.own]).sum()
        return ranks, ctx.allreduce(float(change)) < TOLERANCE


class Distances:
    """BFS, or with weights Dijkstra's algorithm. The state is every vertex's distance so far.

    A search does not gain from being split, so as few members hold the edges as can. If that is
    one, it needs one step. Several each search their own edges from the vertices that the others
    have brought nearer, until there are none.
    """

    def __init__(
        self, ctx: Context, edges: Edges, count: int, source: int, weighted: bool, directed: bool
    ) -> None:
        self.count, self.source, self.weighted, self.directed = count, source, weighted, directed
        self.own = slice(0, 0 if ctx.index else count)
        self.holders, held = pooled(ctx, edges)
        self.graph: csr_array | None = None
        if held is not None:
            weights = held.weights if weighted else None
            self.graph = matrix(held.sources, held.targets, weights, (count, count))
        self.searched: Array | float = np.inf
        """The distances from which this member's edges lead to nothing nearer."""

    def step(self, ctx: Context, state: Array | None) -> tuple[Array, bool]:
        if self.holders == 1:
            return np.empty(0) if self.graph is None else self._from_source(self.graph), True
        if not isinstance(state, np.ndarray):
            state = np.full(self.count, np.inf)
            state[self.source] = 0
        found = state
        if self.graph is not None and len(starts := np.flatnonzero(state < self.searched)):
            found = self.searched = np.minimum(self._from_many(self.graph, starts, state), state)
        nearer = np.flatnonzero(found < state)
        news, state = ctx.allgather((nearer, found[nearer])), state.copy()
        for vertices, distances in news:
            state[vertices] = np.minimum(state[vertices], distances)
        last = not any(len(vertices) for vertices, _ in news)
        return state[self.own] if last else state, last

    def _from_source(self, graph: csr_array) -> Array:
        if self.weighted:
            distances: Array = csgraph.dijkstra(graph, self.directed, self.source)
            return distances
        order, parents = csgraph.breadth_first_order(graph, self.source, self.directed)
        places = np.empty(self.count, np.intp)
        places[order] = np.arange(len(order))
        parents[self.source] = self.source
        # Each pass doubles how far up the tree of the search `above` looks.
        above, hops = places.take(parents.take(order)), np.ones(len(order), np.int32)
        hops[0] = 0
        while above[-1]:
            hops += hops.take(above)
            above = above.take(above)
        distances = np.full(self.count, np.inf)
        distances[order] = hops
        return distances

    def _from_many(self, graph: csr_array, starts: Array, known: Array) -> Array:
        """It searches from one more vertex, whose edge to each start is as long as that is far."""
        kind = graph.indices.dtype
        data = np.concatenate([graph.data, known[starts]])
        indices = np.concatenate([graph.indices, starts.astype(kind)])
        rows = np.append(graph.indptr, kind.type(len(data)))
        wider = csr_array((data, indices, rows), (self.count + 1,) * 2)
        distances: Array = csgraph.dijkstra(wider, self.directed, self.count)
        return distances[:-1]


class Components:
    """Each member finds the components of the edges that it has read, and one step merges them."""

    def __init__(self, ctx: Context, edges: Edges, count: int) -> None:
        self.own = slice(0, 0 if ctx.index else count)
        self.smallest = _smallest(edges.sources, edges.targets, count)

    def step(self, ctx: Context, state: object) -> tuple[Array, bool]:
        merged = ctx.reduce(self.smallest, _merge)
        return self.smallest[:0] if merged is None else merged, True


def _smallest(sources: Array, targets: Array, count: int) -> Array:
    """For each vertex, the smallest one that these edges connect it to."""
    graph = matrix(sources, targets, None, (count, count))
    components, labels = csgraph.connected_components(graph, directed=False)
    smallest = np.full(components, count, sources.dtype)
    np.minimum.at(smallest, labels, np.arange(count, dtype=sources.dtype))
    found: Array = smallest.take(labels)
    return found


def _merge(a: Array, b: Array) -> Array:
    apart = np.flatnonzero(a != b)
    return _smallest(a.take(apart), b.take(apart), len(a)).take(a)
