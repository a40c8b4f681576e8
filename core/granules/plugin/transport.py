"""The contract of a transport."""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, Self, TypeAlias

from granules.plugin import system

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

    def segment(self, size: int) -> "Segment":
        """Makes the memory of a board, a shared array or a large argument, on any thread."""
        return Segment.create(size)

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
    """Memory that the processes of a machine can share, by passing on its `fd`.

    The system frees it with its last user, however that one ends.
    """

    fd: Any
    """The file descriptor of the memory. On Windows it is the memory's name."""

    def __new__(cls, fd: Any, size: int = 0) -> Self:
        """Maps `size` bytes of `fd`, and takes it over. On Linux, 0 stands for all of it."""
        try:
            segment: Self = system.map_memory(cls, fd, size)
        except BaseException:
            system.release_memory(fd)
            raise
        segment.fd = fd
        return segment

    @classmethod
    def create(cls, size: int, portable: bool = False) -> Self:
        """Zeroed memory. Where there is no room for it, it raises `OSError`.

        It comes from `multiprocessing.shared_memory` if it is to be `portable`, or if this Python
        has no `os.memfd_create`.
        """
        with system.new_memory(size, portable) as fd:
            return cls(fd, size)

    def fill(self, data: memoryview, at: int = 0) -> None:
        """Copies bytes in. On Linux that takes no page faults and does not hold the GIL."""
        system.fill_memory(self, self.fd, data, at)

    def __del__(self, release: Any = system.release_memory) -> None:  # modules may be gone at exit
        if hasattr(self, "fd"):
            release(self.fd)
