"""Windows. `posix` documents these."""

import sys

assert sys.platform == "win32"

import threading  # noqa: E402
import time  # noqa: E402
from collections.abc import Callable  # noqa: E402
from typing import Final  # noqa: E402

from granules.plugin.system.windows_files import *  # noqa: E402, F403

PROCESS_GROUPS: Final = False
from granules.plugin.system.windows_memory import *  # noqa: E402, F403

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


monotonic = time.perf_counter  # before Python 3.13, `time.monotonic` moves in steps of 16 ms


def sharpen_timers() -> None:
    import ctypes

    ctypes.WinDLL("winmm").timeBeginPeriod(1)
