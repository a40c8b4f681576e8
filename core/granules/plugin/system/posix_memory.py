"""Shared memory on Linux and macOS, and the Unix sockets over which its descriptors pass.

Nothing opens a segment by name. One from `multiprocessing.shared_memory` loses its name as soon as
it is made, and before it has any pages, so the system frees it with its last user. Each user's
processes all make theirs under one name. To remove that name is therefore always harmless, and
clears whatever a process left that was killed in that instant, with no listing, which macOS lacks.
"""

from __future__ import annotations

import mmap
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Final

if TYPE_CHECKING:
    from selectors import BaseSelector
    from socket import socket as Socket

MOST_UNGREETED: Final = 1024
"""How many connections a rank may keep that have not yet said who they are."""


def has_nameless_memory() -> bool:
    return hasattr(os, "memfd_create")


@contextmanager
def new_memory(size: int, portable: bool) -> Iterator[Any]:
    """The handle of zeroed memory, to be mapped within the block and released by the caller.

    It comes from `multiprocessing.shared_memory` if it is to be `portable`, or there is no other.
    """
    if portable or not has_nameless_memory():
        try:
            descriptor = _shared_memory(size)
        except OSError:  # /dev/shm is full, or there is none
            descriptor = _temporary_file(size)
    else:
        with open(os.memfd_create("granules"), "r+b", 0) as file:
            file.truncate(size)
            descriptor = os.dup(file.fileno())
    yield descriptor


def map_memory(kind: Any, handle: Any, size: int, access: int = mmap.ACCESS_DEFAULT) -> Any:
    """A mapping of class `kind`, which does not need the handle afterwards."""
    return mmap.mmap.__new__(kind, handle, size, access=access)


release_memory: Callable[[Any], None] = os.close


def fill_memory(memory: mmap.mmap, handle: Any, data: memoryview, at: int) -> None:
    """macOS cannot `write` to shared memory."""
    memory[at : at + len(data)] = data


def memory_name(handle: Any) -> str:
    """What a peer opens it by while the sender has it. Empty, if `send_memory` passes it."""
    return ""


def locate_memory(handle: Any) -> Any:
    """What tells this memory from any other, and lets `find_memory` open it in another process."""
    status = os.fstat(handle)
    return f"/proc/{os.getpid()}/fd/{handle}", status.st_dev, status.st_ino


def is_memory_at(handle: Any, location: Any) -> bool:
    return bool(locate_memory(handle)[1:] == location[1:])


def find_memory(location: Any) -> Any:
    """A new handle. It raises `OSError` on another machine, and where there is no /proc."""
    status = os.stat(location[0])
    if (status.st_dev, status.st_ino) != location[1:]:
        raise FileNotFoundError("that memory is not on this machine")
    return os.open(location[0], os.O_RDWR)


def sweep_memory() -> None:
    """Removes the empty segment that a killed process of this user may have left."""
    import _posixshmem  # type: ignore[import-not-found]

    with suppress(OSError):
        _posixshmem.shm_unlink(f"/{_passing_name()}")


def private_memory(size: int) -> mmap.mmap:
    """Memory for this process alone, whose pages cost only once they are used."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def listen_locally(place: str = "/tmp/") -> tuple[Socket, Any]:
    """A socket that only this machine can reach, and its address."""
    import socket

    if place != "\0":
        _sweep_listeners(place)
    listener = socket.socket(socket.AF_UNIX)
    name = f"{place}granules-bell-{os.getpid()}-{os.urandom(8).hex()}"
    listener.bind(name)
    listener.listen(socket.SOMAXCONN)
    return listener, name


def forget_listener(address: Any) -> None:
    """Removes what is left of a listener that has closed."""
    if not address.startswith("\0"):
        with suppress(OSError):
            os.unlink(address)


def local_socket() -> Socket:
    """One that can connect to the address of `listen_locally`."""
    import socket

    return socket.socket(socket.AF_UNIX)


def quiet_flag() -> int:
    """The flag with which sending to a closed socket raises no SIGPIPE, or 0."""
    import socket

    return getattr(socket, "MSG_NOSIGNAL", 0)


def send_memory(sock: Socket, data: bytes, handle: Any) -> None:
    import socket

    rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, handle.to_bytes(4, sys.byteorder)
    sock.sendmsg([data], [rights], quiet_flag())


def receive_memory(sock: Socket, size: int) -> tuple[bytes, list[Any]]:
    """Bytes, and the handles that came with them. With no bytes, the link is at its end."""
    import socket

    data, handles, flags, _ = socket.recv_fds(sock, size, 8)
    for handle in handles:
        os.set_inheritable(handle, False)
    return b"" if flags & socket.MSG_CTRUNC else data, handles


def selector(stir: Callable[[], None]) -> BaseSelector:
    """One that a thread may change while another waits in it. `stir` would wake that one."""
    import selectors

    return selectors.DefaultSelector()


def _sweep_listeners(folder: str) -> None:
    """Removes the sockets of this user's processes that were killed."""
    from glob import glob

    for path in glob(f"{folder}granules-bell-*-*"):
        with suppress(OSError, ValueError, OverflowError):
            try:
                os.kill(int(path.split("-")[-2]), 0)
            except ProcessLookupError:
                if os.lstat(path).st_uid == os.geteuid():
                    os.unlink(path)


def _passing_name() -> str:
    return f"granules-{os.geteuid()}"


def _ignore(name: str, kind: str) -> None:
    pass


@cache
def _untracked() -> Any:
    """`SharedMemory`, without the tracker process that it would start in the host."""
    from multiprocessing import shared_memory

    if sys.version_info >= (3, 13):
        return partial(shared_memory.SharedMemory, track=False)
    from importlib.util import module_from_spec

    # A copy of the module, so that the application's own segments are still tracked.
    spec: Any = shared_memory.__spec__
    spec.loader.exec_module(copy := module_from_spec(spec))
    vars(copy)["resource_tracker"] = SimpleNamespace(register=_ignore, unregister=_ignore)
    return copy.SharedMemory


def _shared_memory(size: int) -> int:
    try:
        memory = _untracked()(_passing_name(), True, size)
    except FileExistsError:
        sweep_memory()
        try:
            memory = _untracked()(_passing_name(), True, size)
        except FileExistsError:  # taken again, or by another user; macOS allows 30 characters
            memory = _untracked()(f"granules-{os.urandom(8).hex()}", True, size)
    try:
        with suppress(FileNotFoundError):
            memory.unlink()
        # A store to a page for which /dev/shm has no room is a SIGBUS. macOS has no such limit.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(memory._fd, 0, size)
        return os.dup(memory._fd)
    finally:
        memory.close()


def _temporary_file(size: int) -> int:
    """Its blocks are taken now: a write to a mapped hole on a full disk would be a SIGBUS."""
    import tempfile

    try:
        with tempfile.TemporaryFile() as file:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
            else:
                file.writelines(bytes(min(size - at, 1 << 20)) for at in range(0, size, 1 << 20))
                file.flush()
            return os.dup(file.fileno())
    except OSError as error:
        raise OSError(
            error.errno,
            f"{size:,} bytes of shared memory cannot be made in /dev/shm or {tempfile.gettempdir()}"
            f" ({error.strerror}): enlarge /dev/shm, or set TMPDIR to a folder with more room",
        ) from None
