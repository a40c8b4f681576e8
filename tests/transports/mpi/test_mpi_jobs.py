import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

MPIEXEC = Path(sys.executable).with_name("mpiexec")
LOCAL = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]

pytestmark = pytest.mark.skipif(
    not find_spec("mpi4py") or not MPIEXEC.exists(), reason="needs mpi4py and the mpich wheel"
)


@pytest.fixture
def mpi(isolated, as_installed):
    def run(ranks, *arguments, **options):
        granules = [sys.executable, "-m", "granules_apps"]
        return isolated(MPIEXEC, *LOCAL, "-n", ranks, *granules, "mpi", *arguments, **options)

    return run


@pytest.fixture
def script(mpi, tmp_path):
    def run(ranks, source, *arguments):
        (tmp_path / "script.py").write_text(source)
        return mpi(ranks, "script.py", *arguments, cwd=tmp_path)

    return run


def test_the_transport_conforms_and_ranks_are_shared_out_and_sleep(mpi):
    done = mpi(4, "-m", "pytest", "-q", Path(__file__).with_name("under_mpi.py"))
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.timeout(600)
def test_the_behavioural_suite_passes(mpi):
    suite = ["-m", "pytest", "-q", Path(__file__).parents[2] / "behaviour", "-k", "mpi"]
    done = mpi(13, *suite, GRANULES_TEST_TRANSPORTS="mpi")  # ten for a test, and two shared
    assert done.returncode == 0, done.stdout + done.stderr


def test_an_unchanged_script_gets_its_arguments_and_all_other_ranks_each_time(script, tmp_path):
    (tmp_path / "beside.py").write_text("FACTOR = 10\n")
    source = """
import logging, os, sys, threading
from granules import Runtime

def program(ctx):
    from beside import FACTOR
    if ctx.index == 0:
        print("printed")
        logging.getLogger("app").warning("logged")
    threading.Thread(target=threading.Event().wait, daemon=False).start()
    return int(os.environ["PMI_RANK"]) * FACTOR

print(__name__, sys.argv)
for _ in range(2):
    with Runtime() as rt:
        print(rt.bsp(program, size=rt.nodes))
never_closed = Runtime(nodes=1)
"""
    done = script(5, source, "--help", "-m", "two words")
    assert (done.returncode, done.stderr) == (0, "logged\n" * 2)
    assert done.stdout.splitlines() == [
        "__main__ ['script.py', '--help', '-m', 'two words']",
        *["printed", "[10, 20, 30, 40]"] * 2,
    ]


@pytest.mark.parametrize("fault", ["1 / 0", "rt.bsp(lambda ctx: ctx.sync() or 1 / 0, size=2)"])
def test_an_exception_ends_every_rank_and_is_shown_once(script, fault):
    done = script(3, f"from granules import Runtime\nrt = Runtime()\n{fault}\n")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.count('script.py", line 3, in <module>') == 1
    assert done.stderr.count("in <lambda>") == ("lambda" in fault)
    assert "ZeroDivisionError: division by zero" in done.stderr


def test_a_rank_that_exits_with_status_zero_still_fails_the_job(script):
    source = "import os, granules\ngranules.Runtime().bsp(lambda ctx: os._exit(0), size=1)\n"
    assert script(2, source).returncode != 0


def test_a_dead_rank_ends_the_job_and_running_again_resumes(script, tmp_path):
    source = """
import os, signal
from pathlib import Path
from granules import Checkpoint, Runtime, Schedule, Task

class Sum(Task):
    schedule = Schedule(every=0.005)

    def __init__(self):
        self.total = 0

    def restored(self, ctx):
        self.resumed = ctx.round

    def run(self, ctx):
        self.total += ctx.allreduce(ctx.round)
        if ctx.index and Path("due").exists() and not Path("crashed").exists():
            Path("crashed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if ctx.round == 5:
            ctx.report("early")
        if hasattr(self, "resumed") and ctx.round == self.resumed + 20:
            ctx.report((self.resumed > 5, self.total == ctx.round * (ctx.round + 1)))
            ctx.finish()

with Runtime() as rt:
    for value in rt.submit(Sum(), instances=2, gang=True, checkpoint=Checkpoint("saved", 0.05)):
        Path("due").touch()  # a report comes only once a checkpoint holds it
        if value != "early":
            print(value)
"""
    first = script(3, source)
    assert first.returncode != 0
    assert (tmp_path / "crashed").exists(), first.stdout + first.stderr
    again = script(3, source)
    assert (again.returncode, again.stdout) == (0, "(True, True)\n" * 2), again.stderr


@pytest.mark.parametrize(
    ("ranks", "message"), [(1, "the MPI job has one rank"), (3, "absent.py: No such file")]
)
def test_a_job_that_cannot_start_says_why_in_one_line(mpi, ranks, message):
    done = mpi(ranks, "absent.py")
    assert done.returncode == 1
    assert [message in line for line in done.stderr.splitlines()] == [True]


def test_a_rank_with_another_major_version_of_numpy_is_named(isolated, tmp_path):
    (info := tmp_path / "other" / "numpy-9.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: numpy\nVersion: 9.0\n")
    (tmp_path / "script.py").write_text("import granules\ngranules.Runtime()\n")
    start = ["-m", "granules_apps", "mpi", tmp_path / "script.py"]
    path = os.pathsep.join([str(info.parent), os.environ.get("PYTHONPATH", ".")])
    other = ["-n", 1, "-env", "PYTHONPATH", path, sys.executable, *start]
    done = isolated(MPIEXEC, *LOCAL, "-n", 2, sys.executable, *start, ":", *other)
    assert done.returncode and re.search(r"MPI rank 2 on \S+ runs numpy 9\.x", done.stderr)
