"""`system.macos`, on a Linux that has been given the behaviour of macOS."""

import os
import tempfile
from functools import partial
from pathlib import Path

import pytest

pytestmark = pytest.mark.linux("Linux, to stand in for macOS")


@pytest.fixture
def temporary():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own is too long for a socket
        yield Path(folder)


@pytest.fixture
def variables(tmp_path, temporary):
    path = [str(Path(__file__).with_name("macos")), *filter(None, [os.environ.get("PYTHONPATH")])]
    ours = {"PYTHONPATH": ":".join(path), "SYNC_LOG": tmp_path / "syncs", "TMPDIR": temporary}
    return os.environ | ours


@pytest.fixture
def mac(output, variables):
    return partial(output, env=variables)


def test_a_job_survives_its_node_and_all_that_it_saves_reaches_the_disk(mac, tmp_path):
    script = """
        import logging, os
        from pathlib import Path
        from granules import Checkpoint, Runtime, Schedule, Task, dataset

        class Count(Task):
            schedule = Schedule(count=60, every=0.005)

            def run(self, ctx):
                if ctx.round == 40 and not Path("crashed").exists():
                    Path("crashed").touch()
                    os._exit(1)
                ctx.write("out", [ctx.round])

        logging.disable()
        datasets = {"out": dataset("jsonl", "out.jsonl")}
        checkpoint = Checkpoint("saved", every=0.05)
        with Runtime(nodes=2) as rt:
            rt.submit(Count(), datasets=datasets, checkpoint=checkpoint).result()
    """
    mac(script)
    assert (tmp_path / "out.jsonl").read_text().split() == [str(n) for n in range(60)]
    syncs = {tuple(line.split(" ", 1)) for line in (tmp_path / "syncs").read_text().splitlines()}
    assert {call for call, _ in syncs} == {"F_FULLFSYNC"}
    assert ("F_FULLFSYNC", str(tmp_path / "saved")) in syncs


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_gang_sums_large_arrays_and_leaves_no_socket(mac, temporary, transport):
    script = f"""
        import numpy
        from granules import Runtime

        with Runtime(nodes=2, transport={transport!r}) as rt:
            ones = rt.share(numpy.ones(1 << 20))
            print(*rt.bsp(lambda ctx, ones: ctx.allreduce(ones).sum(), ones, size=2))
    """
    assert mac(script) == ["2097152.0 2097152.0"]
    assert list(temporary.iterdir()) == []


def test_nodes_write_to_an_array_in_common_and_may_open_many_files(mac):
    script = """
        import resource, numpy
        from granules import Runtime

        def note(ctx, limits):
            limits[ctx.index] = resource.getrlimit(resource.RLIMIT_NOFILE)[0]

        resource.setrlimit(resource.RLIMIT_NOFILE, (256, -1))
        with Runtime(nodes=2) as rt:
            limits = rt.share(numpy.zeros(2, int), writable=True)
            rt.bsp(note, limits, size=2)
            print(limits.min() > 256)
    """
    assert mac(script) == ["True"]


@pytest.mark.parametrize(("code", "outcome"), [("ENOTSUP", "fsync"), ("EIO", "Input/output error")])
def test_only_a_volume_without_a_full_sync_gets_the_lesser_one(mac, variables, code, outcome):
    variables["FULLFSYNC_ERROR"] = code
    script = """
        from granules.plugin import system

        try:
            system.sync_path("script.py")
            print(open("syncs").read().split()[0])
        except OSError as error:
            print(error.strerror)
    """
    assert mac(script) == [outcome]


def test_a_dead_process_s_socket_is_swept_and_a_living_one_s_is_not(mac, temporary):
    script = "from granules.plugin import system; print(system.listen_locally()[1])"
    living = temporary / f"granules-bell-{os.getpid()}-{'0' * 16}"
    living.touch()
    (first,) = mac(script)
    assert Path(first).is_socket()
    (second,) = mac(script)
    assert set(temporary.iterdir()) == {living, Path(second)}


def test_a_long_temporary_folder_and_a_default_sigpipe_do_no_harm(mac, variables, temporary):
    variables["TMPDIR"] = temporary / ("long" * 25)
    variables["TMPDIR"].mkdir()
    script = """
        import signal
        from granules.plugin import system

        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        listener, name = system.listen_locally()
        (sock := system.local_socket()).connect(name)
        listener.accept()[0].close()
        system.forget_listener(name)
        try:
            sock.send(b".")
        except BrokenPipeError:
            print("survived")
    """
    assert mac(script) == ["survived"]


@pytest.mark.parametrize(("volume", "same"), [("apfs", "True"), ("smbfs", "False")])
def test_the_time_of_birth_tells_files_apart_only_where_inodes_are_reused(mac, volume, same):
    script = f"""
        import os, psutil
        from types import SimpleNamespace as Fields
        from granules.plugin import system

        psutil.disk_partitions = lambda all: [Fields(fstype={volume!r}, mountpoint=".")]
        seen = []
        for birth in 200, 100:
            os.fstat = lambda _: Fields(st_dev=os.stat(".").st_dev, st_ino=7, st_birthtime=birth)
            seen.append(system.identity(0))
        print(seen[0] == seen[1])
    """
    assert mac(script) == [same]
