"""k-means that measures few points, and those cheaply, yet gives the labels of measuring all.

A point's nearest centroid stays so until the centroids have moved, in all, by the gap between its
nearest two (Hamerly's bound). On clustered data that soon leaves a few percent to measure.

Those are measured in single precision, with a bound on the rounding. Most only need to be shown
still nearest to their own centroid, which takes no argmin. The rest are searched, and where
rounding leaves a doubt the plain kernel decides.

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
    spans,
    squared_lengths,
)

FEWEST = 4000
"""With fewer points than this, of 32 columns or less, the bookkeeping costs more than it saves."""

WIDEST = 1e6
"""The grids resolve typical points well only if the farthest is within this many times of them."""

RUN = 1 << 15
"""Points whose bounds are worked out together: few calls into numpy, yet within the cache."""

FEWEST_IN_BLOCK = 1024
"""However many centroids there are, as BLAS packs them again for each block of points."""

FEW_CLUSTERS = 32
"""With more, the points that move are sorted, so that a span of them touches few clusters."""

SWEEP = 0.6
"""If this share of a run is in doubt, measuring it all is quicker than picking those out."""


def resident(rows: Rows, origin: Floats, weights: Floats | None = None) -> Points:
    """The quickest way to measure these rows again and again. Weights are whole numbers."""
    if len(rows) * max(rows.shape[1], 32) >= FEWEST * 32:
        sample = np.abs(rows[:: len(rows) // 256 + 1] - origin)
        typical, unit = np.sort(sample, axis=0)[len(sample) // 2], float(sample.max())
        if unit > 1e-100:
            points = PrunedPoints(rows, origin, weights, unit)
            if points.reach <= WIDEST * np.min(typical, initial=unit, where=typical > 0):
                return points
    return Points(rows, origin, weights)


class PrunedPoints(Points):
    """Single precision counts in `unit`s, so that squares stay within its range."""

    def __init__(self, rows: Rows, origin: Floats, weights: Floats | None, unit: float) -> None:
        super().__init__(rows, origin, weights)
        count, width = rows.shape
        self._in_order = rows.flags.c_contiguous and rows.flags.aligned
        self._scale = 2.0 ** -np.ceil(np.log2(unit))
        self._singles = np.empty((count, width + 1), np.float32)  # and a last column of ones
        self._lengths = np.empty(count, np.float32)
        # numpy is slow to repeat a short row, so it gets as many as there are in a span.
        self._origins = np.tile(origin, (len(rows[next(spans(count, width))]), 1))
        self.reach = 0.0
        """The most that any coordinate is from the origin's."""
        with np.errstate(over="ignore"):
            for span in spans(count, width):
                centred = rows[span] - self._origins[: len(rows[span])]
                self.reach = max(self.reach, float(centred.max()), -float(centred.min()))
                centred *= self._scale
                self._singles[span, :-1] = centred
                self._singles[span, -1] = 1
                self._lengths[span] = squared_lengths(centred)
        room = 2.0 ** ((count if weights is None else int(weights.sum())).bit_length() + 1)
        coarse = 2.0 ** np.ceil(np.log2(self.reach)) * room
        # Adding one of these and taking it away again rounds to its grid.
        self._grids = 1.5 * coarse, 1.5 * coarse * room * 2.0**-53
        self._centroids, self._drift = np.empty((0, 0)), np.float64(0)

    def totals(self, centroids: Floats) -> Floats:
        self._follow(centroids)
        return np.column_stack([self._sums[0] + self._sums[1], self._counts])[:-1]

    def labels(self, centroids: Floats) -> Rows:
        self._follow(centroids)
        return self._labels.copy()

    def _follow(self, centroids: Floats) -> None:
        fresh = centroids.shape != self._centroids.shape
        if fresh:
            self._reset(len(centroids))
        elif np.array_equal(centroids, self._centroids):
            return
        else:
            moves = np.sort(np.sqrt(squared_lengths(centroids - self._centroids))) * self._scale
            self._drift = np.nextafter(self._drift + moves[-2:].sum() * (1 + 1e-9), np.inf)
        self._centroids = centroids.copy()
        # A far centroid may overflow. That leaves no gap, and so the plain kernel decides.
        with np.errstate(over="ignore", invalid="ignore"):
            centred = (centroids - self.origin) * self._scale
            factors = np.column_stack([-2 * centred, squared_lengths(centred)])
            self._factors = factors.astype(np.float32)
            unsure = np.arange(len(self.rows)) if fresh else self._unconfirmed()
            for start in range(0, len(unsure), RUN):
                self._relabel(unsure[start : start + RUN])

    def _reset(self, k: int) -> None:
        count, width = self.rows.shape
        self._labels = np.full(count, k, np.min_scalar_type(k))  # k stands for no cluster
        self._safe_until = np.empty(count)  # the drift at which each must be measured
        self._sums, self._counts = np.zeros((2, k + 1, width)), np.zeros(k + 1)
        self._drift = np.float64(0)
        self._step = min(max(FEWEST_IN_BLOCK, BLOCK_BYTES // (4 * (k + width + 1))), count)
        self._single_scores = np.empty(k * self._step, np.float32)
        self._marks = np.empty(k * self._step, bool)

    def _unconfirmed(self) -> Rows:
        """Measures the points whose bound has run out. Returns those that may have moved."""
        due = self._safe_until <= self._drift
        unsure, picked = [np.empty(0, np.intp)], []
        for start in range(0, len(due), RUN):
            run = slice(start, start + RUN)
            if np.count_nonzero(due[run]) > SWEEP * len(due[run]):
                unsure.append(np.flatnonzero(self._measure(run, self._labels[run])) + start)
            else:
                picked.append(np.flatnonzero(due[run]) + start)
        rest = np.concatenate([unsure[0], *picked])
        for start in range(0, len(rest), RUN):
            which = rest[start : start + RUN]
            unsure.append(which[self._measure(which, self._labels.take(which))])
        return np.concatenate(unsure)

    def _relabel(self, which: Rows) -> None:
        labels = np.empty(len(which), self._labels.dtype)
        if len(close := np.flatnonzero(self._measure(which, labels, search=True))):
            labels[close] = Points(self.rows[which[close]], self.origin).labels(self._centroids)
        before = self._labels.take(which)
        self._labels[which] = labels
        moved = np.flatnonzero(labels != before)
        self._move(which[moved], before[moved], labels[moved])

    def _measure(self, which: Rows | slice, labels: Rows, search: bool = False) -> Rows:
        """Renews the points' bounds, and marks those that may not be nearest to their `labels`.

        With `search`, it first fills those in.
        """
        k, step = len(self._factors), self._step
        own, other = distances = np.empty((2, len(labels)), np.float32)
        columns, numbers = np.arange(step), np.arange(k, dtype=np.min_scalar_type(k - 1))[:, None]
        for start in range(0, len(labels), step):
            span = slice(start, start + step)
            if isinstance(which, slice):
                block = self._singles[which][span]
            else:
                block = self._singles.take(which[span], 0)
            size = len(block)
            flat = self._single_scores[: k * size]
            scores = np.matmul(self._factors, block.T, out=flat.reshape(k, size))
            if search:  # far quicker than an argmin, down the columns or along short rows
                marks = self._marks[: k * size].reshape(k, size)
                mark_within(scores, scores.min(axis=0), marks)
                labels[span] = (marks.view(np.uint8) * numbers).max(axis=0)
            places = labels[span].astype(np.intp)
            places *= size
            places += columns[:size]
            own[span] = flat.take(places)
            flat[places] = np.inf
            scores.min(axis=0, out=other[span])
        # A squared distance D is off by less than r (8 |x|² + 2 D), whatever the centroid.
        rounding = (self.rows.shape[1] + 8) * 2.0**-24
        lengths = self._lengths[which]
        distances += lengths
        error = lengths * (9 * rounding) + 1e-30
        own += error
        other -= error
        np.sqrt(np.clip(distances, 0, 1e30, out=distances), out=distances)
        gaps = np.fmax(other * (1 - 2 * rounding) - own * (1 + 2 * rounding), 0)
        self._safe_until[which] = gaps.astype(np.float64) + self._drift
        unsure: Rows = gaps == 0
        return unsure

    def _move(self, which: Rows, before: Rows, after: Rows) -> None:
        """Takes points from the totals of one cluster, and adds them to another's."""
        size = len(self._counts)
        weights = np.ones(len(which)) if self.weights is None else self.weights[which]
        self._counts += np.bincount(after, weights, size) - np.bincount(before, weights, size)
        if size > FEW_CLUSTERS:
            order = np.argsort(after, kind="stable")
            which, before, after, weights = (a[order] for a in (which, before, after, weights))
        for span in spans(len(which), self.rows.shape[1] + FEW_CLUSTERS // 4):
            # `take` is the quicker, but it would first copy all rows that are not in C order.
            rows = self.rows.take(which[span], 0) if self._in_order else self.rows[which[span]]
            coarse, fine = parts = np.empty((2, *rows.shape))
            np.subtract(rows, self._origins[: len(rows)], out=fine)
            np.add(fine, self._grids[0], out=coarse)
            coarse -= self._grids[0]
            fine -= coarse
            fine += self._grids[1]
            fine -= self._grids[1]
            ends = np.array([after[span], before[span]], np.intp)
            touched = np.bincount(ends.ravel(), minlength=size) > 0
            starts = (np.cumsum(touched) - 1) * len(rows)
            changes = np.zeros((np.count_nonzero(touched), len(rows)))
            gains, losses = starts.take(ends) + np.arange(len(rows))
            changes.ravel()[gains], changes.ravel()[losses] = weights[span], -weights[span]
            self._sums[:, touched] += changes @ parts
