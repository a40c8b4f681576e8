"""The contract of a transport."""

import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, Self, TypeAlias

Arrival: TypeAlias = tuple[int, bytes | None, Sequence[Any]]
"""The sender's rank, a frame and its buffers. With None for the frame, that peer is lost."""


class Transport(ABC):
    """One rank's end of a way to move frames: whole and in order, or the peer is reported lost.

    The host is rank 0. Each node has a rank above that, which is never used again. Encoding, flow
    control and barriers live above the transport.

    `connect`, `send`, `poll` and `close` are called by one thread at a time. One other thread may
    be in `wait` meanwhile, except during `close`. Any thread may call `wake`.

    Attributes:
        rank: The rank of this end.
    """

    launcher: ClassVar[str] = "process"
    """The launcher whose nodes this transport can reach, unless the user names another."""

    level: ClassVar[str] = "transport"
    """What a calibration calls the links that it makes, such as "shared memory" or "network"."""

    address: Any
    """What a peer needs to reach this rank. It is pickled, and told to the runtime's ranks only."""

    @classmethod
    def prepare(cls, timeout: float) -> dict[str, Any]:
        """Keywords for the constructor of every rank, made once in the host, such as a key.

        `timeout` is how long a silent link may last.
        """
        return {}

    @staticmethod
    def board(address: Any) -> Hashable:
        """Ranks whose addresses give one value, other than None, can share a gang's board.

        That needs a `Segment` which one of them sends to another to arrive as the same memory.
        Their members then meet there, and frames only wake those that sleep.
        """
        return None

    def __init__(self, rank: int) -> None:
        self.rank = rank

    @abstractmethod
    def connect(self, rank: int, address: Any) -> None:
        """Learns a peer's address. That, or a frame from the peer, precedes a `send` to it."""

    @abstractmethod
    def send(self, rank: int, frame: bytes, buffers: Sequence[Any] = ()) -> None:
        """Sends a frame, and flat buffers of bytes as they are now, to another rank.

        It never waits: what does not fit is kept, and moved on by later calls of `poll`. What is
        sent to a lost peer is dropped.
        """

    @abstractmethod
    def poll(self) -> Sequence[Arrival]:
        """What has arrived, without waiting. Nodes spin on this, so an empty poll must be quick.

        The buffers are writable, and the receiver's own for as long as it refers to them. Only a
        `Segment` may arrive as the same memory. A peer that has sent or been sent something is
        reported once if it dies or closes.
        """

    @abstractmethod
    def wait(self, timeout: float | None) -> None:
        """Sleeps until `poll` has work, `wake` is called or the time is up. It may return early."""

    @abstractmethod
    def wake(self) -> None:
        """Ends the current `wait`, or else the next one.

        A finalizer may call it, in the middle of any other method, so it must not wait for a lock.
        """

    @abstractmethod
    def close(self) -> None:
        """Frees everything."""


class Segment(mmap.mmap):
    """Memory that the processes of a machine can share, by passing its descriptor `fd`.

    It has no name, so the system frees it with its last user, however that one ends.
    """

    fd: int
    """The file descriptor of the memory."""

    def __new__(cls, fd: int) -> Self:
        """Maps the whole of `fd`, and takes it over."""
        try:
            segment = super().__new__(cls, fd, 0)
        except BaseException:
            os.close(fd)
            raise
        segment.fd = fd
        return segment

    @classmethod
    def create(cls, size: int) -> Self:
        """Zeroed memory. Where there is no room for it, it raises `OSError`."""
        if not hasattr(os, "memfd_create"):
            return cls(_temporary_file(size))
        fd = os.memfd_create("granules")
        try:
            os.ftruncate(fd, size)
        except BaseException:
            os.close(fd)
            raise
        return cls(fd)

    def fill(self, data: memoryview, at: int = 0) -> None:
        """Copies bytes in. Unlike a store, it takes no page faults and does not hold the GIL."""
        while data:
            written = os.pwrite(self.fd, data, at)
            data, at = data[written:], at + written

    def __del__(self, close: Any = os.close) -> None:  # `os` may be gone at exit
        if hasattr(self, "fd"):
            close(self.fd)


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
            f"{size:,} bytes of shared memory cannot be made in {tempfile.gettempdir()} "
            f"({error.strerror}): set TMPDIR to a folder with more room",
        ) from None
