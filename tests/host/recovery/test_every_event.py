"""Random graphs in virtual time, broken at each of their rounds in turn.

At round n the job is suspended and submitted again, and a few rounds later its attempt is given up
as if a node had died. So the real pause, snapshot, store, restore and rollback run from every point
of the job. There is one node and no process dies: test_chaos.py has those.
"""

import builtins
import os
import random
import time

import pytest

from granules import Checkpoint, Graph, NodeLost, Schedule, Task
from granules.testing import VirtualRuntime

GRAPHS = 3 if "GRANULES_CHAOS_RUNS" not in os.environ else 60


class Step(Task):
    """Its reports depend on every message and draw, but not on how messages fall into rounds."""

    def __init__(self, name, kind, sends, limit=None):
        self.name, self.kind, self.sends, self.limit = name, kind, sends, limit
        self.total = self.count = 0

    def run(self, ctx):
        builtins.on_round(ctx)
        for value in getattr(self, self.kind)(ctx):
            self.total, self.count = self.total + value, self.count + 1
            ctx.report((self.name, ctx.index, value))
            if self.sends:
                ctx.emit(value, key=value, to=f"from {self.name}")

    def source(self, ctx):
        return [int(ctx.rng.integers(100)) + ctx.round for _ in range(2)]

    def gang(self, ctx):
        value = ctx.allreduce(int(ctx.rng.integers(100))) + sum(ctx.sync())
        ctx.send((ctx.index + 1) % ctx.size, value)
        return [value]

    def relay(self, ctx):
        return [3 * value + 1 for value in ctx.receive(limit=self.limit)]

    def whole(self, ctx):
        parts = ctx.receive()
        return [sum(n * part for n, part in enumerate(parts, ctx.round))] if parts else []

    def loop(self, ctx):
        values = ctx.receive(limit=self.limit)
        for value in values:
            if value > 20:
                ctx.emit(value // 8, key=value, to=f"back to {self.name}")
        return values

    def teardown(self, ctx):
        ctx.report((self.name, ctx.index, self.total, self.count))


def random_graph(seed):
    rng, graph = random.Random(seed), Graph()
    kinds = [["source", "gang"][seed % 2], ["whole", "relay", "loop"][seed % 3]]
    kinds += rng.choices(["relay", "loop"], k=rng.randint(0, 2))
    before = None
    for number, kind in enumerate(kinds):
        name = f"{kind}{number}"
        schedule = Schedule(on_data="all" if kind == "whole" else True)
        if before is None:
            schedule = Schedule(count=3, every=rng.choice([None, 5, 60]), delay=rng.choice([0, 7]))
        task = Step(name, kind, number < len(kinds) - 1, rng.choice([None, 1, 2]))
        size = rng.randint(1, 2) + (kind == "gang")
        stage = graph.add(task, size, name=name, schedule=schedule, gang=kind == "gang")
        if before is not None:
            route, capacity = rng.choice(["key", "broadcast"]), rng.choice([1, 100, None])
            graph.connect(before, stage, route, name=f"from {before.name}", capacity=capacity)
        if kind == "loop":
            graph.connect(stage, stage, "key", feedback=True, name=f"back to {name}")
        before = stage
    return graph


class Saboteur:
    def __init__(self, rt):
        self.runs, self.lock = rt._engine.runs, rt._cluster.lock
        self.aim(None, None)

    def aim(self, act, at):
        self.act, self.at, self.rounds = act, at, 0

    def __call__(self, ctx):
        self.rounds += 1
        if self.rounds == self.at:
            self.act(self.runs.by_id[ctx.instance.job.id], ctx.instance.job)

    def suspend(self, run, deployment):
        with self.lock:
            run.suspend()
        while not deployment.checkpointer.paused:
            time.sleep(0.0005)

    def crash(self, run, deployment):
        with self.lock:
            run.give_up_attempt(NodeLost("a node died"))


@pytest.mark.parametrize("seed", range(GRAPHS))
def test_a_graph_broken_at_any_round_gives_the_unbroken_reports(seed, tmp_path, monkeypatch):
    with VirtualRuntime() as rt:
        saboteur = Saboteur(rt)
        monkeypatch.setattr(builtins, "on_round", saboteur, raising=False)
        expected = sorted(rt.submit(random_graph(seed), seed=seed).result(30))
        rounds, events = saboteur.rounds, []
        for at in range(1, rounds + 1):
            saving, reports = Checkpoint(tmp_path / str(at), every=3600), []
            for aim in (saboteur.suspend, at), (saboteur.crash, 1 + at % 3):
                saboteur.aim(*aim)
                job = rt.submit(
                    random_graph(seed), seed=seed, checkpoint=saving, observer=events.append
                )
                reports += job
            assert sorted(reports) == expected, f"broken at round {at} of {rounds}"
    assert any(event.kind == "recovered" for event in events)
