import os
import signal
import time
from pathlib import Path

import psutil
import pytest

from granules import Runtime

BUSY = """
    import os, subprocess, sys, time
    import numpy as np
    from granules import Runtime

    def work(ctx, shared):
        ctx.allreduce(np.ones(100_000))
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"])
        pids = ctx.allreduce(f"{os.getpid()} {child.pid} ")
        if ctx.index == 0:
            print(pids)
            sum(range(10**11))  # holds the GIL
        ctx.sync()

    rt = Runtime(nodes=2)
    if FORK and os.fork() == 0:
        sys.stdin.read()
        os._exit(0)
    rt.bsp(work, rt.share(np.ones(100_000)), size=2)
"""


def segments():
    return {path for path in Path("/dev/shm").glob("*") if "granules" in path.name}


@pytest.mark.parametrize(
    ("how", "fork"), [(signal.SIGKILL, False), (signal.SIGKILL, True), (signal.SIGTERM, False)]
)
def test_killing_the_host_ends_its_nodes_and_their_children(host, gone, how, fork):
    before = segments()
    process = host(BUSY.replace("FORK", str(fork)))
    others = [psutil.Process(int(pid)) for pid in process.stdout.readline().split()]
    assert len(others) == 4
    process.send_signal(how)
    assert gone(others)
    assert segments() <= before


def test_ctrl_c_interrupts_only_the_host_and_leaves_no_process(host, gone):
    handler = "    import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    process = host(handler + BUSY.replace("FORK", "False"))
    others = [psutil.Process(int(pid)) for pid in process.stdout.readline().split()]
    assert len(others) == 4
    os.killpg(process.pid, signal.SIGINT)
    _, errors = process.communicate(timeout=60)
    assert errors.count("KeyboardInterrupt") == 1
    assert gone(others)


def test_a_host_that_never_closes_its_runtime_still_tears_down_and_exits(output):
    lines = output("""
        from granules import Runtime, Schedule, Task

        class Endless(Task):
            schedule = Schedule(every=0.01)

            def run(self, ctx):
                ctx.report(1)

            def teardown(self, ctx):
                print("torn down")

        next(iter(Runtime(nodes=1).submit(Endless())))
    """)
    assert lines == ["torn down"]


def test_closing_ends_the_children_of_tasks(gone):
    with Runtime(nodes=1) as rt:
        (pid,) = rt.bsp(lambda ctx: os.posix_spawnp("sleep", ["sleep", "100"], os.environ), size=1)
        child = psutil.Process(pid)
    assert gone([child])


def test_idle_nodes_sleep(eventually):
    def wakings():
        return [
            line
            for pid in pids
            for status in sorted(Path(f"/proc/{pid}/task").glob("*/status"))
            for line in status.read_text().splitlines()
            if "ctxt_switches" in line
        ]

    def asleep():
        before = wakings()
        time.sleep(0.5)
        return before == wakings()

    if not Path("/proc/self/task").is_dir():
        pytest.skip("this system does not count the wakings of each thread")
    with Runtime(nodes=2) as rt:
        pids = rt.bsp(lambda ctx: (ctx.sync(), os.getpid())[1], size=2)
        assert eventually(asleep)
