"""How a gang numbers a graph's vertices: from 0, in the order of their ids or names."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from granules_apps.arrays import Array, chunks_of

if TYPE_CHECKING:
    from granules import Context

SPARSEST = 8
"""Ids are looked up in a table, unless it would have more entries than this for each one read."""


def number_ids(
    ctx: Context, columns: list[Array], kind: type[np.integer[Any]]
) -> tuple[Array, list[Array]]:
    """All members' ids in rising order, and this one's columns as places among them."""
    if kind is np.uint64:
        columns = [column.astype(kind) for column in columns]
    ranges = [(int(c.min()), int(c.max()), len(c)) for c in columns if len(c)]
    ranges = [found for member in ctx.allgather(ranges) for found in member]
    if not ranges:
        return np.empty(0, kind), columns
    lows, highs, counts = zip(*ranges, strict=True)
    low, span = kind(min(lows)), max(highs) - min(lows) + 1
    if span > SPARSEST * sum(counts) // ctx.size:
        columns = [column.astype(kind, copy=False) for column in columns]
        ids = _distinct(ctx.allgather(_distinct(columns)))
        return ids, [_search(ids, column) for column in columns]
    if low:
        given, columns = columns, [np.empty(len(c), _number_type(span)) for c in columns]
        for column, out in zip(given, columns, strict=True):
            np.subtract(column, low, out=out, dtype=kind, casting="unsafe")
    present = np.zeros(span, bool)
    for column in columns:
        present[column] = True
    used = np.flatnonzero(ctx.allreduce(present, "any"))
    ids, numbers = used.astype(kind) + low, _number_type(len(used))
    if len(used) == span:
        return ids, [column.astype(numbers, copy=False) for column in columns]
    table = np.empty(span, numbers)
    table[used] = np.arange(len(used))
    return ids, [table[column] for column in columns]


def number_names(ctx: Context, columns: list[Any]) -> tuple[Array, list[Array]]:
    """The same for names, which are sorted by code point."""
    from pyarrow import compute

    chunks = [chunk for column in columns for chunk in column.chunks]
    mine = pa.chunked_array(chunks, pa.large_string()).combine_chunks().dictionary_encode()
    theirs = ctx.allgather(mine.dictionary)
    every = pa.concat_arrays(theirs).dictionary_encode()
    order = compute.sort_indices(every.dictionary)
    places = np.empty(len(order), np.int32)
    places[_view(order, np.int64)] = np.arange(len(order))
    start = sum(map(len, theirs[: ctx.index]))
    numbers = places[_view(every.indices, np.int32)[start:]][_view(mine.indices, np.int32)]
    ends = np.cumsum([len(column) for column in columns])
    names = np.array(every.dictionary.take(order).to_pylist(), object)
    return names, np.split(numbers, ends[:-1])


def _view(array: Any, dtype: type[np.generic]) -> Array:
    return chunks_of(pa.chunked_array([array]), dtype)[0] if len(array) else np.empty(0, dtype)


def _number_type(count: int) -> type[np.signedinteger[Any]]:
    return np.int32 if count < 2**31 else np.int64


def _distinct(parts: list[Array]) -> Array:
    """As `np.unique`, whose hash table is several times slower than a sort on millions of ids."""
    values = np.concatenate(parts)
    values.sort()
    return np.concatenate([values[:1], values[1:][values[1:] != values[:-1]]])


def _search(ids: Array, wanted: Array) -> Array:
    order = np.argsort(wanted)  # searching in order stays in the cache
    places = np.empty(len(wanted), _number_type(len(ids)))
    places[order] = np.searchsorted(ids, wanted[order])
    return places
