"""Dask on two worker processes. Its actors are its quickest way: they bypass the scheduler."""

import os
from collections import Counter
from contextlib import contextmanager
from time import perf_counter

from benchmarks.contenders import batches, each, main, points
from benchmarks.contenders.on_ray import FEW, Worker
from benchmarks.contenders.on_stdlib import _count
from benchmarks.harness.isolation import require_isolation


@contextmanager
def cluster():
    require_isolation()
    from distributed import Client, LocalCluster

    local = {"host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, threads_per_worker=1, **local) as both, Client(both) as client:
        yield client


@contextmanager
def workers(count):
    """A function that calls a method of every actor, and returns their futures."""
    with cluster() as client:
        homes = list(client.nthreads())[:count]
        made = [client.submit(Worker, i, actor=True, workers=[at]) for i, at in enumerate(homes)]
        actors = client.gather(made)
        yield lambda method, *args: [getattr(actor, method)(*args) for actor in actors]


def results(futures):
    return [future.result() for future in futures]


def superstep(n):
    with workers(2) as call:
        return each(lambda: results(call("echo", b"")), min(n, FEW))[0], None


def allreduce(n):
    """The client adds the parts, and the total goes out with the next step."""
    total = None

    def reduce():
        nonlocal total
        first, second = results(call("part", total))
        total = first + second
        return total

    with workers(2) as call:
        results(call("fill"))
        seconds, total = each(reduce, min(n, FEW))
        return seconds, total.sum()


def round_trip(n, size=100):
    payload = b"x" * size
    with workers(1) as call:
        seconds, (answer,) = each(lambda: results(call("echo", payload)), min(n, FEW))
        return seconds, len(answer)


def stream(n):
    """Many batches are in flight at once."""
    waiting, counts = [], []
    with workers(1) as call:
        start = perf_counter()
        for batch in batches(n):
            if len(waiting) == 16:  # each call in flight takes a connection
                counts.append(waiting.pop(0).result())
            waiting += call("take", batch)
        count = max(counts + results(waiting))
        return (perf_counter() - start) / n, count


def array(n):
    import numpy as np

    source = np.arange(float(8 << 20))
    with workers(1) as call:
        seconds, (last,) = each(lambda: results(call("last", source)), min(n, 20))
        return seconds, last


def kmeans(count, n):
    import numpy as np

    from granules_apps.kmeans.kernel import means

    centroids, origin = points(count)[1], np.zeros(8)
    with workers(2) as call:
        results(call("load", count))
        for iteration in range(n + 2):
            if iteration == 2:
                start = perf_counter()
            centroids = means(np.add(*results(call("totals", centroids))), origin, centroids)
        return (perf_counter() - start) / n, centroids.sum()


def wordcount(path):
    from distributed import as_completed

    size, counts = os.path.getsize(path), Counter()
    spans = [(path, size * i // 8, size * (i + 1) // 8) for i in range(8)]
    with cluster() as client:
        for _, part in as_completed(client.map(_count, spans), with_results=True):
            counts.update(part)
    return None, [len(counts), counts.total()]


def start():
    with cluster() as client:
        return None, client.submit(abs, -1).result()


if __name__ == "__main__":
    main(globals())
