"""macOS, and any other POSIX system that is not Linux: where it departs from `posix`."""

# mypy: disable-error-code="no-redef"

import errno
import fcntl
import os
from contextlib import suppress
from functools import cache, partial
from typing import Any, Final

from granules.plugin.system import posix, posix_memory
from granules.plugin.system.posix import *  # noqa: F403

_OPEN_MAX: Final = 10240  # sys/syslimits.h
_SO_NOSIGPIPE: Final = 0x1022  # sys/socket.h
_LONGEST_SOCKET_FOLDER: Final = 64  # a socket's whole path has at most 103 bytes
_UNSUPPORTED: Final = errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.EINVAL


def sync(descriptor: int) -> None:
    """`fsync` stops at the drive's cache. It is all that some network file systems have."""
    if hasattr(fcntl, "F_FULLFSYNC"):
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
    os.fsync(descriptor)


sync_path = partial(posix.sync_path, sync=sync)


def raise_file_limit() -> None:
    """The limit starts at 256. The hard one is usually infinite, which the soft one may not be."""
    import resource

    with suppress(ValueError, OSError):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = _OPEN_MAX if hard == resource.RLIM_INFINITY else min(hard, _OPEN_MAX)
        if 0 <= soft < most:
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))


def identity(descriptor: int) -> tuple[int, int]:
    """Backdating a file moves its time of birth, so that serves only where inodes are reused."""
    found = os.fstat(descriptor)
    return (found.st_ino, 1) if _never_reuses_inodes(found.st_dev) else posix.identity(descriptor)


@cache
def _never_reuses_inodes(device: int) -> bool:
    import psutil

    for mount in psutil.disk_partitions(all=True):
        with suppress(OSError):
            if mount.fstype == "apfs" and os.stat(mount.mountpoint).st_dev == device:
                return True
    return False


def listen_locally(place: str | None = None) -> tuple[Any, Any]:
    listener, name = posix_memory.listen_locally(place or f"{_socket_folder()}/")
    return _without_sigpipe(listener), name


def local_socket() -> Any:
    return _without_sigpipe(posix_memory.local_socket())


def _without_sigpipe(sock: Any) -> Any:
    """The host may not be ignoring SIGPIPE, and only a recent system has `MSG_NOSIGNAL`."""
    import socket

    with suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, _SO_NOSIGPIPE, 1)
    return sock


@cache
def _socket_folder() -> str:
    """The user's own temporary folder if its name leaves room."""
    import tempfile

    folder = tempfile.gettempdir()
    return folder if len(os.fsencode(folder)) <= _LONGEST_SOCKET_FOLDER else "/tmp"
