import ctypes
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from granules import Cancelled, GranulesError, Runtime, Schedule, Task, TaskError


def ring(ctx, steps):
    for step in range(steps):
        ctx.send((ctx.index + 1) % ctx.size, step)
        assert ctx.sync() == [step]
    return ctx.allreduce(steps)


def test_threads_of_the_host_can_run_jobs_side_by_side(rt):
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda steps: rt.bsp(ring, steps, size=3), range(24)))
    assert found == [[3 * steps] * 3 for steps in range(24)]


def test_a_failure_leaves_other_jobs_running(rt, marks):
    def patient(ctx):
        if "failed" in marks:
            ctx.report("still here")
            ctx.finish()

    job = rt.submit(patient, instances=2, schedule=Schedule(every=0.005))
    with pytest.raises(TaskError):
        rt.bsp(lambda ctx: 1 / 0, size=2)
    marks.set("failed")
    assert job.result() == ["still here"] * 2


def test_an_endless_job_does_not_starve_the_next(rt):
    endless = rt.submit(lambda ctx: None, instances=4, schedule=Schedule())
    assert rt.bsp(ring, 20, size=2) == [40, 40]
    endless.stop()
    assert endless.result() == []


def test_cancelled_gangs_do_not_disturb_the_supersteps_of_another(rt):
    steady = rt.submit(lambda ctx: ring(ctx, 5), instances=4, gang=True, schedule=Schedule())

    def endless(ctx):
        ctx.report("in")
        ring(ctx, 10**9)

    for _ in range(40):
        job = rt.submit(endless, instances=4, gang=True)
        next(iter(job))
        job.cancel()
        with suppress(Cancelled):
            job.result()
    steady.stop()
    assert steady.result() == []


def test_a_timeout_leaves_the_job_running(rt, marks):
    job = rt.submit(lambda ctx: (marks.wait("go"), ctx.report(1)))
    with pytest.raises(TimeoutError):
        job.result(timeout=0.05)
    marks.set("go")
    assert job.result() == job.result() == [1]


def test_values_can_be_iterated_while_the_job_runs(rt, marks):
    values = iter(rt.submit(lambda ctx: (ctx.report(1), marks.wait("seen"), ctx.report(2))))
    assert next(values) == 1
    marks.set("seen")
    assert list(values) == [2]


def test_a_closed_runtime_takes_no_job(rt):
    rt.close()
    with pytest.raises(GranulesError, match="closed"):
        rt.submit(lambda ctx: None)


@pytest.mark.posix("libc")
def test_a_late_step_of_a_cancelled_gang_does_not_end_the_sync_of_another(marks, eventually):
    class Doomed(Task):
        def run(self, ctx):
            if ctx.index == 1:  # it keeps the GIL, so its node hears of the cancel too late
                sys.setswitchinterval(1000)
                libc, folder = ctypes.PyDLL(None), bytes(marks.folder)
                libc.close(libc.creat(folder + b"/deaf", 0o600))
                while libc.access(folder + b"/late", os.F_OK):
                    libc.usleep(1000)
                try:
                    ctx.sync()
                finally:
                    sys.setswitchinterval(0.005)
            marks.set("waiting")
            ctx.sync()

        def teardown(self, ctx):
            marks.set("torn down")

    def bystander(ctx):
        if ctx.allreduce("torn down" in marks, "all"):
            marks.set("syncing")
            if ctx.index == ctx.size - 1:
                marks.wait("over")
                for to in range(ctx.size):
                    ctx.send(to, "hello")
            ctx.report(ctx.sync())
            ctx.finish()

    with Runtime(nodes=2, threads=8) as rt:
        ticking = Schedule(every=0.01)
        other = rt.submit(bystander, instances=12, gang=True, schedule=ticking, placement=0)
        doomed = rt.submit(Doomed(), instances=2, gang=True)
        marks.wait("waiting")
        eventually(lambda: "deaf" in marks)
        doomed.cancel()
        marks.wait("syncing", 12)
        marks.set("late")
        with pytest.raises(Cancelled):
            doomed.result()
        marks.set("over")
        assert other.result(30) == [["hello"]] * 12
