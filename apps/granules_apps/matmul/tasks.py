"""Three ways to multiply. Each reports tiles of the product, with the place of their corner."""

from __future__ import annotations

from collections import deque
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from granules import Task
from granules_apps.arrays import open_npy
from granules_apps.matmul.matrices import InFile, Matrix, as_matrices

if TYPE_CHECKING:
    from granules import Context

STRIP = 2048
"""Rows in one call of BLAS, which packs all of B again for each."""


class Tile(NamedTuple):
    """`values` is None if the node has put the tile's `cells` in the file itself."""

    row: int
    column: int
    cells: int
    values: Matrix | None


def part(length: int, index: int, parts: int) -> slice:
    return slice(length * index // parts, length * (index + 1) // parts)


def times(a: Matrix, b: Matrix) -> Matrix:
    with np.errstate(all="ignore"):  # an overflow shows in the result, and not once for each node
        product: Matrix = a @ b
    return product


def by_columns(m: int, n: int, members: int) -> bool:
    """Whether the product has too few rows to share out."""
    return m < min(n, 64 * members)


class InPlace(Task):
    """BSP on one machine, in one superstep: all members read the same memory."""

    def __init__(self, a: str | Matrix, b: str | Matrix, dtype: Any, file: InFile | None) -> None:
        self.factors, self.dtype, self.file = (a, b), dtype, file

    def run(self, ctx: Context) -> None:
        a, b = as_matrices(*(open_npy(f) if isinstance(f, str) else f for f in self.factors))
        m, n = len(a), b.shape[1]
        rows, columns = part(m, ctx.index, ctx.size), slice(0, n)
        if by_columns(m, n, ctx.size):
            rows, columns = slice(0, m), part(n, ctx.index, ctx.size)
        b = b[:, columns].astype(self.dtype, copy=False)
        height = max(STRIP, STRIP**2 // max(b.shape))
        for row in range(rows.start, rows.stop, height) if b.size else ():
            values = times(a[row : min(row + height, rows.stop)], b)
            if self.file:
                self.file.put(row, columns.start, values)
            ctx.report(Tile(row, columns.start, values.size, None if self.file else values))


class Ring(Task):
    """BSP across machines. A member keeps a band of A, and the panels of B go round the ring.

    So after p supersteps each band has met each panel, and no member has held more than its share.
    """

    def __init__(self, m: int, n: int) -> None:
        self.m, self.n = m, n
        self.blocks: list[Matrix] = []

    def run(self, ctx: Context) -> None:
        self.blocks += ctx.read("blocks")
        if not ctx.inputs_ended:
            return
        (band, panel), self.blocks = self.blocks, []
        row = part(self.m, ctx.index, ctx.size).start
        for step in range(ctx.size):
            if step:
                ctx.send((ctx.index - 1) % ctx.size, panel)
                (panel,) = ctx.sync()
            column = part(self.n, (ctx.index + step) % ctx.size, ctx.size).start
            if (values := times(band, panel)).size:
                ctx.report(Tile(row, column, values.size, values))


class Map(Task):
    """One tile of a grid. It sleeps until a portion of its rows or of its columns arrives."""

    def __init__(self, m: int, n: int, grid: tuple[int, int], dtype: Any) -> None:
        self.m, self.n, self.grid, self.dtype = m, n, grid, dtype
        self.rows: deque[Matrix] = deque()
        self.columns: deque[Matrix] = deque()
        self.total: Matrix | None = None

    def run(self, ctx: Context) -> None:
        self.rows += ctx.read("rows")
        self.columns += ctx.read("columns")
        # numpy sums half-precision products in single precision, and rounds once.
        summed = np.float32 if self.dtype == np.float16 else self.dtype
        with np.errstate(all="ignore"):
            while self.rows and self.columns:
                term = self.rows.popleft().astype(summed, copy=False) @ self.columns.popleft()
                self.total = term if self.total is None else np.add(self.total, term, out=term)
            if ctx.inputs_ended and self.total is not None:
                i, j = divmod(ctx.index, self.grid[1])
                corner = part(self.m, i, self.grid[0]).start, part(self.n, j, self.grid[1]).start
                ctx.report(
                    Tile(*corner, self.total.size, self.total.astype(self.dtype, copy=False))
                )
                self.total = None


def weigh(ctx: Context, shape: tuple[int, int, int], dtype: Any) -> float:
    """How much longer a flop takes in this shape and type than in a square of doubles."""

    def flop(m: int, k: int, n: int, kind: Any) -> float:
        a, b = np.ones((m, k), kind), np.ones((k, n), kind)
        start = perf_counter()
        times(a, b)
        return (perf_counter() - start) / (m * k * n)

    most = 640 if dtype.char in "fdFD" else 160  # the others have no BLAS
    m, k, n = (min(length, most) for length in shape)
    if (m, k, n, dtype) == (640, 640, 640, np.float64):
        return 1.0
    pairs = [(flop(m, k, n, dtype), flop(640, 640, 640, np.float64)) for _ in range(3)]
    return min(ours for ours, _ in pairs) / min(doubles for _, doubles in pairs)
