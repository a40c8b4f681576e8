"""k-means, as a map-reduce loop over points that stay in the nodes' memory."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, TypeAlias

import attrs
import numpy as np

import granules
from granules import DatasetError, Graph
from granules_apps.jobs import attending
from granules_apps.kmeans.kernel import Floats
from granules_apps.kmeans.sources import RandomPoints, Source, open_points
from granules_apps.kmeans.starts import choose_start, middle
from granules_apps.kmeans.table import TableFormat
from granules_apps.kmeans.tasks import Assign, Clustering, Update

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from granules import Checkpoint, Runtime

__all__ = ["Clustering", "RandomPoints", "TableFormat", "kmeans"]

Given: TypeAlias = "str | os.PathLike[str] | ArrayLike"


def kmeans(
    points: Given | RandomPoints,
    k: int,
    runtime: Runtime | None = None,
    *,
    init: Given | None = None,
    seed: int = 0,
    starts: int | None = None,
    max_iter: int = 300,
    labels: bool = True,
    form: TableFormat | None = None,
    note: Callable[[str], object] = lambda text: None,
    progress: Callable[[int], object] | None = None,
    checkpoint: Checkpoint | str | os.PathLike[str] | None = None,
) -> Clustering:
    """Groups `points`, a file or an array with a point in each row, into `k` clusters.

    It starts from the centroids in `init` and keeps their order. Without them it starts from the
    best of `starts` k-means++ starts, and sorts the centroids. `form` says how to read a text
    file, and `note` is told what was left out of it. `progress` is called with the iterations so
    far, unless there is a `checkpoint`. Without a `runtime` it starts one of its own. Bad input
    raises `DatasetError`.
    """
    for name, value in ("k", k), ("starts", starts), ("max_iter", max_iter):
        if value is not None and not (isinstance(value, int | np.integer) and value >= 1):
            raise ValueError(f"{name} must be a whole number, at least 1, not {value!r}")
    form = form or TableFormat()
    source = open_points(points, "points", form, note)
    if k > source.count:
        raise DatasetError(f"{source.name}: k is {k}, above the number of points, {source.count}")
    origin = middle(source.rows)
    if init is None:
        start = choose_start(source.rows, k, origin, np.random.default_rng(seed), starts)
    else:
        try:
            given = open_points(init, "init", TableFormat(), note)
        except DatasetError:  # `form` describes the points, and applies here only if it must
            given = open_points(init, "init", attrs.evolve(form, columns=()), note)
        start = _given_start(given, k, source)

    with granules.Runtime() if runtime is None else nullcontext(runtime) as rt:
        graph = Graph()
        assign = graph.add(
            Assign(source.share_on(rt), origin, labels),
            instances=rt.cores,
            datasets=source.datasets,
        )
        report_progress = progress is not None and checkpoint is None
        update = graph.add(Update(start, origin, max_iter, report_progress))
        graph.connect(assign, update)
        graph.connect(update, assign, route="broadcast", feedback=True)
        job = rt.submit(graph, checkpoint=checkpoint)
        with attending(job, None):
            # What iterating has taken, a later run is not given.
            for report in job if checkpoint is None else job.result():
                if isinstance(report, Clustering):
                    result = report
                elif progress:
                    progress(report)

    order = np.lexsort(result.centroids.T[::-1]) if init is None else np.arange(k)
    return result._replace(
        centroids=result.centroids[order],
        sizes=result.sizes[order],
        labels=None if result.labels is None else np.argsort(order)[result.labels],
    )


def _given_start(init: Source, k: int, points: Source) -> Floats:
    rows, width = init.rows, points.rows.shape[1]
    names = points.columns
    if names and len(set(names)) == width and set(names) <= set(init.columns):
        rows = rows[:, [init.columns.index(name) for name in names]]
    elif k == 1 and rows.shape == (width, 1):  # one centroid, given as a vector
        rows = rows.T
    if rows.shape != (k, width):
        raise DatasetError(
            f"{init.name}: has {len(rows)} rows of {rows.shape[1]} numbers, "
            f"but k = {k} on {points.name} needs {k} rows of {width}"
        )
    return rows.astype(np.float64)
