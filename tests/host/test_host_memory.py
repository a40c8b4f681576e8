import shutil
import subprocess

import numpy as np
import psutil
import pytest

from granules import GranulesError, Graph, Runtime, Schedule
from granules.host.jobs import reports

SMALL_SHM = [
    *("unshare", "--map-root-user", "--mount", "sh", "-c"),
    'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"',
    "sh",
]


def test_a_small_dev_shm_is_no_limit_on_values(output):
    if not shutil.which("unshare") or subprocess.run([*SMALL_SHM, "true"]).returncode:
        pytest.skip("a mount namespace with its own /dev/shm cannot be made here")
    source = """
        import shutil
        import numpy as np
        from granules import Runtime

        def swap(ctx, shared):
            ctx.send(1 - ctx.index, shared + 1)
            return int(ctx.sync()[0].sum())

        print(shutil.disk_usage("/dev/shm").total >> 20)
        with Runtime(nodes=2) as rt:
            print(rt.bsp(swap, rt.share(np.ones(10_000_000)), size=2))
    """
    assert output(source, prefix=SMALL_SHM) == ["64", "[20000000, 20000000]"]


def test_unread_reports_spill_to_disk_and_come_back_in_order(output):
    grown, ordered = output("""
        import numpy as np, psutil, time
        from granules import Runtime, Schedule

        with Runtime(nodes=1) as rt:
            before = psutil.Process().memory_info().rss
            job = rt.submit(
                lambda ctx: ctx.report(np.full(1 << 17, ctx.round)), schedule=Schedule(count=400)
            )
            while not job.done():
                time.sleep(0.01)
            print(psutil.Process().memory_info().rss - before >> 20)
            print([(a[0], a[-1]) for a in job] == [(n, n) for n in range(400)])
    """)
    assert int(grown) < 200
    assert ordered == "True"


def test_reports_past_their_cap_fail_the_job_and_say_why(rt, monkeypatch):
    monkeypatch.setattr(reports, "IN_MEMORY", 1 << 10)
    monkeypatch.setattr(reports, "ON_DISK", 1 << 20)
    with pytest.raises(GranulesError, match="reports are unread"):
        rt.submit(lambda ctx: ctx.report(bytes(10_000)), schedule=Schedule()).result()


@pytest.mark.parametrize("size", [1000, 1_000_000])
def test_a_fast_producers_backlog_stays_bounded(size):
    def source(ctx):
        for _ in range(400_000_000 // size):
            ctx.emit(np.ones(size, "B") if size > 1000 else bytes(size))
        ctx.report(psutil.Process().memory_info().rss)

    def target(ctx):
        ctx.receive(limit=1_000_000 // size)
        ctx.report(psutil.Process().memory_info().rss)

    graph = Graph()
    slow = graph.add(target, schedule=Schedule(on_data=True, delay=0.5), placement=1)
    graph.connect(graph.add(source, placement=0), slow)
    with Runtime(nodes=2) as rt:
        assert max(rt.submit(graph).result()) < 150 << 20
