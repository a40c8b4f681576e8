"""The arithmetic of k-means, on numpy alone.

    points = Points(rows, origin)                  # once, on each worker
    totals = points.totals(centroids)              # each iteration; add these up over the workers
    centroids = means(totals, origin, centroids)

The nearest centroid has the least `|c|² - 2c·x`, which is one matrix product for a block of points.
That form cancels badly far from zero, so points are measured from an `origin` among them, and the
few whose best two scores lie within rounding of each other are settled by plain differences.
"""

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Rows: TypeAlias = NDArray[Any]

BLOCK_BYTES = 512 * 1024
"""The size of a block with its scores: within a level 2 cache, yet few calls into numpy."""


class Points:
    """Rows of any real type, laid out for measuring against centroids again and again."""

    def __init__(self, rows: Rows, origin: Floats, weights: Floats | None = None) -> None:
        self.rows = rows
        self.origin = origin
        self.weights = weights
        self._blocks: list[tuple[slice, Floats, float]] = []
        self._k = 0

    def totals(self, centroids: Floats) -> Floats:
        """For each centroid, its points' sum (measured from the origin) and then their number."""
        totals = np.zeros((len(self.origin) + 1, len(centroids)))
        for span, block, members in self._members(centroids):
            if self.weights is not None:
                members *= self.weights[span]
            totals += block @ members.T  # measured at 0.7 times the cost of its transpose
        return np.ascontiguousarray(totals.T)

    def labels(self, centroids: Floats) -> Rows:
        """Each point's nearest centroid. Of equals, the first."""
        labels = np.empty(len(self.rows), np.min_scalar_type(len(centroids)))
        numbers = np.arange(len(centroids), dtype=np.float64)
        for span, _, members in self._members(centroids):
            labels[span] = numbers @ members
        return labels

    def nearest(self, centroids: Floats) -> tuple[Rows, Floats]:
        """Each point's label, and its squared distance from that centroid."""
        labels, distances = self.labels(centroids), np.empty(len(self.rows))
        for span in spans(*self.rows.shape):
            gaps = centroids.take(labels[span], 0).astype(np.float64, copy=False)
            gaps -= self.rows[span]
            distances[span] = squared_lengths(gaps)
        return labels, distances

    def _members(self, centroids: Floats) -> Iterator[tuple[slice, Floats, Floats]]:
        """Each block, with a centroids-by-points matrix that has a 1 at each point's nearest."""
        k, width = centroids.shape
        if k != self._k:
            self._lay_out(k)
        centred = centroids - self.origin
        lengths = squared_lengths(centred)
        factors = np.column_stack([-2 * centred, lengths])
        reach = np.sqrt(lengths.max())
        rounding = 2 * (width + 4) * np.finfo(np.float64).eps
        for span, block, radius in self._blocks:
            size = block.shape[1]
            scores = self._scores[: k * size].reshape(k, size)
            near = self._near[: k * size].reshape(k, size)
            np.matmul(factors, block, out=scores)
            # A minimum and a comparison down the columns are far quicker than an argmin.
            best = scores.min(axis=0)
            best += rounding * (radius + reach) ** 2
            mark_within(scores, best, near)
            if np.count_nonzero(near) != size:
                settle(near, self.rows[span], centroids)
            np.copyto(scores, near)
            yield span, block, scores

    def _lay_out(self, k: int) -> None:
        """Cuts the rows into blocks with a point in each column, and a last row of ones."""
        count, width = self.rows.shape
        step = max(256, BLOCK_BYTES // (8 * (k + width + 1)) // 64 * 64)
        step = min(step, max(count, 1))
        # One allocation for all blocks is large enough for numpy to ask for huge pages.
        memory = np.empty(count * (width + 1))
        self._k, self._blocks = k, []
        # Kept, since fresh pages in every iteration cost more than the arithmetic on a few blocks.
        self._scores, self._near = np.zeros(k * step), np.zeros(k * step, bool)
        for start in range(0, count, step):
            stop = min(start + step, count)
            block = memory[start * (width + 1) : stop * (width + 1)].reshape(width + 1, -1)
            block[:-1] = self.rows[start:stop].T
            block[:-1] -= self.origin[:, None]
            block[-1] = 1
            radius = float(np.sqrt(squared_lengths(block[:-1].T).max()))
            self._blocks.append((slice(start, stop), block, radius))


def spans(count: int, width: int) -> Iterator[slice]:
    """Runs of rows that stay in the cache together with a few arrays of their size."""
    step = max(1, BLOCK_BYTES // (32 * width))
    return (slice(start, start + step) for start in range(0, count, step))


def mark_within(scores: Rows, limits: Rows, near: NDArray[np.bool_]) -> None:
    """Compares every row with `limits`, which numpy would copy for each if its buffer had room.

    By where the buffer happens to lie, that copy can cost as much as the rest of an iteration.
    """
    usual = np.setbufsize(256)
    try:
        np.less_equal(scores, limits, out=near)
    finally:
        np.setbufsize(usual)


def settle(near: NDArray[np.bool_], rows: Rows, centroids: Floats) -> None:
    """Leaves one centroid marked for each point that has several."""
    unsure = np.flatnonzero(near.sum(axis=0) > 1)
    points = rows[unsure]
    distances = np.full((len(centroids), len(unsure)), np.inf)
    for rival in np.flatnonzero(near[:, unsure].any(axis=1)):
        distances[rival] = squared_lengths(points - centroids[rival])
    near[:, unsure] = False
    near[distances.argmin(axis=0), unsure] = True


def means(totals: Floats, origin: Floats, centroids: Floats) -> Floats:
    """The next centroids. One that has no points stays where it is."""
    sums, counts = totals[:, :-1], totals[:, -1:]
    return np.where(counts > 0, origin + sums / np.where(counts > 0, counts, 1), centroids)


def squared_lengths(vectors: Floats) -> Floats:
    """The squared length of each row."""
    lengths: Floats = np.einsum("ij,ij->i", vectors, vectors)
    return lengths
