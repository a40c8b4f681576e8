"""From the members' shares of the files to one numbered graph, with the checks that need it all."""

from __future__ import annotations

from bisect import bisect_left
from typing import TYPE_CHECKING

import numpy as np

from granules import DatasetError
from granules_apps.arrays import Array
from granules_apps.graph.edges import Listing
from granules_apps.graph.layout import Edges
from granules_apps.graph.numbering import number_ids, number_names
from granules_apps.graph.share import Share

if TYPE_CHECKING:
    from granules import Context


def load(
    ctx: Context, shares: dict[str, Share], paths: dict[str, str], source: int | str | None
) -> tuple[Array, Edges]:
    """All the vertices in rising order, and the edges that this member has read."""
    path, listing, summaries = paths["edges"], shares["edges"].listing, []
    for name, share in shares.items():
        summaries += ctx.allgather(share.finish(sum(ctx.allgather(share.lines)[: ctx.index])))
        if problem := next((s.problem for s in summaries if s.problem), None):
            raise DatasetError(f"{paths[name]}, line {problem[0]}: {problem[1]}")
    huge = any(share.huge for share in summaries)
    if huge and any(share.negative for share in summaries):
        raise DatasetError(f"{path}: ids are both negative and above 2**63 - 1")
    columns, weights = shares["edges"].take()
    if listing.sizes:
        count, stated = listing.sizes
        if (found := ctx.allreduce(len(columns[0]))) != stated:
            raise DatasetError(f"{path}: has {found} entries, but states {stated}")
        every = np.arange(count * ctx.index // ctx.size, count * (ctx.index + 1) // ctx.size)
        columns.append(every + 1)
    if "vertices" in shares:
        columns += shares["vertices"].take()[0]
    if listing.named:
        ids, columns = number_names(ctx, columns)
    else:
        ids, columns = number_ids(ctx, columns, np.uint64 if huge else np.int64)
    if listing.sizes and len(unknown := _others(ctx, ids, columns[2])):
        raise DatasetError(f"{path}: the vertex {unknown[0]} is not in 1 to {listing.sizes[0]}")
    if "vertices" in shares and len(unknown := _others(ctx, ids, columns[-1])):
        raise DatasetError(f"{path}: the vertex {unknown[0]} is not in {paths['vertices']}")
    if not len(ids):
        raise DatasetError(f"{path}: the file has no edges")
    edges = Edges(columns[0], columns[1], weights)
    if listing.doubtful and source not in listing.doubtful and "vertices" not in shares:
        _check_first_edge(ctx, path, listing, ids, edges)
    return ids, edges


def place_of(ids: Array, vertex: int | str) -> int | None:
    place = bisect_left(range(len(ids)), vertex, key=ids.item)
    return place if place < len(ids) and ids.item(place) == vertex else None


def _others(ctx: Context, ids: Array, listed: Array) -> Array:
    """The vertices that no member has listed."""
    present = np.zeros(len(ids), bool)
    present[listed] = True
    others: Array = ids[~ctx.allreduce(present, "any")]
    return others


def _check_first_edge(ctx: Context, path: str, listing: Listing, ids: Array, edges: Edges) -> None:
    """A first line of two words is an edge if another edge has one of them."""
    ends = [place for name in listing.doubtful if (place := place_of(ids, name)) is not None]
    touching = np.isin(edges.sources, ends) | np.isin(edges.targets, ends)
    if ctx.allreduce(int(touching.sum())) == 1:
        raise DatasetError(
            f"{path}, line {listing.skip + 1}: {' and '.join(map(repr, listing.doubtful))[:90]} "
            "could be the columns' names or an edge; pass header=True or header=False"
        )
