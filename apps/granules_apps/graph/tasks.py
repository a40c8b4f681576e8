"""The gang: it reads in `setup`, lays the graph out in its first round, and steps in each.

Only the members import scipy and pyarrow, which a host has no need to wait for.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from granules import DatasetError, Schedule, Task
from granules_apps.arrays import Array
from granules_apps.graph.edges import Listing

if TYPE_CHECKING:
    from granules import Context
    from granules_apps.graph.algorithms import Algorithm

UNREACHED = 2**63 - 1


class Question(NamedTuple):
    algorithm: str
    edges: str
    vertices: str | None
    undirected: bool
    source: int | str | None
    iterations: int | None


class Part(NamedTuple):
    """One member's share of the answer."""

    member: int
    vertices: Array
    values: Array
    iterations: int
    notes: Sequence[str] = ()
    """Only a checkpoint of release 0.1.0 has any. The host now gives its own."""


class Iterate(Task):
    """A checkpoint holds `state`. After a recovery the graph is read and laid out again.

    With `blocks`, its datasets give blocks of text and not lines.
    """

    schedule = Schedule(count=sys.maxsize)
    transient = ("shares", "algorithm", "ids", "listings", "blocks")

    def __init__(
        self, question: Question, listings: dict[str, Listing], blocks: bool = False
    ) -> None:
        self.question = question
        self.listings = listings
        self.blocks = blocks
        self.state: Any = None

    def setup(self, ctx: Context) -> None:
        from granules_apps.graph.share import Share

        self.algorithm: Algorithm | None = None
        self.shares, end = {}, "" if self.blocks else "\n"
        for name, listing in self.listings.items():
            batches = iter(partial(ctx.read, name), [])
            self.shares[name] = Share(listing, (end.join(batch) + end for batch in batches))

    def run(self, ctx: Context) -> None:
        if self.algorithm is None:
            self.algorithm = self.lay_out(ctx)
        self.state, last = self.algorithm.step(ctx, self.state)
        if last:
            own = self.algorithm.own
            ctx.report(Part(ctx.index, self.ids[own], self.values(), ctx.round + 1))
            self.state = None
            ctx.finish()

    def lay_out(self, ctx: Context) -> Algorithm:
        from granules_apps.graph.algorithms import Components, Distances, PageRank
        from granules_apps.graph.loading import load, place_of

        name, path, vertices, undirected, source, iterations = self.question
        paths = {"edges": path, "vertices": vertices or path}
        self.ids, edges = load(ctx, self.shares, paths, source)
        count = len(self.ids)
        if name == "wcc":
            return Components(ctx, edges, count)
        if name == "pagerank":
            return PageRank(ctx, edges.both_ways() if undirected else edges, count, iterations)
        named = self.listings["edges"].named
        if source is None or named != isinstance(source, str):
            place = None
        else:
            place = place_of(self.ids, source)
        if place is None:
            raise DatasetError(
                f"{vertices or path}: the source {source!r} is no vertex of the graph"
            )
        return Distances(ctx, edges, count, place, name == "sssp", not undirected)

    def values(self) -> Array:
        values: Array = self.state
        if self.question.algorithm == "wcc":
            return self.ids.take(values)
        if self.question.algorithm == "bfs":
            reached = np.isfinite(values)
            return np.where(reached, np.where(reached, values, 0).astype(np.int64), UNREACHED)
        return values
