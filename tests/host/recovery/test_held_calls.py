"""Calls and wakes that have returned outlast a node or the host, and losses are counted fairly."""

import os
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from granules import Checkpoint, GranulesError, Graph, NodeLost, Runtime, Schedule, Task


class Account(Task):
    schedule = Schedule(on_data=True)
    balance = rounds = 0

    def run(self, ctx):
        self.rounds += 1

    def deposit(self, amount=0):
        self.balance += amount
        return self.balance, self.rounds, os.getpid()


def forever(ctx):
    while not ctx.stopping:
        time.sleep(0.005)


def submit(rt, folder, busy, **options):
    graph = Graph()
    graph.add(Account(), placement=0)
    if busy:
        graph.add(forever)
    return rt.submit(graph, checkpoint=Checkpoint(folder, every=3600), **options)


def look(job, eventually):
    def attempt():
        with suppress(NodeLost):
            return job.call("Account", "deposit").result(30)

    return eventually(attempt)


def deposit(job):
    calls = [job.call("Account", "deposit", amount=2) for _ in range(50)]
    answers = [call.result(30) for call in calls]
    assert [answer[0] for answer in answers] == list(range(2, 102, 2))
    job.wake("Account")
    return answers[0][2]


@pytest.mark.parametrize("busy", [False, True], ids=["idle", "beside an endless round"])
def test_calls_and_wakes_outlast_nodes_and_share_checkpoints(rt, scene, eventually, busy):
    job = submit(rt, scene.saved, busy)
    pid = deposit(job)
    assert scene.numbers()[-1] < 25
    for _ in range(2):
        os.kill(pid, 9)
        eventually(lambda: look(job, eventually)[2] != pid)  # noqa: B023
        balance, rounds, pid = look(job, eventually)
        assert (balance, rounds) == (100, 1)
    job.stop()
    job.result(30)
    assert look(submit(rt, scene.saved, busy), eventually)[0] == 100


@pytest.mark.parametrize("busy", [False, True], ids=["idle", "beside an endless round"])
def test_calls_and_wakes_outlast_the_host(local, scene, eventually, busy):
    script = (
        f"import os, runpy, granules; test = runpy.run_path({__file__!r})\n"
        "rt = granules.Runtime(1, transport='inproc')\n"
        f"test['deposit'](test['submit'](rt, {str(scene.saved)!r}, {busy}))\n"
        "os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == (
        9 if os.name == "nt" else -9
    )
    assert look(submit(local, scene.saved, busy), eventually)[:2] == (100, 1)


def test_a_call_that_no_checkpoint_will_have_raises(local, scene):
    class Slow(Account):
        def deposit(self):
            self.late = Late()

    class Late:
        def __reduce__(self):
            scene.note("saving")
            scene.wait("cancelled")
            return int, ()

    job = local.submit(Slow(), checkpoint=scene.checkpoint(3600))
    call = job.call(job.stage, "deposit")
    scene.wait("saving")
    job.cancel()
    scene.note("cancelled")
    with pytest.raises(GranulesError, match="before a checkpoint had the call"):
        call.result(30)


def test_restarts_count_only_losses_with_no_progress_between_them(scene):
    def tick(ctx):
        ctx.report(ctx.round)
        if (losses := len(scene.notes("losses"))) == 3:
            os._exit(1)
        if not (first := scene.notes(f"first {losses}")):
            scene.note(f"first {losses}", str(ctx.round))
        elif scene.notes(f"heard {first}"):  # so a round of this attempt has been committed
            scene.note("losses")
            os._exit(1)

    reports = []
    with Runtime(nodes=1) as rt, pytest.raises(NodeLost, match="used its 1 restarts"):
        saving = scene.checkpoint(0, restarts=1)
        for report in rt.submit(tick, schedule=Schedule(every=0.01), checkpoint=saving):
            reports.append(report)
            scene.note(f"heard {report}")
    assert reports == list(range(len(reports))) and scene.notes("losses") == "..."


def test_now_goes_on_from_the_checkpoint_on_another_clock(local, scene):
    class Clock(Task):
        schedule = Schedule(on_data=True)

        def setup(self, ctx):
            self.ctx = ctx

        def run(self, ctx):
            pass

        def read(self, ahead=0):
            if ahead:  # as if its machine had been up for longer
                self.ctx.set_now(self.ctx.now + ahead)
            return self.ctx.now

    times = []
    for ahead in 0, 86400, 0:
        job = local.submit(Clock(), checkpoint=scene.saved)
        times.append(job.call(job.stage, "read", ahead).result(30))
        job.suspend(30)
    assert 86400 < times[1] - times[0] < 86500 and 0 < times[2] - times[1] < 100
