"""Where k-means starts: the best of many k-means++ starts, each tried on a sample."""

from __future__ import annotations

import numpy as np

from granules_apps.kmeans.kernel import Floats, Points, Rows, means, squared_lengths

SAMPLE = 8192
"""About how many points stand for a larger input."""

MOST_STARTS = 50
"""Two starts in five find the best clustering of Iris, so 50 miss it once in 10¹¹ runs."""

FEWEST_STARTS = 3
WORK = 3e7
"""The budget that sets the number of starts: the multiply-adds of one iteration of them all."""

TRIAL_ITERATIONS = 30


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
    points = Points(sample, origin, weights)
    trials = (_try(points, plus_plus(sample, weights, k, origin, rng)) for _ in range(starts))
    _, seeds, settled = min(trials, key=lambda trial: trial[0])
    # A small input starts from the seeds, so that its iterations are all counted and capped.
    return seeds if len(sample) == len(rows) else settled


def plus_plus(
    rows: Floats, weights: Floats, k: int, origin: Floats, rng: np.random.Generator
) -> Floats:
    """Greedy k-means++: each seed is the best of a few, drawn by distance from those so far."""
    centred = rows - origin
    lengths = squared_lengths(centred)

    def draw(odds: Floats, count: int) -> Rows:
        ladder = np.cumsum(odds)
        picks: Rows = ladder[:-1].searchsorted(rng.random(count) * ladder[-1], side="right")
        return picks

    def distances_from(picks: Rows) -> Floats:
        distances: Floats = -2 * centred[picks] @ centred.T + lengths + lengths[picks, None]
        pick, row = np.nonzero(distances <= 1e-9 * lengths)  # these have cancelled
        distances[pick, row] = squared_lengths(rows[row] - rows[picks[pick]])
        return distances

    seeds = list(draw(weights, 1))
    nearest = distances_from(np.array(seeds))[0]
    while len(seeds) < k:
        picks = draw(weights * nearest, 2 + int(np.log(k)))
        outcomes = np.minimum(distances_from(picks), nearest)
        best = (outcomes @ weights).argmin()
        seeds.append(picks[best])
        nearest = outcomes[best]
    return rows[seeds]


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
    """About `size` points, and how many each stands for.

    Half are drawn evenly and half by squared distance from the origin, since an even sample
    would miss a small cluster far from the rest.
    """
    if len(rows) <= size:
        return rows.astype(np.float64), np.ones(len(rows))
    step = max(1, 65536 // rows.shape[1])
    chance = np.empty(len(rows))
    for start in range(0, len(rows), step):
        chance[start : start + step] = squared_lengths(rows[start : start + step] - origin)
    chance /= chance.sum() or 1
    chance += 1 / len(rows)
    chance *= size / 2
    chosen = np.flatnonzero(rng.random(len(rows), np.float32) < chance)
    return rows[chosen].astype(np.float64), 1 / np.minimum(chance[chosen], 1)
