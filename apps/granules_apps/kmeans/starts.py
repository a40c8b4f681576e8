"""Where k-means starts: the best of many k-means++ starts, each tried on a sample."""

from __future__ import annotations

import numpy as np

from granules_apps.kmeans.kernel import Floats, Points, Rows, means, spans, squared_lengths
from granules_apps.kmeans.pruning import resident

SAMPLE = 8192
"""About how many points stand for a larger input."""

WEIGHT_STEPS = 64
"""The weight of a point of the sample that stands only for itself."""

MOST_STARTS = 50
"""Two starts in five find the best clustering of Iris, so 50 miss it once in 10¹¹ runs."""

FEWEST_STARTS = 3
WORK = 3e7
"""The budget that sets the number of starts: the multiply-adds of one iteration of them all."""

TRIAL_ITERATIONS = 30

CANCELLED = 1e-4
"""A squared distance below this share of a point's squared length is mostly rounding."""


def middle(rows: Rows) -> Floats:
    """A place among the points that outliers do not move."""
    centre: Floats = np.median(rows[:: max(1, len(rows) // 1000)].astype(np.float64), axis=0)
    return centre


def choose_start(
    rows: Rows, k: int, origin: Floats, rng: np.random.Generator, starts: int | None = None
) -> Floats:
    """The centroids to start from."""
    sample, weights = _sample(rows, max(SAMPLE, 20 * k), origin, rng)
    if starts is None:
        cost = len(sample) * k * (sample.shape[1] + 1)
        starts = int(np.clip(WORK / cost, FEWEST_STARTS, MOST_STARTS))
    points = resident(sample, origin, weights)
    trials = (_try(points, seeds) for seeds in plus_plus(sample, weights, k, origin, rng, starts))
    _, seeds, settled = min(trials, key=lambda trial: trial[0])
    # A small input starts from the seeds, so that its iterations are all counted and capped.
    return seeds if len(sample) == len(rows) else settled


def plus_plus(
    rows: Floats, weights: Floats, k: int, origin: Floats, rng: np.random.Generator, starts: int
) -> Floats:
    """Greedy k-means++: each seed is the best of a few, drawn by distance from those so far.

    It makes that many `starts` side by side, so that one product serves a step of them all. That
    is in single precision, and the distances that cancel in it are measured again.
    """
    centred = rows - origin
    unit = float(np.abs(centred).max()) or 1.0
    centred /= unit
    lengths = squared_lengths(centred)
    columns = np.ones((rows.shape[1] + 2, len(rows)), np.float32)
    columns[:-2], columns[-2] = centred.T, lengths
    blurred = (lengths * CANCELLED + 1e-30).astype(np.float32)
    each = np.arange(starts)

    def draw(odds: Floats, count: int) -> Rows:
        ladders = np.cumsum(odds, axis=1)
        marks = rng.random((starts, count)) * ladders[:, -1:]
        pairs = zip(ladders, marks, strict=True)
        return np.array([ladder[:-1].searchsorted(mark, side="right") for ladder, mark in pairs])

    def distances_from(picks: Rows) -> Floats:
        factors = np.column_stack([-2 * centred[picks], np.ones(len(picks)), lengths[picks]])
        rough = factors.astype(np.float32) @ columns
        pick, row = np.divmod(np.flatnonzero(rough <= blurred), len(rows))
        distances: Floats = rough.astype(np.float64)
        for span in spans(len(row), rows.shape[1]):
            gaps = rows.take(row[span], 0) - rows.take(picks[pick[span]], 0)
            distances[pick[span], row[span]] = squared_lengths(gaps / unit)
        return distances

    seeds = [draw(np.tile(weights, (starts, 1)), 1)[:, 0]]
    nearest = distances_from(seeds[0])
    while len(seeds) < k:
        picks = draw(weights * nearest, 2 + int(np.log(k)))
        outcomes = distances_from(picks.ravel()).reshape(starts, -1, len(rows))
        np.minimum(outcomes, nearest[:, None], out=outcomes)
        best = (outcomes @ weights).argmin(axis=1)
        seeds.append(picks[each, best])
        nearest = outcomes[each, best]
    chosen: Floats = rows[np.transpose(seeds)]
    return chosen


def _try(points: Points, seeds: Floats) -> tuple[float, Floats, Floats]:
    """The inertia that `seeds` lead to, the seeds, and the centroids that they become."""
    centroids = seeds
    for _ in range(TRIAL_ITERATIONS):
        old, centroids = centroids, means(points.totals(centroids), points.origin, centroids)
        if np.array_equal(old, centroids):
            break
    _, distances = points.nearest(centroids)
    return float(np.average(distances, weights=points.weights)), seeds, centroids


def _sample(
    rows: Rows, size: int, origin: Floats, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """About `size` points, and whole weights in proportion to how many each stands for.

    Half are drawn evenly and half by squared distance from the origin, since an even sample
    would miss a small cluster far from the rest.
    """
    if len(rows) <= size:
        return rows.astype(np.float64), np.ones(len(rows))
    chance = np.empty(len(rows))
    for span in spans(*rows.shape):
        chance[span] = squared_lengths(rows[span] - origin)
    chance /= chance.sum() or 1
    chance += 1 / len(rows)
    chance *= size / 2
    chosen = np.flatnonzero(rng.random(len(rows), np.float32) < chance)
    weights = np.round(WEIGHT_STEPS / np.minimum(chance[chosen], 1))
    return rows[chosen].astype(np.float64, copy=False), weights
