"""k-means that measures only the points whose nearest centroid may have changed.

A point's nearest centroid stays so until the centroids have moved, in all, by the gap between its
nearest two (Hamerly's bound). After the first few iterations that leaves a few percent to measure,
and the labels are exactly those of measuring all.

The totals follow the points that change cluster. So that they do not depend on the way there, each
coordinate is split over two grids that are coarse enough for any sum on them to be exact.
"""

import numpy as np

from granules_apps.kmeans.kernel import (
    BLOCK_BYTES,
    Floats,
    Points,
    Rows,
    mark_within,
    settle,
    squared_lengths,
)

FEWEST = 5000
"""With fewer points than this, the bookkeeping costs more than it saves."""

WIDEST = 1e6
"""The grids resolve typical points well only if the farthest is within this many times of them."""


def resident(rows: Rows, origin: Floats) -> Points:
    """The quickest way to measure these rows again and again."""
    if len(rows) >= FEWEST:
        step = 65536 // rows.shape[1] + 1
        reach = max(np.abs(rows[at : at + step] - origin).max() for at in range(0, len(rows), step))
        typical = np.median(np.abs(rows[:: len(rows) // 1000] - origin), axis=0)
        if 1e-100 < reach <= WIDEST * np.min(typical, initial=reach, where=typical > 0):
            return PrunedPoints(rows, origin, float(reach))
    return Points(rows, origin)


class PrunedPoints(Points):
    """`reach` bounds every coordinate's distance from the origin."""

    def __init__(self, rows: Rows, origin: Floats, reach: float) -> None:
        super().__init__(rows, origin)
        self._radius = reach * np.sqrt(rows.shape[1])
        room = 2.0 ** (len(rows).bit_length() + 1)
        coarse = 2.0 ** np.ceil(np.log2(reach)) * room
        # Adding one of these and taking it away again rounds to its grid.
        self._grids = 1.5 * coarse, 1.5 * coarse * room * 2.0**-53
        self._centroids = np.empty((0, 0))

    def totals(self, centroids: Floats) -> Floats:
        self._follow(centroids)
        coarse, fine = np.split(self._sums[:, :-1], 2, axis=1)
        return np.column_stack([coarse + fine, self._sums[:, -1]])

    def nearest(self, centroids: Floats) -> tuple[Rows, Floats]:
        self._follow(centroids)
        labels, distances = self._labels.copy(), np.empty(len(self.rows))
        for start in range(0, len(labels), 4096):
            span = slice(start, start + 4096)
            distances[span] = squared_lengths(self.rows[span] - centroids.take(labels[span], 0))
        return labels, distances

    def _follow(self, centroids: Floats) -> None:
        (count, width), k = self.rows.shape, len(centroids)
        if centroids.shape != self._centroids.shape:
            self._labels = np.full(count, k, np.min_scalar_type(k))  # k is in no cluster
            self._safe_until = np.full(count, -1.0)  # the drift at which each must be measured
            self._sums, self._drift = np.zeros((k, 2 * width + 1)), 0.0
        else:
            moves = np.sort(np.sqrt(squared_lengths(centroids - self._centroids)))
            self._drift = np.nextafter(self._drift + moves[-2:].sum() * (1 + 1e-12), np.inf)
        self._centroids = centroids.copy()
        centred = centroids - self.origin
        lengths = squared_lengths(centred)
        error = 2 * (width + 4) * np.finfo(float).eps * (self._radius + np.sqrt(lengths.max())) ** 2
        doubtful = np.flatnonzero(self._safe_until <= self._drift)
        step = max(256, BLOCK_BYTES // (8 * (k + width + 1)))
        factors = np.column_stack([-2 * centred, lengths])
        for start in range(0, len(doubtful), step):
            self._measure(doubtful[start : start + step], factors, error)

    def _measure(self, which: Rows, factors: Floats, error: float) -> None:
        rows, k = self.rows.take(which, 0), len(factors)
        block = np.ones((rows.shape[1] + 1, len(which)))
        np.subtract(rows.T, self.origin[:, None], out=block[:-1])
        scores = factors @ block
        best = scores.min(axis=0)
        near = np.empty(scores.shape, bool)
        mark_within(scores, best + error, near)
        if np.count_nonzero(near) != len(which):
            settle(near, rows, self._centroids)
        labels = (np.arange(k, dtype=np.float32) @ near.astype(np.float32)).astype(np.intp)
        scores[labels, np.arange(len(which))] = np.inf
        own = np.einsum("ij,ij->j", block[:-1], block[:-1])
        nearest = np.sqrt(np.abs(best + own) + 2 * error)
        second = np.sqrt(np.maximum(scores.min(axis=0) + own - 2 * error, 0))
        self._safe_until[which] = self._drift + (second - nearest)
        before = self._labels.take(which)
        if len(moved := np.flatnonzero(labels != before)):
            self._labels[which] = labels
            self._move(block.take(moved, 1), before[moved], labels[moved])

    def _move(self, block: Floats, before: Rows, after: Rows) -> None:
        coarse = block[:-1] + self._grids[0] - self._grids[0]
        fine = block[:-1] - coarse + self._grids[1] - self._grids[1]
        change, columns = np.zeros((len(self._sums) + 1, len(after))), np.arange(len(after))
        change[after, columns], change[before, columns] = 1, -1
        self._sums += change[:-1] @ np.vstack([coarse, fine, block[-1:]]).T
