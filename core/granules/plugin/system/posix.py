"""What Linux and macOS do alike. Their own files add to it, and override a few of these."""

import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import Thread
from typing import TYPE_CHECKING, Final, TypeVar

from granules.plugin.system.posix_memory import *  # noqa: F403

_T = TypeVar("_T")

if TYPE_CHECKING:
    from socket import socket

    from granules.plugin.system.posix_child import Child

ORDERED: Final = os.uname().machine in ("x86_64", "amd64")
"""Whether the processor keeps stores in order, and loads, so that shared memory needs no fence."""

open_file = os.open
"""As `os.open`, for bytes. Other programs may rename or remove the file meanwhile."""

NONBLOCKING: Final = os.O_NONBLOCK
"""The flag with which opening a pipe does not wait for its writer."""

PROCESS_GROUPS: Final = True
"""Whether a command can be started in a group of processes that one signal ends."""

OPEN_HOLDS_NAME: Final = False
"""Whether having a file open may keep other programs from giving its name to another."""

read_at = os.pread
write_at = os.pwrite
yield_core = os.sched_yield


def machine_name() -> str:
    return os.uname().nodename


def sync(descriptor: int) -> None:
    """Waits until a file is on the disk."""
    os.fsync(descriptor)


def sync_path(path: str | os.PathLike[str], sync: Callable[[int], None] = sync) -> None:
    """Waits until a file, or the entries of a folder, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)


def overwrite_start(descriptor: int, data: bytes) -> None:
    """Writes at the start of a file that is open for appending."""
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, flags & ~os.O_APPEND)
    os.pwrite(descriptor, data, 0)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)


def try_lock(descriptor: int, by_process: bool = False) -> bool:
    """Locks a file until it is closed, or its holder dies. False means that another has it.

    A lock `by_process` is not inherited by a fork, and need not keep out its own process.
    """
    try:
        (fcntl.lockf if by_process else fcntl.flock)(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def replace(old: str | os.PathLike[str], new: str | os.PathLike[str]) -> None:
    """Renames a file over another, or a folder to a free name."""
    os.replace(old, new)


def remove(path: str | os.PathLike[str]) -> None:
    """Frees a file's name at once, though it may be open."""
    os.unlink(path)


def is_locked(descriptor: int) -> bool:
    """Whether another process has a lock `by_process` on a file."""
    try:
        os.lockf(descriptor, os.F_TEST, 0)
    except (BlockingIOError, PermissionError):
        return True
    return False


def is_held(error: BaseException) -> bool:
    """Whether an error means that another program has a file open, and lets nobody else in."""
    return False


def patiently(act: Callable[[], _T]) -> _T:
    """Calls that, and again for a few seconds while its file `is_held`."""
    return act()


def status(file: str | int) -> os.stat_result:
    """`os.stat`, for a file that is polled while another program may rename or remove it."""
    return os.stat(file)


def is_hidden(found: os.stat_result) -> bool:
    """Whether a file is marked as hidden, whatever its name."""
    return False


def changed_ns(found: os.stat_result) -> int:
    """When a file was last changed: by a rename too, if the system tells."""
    return found.st_ctime_ns


def next_data(descriptor: int, offset: int) -> int:
    """The end of the hole at an offset of a sparse file, or that offset."""
    try:
        return os.lseek(descriptor, offset, os.SEEK_DATA)
    except OSError:
        return offset


def prepare_output() -> None:
    """For a command: has its terminal obey escapes, and its pipes get UTF-8 and line feeds."""


def is_broken_pipe(error: OSError) -> bool:
    """Whether a write failed because its reader has left."""
    return isinstance(error, BrokenPipeError)


def is_foreign(descriptor: int) -> bool:
    """Whether a file belongs to another user, who is not the administrator."""
    return os.fstat(descriptor).st_uid not in (os.geteuid(), 0)


def copy_owner(old: os.stat_result, path: str) -> None:
    """Gives a file another's group and owner, as far as that is allowed."""
    for owner in (-1, old.st_gid), (old.st_uid, -1):
        with suppress(PermissionError):
            os.chown(path, *owner)


def identity(descriptor: int) -> tuple[int, int]:
    """A file's inode and, where the system tells, a number that differs when that is reused."""
    found = os.fstat(descriptor)
    return found.st_ino, int(getattr(found, "st_birthtime", 0) * 1e6)


def being_written(descriptor: int) -> bool | None:
    """Whether any program has a file open for writing. None if the system cannot tell."""
    return None


def after_fork(in_child: Callable[[], object]) -> None:
    """Has that called in the child of any fork of this process."""
    os.register_at_fork(after_in_child=in_child)


def raise_file_limit() -> None:
    """Lets this process have as many descriptors as it may."""
    import resource

    with suppress(ValueError, OSError):
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def open_descriptors() -> set[str]:
    """A description of each that this process has."""
    found = set()
    for name in os.listdir("/dev/fd"):
        with suppress(OSError):  # the listing's own
            found.add(f"descriptor {name} (inode {os.fstat(int(name)).st_ino})")
    return found


def core_limits() -> list[float]:
    """Each limit on the cores that this process may use, but for the machine's count."""
    return []


def thread_time(thread: Thread) -> float | None:
    """The seconds that another thread of this process has computed, if the system tells."""
    with suppress(AttributeError, OSError):
        return (
            time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) if thread.ident else None
        )
    return None


def thread_delay(thread: Thread) -> int | None:
    """The nanoseconds for which it could have run and had no core, if the system tells."""
    return None


def resident_memory() -> int:
    """This process's, in bytes."""
    import psutil

    return int(psutil.Process().memory_info().rss)


monotonic = time.monotonic
"""The clock of a node's timers: `time.monotonic`, in steps of a microsecond or less."""


def sharpen_timers() -> None:
    """Has this process's waits end within a millisecond of their time."""


def child_class() -> "type[Child]":
    """The class of a process that dies with this one. Nodes have no need to import it."""
    from granules.plugin.system.posix_child import Child

    return Child


def lacks(feature: str) -> str | None:
    """Of a feature that needs POSIX, a line which says that it does not work here, or None."""
    return None


def apply_time_zone() -> None:
    """Has local times follow the variable TZ, which has changed."""
    time.tzset()


def may_prompt(descriptor: int) -> bool:
    """Whether that is a terminal which this process may read without being stopped."""
    with suppress(OSError):  # it is not the controlling terminal
        if os.tcgetpgrp(descriptor) not in (0, os.getpgrp()):
            return False
    return os.isatty(descriptor)


@contextmanager
def briefly_named(data: bytes) -> Iterator[str]:
    """The path of a file that holds `data` meanwhile. It may be on a disk."""
    import tempfile

    with tempfile.NamedTemporaryFile(prefix="granules-") as file:
        file.write(data)
        file.flush()
        yield file.name


def unanswered(sock: "socket") -> float:
    """The seconds for which a TCP peer has ignored repeated tries, or 0 if that is not known."""
    return 0.0


def file_limit() -> int:
    """How many descriptors this process may have."""
    import resource

    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def allowed_cores() -> set[int] | None:
    """The numbers of the cores that this process is bound to, if the system tells."""
    return None
