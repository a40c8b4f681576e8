"""`map` on two workers, and scikit-learn's grid search on a joblib backend."""

import tempfile
from functools import cache

import numpy as np

from benchmarks.common import warm
from benchmarks.contenders import closed_at_end, main, timed
from benchmarks.harness.workload import EXTRA, Contender, Row, Workload

STDLIB = "ProcessPoolExecutor"
CHUNKS = 2, 4, 10, 30, 100  # how many the calls are cut into, to find the best chunk size


def workloads(size):
    pools = "Granules", STDLIB, "Pool", "loky", "mpire", "joblib"
    contenders = [Contender(name, __name__, "run_map", {"pool": name}) for name in pools]
    tiny = {"items": "numbers", "n": size.of(100_000)}
    arrays = {"n": 24, "length": size.of(1 << 20), "chunk": 1}
    rows = [
        Row("map of 1e5 tiny calls", tiny | {"chunk": 1000}, peers=pools[1:-1]),
        Row("map, 8MB argument each", arrays | {"items": "arrays"}),
        Row("map, the same 8MB each", arrays | {"items": "one array"}, {"joblib": 1}),
        Row("tiny calls, no chunksize", tiny | {"chunk": None}, {STDLIB: 1}, pools[1:3], EXTRA),
    ]
    yield Workload("executor", "An executor's map, for each call", {}, contenders, rows=rows)

    backends = [Contender(b, __name__, "search", {"backend": b.lower()}) for b in pools[::3]]
    options = {"samples": size.of(2000, least=100), "seed": size.seed}
    rows = [Row("GridSearchCV, 120 fits", options, group=EXTRA, rehearsal="search")]
    yield Workload("joblib", "scikit-learn on a joblib backend", {}, backends, rows=rows)


def square(number):
    return number * number


def total(array):
    return float(array.sum())


def _start(pool):
    """That pool's `map(function, items, chunksize=)`. joblib finds its own chunk size."""
    if pool == "Granules":
        return warm.runtime().executor().map
    if pool == "Pool":
        return warm.pool().map
    if pool == "loky":
        return warm.loky_executor().map
    if pool == STDLIB:
        from concurrent.futures import ProcessPoolExecutor

        return closed_at_end(ProcessPoolExecutor(2, warm.FORK)).map
    if pool == "mpire":
        from mpire import WorkerPool

        workers = closed_at_end(WorkerPool(2, keep_alive=True))
        return lambda function, items, chunksize: workers.map(function, items, chunk_size=chunksize)
    from joblib import Parallel, delayed

    parallel = closed_at_end(Parallel(2, temp_folder=tempfile.gettempdir()))
    return lambda function, items, chunksize: parallel(map(delayed(function), items))


@cache
def _map_of(pool):
    apply = _start(pool)
    list(apply(total, [np.ones(2)] * 20, chunksize=1))
    return apply


def run_map(pool, items, n, chunk, length=0):
    """Without `chunk`, Granules is given none, and a peer counts with the best of several."""
    apply, function = _map_of(pool), square if items == "numbers" else total
    arguments = {
        "numbers": lambda: range(n),
        "arrays": lambda: [np.full(length, float(i)) for i in range(n)],
        "one array": lambda: [np.ones(length)] * n,
    }[items]()

    def once(**options):
        seconds, values = timed(lambda: list(apply(function, arguments, **options)))
        return seconds / n, sum(values)

    if chunk:
        return once(chunksize=chunk)
    if pool == "Granules":
        return once()
    return min(once(chunksize=-(-n // parts)) for parts in CHUNKS)


def search(backend, samples, seed):
    import joblib
    from sklearn.datasets import make_classification
    from sklearn.model_selection import GridSearchCV
    from sklearn.tree import DecisionTreeClassifier

    if backend == "granules":
        import granules_plugins.joblib  # noqa: F401 (it registers the backend)

    points, classes = make_classification(samples, 20, random_state=seed)
    grid = {"max_depth": [2, 3, 4, 6, 8, 12], "min_samples_leaf": [1, 4, 16, 64]}
    model = GridSearchCV(DecisionTreeClassifier(random_state=0), grid, n_jobs=2)
    with joblib.parallel_config(backend=backend):
        seconds, _ = timed(model.fit, points, classes)
    return seconds, model.cv_results_["mean_test_score"].tolist()


if __name__ == "__main__":
    main(globals())
