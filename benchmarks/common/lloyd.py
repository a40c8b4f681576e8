"""k-means on the app's kernel, for any contender that has an all-reduce."""

from time import perf_counter

import numpy as np

from benchmarks.contenders import points
from granules_apps.kmeans.kernel import Points, means


def iterate(count, n, index, size, allreduce):
    rows, centroids = points(count, index, size)
    origin = np.zeros(8)
    mine = Points(rows, origin)
    for iteration in range(n + 2):
        if iteration == 2:
            start = perf_counter()
        centroids = means(allreduce(mine.totals(centroids)), origin, centroids)
    return (perf_counter() - start) / n, centroids.sum()
