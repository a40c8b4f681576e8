"""The gangs whose times are predicted. Each makes its own input, and reports next to nothing."""

import numpy as np

from examples.halo import diffuse_block
from examples.heat import Band
from examples.summa import multiply_block
from granules import Task
from granules_apps.kmeans.kernel import Points, means


class Product(Task):
    """A band of A stays with each member, and the panels of B go round the ring `laps` times."""

    def __init__(self, size, laps, rows=None):
        self.size, self.laps, self.rows = size, laps, rows or size

    def setup(self, ctx):
        self.band = ctx.rng.random((self.rows // ctx.size, self.size))
        self.panel = ctx.rng.random((self.size, self.size // ctx.size))

    def run(self, ctx):
        panel, total = self.panel, 0.0
        for _ in range(self.laps * ctx.size):
            total += (self.band @ panel)[0, 0]
            ctx.send((ctx.index + 1) % ctx.size, panel)
            (panel,) = ctx.sync()
        ctx.report(total)


def thin_product(size, laps):
    return Product(size, laps, rows=4)


class Means(Task):
    """Lloyd's iterations on points of 8 numbers, with k = 16."""

    def __init__(self, size, iterations):
        self.size, self.iterations = size, iterations

    def setup(self, ctx):
        self.origin = np.full(8, 0.5)
        self.centroids = np.random.default_rng(0).random((16, 8))
        self.points = Points(ctx.rng.random((self.size // ctx.size, 8)), self.origin)
        self.points.totals(self.centroids)  # which lays the points out

    def run(self, ctx):
        for _ in range(self.iterations):
            totals = ctx.allreduce(self.points.totals(self.centroids))
            self.centroids = means(totals, self.origin, self.centroids)
        ctx.report(self.centroids)


class Sums(Task):
    """All-reduces of `size` MB, and no work."""

    def __init__(self, size, count):
        self.size, self.count = size, count

    def setup(self, ctx):
        self.value = np.ones(int(self.size * 125_000))

    def run(self, ctx):
        for _ in range(self.count):
            total = ctx.allreduce(self.value)
        ctx.report(total[0])


class Halo(Task):
    def __init__(self, size, steps):
        self.size, self.steps = size, steps

    def setup(self, ctx):
        self.cube = ctx.rng.random((self.size,) * 3)

    def run(self, ctx):
        ctx.report(diffuse_block(ctx, self.cube, self.steps)[1][0, 0, 0])


class Summa(Task):
    def __init__(self, size, products):
        self.size, self.products = size, products

    def setup(self, ctx):
        self.matrix = ctx.rng.random((self.size, self.size))

    def run(self, ctx):
        for _ in range(self.products):
            ctx.report(multiply_block(ctx, self.matrix, self.matrix)[1][0, 0])


class Heat(Band):
    def result(self):
        return self.now[1, 1]
