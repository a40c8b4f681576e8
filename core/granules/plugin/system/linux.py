"""Linux: what it does better than `posix`, which documents these."""

# mypy: disable-error-code="no-redef"

import fcntl
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING, Any

from granules.plugin.system import posix, posix_memory
from granules.plugin.system.posix import *  # noqa: F403

if TYPE_CHECKING:
    from socket import socket

_FS_IOC_GETVERSION = 0x80087601


def identity(descriptor: int) -> tuple[int, int]:
    generation = 0
    with suppress(OSError):
        raw = fcntl.ioctl(descriptor, _FS_IOC_GETVERSION, bytes(8))
        generation = int.from_bytes(raw, sys.byteorder)
    return os.fstat(descriptor).st_ino, generation


def being_written(descriptor: int) -> bool | None:
    """Linux refuses a read lease on a file that is open for writing."""
    try:
        # A writer that comes while the lease is held sends a signal: let it be one that is ignored.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:
        # NFS answers the same whenever it has no delegation, but it has no inode generations.
        return True if identity(descriptor)[1] else None
    except OSError:
        return None
    return False


def fill_memory(memory: Any, handle: Any, data: memoryview, at: int) -> None:
    """Unlike a store, this takes no page faults and does not hold the GIL."""
    while data:
        written = os.pwrite(handle, data, at)
        data, at = data[written:], at + written


def listen_locally(place: str = "\0") -> tuple[Any, Any]:
    """An abstract name vanishes with the process."""
    return posix_memory.listen_locally(place)


def thread_delay(thread: Thread) -> int | None:
    with suppress(OSError), open(f"/proc/self/task/{thread.native_id}/schedstat", "rb", 0) as file:
        return int(file.read(100).split()[1])
    return None


def resident_memory() -> int:
    """psutil takes longer to import than a small job to run."""
    with suppress(OSError), open("/proc/self/statm", "rb") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return 0


def core_limits() -> list[float]:
    allowed = len(os.sched_getaffinity(0))
    return [allowed, *quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))]


def quotas(membership: Path, root: Path) -> Iterator[float]:
    """In cores, the quota of this process's cgroup and of each one above it."""
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            if controllers:
                folder = root / "cpu" / level
                numbers = [_read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
            else:
                numbers = _read(root / level / "cpu.max").split()
            if len(numbers) == 2 and all(number.isdigit() for number in numbers):
                yield int(numbers[0]) / int(numbers[1])


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


@contextmanager
def briefly_named(data: bytes) -> Iterator[str]:
    """In memory, so that it needs no folder that can be written."""
    if not hasattr(os, "memfd_create"):
        with posix.briefly_named(data) as path:
            yield path
        return
    with open(os.memfd_create("granules-key"), "wb") as file:
        file.write(data)
        file.flush()
        yield f"/proc/self/fd/{file.fileno()}"


def unanswered(sock: "socket") -> float:
    import socket
    import struct

    layout = struct.Struct("2xBB52xI")
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, layout.size)
    if len(info) < layout.size:  # as under an emulator
        return 0.0
    retransmits, probes, since_answer = layout.unpack(info)
    return float(since_answer / 1000 if max(retransmits, probes) >= 3 else 0)


def allowed_cores() -> set[int] | None:
    return os.sched_getaffinity(0)
