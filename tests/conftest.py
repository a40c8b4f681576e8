import gc
import os
import sys
import threading
import time
from pathlib import Path

import cloudpickle
import psutil
import pytest
from hypothesis import settings

from granules import Runtime

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

TRANSPORTS = ["inproc", "shm", "tcp"]


def pytest_collection_modifyitems(items):
    # Tasks defined in a test module travel by value, as those of a user's script do.
    for name in {item.module.__name__ for item in items}:
        cloudpickle.register_pickle_by_value(sys.modules[name])


@pytest.fixture(params=TRANSPORTS)
def transport(request):
    return request.param


@pytest.fixture
def rt(transport):
    with Runtime(nodes=2, transport=transport) as runtime:
        yield runtime


@pytest.fixture
def data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the folder of real inputs is not beside this checkout")
    return folder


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
        if target.startswith(("socket:", "pipe:", "/memfd:", "anon_inode:")):
            found.add(f"descriptor {entry.name} {target}")
    return found


@pytest.fixture(autouse=True)
def nothing_leaks():
    """Fails a test that leaves a process, thread, descriptor or segment behind."""
    before = _resources()
    yield
    deadline = time.monotonic() + 10
    while leaked := _resources() - before:
        assert time.monotonic() < deadline, f"leaked: {sorted(leaked)}"
        time.sleep(0.01)
        gc.collect()
