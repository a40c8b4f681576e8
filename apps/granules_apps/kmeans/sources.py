"""Where points come from, and how each instance gets its share of them."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from granules import DatasetError, DatasetSpec, dataset
from granules_apps.arrays import open_npy
from granules_apps.kmeans.kernel import Floats, Rows
from granules_apps.kmeans.table import TableFormat, read_table
from granules_apps.kmeans.tasks import Share
from granules_plugins.datasets.packing import unpacked_name
from granules_plugins.datasets.paths import opened

if TYPE_CHECKING:
    from granules import Context, Runtime

LARGEST = 1e140
"""Sums of squares of larger numbers could overflow."""

CHUNK = 65536
"""Random points are made this many at a time, each chunk from a seed of its own."""


@attrs.frozen
class RandomPoints:
    """`count` points in Gaussian blobs. They are the same however they are shared out."""

    count: int = attrs.field(validator=attrs.validators.ge(1))
    blobs: int = attrs.field(default=16, validator=attrs.validators.ge(1))
    dimensions: int = attrs.field(default=8, validator=attrs.validators.ge(1))
    seed: int = attrs.field(default=0, validator=attrs.validators.ge(0))

    def rows(self, start: int, stop: int) -> Floats:
        """The points from `start` up to `stop`."""
        centres = np.random.default_rng(self.seed).uniform(-10, 10, (self.blobs, self.dimensions))
        rows = np.empty((stop - start, self.dimensions))
        for first in range(start - start % CHUNK, stop, CHUNK):
            rng = np.random.default_rng([self.seed, 1 + first // CHUNK])
            size = min(CHUNK, self.count - first)
            chunk = rng.standard_normal((size, self.dimensions))
            chunk += centres[rng.integers(self.blobs, size=size)]
            low, high = max(start, first), min(stop, first + size)
            rows[low - start : high - start] = chunk[low - first : high - first]
        return rows

    def __call__(self, ctx: Context) -> Floats:
        return self.rows(*_bounds(self.count, ctx))


@attrs.frozen(eq=False)
class Source:
    """Points that have been opened and checked."""

    name: str
    count: int
    rows: Rows
    """What the host sees of them: all, or the first of the random ones."""
    columns: tuple[str, ...] = ()
    """Their names, where a header gives them."""
    share: Share | None = None
    datasets: dict[str, DatasetSpec] | None = None

    def share_on(self, runtime: Runtime) -> Share:
        """What gives an instance its points. Those that only the host has go to shared memory."""
        return self.share or partial(_slice, runtime.share(self.rows))


def open_points(points: Any, name: str, form: TableFormat, note: Callable[[str], object]) -> Source:
    """Opens a path, an array, which errors call `name`, or `RandomPoints`."""
    if isinstance(points, RandomPoints):
        first = points.rows(0, min(points.count, max(CHUNK, 20 * points.blobs)))
        return Source("random points", points.count, first, share=points)
    if not isinstance(points, str | os.PathLike):
        rows = _checked(name, _picked(name, np.asanyarray(points), form))
        return Source(name, len(rows), rows)
    path = os.path.expanduser(points)
    if not _is_npy(path):
        table = read_table(path, form, note)
        return Source(path, len(table.rows), _checked(path, table.rows), table.names)
    rows = _checked(path, _picked(path, open_npy(path), form))
    if form.columns or not path.lower().endswith(".npy"):
        return Source(path, len(rows), rows)
    datasets = {"points": dataset("npy", os.path.realpath(path))}
    return Source(path, len(rows), rows, share=_load, datasets=datasets)


def _load(ctx: Context) -> Rows:
    rows: Rows = ctx.load("points")
    return rows[:, None] if rows.ndim == 1 else rows


def _slice(rows: Rows, ctx: Context) -> Rows:
    return rows[slice(*_bounds(len(rows), ctx))]


def _bounds(count: int, ctx: Context) -> tuple[int, int]:
    return count * ctx.index // ctx.size, count * (ctx.index + 1) // ctx.size


def _is_npy(path: str) -> bool:
    if not os.path.isfile(path):  # a pipe can be read only once
        return False
    with opened(path) as file:
        return file.read(6) == b"\x93NUMPY" or unpacked_name(path).lower().endswith(
            (".npy", ".npz")
        )


def _picked(name: str, array: Rows, form: TableFormat) -> Rows:
    """The array as rows, with the chosen columns."""
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        raise DatasetError(f"{name}: holds {array.dtype}; points are integers or floats")
    if array.ndim not in (1, 2):
        raise DatasetError(f"{name}: has shape {array.shape}; points are the rows of a 2-D array")
    if np.ma.isMaskedArray(array):
        array = np.ma.filled(array.astype(np.float64), np.nan)
    rows = np.asarray(array[:, None] if array.ndim == 1 else array)
    if not rows.size:
        raise DatasetError(f"{name}: has no points")
    return rows[:, form.chosen(name, [""] * rows.shape[1])] if form.columns else rows


def _checked(name: str, rows: Rows) -> Rows:
    step = max(1, 65536 // rows.shape[1])
    for start in range(0, len(rows) if rows.dtype.kind == "f" else 0, step):
        block = rows[start : start + step]
        if not -LARGEST < float(block.min()) <= float(block.max()) < LARGEST:
            row, column = np.argwhere(~(np.abs(block.astype(np.float64)) < LARGEST))[0]
            value = rows[start + row, column]
            cause = "too large to square" if np.isfinite(value) else "not a finite number"
            raise DatasetError(
                f"{name}: row {start + row + 1}, column {column + 1}: {value} is {cause}"
            )
    return rows
