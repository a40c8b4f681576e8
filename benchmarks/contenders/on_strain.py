"""Granules where benchmarks seldom look: too few cores, bad neighbours, and ten times the size."""

import subprocess
import sys
from contextlib import contextmanager
from time import monotonic, perf_counter

from benchmarks.contenders import main, on_granules, on_stdlib, punctuality
from benchmarks.contenders.on_granules import Ticker, runtime
from granules import Schedule


@contextmanager
def busy_neighbour():
    neighbour = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        yield
    finally:
        neighbour.kill()
        neighbour.wait()


def superstep_beside_neighbour(n):
    with busy_neighbour():
        return on_granules.superstep(n)


def barrier_beside_neighbour(n):
    with busy_neighbour():
        return on_stdlib.superstep(n)


def timer_beside_computation(rounds):
    def compute(ctx):
        while not ctx.cancelled:
            sum(range(1000))

    with runtime() as rt:
        rt.submit(compute, instances=rt.cores)
        schedule = Schedule(every=0.05, count=rounds + 1, missed="all")
        return punctuality(rt.submit(Ticker(), schedule=schedule).result(), 0.05, "lateness")


def scale(work, size, figure):
    """Time or peak memory for each unit of work."""
    from benchmarks.common.usage import peak_memory

    with runtime() as rt:
        start = perf_counter()
        units = globals()[f"_{work}"](rt, size)
        return (perf_counter() - start if figure == "time" else peak_memory()) / units, None


def _tasks(rt, count):
    job = rt.submit(lambda ctx: monotonic(), instances=count, schedule=Schedule(count=5))
    job.result()
    return count


def _text(rt, path):
    from granules_apps.wordcount import wordcount

    return wordcount(path, rt).total() / 1e6


def _points(rt, count):
    from granules_apps.kmeans import RandomPoints, kmeans

    first = RandomPoints(count).rows(0, 16)
    kmeans(RandomPoints(count), 16, rt, init=first, max_iter=5, labels=False)
    return count / 1e6


if __name__ == "__main__":
    main(globals())
