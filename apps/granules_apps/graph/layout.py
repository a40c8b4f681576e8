"""How a gang numbers a graph's vertices, and shares out its edges.

Vertices are numbered from 0 in the order of their ids. Each member owns a run of them, and holds
the edges that lead into that run.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from granules_apps.graph.edges import Array

if TYPE_CHECKING:
    from granules import Context


class Edges(NamedTuple):
    """Edges between numbered vertices. `weights` is empty if they are not needed."""

    sources: Array
    targets: Array
    weights: Array

    def where(self, chosen: Array) -> Edges:
        return Edges(*(column[chosen] if len(column) else column for column in self))

    def both_ways(self) -> Edges:
        back = self.where(self.sources != self.targets)
        return join([self, Edges(back.targets, back.sources, back.weights)])


def join(parts: list[Edges]) -> Edges:
    return Edges(*map(np.concatenate, zip(*parts, strict=True)))


def distinct(values: Array) -> Array:
    """As `np.unique`, whose hash table is several times slower than a sort on millions of ids."""
    values = np.sort(values, axis=None)
    return np.concatenate([values[:1], values[1:][values[1:] != values[:-1]]])


def numbers(ids: Array, wanted: Array) -> Array:
    """The place of each of `wanted` among the sorted `ids`, which hold them all."""
    kind = np.int32 if len(ids) < 2**31 else np.int64
    span = int(ids[-1]) - int(ids[0]) + 1
    if span <= 8 * len(ids):
        table = np.empty(span, kind)
        table[ids - ids[0]] = np.arange(len(ids))
        places: Array = table[wanted - ids[0]]
        return places
    order = np.argsort(wanted)  # searching in order stays in the cache
    places = np.empty(len(wanted), kind)
    places[order] = np.searchsorted(ids, wanted[order])
    return places


def by_target(ctx: Context, edges: Edges, count: int) -> tuple[slice, Edges]:
    """This member's run of vertices and the edges into it, whose targets count from its start."""
    work = np.cumsum(ctx.allreduce(np.bincount(edges.targets, minlength=count)) + 2)
    cuts = np.searchsorted(work, np.arange(ctx.size + 1) * work[-1] // ctx.size, side="right")
    owner_of = np.repeat(np.arange(ctx.size, dtype=np.min_scalar_type(ctx.size)), np.diff(cuts))
    owners = owner_of[edges.targets]
    ends = np.cumsum(np.bincount(owners, minlength=ctx.size))
    rows = np.split(np.argsort(owners, kind="stable"), ends[:-1])
    mine = join([Edges(*part) for part in ctx.alltoall([tuple(edges.where(r)) for r in rows])])
    own = slice(int(cuts[ctx.index]), int(cuts[ctx.index + 1]))
    return own, mine._replace(targets=mine.targets - own.start)


def offsets(keys: Array, count: int) -> Array:
    """Where each key's run starts once they are sorted, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(np.bincount(keys, minlength=count))])
