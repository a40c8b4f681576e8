"""The k-means app: from the same start, for as many passes, with labels. The result is the inertia.

faiss computes in float32, and the others in float64. With "own init" each contender has its default
start, so the inertias need only be within 35%. faiss is left out there: its start is far worse.
"""

from functools import cache, partial

import numpy as np

from benchmarks import inputs
from benchmarks.common import warm
from benchmarks.contenders import main, timed
from benchmarks.harness.workload import Contender, Row, Workload

SKLEARN, INTEL = "scikit-learn", "sklearnex"


def workloads(size):
    def row(name, tolerance=2e-3, peers=None, **options):
        return Row(name, options, {SKLEARN: 1}, peers, tolerance=tolerance)

    few, many = size.of(50_000, least=2000), size.of(500_000)
    own = {"tolerance": 0.35, "peers": (SKLEARN, INTEL), "own_start": True}
    rows = [
        row("d=128 k=256 5e4, 10 passes", shape=(few, 128), k=256, spread=0.3, passes=10),
        row("uniform d=8 k=16 5e5, 20 passes", shape=(many, 8), k=16, passes=20),
        row("d=64 k=64 blobs 5e4, own init", shape=(few, 64), k=64, spread=1.5, passes=300, **own),
        row("csv 5e5 x 8, 10 passes", path=partial(inputs.points, size), k=16, passes=10),
    ]
    libraries = "Granules", SKLEARN, INTEL, "faiss"
    contenders = [Contender(name, __name__, "fit", {"library": name}) for name in libraries]
    yield Workload("kmeans", "The k-means app", {"seed": size.seed}, contenders, rows=rows)


def _granules(points, k, first, passes):
    from granules_apps.kmeans import kmeans

    quiet = {"note": lambda _: None}
    return kmeans(points, k, warm.runtime(), init=first, max_iter=passes, **quiet).inertia


def _loaded(points):
    import polars as pl

    return pl.read_csv(points).to_numpy(order="c") if isinstance(points, str) else points


def _scikit(package, points, k, first, passes):
    from importlib import import_module

    start = "k-means++" if first is None else first
    options = {"init": start, "n_init": 1, "max_iter": passes, "tol": 0, "random_state": 0}
    return import_module(f"{package}.cluster").KMeans(k, **options).fit(_loaded(points)).inertia_


def _faiss(points, k, first, passes):
    import faiss

    points = _loaded(points).astype(np.float32)
    unsampled = {"min_points_per_centroid": 1, "max_points_per_centroid": 1 << 24}
    model = faiss.Kmeans(points.shape[1], k, niter=passes, **unsampled)
    model.train(points, init_centroids=first.astype(np.float32))
    distances, _labels = model.index.search(points, 1)
    return distances.sum(dtype=float)


@cache
def _warmed(library):
    scikit = {SKLEARN: partial(_scikit, "sklearn"), INTEL: partial(_scikit, "sklearnex")}
    function = {"Granules": _granules, "faiss": _faiss, **scikit}[library]
    points = np.random.default_rng(0).random((2000, 4))
    function(points, 4, points[:4], 2)
    return function


def fit(library, k, passes, seed, shape=None, spread=None, path=None, own_start=False):
    """On the file at `path`, or on clusters whose centres have that `spread`, or on no clusters."""
    rng = inputs.Size(seed=seed).rng()
    if path:
        points = np.loadtxt(path, delimiter=",", skiprows=1, max_rows=k)
    elif spread:
        centres = rng.normal(size=(k, shape[1]))
        points = spread * centres[rng.integers(0, k, shape[0])] + rng.normal(size=shape)
    else:
        points = rng.random(shape)
    first = None if own_start else points[:k]
    seconds, inertia = timed(_warmed(library), path or points, k, first, passes)
    return seconds, float(inertia)


if __name__ == "__main__":
    main(globals())
