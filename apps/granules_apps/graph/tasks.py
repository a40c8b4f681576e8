"""The gang: it reads in `setup`, lays the graph out in its first round, and steps in each."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from granules import DatasetError, Schedule, Task
from granules_apps.graph.algorithms import Algorithm, Components, Distances, PageRank
from granules_apps.graph.edges import Array, Listing, Share
from granules_apps.graph.layout import Edges, distinct, numbers

if TYPE_CHECKING:
    from granules import Context


class Question(NamedTuple):
    algorithm: str
    edges: str
    vertices: str | None
    undirected: bool
    source: int | None
    iterations: int | None


class Part(NamedTuple):
    """One member's share of the answer."""

    member: int
    vertices: Array
    values: Array
    iterations: int
    notes: Sequence[str] = ()
    """Only a checkpoint of release 0.1.0 has any."""


class Iterate(Task):
    """A checkpoint holds `state`. After a recovery the graph is read and laid out again."""

    schedule = Schedule(count=sys.maxsize)
    transient = ("shares", "algorithm", "ids", "listings")

    def __init__(self, question: Question, listings: dict[str, Listing]) -> None:
        self.question = question
        self.listings = listings
        self.state: Any = None

    def setup(self, ctx: Context) -> None:
        self.algorithm: Algorithm | None = None
        self.shares = {
            name: Share(listing, iter(partial(ctx.read, name), []))
            for name, listing in self.listings.items()
        }

    def run(self, ctx: Context) -> None:
        if self.algorithm is None:
            self.algorithm = self.lay_out(ctx)
        if self.state is None:
            self.state = self.algorithm.first()
        self.state, last = self.algorithm.step(ctx, self.state)
        if last:
            vertices, values = self.ids[self.algorithm.own], self.algorithm.values(self.state)
            ctx.report(Part(ctx.index, vertices, values, ctx.round + 1))
            ctx.finish()

    def lay_out(self, ctx: Context) -> Algorithm:
        question, edges = self.question, self.number(ctx)
        if question.algorithm == "wcc":
            return Components(ctx, edges, self.ids)
        if question.undirected:
            edges = edges.both_ways()
        if question.algorithm == "pagerank":
            return PageRank(ctx, edges, len(self.ids), question.iterations)
        assert question.source is not None
        ids, source = self.ids, question.source
        if int(ids[0]) <= source <= int(ids[-1]):
            place = int(np.searchsorted(ids, ids.dtype.type(source)))
            if int(ids[place]) == source:
                return Distances(ctx, edges, len(ids), place, question.algorithm == "sssp")
        path = question.vertices or question.edges
        raise DatasetError(f"{path}: the source {source} is no vertex of the graph")

    def number(self, ctx: Context) -> Edges:
        """Agrees on `ids` with the other members, and returns the edges that this one has read."""
        question = self.question
        summaries = []
        for name, share in self.shares.items():
            summaries += ctx.allgather(share.finish(sum(ctx.allgather(share.lines)[: ctx.index])))
            if problem := next((s.problem for s in summaries if s.problem), None):
                raise DatasetError(f"{getattr(question, name)}, line {problem[0]}: {problem[1]}")
        huge = any(share.huge for share in summaries)
        if huge and any(share.negative for share in summaries):
            raise DatasetError(f"{question.edges}: ids are both negative and above 2**63 - 1")
        kind = np.uint64 if huge else np.int64
        pairs, weights = self.shares["edges"].take()
        pairs = pairs.view(kind)
        self.ids = distinct(np.concatenate(ctx.allgather(distinct(pairs))))
        if sizes := self.listings["edges"].sizes:
            count, stated = sizes
            if (found := ctx.allreduce(len(pairs))) != stated:
                raise DatasetError(f"{question.edges}: has {found} entries, but states {stated}")
            if len(outside := self.ids[(self.ids < 1) | (self.ids > count)]):
                raise DatasetError(
                    f"{question.edges}: the vertex {outside[0]} is not in 1 to {count}"
                )
            self.ids = np.arange(1, count + 1)
        if question.vertices is not None:
            listed, _ = self.shares["vertices"].take()
            listed = distinct(np.concatenate(ctx.allgather(listed.view(kind))))
            if len(unknown := np.setdiff1d(self.ids, listed, assume_unique=True)):
                raise DatasetError(
                    f"{question.edges}: the vertex {unknown[0]} is not in {question.vertices}"
                )
            self.ids = listed
        if not len(self.ids):
            raise DatasetError(f"{question.edges}: the file has no edges")
        return Edges(numbers(self.ids, pairs[:, 0]), numbers(self.ids, pairs[:, 1]), weights)
