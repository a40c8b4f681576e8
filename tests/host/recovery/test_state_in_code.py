import importlib
import os
import sqlite3
import sys

import numpy as np
import pytest

from granules import Checkpoint, CheckpointError, Runtime, Schedule, Task, TaskError

TOTAL, COUNT, STEP, DATABASE = {"sum": 0}, 0, 1, None
ROUNDS = Schedule(count=40, every=0.005)


@pytest.fixture
def rt():
    with Runtime(nodes=1) as runtime:
        yield runtime


@pytest.fixture
def saving(tmp_path):
    return Checkpoint(tmp_path / "saved", every=0.02)


@pytest.fixture
def crash(tmp_path):
    def once(ctx):
        if ctx.round == 30 and not (tmp_path / "crashed").exists():
            (tmp_path / "crashed").touch()
            os._exit(1)

    return once


def test_globals_class_bodies_and_defaults_come_back_after_a_crash(rt, saving, crash):
    def remember(number, numbers=[]):  # noqa: B006
        numbers.append(number)
        return len(numbers)

    class Sum(Task):
        seen, rounds = [], 0

        def setup(self, ctx):
            self.total = TOTAL

        def run(self, ctx):
            global COUNT
            COUNT += 1
            Sum.rounds += 1
            self.seen.append(ctx.round)
            self.total["sum"] += ctx.round > 34  # it has not changed by the crash
            remembered = remember(ctx.round)
            crash(ctx)
            if ctx.round == 39:
                ctx.report((sum(self.seen), self.rounds, COUNT, remembered, TOTAL["sum"]))

    job = rt.submit(Sum(), instances=2, schedule=ROUNDS, checkpoint=saving)
    assert job.result(30) == [(780, 40, 40, 40, 5)] * 2


def test_a_functions_globals_come_back_and_a_closure_still_reaches_them(rt, saving, crash):
    held = []

    def count(ctx):
        if not held:
            held.append(lambda: TOTAL.update(sum=TOTAL["sum"] + 1))
        held[0]()
        crash(ctx)
        if ctx.round == 39:
            ctx.report(TOTAL["sum"])

    assert rt.submit(count, schedule=ROUNDS, checkpoint=saving).result(30) == [40]


def test_mended_code_takes_its_new_constants_and_its_old_state(rt, saving, monkeypatch):
    def count(ctx):
        global COUNT
        COUNT += 1
        if ctx.round == 39:
            ctx.report((COUNT, 1 / STEP))

    monkeypatch.setitem(globals(), "STEP", 0)
    with pytest.raises(Exception, match="ZeroDivisionError"):
        rt.submit(count, schedule=ROUNDS, checkpoint=saving).result(30)
    monkeypatch.setitem(globals(), "STEP", 2)
    assert rt.submit(count, schedule=ROUNDS, checkpoint=saving).result(30) == [(40, 0.5)]


def test_a_global_that_cannot_be_pickled_is_refused_unless_setup_makes_it(rt, saving, tmp_path):
    class Late(Task):
        def run(self, ctx):
            global DATABASE
            DATABASE = DATABASE or sqlite3.connect(":memory:")

    class Early(Late):
        setup = Late.run

    with pytest.raises(CheckpointError, match="the global 'DATABASE'"):
        rt.submit(Late(), schedule=ROUNDS, checkpoint=saving).result(30)
    other = Checkpoint(tmp_path / "other", every=0.02)
    assert rt.submit(Early(), schedule=ROUNDS, checkpoint=other).result(30) == []


def test_an_imported_class_body_is_saved_and_its_modules_state_refused(
    rt, saving, crash, tmp_path, monkeypatch
):
    (tmp_path / "own_sums.py").write_text(
        "import granules\n"
        "CACHE = {}\n"
        "class Sum(granules.Task):\n"
        "    seen = []\n"
        "    def run(self, ctx):\n"
        "        self.seen.append(CACHE.setdefault(ctx.round, ctx.round))\n"
        "        self.crash(ctx)\n"
        "        if ctx.round == 39: ctx.report(sum(self.seen))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    task = importlib.import_module("own_sums").Sum()
    try:
        task.crash = id
        with pytest.raises(CheckpointError, match="the global 'CACHE' of module own_sums"):
            rt.submit(task, schedule=ROUNDS, checkpoint=Checkpoint(tmp_path / "a", 0.02)).result(30)
        task.crash, task.transient = crash, ["CACHE"]
        assert rt.submit(task, schedule=ROUNDS, checkpoint=saving).result(30) == [780]
    finally:
        del sys.modules["own_sums"]


@pytest.mark.parametrize("kind", ["memmap", "shared"])
def test_memory_that_a_recovery_would_not_put_back_is_refused(rt, saving, crash, tmp_path, kind):
    class Fill(Task):
        def run(self, ctx):
            self.out[ctx.round] = ctx.round
            crash(ctx)

    task = Fill()
    task.out = np.memmap(tmp_path / "out", int, "w+", shape=40)
    if kind == "shared":
        task.out = rt.share(np.zeros(40, int), writable=True)
    with pytest.raises(TaskError, match=r"'out'.*writable"):
        rt.submit(task, schedule=ROUNDS, checkpoint=Checkpoint(tmp_path / "a", 0.02)).result(30)
    task.transient, task.out[:] = ["out"], 0
    rt.submit(task, schedule=ROUNDS, checkpoint=saving).result(30)
    assert task.out.tolist() == list(range(40))


def test_a_writable_share_is_refused_before_any_round_can_write_to_it(scene):
    def add(ctx, total):
        total[ctx.index] += 1

    with Runtime(nodes=1) as rt:
        total = rt.share(np.zeros(2), writable=True)
        with pytest.raises(TaskError, match="holds a writable memmap or shared array"):
            rt.bsp(add, total, size=2, checkpoint=scene.checkpoint(60))
        assert not total.any()
