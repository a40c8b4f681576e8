"""A host for test_chaos.py: runs one job in the current folder, and prints its answer."""

import hashlib
import sqlite3
import sys
import time
from contextlib import closing

from granules import Checkpoint, Graph, Runtime, Schedule, Task, dataset


def kmeans(rt, checkpoint):
    import numpy as np

    from granules_apps.kmeans import kmeans

    points = np.random.default_rng(0).random((40_000, 6))
    found = kmeans(points, 24, rt, init=points[:24], max_iter=120, checkpoint=checkpoint)
    return found.centroids.tolist(), found.iterations, found.labels.tolist()


def wordcount(rt, checkpoint):
    from granules_apps.wordcount import wordcount

    return sorted(wordcount(sys.argv[4], rt, checkpoint=checkpoint).items())


class Ring(Task):
    schedule = Schedule(count=150, every=0.002)

    def __init__(self):
        self.value = 1

    def run(self, ctx):
        drawn = int(ctx.rng.integers(1000))
        self.value = (31 * self.value + sum(ctx.sync()) + ctx.allreduce(drawn)) % 1_000_003
        ctx.send((ctx.index + 1) % ctx.size, self.value)  # for the next round
        ctx.report((ctx.round, ctx.index, self.value))


def gang(rt, checkpoint):
    return sorted(rt.submit(Ring(), instances=3, gang=True, seed=1, checkpoint=checkpoint).result())


class Store(Task):
    def __init__(self):
        self.count = 0

    def run(self, ctx):
        for n in ctx.read("in"):
            self.count += 1
            ctx.write("out", [{"n": n}])
        if self.count >= 300:
            ctx.finish()


def stream(rt, checkpoint, from_host=False):
    def source(ctx):
        if not from_host or ctx.index == 0:
            ctx.publish("numbers", 1000 * ctx.index + ctx.round)

    graph = Graph()
    graph.add(source, 2, schedule=Schedule(count=150, every=0.002))
    table = dataset("sqlite", "out.db", table="numbers")
    graph.add(Store(), datasets={"in": dataset("stream", "numbers"), "out": table})
    job = rt.submit(graph, checkpoint=checkpoint)
    for n in range(1000, 1150) if from_host else ():
        rt.stream("numbers").publish(n)
        time.sleep(0.002)
    job.result()
    with closing(sqlite3.connect("out.db")) as database:
        return database.execute("SELECT n FROM numbers ORDER BY n").fetchall()


name, transport, victim = sys.argv[1:4]
# What a host has published may die with it, so only one that stays alive publishes.
options = {"from_host": True} if (name, victim) == ("stream", "node") else {}
saving = None if victim == "nobody" else Checkpoint("saved", every=0.02, restarts=10)
with Runtime(nodes=2, transport=transport) as runtime:
    answer = globals()[name](runtime, saving, **options)
print(hashlib.sha256(repr(answer).encode()).hexdigest())
