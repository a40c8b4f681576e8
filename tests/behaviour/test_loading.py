import os

import numpy as np
import psutil
import pytest

from granules import GranulesError, Runtime, Task, TaskError
from granules.wire.protocol.frames import DEPLOY, PING
from granules.wire.protocol.orders import Count


def test_a_job_on_one_node_takes_one_frame_and_leaves_nothing_there(monkeypatch):
    with Runtime(nodes=2) as rt:
        rt.submit(lambda ctx: None).result()
        rt.submit(lambda ctx: None).result()
        kinds, send = [], rt._cluster.send

        def note(rank, frame, buffers=()):
            kinds.append(frame[0])
            send(rank, frame, buffers)

        monkeypatch.setattr(rt._cluster, "send", note)
        job = rt.submit(lambda ctx: ctx.report(1))
        assert job.result() == [1]
        assert [kind for kind in kinds if kind != PING] == [DEPLOY]
        assert job._run.counters(False).keys() == {1}
        assert rt._cluster.ask([(1, Count(job._run.id, False))]) == [None]


def test_no_instance_runs_if_another_node_cannot_load_the_job(marks):
    class Picky(Task):
        def __setstate__(self, state):
            assert os.getpid() == state["pid"], "not here"

        def run(self, ctx):
            marks.set("ran")

    with Runtime(nodes=2) as rt:
        task = Picky()
        task.pid = rt.bsp(lambda ctx: os.getpid(), size=2)[0]
        with pytest.raises(TaskError, match="not here"):
            rt.submit(task, instances=2)
        assert rt.bsp(lambda ctx: 1, size=2) == [1, 1]
    assert "ran" not in marks


def test_a_job_is_loaded_while_another_holds_the_only_thread(marks):
    def hold(ctx):
        marks.set("held")
        marks.wait("go")

    with Runtime(nodes=1, threads=1) as rt:
        rt.submit(hold)
        marks.wait("held")
        job = rt.start_bsp(lambda ctx, array: array.sum(), np.ones(100_000))
        marks.set("go")
        assert job.returns(60) == [100_000]


def test_processes_that_were_started_early_end_if_the_runtime_cannot_start():
    before = psutil.Process().children()
    with pytest.raises(GranulesError, match="transport"):
        Runtime(nodes=2, transport="none", launcher="process")
    assert psutil.Process().children() == before
