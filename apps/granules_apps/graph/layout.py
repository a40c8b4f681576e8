"""How a gang shares out a graph's edges, and how a member holds its own."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import psutil
from scipy.sparse import csr_array

from granules_apps.arrays import Array

if TYPE_CHECKING:
    from granules import Context

BYTES_PER_EDGE = 80
"""The most memory that an edge takes while it is pooled and searched."""

MOST_EDGES = 2**30
"""scipy's searches count the edges in 32 bits."""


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


def pooled(ctx: Context, edges: Edges) -> tuple[int, Edges | None]:
    """Brings the edges to as few members as can hold them: their number, and this one's edges."""
    sizes, memories = zip(
        *ctx.allgather((len(edges.sources), psutil.virtual_memory().total)), strict=True
    )
    room = min(min(memories) // BYTES_PER_EDGE, MOST_EDGES)
    holders = min(max(-(-sum(sizes) // room), 1), ctx.size)
    pools = [index * holders // ctx.size for index in range(ctx.size)]
    holder = pools.index(pools[ctx.index])
    if holder != ctx.index:
        ctx.send(holder, tuple(edges))
    parts = [Edges(*part) for part in ctx.sync()]
    if holder != ctx.index:
        return holders, None
    return holders, join([edges, *parts]) if parts else edges


def matrix(rows: Array, columns: Array, values: Array | None, shape: tuple[int, int]) -> csr_array:
    """A sparse matrix whose repeated entries stay apart, in the order given. Values default to 1.

    scipy would sort each row and add those up, which is slow, and wrong for lengths. Transposing a
    matrix that has a row for each entry is a counting sort with neither fault.
    """
    starts = np.arange(len(rows) + 1, dtype=rows.dtype if len(rows) < 2**31 else np.int64)
    entries = csr_array((columns, rows, starts), (len(rows), shape[0])).tocsc()
    values = np.ones(len(rows)) if values is None else values.take(entries.indices)
    return csr_array((values, entries.data, entries.indptr), shape)
