"""Windows. `posix` documents these."""

import sys

assert sys.platform == "win32"

import _winapi  # noqa: E402
import msvcrt  # noqa: E402
import os  # noqa: E402
import threading  # noqa: E402
import time  # noqa: E402
from collections.abc import Callable  # noqa: E402
from typing import Final  # noqa: E402

ORDERED: Final = "AMD64" in sys.version
NONBLOCKING: Final = 0

_SHARE_ALL: Final = 7  # reading, writing, and renaming or removing
_CREATE_NEW, _OPEN_EXISTING, _OPEN_ALWAYS = 1, 3, 4
_LOCKED_BYTE: Final = (
    1 << 43
)  # Windows keeps readers from what is locked, so that lies past the end

_seeking = threading.RLock()


def open_file(path: str | os.PathLike[str], flags: int, mode: int = 0o777) -> int:
    writes, creates = flags & (os.O_WRONLY | os.O_RDWR), flags & os.O_CREAT
    access = _winapi.GENERIC_READ | (_winapi.GENERIC_WRITE if writes else 0)
    how = _OPEN_EXISTING if not creates else _CREATE_NEW if flags & os.O_EXCL else _OPEN_ALWAYS
    try:
        handle = _winapi.CreateFile(os.fspath(path), access, _SHARE_ALL, 0, how, 0, 0)
    except OSError as error:
        error.filename = os.fspath(path)
        raise
    descriptor = msvcrt.open_osfhandle(handle, flags & os.O_APPEND | os.O_NOINHERIT)
    if flags & os.O_TRUNC:
        os.ftruncate(descriptor, 0)
    return descriptor


def _at(descriptor: int, offset: int, act: Callable[[], object]) -> object:
    with _seeking:
        before = os.lseek(descriptor, 0, os.SEEK_CUR)
        os.lseek(descriptor, offset, os.SEEK_SET)
        try:
            return act()
        finally:
            os.lseek(descriptor, before, os.SEEK_SET)


def read_at(descriptor: int, size: int, offset: int) -> bytes:
    return _at(descriptor, offset, lambda: os.read(descriptor, size))


def write_at(descriptor: int, data: bytes, offset: int) -> int:
    """It passes by the C library, which would append."""
    handle = msvcrt.get_osfhandle(descriptor)
    return _at(descriptor, offset, lambda: _winapi.WriteFile(handle, data)[0])


def overwrite_start(descriptor: int, data: bytes) -> None:
    write_at(descriptor, data, 0)


def yield_core() -> None:
    time.sleep(0)


def machine_name() -> str:
    import socket

    return socket.gethostname()


sync = os.fsync


def sync_path(path: str | os.PathLike[str]) -> None:
    """A folder cannot be synced. NTFS logs its entries in order."""
    if not os.path.isdir(path):
        descriptor = open_file(path, os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def try_lock(descriptor: int, by_process: bool = False) -> bool:
    try:
        _at(descriptor, _LOCKED_BYTE, lambda: msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1))
    except PermissionError:
        return False
    return True


def is_foreign(descriptor: int) -> bool:
    return False


def copy_owner(old: os.stat_result, path: str) -> None:
    """A new file has its folder's permissions."""


def identity(descriptor: int) -> tuple[int, int]:
    """NTFS counts a number's reuse in the number itself."""
    return os.fstat(descriptor).st_ino, 0


def being_written(descriptor: int) -> bool | None:
    return None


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
