"""The map-reduce loop: `Update` broadcasts centroids, and every `Assign` answers for its points."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from granules import Schedule, Task
from granules_apps.kmeans.kernel import Floats, Rows, means
from granules_apps.kmeans.pruning import resident

if TYPE_CHECKING:
    from granules import Context


class Share(Protocol):
    def __call__(self, ctx: Context, /) -> Rows:
        """An instance's points. The shares follow each other in the order of the instances."""


class Review(NamedTuple):
    """Asks for more than totals, once the centroids have stopped or some have no points."""

    centroids: Floats
    empty: Rows
    """Which centroids have no points, and should be moved."""


class Stray(NamedTuple):
    """The point of a cluster that lies farthest from its centroid."""

    distance: float
    cluster: int
    point: Floats


class Findings(NamedTuple):
    """One instance's answer to a `Review`."""

    inertia: float
    sizes: Rows
    labels: Rows | None
    strays: list[Stray]


class Clustering(NamedTuple):
    """The result. `inertia`, `sizes` and `labels` are measured against these `centroids`."""

    centroids: Floats
    inertia: float
    """The sum of the squared distances from each point to its centroid."""
    iterations: int
    converged: bool
    sizes: Rows
    labels: Rows | None


class Assign(Task):
    """The map: keeps a share of the points in memory, and measures them against centroids."""

    transient = ("points",)

    def __init__(self, share: Share, origin: Floats, labels: bool) -> None:
        self.share = share
        self.origin = origin
        self.labels = labels

    def setup(self, ctx: Context) -> None:
        self.points = resident(self.share(ctx), self.origin)

    def run(self, ctx: Context) -> None:
        for request in ctx.receive():
            if isinstance(request, Review):
                ctx.emit(self.review(request))
            else:
                ctx.emit(self.points.totals(request))

    def review(self, request: Review) -> Findings:
        labels, distances = self.points.nearest(request.centroids)
        strays = []
        for row in _farthest(labels, distances) if len(request.empty) else ():
            point, centroid = self.points.rows[row], request.centroids[labels[row]]
            # The mean of equal points may differ from them by rounding. They are no strays.
            if not np.allclose(point - self.origin, centroid - self.origin, rtol=1e-12, atol=0):
                strays.append(Stray(distances[row], int(labels[row]), point.astype(np.float64)))
        sizes = np.bincount(labels, minlength=len(request.centroids))
        return Findings(float(distances.sum()), sizes, labels if self.labels else None, strays)


class Update(Task):
    """The reduce: moves each centroid to the mean of its points, until none moves."""

    schedule = Schedule(on_data="all", at_start=True)

    def __init__(self, start: Floats, origin: Floats, max_iter: int, report_progress: bool) -> None:
        self.start = start
        self.origin = origin
        self.max_iter = max_iter
        self.report_progress = report_progress
        self.iterations = 0
        self.converged = False

    def run(self, ctx: Context) -> None:
        parts = ctx.receive()
        if not parts:
            self.centroids = self.start
            ctx.emit(self.centroids)
        elif isinstance(parts[0], Findings):
            self.conclude(ctx, parts)
        else:
            self.move(ctx, sum(parts[1:], parts[0]))

    def move(self, ctx: Context, totals: Floats) -> None:
        old, self.centroids = self.centroids, means(totals, self.origin, self.centroids)
        self.converged = np.array_equal(old, self.centroids)
        self.iterations += 1
        if self.report_progress:
            ctx.report(self.iterations)
        self.empty = np.flatnonzero(totals[:, -1] == 0)
        if self.done or len(self.empty):
            ctx.emit(Review(self.centroids, self.empty))
        else:
            ctx.emit(self.centroids)

    def conclude(self, ctx: Context, parts: list[Findings]) -> None:
        """Moves empty clusters to the worst served points and goes on, or reports the result."""
        found = [stray for part in parts for stray in part.strays]
        strays: dict[int, Floats] = {}  # one from each cluster, or they would all be neighbours
        for stray in sorted(found, key=lambda stray: (-stray.distance, stray.cluster)):
            strays.setdefault(stray.cluster, stray.point)
        self.converged = self.converged and not strays
        if not self.done:
            for cluster, point in zip(self.empty, strays.values(), strict=False):
                self.centroids[cluster] = point
            ctx.emit(self.centroids)
            return
        inertia = sum(part.inertia for part in parts)
        sizes = np.sum([part.sizes for part in parts], axis=0)
        shares = [part.labels for part in parts if part.labels is not None]
        labels = np.concatenate(shares) if shares else None
        ctx.report(
            Clustering(self.centroids, inertia, self.iterations, self.converged, sizes, labels)
        )
        ctx.finish()

    @property
    def done(self) -> bool:
        return self.converged or self.iterations >= self.max_iter


def _farthest(labels: Rows, distances: Floats) -> Rows:
    """The row of each cluster's farthest point. Of equals the first, however shares are cut."""
    greatest = np.zeros(int(labels.max(initial=0)) + 1)
    np.maximum.at(greatest, labels, distances)
    rows = np.flatnonzero(distances == greatest[labels])
    return rows[np.unique(labels[rows], return_index=True)[1]]
