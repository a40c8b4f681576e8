import gc
import os
import re
import signal
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path

import cloudpickle
import psutil
import pytest
from hypothesis import settings

from granules import Runtime

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell starts background jobs with Ctrl-C ignored, and the tests' children would inherit that.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

CHOSEN = os.environ.get("GRANULES_TEST_TRANSPORTS", "").split()
TRANSPORTS = CHOSEN or ["inproc", "shm", "shared_memory", "tcp"]
# shared_memory is shm over other segments. Unless it is chosen, it gets the tests that make them.
MAKE_SEGMENTS = re.compile(
    r"behaviour/.*(their_memory|zeroed_memory|large_argument|an_argument_that|host_sees_what)"
)


def pytest_collection_modifyitems(items):
    if not CHOSEN:
        items[:] = [item for item in items if not _is_left_to_shm(item)]
    # Tasks defined in a test module travel by value, as those of a user's script do.
    for name in {item.module.__name__ for item in items}:
        cloudpickle.register_pickle_by_value(sys.modules[name])


def _is_left_to_shm(item):
    chosen = item.callspec.params.get("transport") if hasattr(item, "callspec") else None
    return chosen == "shared_memory" and not MAKE_SEGMENTS.search(item.nodeid.partition("[")[0])


@pytest.fixture(params=TRANSPORTS)
def transport(request):
    return request.param


class Kept:
    """A runtime that serves one test after another, and what it held when it had started."""

    def __init__(self, transport):
        before = _resources()
        self.runtime = Runtime(nodes=2, transport=transport)
        self.resources = _resources() - before

    def is_as_new(self):
        engine = self.runtime._engine
        used = engine.runs.by_id or engine.runs.broker.outlets or engine.shares.regions
        return not (used or engine.cluster.asks) and set(engine.cluster.peers) == {1, 2}

    def close(self):
        self.runtime.close()
        _wait_until_freed(lambda: _resources() & self.resources)


@pytest.fixture(scope="module")
def kept():
    runtimes = {}
    yield runtimes
    with ExitStack() as stack:
        for one in runtimes.values():
            stack.callback(one.close)


@pytest.fixture
def rt(transport, kept, nothing_leaks):
    """Starting processes takes most of a test's time, so a module's tests share them.

    A test that leaves anything new, in the runtime or in this process, has the runtime closed, and
    is then checked for leaks like any other.
    """
    if transport == "inproc":
        with Runtime(nodes=2, transport=transport) as runtime:
            yield runtime
        return
    one = kept.pop(transport, None) or Kept(transport)
    yield one.runtime
    if one.is_as_new() and _resources() <= nothing_leaks | one.resources:
        nothing_leaks |= one.resources
        kept[transport] = one
    else:
        one.close()


@pytest.fixture
def data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the folder of real inputs is not beside this checkout")
    return folder


@pytest.fixture
def as_installed(monkeypatch):
    """Keeps `python -m` and `-c` from taking the checkout's source for an installed build."""
    monkeypatch.setenv("PYTHONSAFEPATH", "1")


@pytest.fixture
def eventually():
    """Polls until a condition holds, and fails if it never does."""

    def wait(condition, timeout=20):
        deadline = time.monotonic() + timeout
        while not (found := condition()):
            assert time.monotonic() < deadline, "the condition never came to hold"
            time.sleep(0.005)
        return found

    return wait


def _resources():
    found = {f"process {child.pid}" for child in psutil.Process().children(recursive=True)}
    found |= {f"thread {t.name} {t.ident}" for t in threading.enumerate() if "granules" in t.name}
    for entry in Path("/proc/self/fd").glob("*"):
        try:
            target = os.readlink(entry)
        except OSError:
            continue
        if target.startswith(("socket:", "pipe:", "/memfd:", "/dev/shm/granules", "anon_inode:")):
            found.add(f"descriptor {entry.name} {target}")
    return found


def _wait_until_freed(held):
    """Its pauses grow, since a collection holds the GIL that threads need in order to end."""
    deadline, pause = time.monotonic() + 10, 0.005
    while leaked := held():
        assert time.monotonic() < deadline, f"leaked: {sorted(leaked)}"
        time.sleep(pause := min(2 * pause, 1))
        gc.collect()


@pytest.fixture(autouse=True)
def nothing_leaks():
    """Fails a test that leaves a process, thread, descriptor or segment behind."""
    allowed = _resources()
    yield allowed
    _wait_until_freed(lambda: _resources() - allowed)


@pytest.fixture
def host(tmp_path):
    """Starts a script as a host in a session of its own, and ends it after the test."""
    started = []

    def start(source, *, inline=False, prefix=(), env=None):
        source = textwrap.dedent(source)
        script = tmp_path / "script.py"
        script.write_text(source)
        process = subprocess.Popen(
            [*prefix, sys.executable, "-u", *(["-c", source] if inline else [script])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            cwd=tmp_path,
            env=env,
            start_new_session=True,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def output(host):
    """Runs a script, which must succeed and write no error, and returns its lines."""

    def run(source, **options):
        process = host(source, **options)
        out, errors = process.communicate(timeout=100)
        assert (process.returncode, errors) == (0, "")
        return out.splitlines()

    return run


@pytest.fixture
def gone(eventually):
    """Waits until processes have ended, and kills those that never do."""

    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    def wait(processes):
        try:
            return eventually(lambda: not any(map(alive, processes)))
        finally:
            for process in filter(alive, processes):
                process.kill()

    return wait


def pytest_configure(config):
    if os.name == "nt":  # Wine lacks this call, and shutil does without it
        vars(sys.modules["_winapi"]).pop("CopyFile2", None)
    config.addinivalue_line("markers", "posix(need): it needs what Windows lacks")
    config.addinivalue_line("markers", "linux(need): it needs what only Linux has")


def pytest_runtest_setup(item):
    for name, here in ("posix", os.name == "posix"), ("linux", sys.platform == "linux"):
        if not here and (mark := item.get_closest_marker(name)):
            pytest.skip(f"needs {mark.args[0]}")
    if "polars" in item.name and not find_spec("polars"):
        pytest.skip("needs polars")
