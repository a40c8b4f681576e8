"""Windows. `posix` documents these."""

import sys

assert sys.platform == "win32"

import os  # noqa: E402
import threading  # noqa: E402
import time  # noqa: E402
from collections.abc import (  # noqa: E402
    Callable,
    Iterator,
)
from contextlib import contextmanager  # noqa: E402
from typing import Final  # noqa: E402

from granules.plugin.system.windows_files import *  # noqa: E402, F403
from granules.plugin.system.windows_memory import *  # noqa: E402, F403

PROCESS_GROUPS: Final = False

ORDERED: Final = "AMD64" in sys.version


def yield_core() -> None:
    time.sleep(0)


def machine_name() -> str:
    import socket

    return socket.gethostname()


def after_fork(in_child: Callable[[], object]) -> None:
    """There are no forks."""


def raise_file_limit() -> None:
    """Sockets and handles have no limit that matters."""


def open_descriptors() -> set[str]:
    return set()


def core_limits() -> list[float]:
    return []


def thread_time(thread: threading.Thread) -> float | None:
    return None


def thread_delay(thread: threading.Thread) -> int | None:
    return None


def resident_memory() -> int:
    import psutil

    return int(psutil.Process().memory_info().rss)


_lead = float("-inf")


def monotonic() -> float:
    """Before Python 3.13, `time.monotonic` moves in steps of 16 ms. This fills the steps in."""
    global _lead
    coarse, fine = time.monotonic(), time.perf_counter()
    if coarse - fine > _lead:
        _lead = coarse - fine
    return fine + _lead


def sharpen_timers() -> None:
    import ctypes

    ctypes.WinDLL("winmm").timeBeginPeriod(1)


def child_class() -> type:
    from granules.plugin.system.windows_child import Child

    return Child


def lacks(feature: str) -> str | None:
    return f"{feature} does not work on Windows: use Linux, WSL or macOS"


def apply_time_zone() -> None:
    """A running process cannot change its zone."""


def may_prompt(descriptor: int) -> bool:
    return False


@contextmanager
def briefly_named(data: bytes) -> Iterator[str]:
    """The file is closed first, or no other could open it."""
    import tempfile

    with tempfile.TemporaryDirectory(prefix="granules-", ignore_cleanup_errors=True) as folder:
        with open(path := os.path.join(folder, "file"), "wb") as file:
            file.write(data)
        yield path


def unanswered(sock: object) -> float:
    return 0.0
