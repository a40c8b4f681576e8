"""Gangs that lose a node, are interrupted, or hold what no checkpoint can put back."""

import os
import signal

import pytest

from granules import Checkpoint, GranulesError, NodeLost, Runtime, Schedule, Task


@pytest.fixture
def rt():
    with Runtime(nodes=2) as runtime:
        yield runtime


class Model:
    def __init__(self, folder):
        self.folder = folder

    def pid(self, ctx):
        ctx.sync()
        return os.getpid()

    def loop(self, ctx, pid=None, sign=None):
        if ctx.sync() == [] and ctx.index == 0 and pid:
            os.kill(pid, sign)
        while True:
            ctx.sync()

    def teardown(self, ctx):
        (self.folder / f"{ctx.index} of {ctx.allreduce(1)}").touch()


def test_a_lost_node_ends_a_resident_gang_and_the_next_one_works(rt, tmp_path):
    for busy in True, False:
        gang = rt.gang(Model(tmp_path), size=3)
        victim = gang.call("pid")[2]
        if not busy:
            os.kill(victim, signal.SIGKILL)
        with pytest.raises(NodeLost, match="SIGKILL"):
            gang.call("loop", victim if busy else None, signal.SIGKILL)
        with pytest.raises(NodeLost):
            gang.call("pid")
        gang.close()
    assert rt.bsp(lambda ctx: ctx.allreduce(1), size=3) == [3] * 3


def test_an_interrupted_call_gives_way_to_the_next_and_to_close(rt, tmp_path):
    with rt.gang(Model(tmp_path), size=2) as gang:
        pids = gang.call("pid")
        for _ in range(2):
            assert gang.call("pid") == pids
            with pytest.raises(KeyboardInterrupt):
                gang.call("loop", os.getpid(), signal.SIGINT)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0 of 2", "1 of 2"]


@pytest.mark.parametrize(
    "make",
    [lambda ctx: ctx.shared(4), lambda ctx: {"a": ctx.shared((4, 4)).T[1:]}, lambda c: c.split(0)],
    ids=["array", "view", "group"],
)
def test_a_checkpoint_refuses_what_members_have_in_common_unless_it_is_transient(tmp_path, make):
    class Keeper(Task):
        schedule = Schedule(every=0.005)

        def run(self, ctx):
            if not hasattr(self, "common"):
                self.common = make(ctx)
                ctx.report("made")

    class Careful(Keeper):
        transient = ("common",)

    options = {"instances": 2, "gang": True}
    with Runtime(nodes=2, transport="inproc") as rt:
        job = rt.submit(Keeper(), checkpoint=Checkpoint(tmp_path / "a", every=0.02), **options)
        with pytest.raises(GranulesError, match=r"the attribute 'common' of .*transient"):
            job.result(30)
        for _ in range(2):
            job = rt.submit(Careful(), checkpoint=Checkpoint(tmp_path / "b", every=0.02), **options)
            assert next(iter(job)) == "made"
            job.suspend(30)
