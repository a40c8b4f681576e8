"""Jobs with checkpoints. Each of two instances has 5 MB of state that no checkpoint has seen."""

import os
import signal
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic, perf_counter

import numpy as np

from benchmarks.contenders import main, points
from granules import Checkpoint, Graph, Runtime, Schedule, Task
from granules_apps.kmeans.kernel import Points, means

STATE = 5_000_000 // 8


def folder():
    """Beside the user's files, as the temporary folder may be in memory."""
    return TemporaryDirectory(prefix=".checkpoints-", dir=Path.cwd())


class Assign(Task):
    transient = ("points",)

    def __init__(self, count):
        self.count = count

    def setup(self, ctx):
        self.points = Points(points(self.count, ctx.index, ctx.size)[0], np.zeros(8))
        self.state = ctx.rng.random(STATE)

    def run(self, ctx):
        for centroids in ctx.receive():
            self.state[ctx.round % 512 :: 512] += 1  # every page changes
            ctx.emit(self.points.totals(centroids))


class Update(Task):
    schedule = Schedule(on_data="all", at_start=True)

    def __init__(self, centroids, n):
        self.centroids, self.n = centroids, n

    def run(self, ctx):
        if parts := ctx.receive():
            self.centroids = means(parts[0] + parts[1], np.zeros(8), self.centroids)
        if ctx.round == 2:
            self.start = perf_counter()
        if ctx.round == self.n + 2:
            ctx.report(((perf_counter() - self.start) / self.n, self.centroids.sum()))
            ctx.finish()
        else:
            ctx.emit(self.centroids)


def kmeans(count, n, every):
    graph = Graph()
    assign, update = graph.add(Assign(count), 2), graph.add(Update(points(count)[1], n))
    graph.connect(assign, update)
    graph.connect(update, assign, route="broadcast", feedback=True)
    with folder() as path, Runtime(nodes=2) as rt:
        return rt.submit(graph, checkpoint=every and Checkpoint(path, every)).result()[0]


class Victim(Task):
    schedule = Schedule(every=0.01)

    def setup(self, ctx):
        self.state, self.back = ctx.rng.random(STATE), False

    def restored(self, ctx):
        self.back = True

    def run(self, ctx):
        if self.back:
            ctx.report(monotonic())
            ctx.finish()
        elif ctx.round == ctx.index == 0:
            ctx.report(os.getpid())


def recovery():
    with folder() as path, Runtime(nodes=2) as rt:
        job = rt.submit(Victim(), instances=2, checkpoint=Checkpoint(path, 1))
        pid, killed = next(iter(job)), monotonic()
        os.kill(pid, signal.SIGKILL)
        return max(job.result()) - killed, None


if __name__ == "__main__":
    main(globals())
