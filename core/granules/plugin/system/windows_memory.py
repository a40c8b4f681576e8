"""Shared memory on Windows, and loopback sockets as bells. `posix_memory` documents these.

A segment's handle is its name, which is random. Windows frees the memory, and the name, with the
last mapping, so nothing is ever left to sweep.
"""

import sys

assert sys.platform == "win32"

import _winapi  # noqa: E402
import mmap  # noqa: E402
import os  # noqa: E402
import selectors  # noqa: E402
import socket  # noqa: E402
from collections.abc import Callable, Iterator  # noqa: E402
from contextlib import closing, contextmanager  # noqa: E402
from typing import Any, Final  # noqa: E402

MOST_UNGREETED: Final = 64  # `select` takes 512 sockets in all
_LONGEST: Final = 0.5  # Wine keeps a killed process's sockets open until its `select` is over


def has_nameless_memory() -> bool:
    return False


@contextmanager
def new_memory(size: int, portable: bool) -> Iterator[Any]:
    from multiprocessing.shared_memory import SharedMemory

    try:
        memory = SharedMemory(f"granules-{os.urandom(10).hex()}", True, size)
    except OSError as error:
        raise OSError(
            error.errno,
            f"{size:,} bytes of shared memory cannot be made ({error.strerror}): "
            "free some memory, or enlarge the paging file",
        ) from None
    with closing(memory):
        yield memory.name


def map_memory(kind: Any, handle: Any, size: int, access: int = mmap.ACCESS_DEFAULT) -> Any:
    # Given a name that has gone, `mmap` would make new memory. This fails instead, or holds it.
    held = _winapi.OpenFileMapping(_winapi.FILE_MAP_READ, False, handle)
    try:
        return mmap.mmap.__new__(kind, -1, size, tagname=handle, access=access)
    finally:
        _winapi.CloseHandle(held)


def release_memory(handle: Any) -> None:
    """A name holds nothing."""


def fill_memory(memory: mmap.mmap, handle: Any, data: memoryview, at: int) -> None:
    memory[at : at + len(data)] = data


def memory_name(handle: Any) -> str:
    return str(handle)


def locate_memory(handle: Any) -> Any:
    return handle


def is_memory_at(handle: Any, location: Any) -> bool:
    return bool(handle == location)


def find_memory(location: Any) -> Any:
    return location


def sweep_memory() -> None:
    """Nothing can be left."""


def private_memory(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size)


def listen_locally() -> tuple[socket.socket, Any]:
    listener = socket.socket()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_EXCLUSIVEADDRUSE, 1)
    listener.bind(("127.0.0.1", 0))
    listener.listen(socket.SOMAXCONN)
    return listener, listener.getsockname()


def forget_listener(address: Any) -> None:
    """A port leaves nothing."""


def local_socket() -> socket.socket:
    sock = socket.socket()
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def quiet_flag() -> int:
    return 0


def send_memory(sock: socket.socket, data: bytes, handle: Any) -> None:
    sock.sendall(data)


def receive_memory(sock: socket.socket, size: int) -> tuple[bytes, list[Any]]:
    return sock.recv(size), []


class _Selector(selectors.SelectSelector):
    """`select` sees no socket that is added while it waits, and fails on one that is closed."""

    def __init__(self, stir: Callable[[], None]) -> None:
        super().__init__()
        self._stir = stir

    def register(self, fileobj: Any, events: int, data: Any = None) -> selectors.SelectorKey:
        key = super().register(fileobj, events, data)
        self._stir()
        return key

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        try:
            return super().select(_LONGEST if timeout is None else min(timeout, _LONGEST))
        except OSError:
            return []

    def close(self) -> None:
        super().close()
        self._stir = lambda: None


def selector(stir: Callable[[], None]) -> selectors.BaseSelector:
    return _Selector(stir)
