"""One member's part of each algorithm. All that changes between steps is in a `state`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from granules_apps.graph.edges import Array
from granules_apps.graph.layout import Edges, by_target, distinct, offsets

if TYPE_CHECKING:
    from granules import Context

DAMPING = 0.85
TOLERANCE = 1e-10
UNREACHED = 2**63 - 1
BAND = 1 << 16  # targets
BLOCK = 1 << 15  # edges, whose values stay in the cache between being fetched and being added


class Algorithm(Protocol):
    own: slice
    """The vertices whose values this member reports."""

    def first(self) -> Any:
        """The state before any step."""

    def step(self, ctx: Context, state: Any) -> tuple[Any, bool]:
        """The next state, and whether it is the last, which all members agree on."""

    def values(self, state: Any) -> Array: ...


class PageRank:
    """The state is the ranks of the member's own vertices."""

    def __init__(self, ctx: Context, edges: Edges, count: int, iterations: int | None) -> None:
        self.count, self.iterations = count, iterations
        degrees = ctx.allreduce(np.bincount(edges.sources, minlength=count))
        self.own, edges = by_target(ctx, edges, count)
        degrees = degrees[self.own]
        self.dangling = np.flatnonzero(degrees == 0)
        self.portions = DAMPING / np.maximum(degrees, 1)
        self.offered = np.empty(len(degrees))
        self.all_offered = np.empty(count)
        self.blocks = _in_cache_order(edges, count)

    def first(self) -> Array:
        return np.full(len(self.portions), 1 / self.count)

    def step(self, ctx: Context, state: Array) -> tuple[Array, bool]:
        np.multiply(state, self.portions, out=self.offered)
        np.concatenate(ctx.allgather(self.offered), out=self.all_offered)
        dangling = ctx.allreduce(float(state[self.dangling].sum()))
        ranks = np.full(len(state), (1 - DAMPING + DAMPING * dangling) / self.count)
        for sources, targets in self.blocks:
            np.add.at(ranks, targets, self.all_offered.take(sources, mode="clip"))
        if self.iterations is not None:
            return ranks, ctx.round + 1 >= self.iterations
        return ranks, ctx.allreduce(float(np.abs(ranks - state).sum())) < TOLERANCE

    def values(self, state: Array) -> Array:
        return state


def _in_cache_order(edges: Edges, count: int) -> list[tuple[Array, Array]]:
    """Blocks of sources and targets, sorted by band of targets and then by source.

    So the sources are read in order, while a band's sums stay in the cache. On a million vertices
    `np.add.at` then takes 0.8 of the time of scipy's CSR product; sorted by target, numpy took 4x.
    """
    bands, places = np.divmod(edges.targets.astype(np.int64), BAND)
    keys = (bands * count + edges.sources) * BAND + places
    keys.sort()
    blocks = []
    for at in range(0, len(keys), BLOCK):
        rest, places = np.divmod(keys[at : at + BLOCK], BAND)
        bands, sources = np.divmod(rest, count)
        blocks.append((sources, bands * BAND + places))
    return blocks


class Distances:
    """BFS, or with weights Bellman-Ford. Only edges from vertices that came nearer are followed.

    The state is the distances of the member's own vertices, and those of them that just changed.
    """

    def __init__(self, ctx: Context, edges: Edges, count: int, source: int, weighted: bool) -> None:
        self.source, self.weighted = source, weighted
        self.own, edges = by_target(ctx, edges, count)
        self.starts = offsets(edges.sources, count)
        _, self.targets, self.weights = edges.where(np.argsort(edges.sources))

    def first(self) -> tuple[Array, Array]:
        distances = np.full(self.own.stop - self.own.start, np.inf if self.weighted else UNREACHED)
        changed = np.flatnonzero(np.arange(self.own.start, self.own.stop) == self.source)
        distances[changed] = 0
        return distances, changed

    def step(self, ctx: Context, state: tuple[Array, Array]) -> tuple[tuple[Array, Array], bool]:
        distances, changed = state
        parts = ctx.allgather((changed + self.own.start, distances[changed]))
        frontier, reached = map(np.concatenate, zip(*parts, strict=True))
        first = self.starts[frontier]
        degrees = self.starts[frontier + 1] - first
        edges = np.repeat(first - np.cumsum(degrees) + degrees, degrees) + np.arange(degrees.sum())
        offers = np.repeat(reached, degrees) + (self.weights[edges] if self.weighted else 1)
        targets = self.targets[edges]
        better = offers < distances[targets]
        np.minimum.at(distances, targets[better], offers[better])
        return (distances, distinct(targets[better])), not len(frontier)

    def values(self, state: tuple[Array, Array]) -> Array:
        return state[0]


class Components:
    """Each component found so far joins its smallest neighbour, so a long chain takes few steps.

    The state is, for every vertex, the smallest one that it is known to be connected to.
    """

    def __init__(self, ctx: Context, edges: Edges, ids: Array) -> None:
        self.edges, self.ids = edges, ids
        self.own = slice(len(ids) * ctx.index // ctx.size, len(ids) * (ctx.index + 1) // ctx.size)

    def first(self) -> Array:
        return np.arange(len(self.ids), dtype=self.edges.sources.dtype)

    def step(self, ctx: Context, state: Array) -> tuple[Array, bool]:
        a, b = state[self.edges.sources], state[self.edges.targets]
        apart = a != b
        if not ctx.allreduce(bool(apart.any()), "any"):
            return state, True
        self.edges, a, b = self.edges.where(apart), a[apart], b[apart]
        np.minimum.at(state, np.maximum(a, b), np.minimum(a, b))
        state = ctx.allreduce(state, "min")
        while not np.array_equal(above := state[state], state):
            state = above
        return state, False

    def values(self, state: Array) -> Array:
        labels: Array = self.ids[state[self.own]]
        return labels
