import os
import re
import shutil
import subprocess

import pytest

from granules import Runtime
from granules.plugin import Segment
from granules.testing.ranks import Ranks
from granules_transports.shm.transport import SharedMemoryTransport

pytestmark = pytest.mark.linux("/dev/shm")

SMALL = 'mount -t tmpfs -o size={} none /dev/shm && mount -t tmpfs -o size={} none "$TMPDIR"'
LARGE_VALUES = """
import os, numpy, granules
large = numpy.ones(4_000_000)

def member(ctx, values):
    return float(ctx.allreduce(values).sum())

with granules.Runtime(nodes=2, transport="shared_memory") as rt:
    try:
        print(rt.bsp(member, rt.share(large), size=2))
    except OSError as error:
        print(error)
    print(rt.bsp(member, large, size=2), rt.executor().submit(numpy.sum, large).result())
    print(os.listdir("/dev/shm"))
"""


@pytest.fixture
def alone(output, tmp_path):
    """Runs a script that has a /dev/shm and a TMPDIR of its own, of the given sizes."""
    unshare = ["unshare", "--mount", *["--map-root-user"] * bool(os.geteuid())]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("a mount namespace cannot be made here")
    (folder := tmp_path / "tmp").mkdir()

    def run(source, shm="256m", tmp="256m"):
        prefix = [*unshare, "sh", "-c", SMALL.format(shm, tmp) + ' && exec "$@"', "sh"]
        return output(source, prefix=prefix, env=os.environ | {"TMPDIR": str(folder)})

    return run


def test_without_nameless_memory_a_segment_is_zeroed_has_its_pages_and_keeps_no_name(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    segment = Segment.create(size := (3 << 20) + 1)
    assert segment[:] == bytes(size) and os.fstat(segment.fd).st_blocks * 512 >= size
    place = re.fullmatch(r"/dev/shm(/.*) \(deleted\)", os.readlink(f"/proc/self/fd/{segment.fd}"))
    assert len(place[1]) <= 30  # as macOS demands


def test_a_segment_keeps_its_size_where_the_system_rounds_it_to_pages(monkeypatch):
    truncate = os.ftruncate
    monkeypatch.setattr(os, "ftruncate", lambda fd, size: truncate(fd, -(-size // 16384) * 16384))
    ranks = Ranks(SharedMemoryTransport, 30)
    try:
        sender, _ = ranks.add(0), ranks.add(1)
        sender.send(1, b"odd", [sender.segment(5)])
        ((_, _, (arrived,)),) = ranks.take(1, 1)
    finally:
        ranks.close_all()
    assert (len(arrived), os.fstat(arrived.fd).st_size) == (5, 16384)


def test_a_small_dev_shm_changes_no_result(alone):
    assert alone(LARGE_VALUES, shm="64k") == [
        "[8000000.0, 8000000.0]",
        "[8000000.0, 8000000.0] 4000000.0",
        "[]",
    ]


def test_with_a_small_tmpdir_too_a_share_is_refused_and_large_values_still_travel(alone):
    refusal, *rest = alone(LARGE_VALUES, shm="12m", tmp="8m")
    assert re.search(r"32,000,\d+ bytes of shared memory", refusal) and "set TMPDIR" in refusal
    assert rest == ["[8000000.0, 8000000.0] 4000000.0", "[]"]


def test_a_runtime_has_no_name_to_leave_and_sweeps_up_only_what_its_own_kind_left(alone):
    assert alone("""
        import multiprocessing.resource_tracker as tracker, os, signal, subprocess, sys
        import numpy, granules
        from multiprocessing import shared_memory

        subprocess.run([sys.executable, "-c", '''if True:
            import os, signal, _posixshmem, granules.plugin
            _posixshmem.shm_unlink = lambda name: os.kill(os.getpid(), signal.SIGKILL)
            granules.plugin.Segment.create(1 << 20, portable=True)
        '''])
        print([os.stat(entry).st_blocks for entry in os.scandir("/dev/shm")])
        open(others := f"/dev/shm/granules-{os.geteuid() + 1}", "w").close()
        with granules.Runtime(nodes=2, transport="shared_memory") as rt:
            shared = rt.share(numpy.ones(100_000))
            print(rt.bsp(lambda ctx, x: len(ctx.shared(9)) + int(x.sum()), shared, size=2))
            os.unlink(others)
            print(os.listdir("/dev/shm"), "memfd:" in open("/proc/self/maps").read())
        print(tracker._resource_tracker._pid, shared_memory.resource_tracker is tracker)
    """) == ["[0]", "[100009, 100009]", "[] False", "None True"]


def test_shm_means_shared_memory_in_a_python_without_nameless_memory(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    for name in None, "shm":
        with Runtime(nodes=1, transport=name) as rt:
            assert isinstance(rt._engine.cluster.transport, SharedMemoryTransport)
