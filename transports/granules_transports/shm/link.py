"""The two ends of a one-way link between processes of a machine: a ring and a Unix socket.

The socket wakes a sleeping reader, passes descriptors, and tells each end of the other's death.

A small frame is one record. Anything else starts with a HEAD record and goes in one of three ways:

- in a slot, which is a segment that the writer fills and the reader lends out without a copy. The
  slot is free again when the last array on it is. A reused segment fills ten times faster than a
  new one;
- in pieces through the ring, when it is small or no slot can be had;
- as a descriptor, when it is a `Segment` already.
"""

import marshal
import mmap
import os
import socket
import sys
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from math import inf
from time import monotonic
from typing import Any, Final

from granules.plugin import Arrival, Segment
from granules_transports.shm.ring import (
    ASLEEP,
    FRAME,
    HEAD,
    LONGEST,
    PIECE,
    SIZE,
    SLOT,
    SLOTS,
    Ring,
)

_IN_SLOT, _IN_PIECES, _SHARED, _DROP = range(4)
_MOST_LENT: Final = SLOTS - 3  # past this a reader that keeps its arrays gets copies
_KEEP: Final = 5.0  # seconds for which unused slots stay
QUIETLY: Final = getattr(socket, "MSG_NOSIGNAL", 0)  # the host may not be ignoring SIGPIPE


def _offsets(sizes: Sequence[int]) -> list[int]:
    return [0, *accumulate(size + 63 & ~63 for size in sizes)]


class Outbound:
    """The writer's end."""

    def __init__(self, sock: socket.socket, greeting: bytes) -> None:
        self.sock = sock
        segment = Segment.create(SIZE)
        self.ring = Ring(segment.fd)
        _pass(sock, greeting, segment)
        self.backlog: deque[tuple[int, bytes]] = deque()
        self.slots: list[mmap.mmap | None] = [None] * SLOTS
        self.trim_at = inf

    def put(self, kind: int, data: bytes | memoryview) -> None:
        ring = self.ring
        if self.backlog or not ring.write(kind, data):
            self.backlog.append((kind, bytes(data)))
        elif ring.words[ASLEEP]:
            self.ring_bell()

    def put_large(self, frame: bytes, buffers: Sequence[Any]) -> None:
        if len(buffers) == 1 and isinstance(buffers[0], Segment) and len(frame) < LONGEST // 2:
            with suppress(OSError):
                _pass(self.sock, b".", buffers[0])
                self.put(HEAD, marshal.dumps((_SHARED, frame)))
                return
        parts = [memoryview(part) for part in (frame, *buffers)]
        sizes = [len(part) for part in parts]
        offsets = _offsets(sizes)
        if offsets[-1] > LONGEST and len(sizes) < 1000 and (found := self._slot(offsets[-1])):
            slot, memory, new = found
            for part, offset in zip(parts, offsets, strict=False):
                memory[offset : offset + len(part)] = part
            self.put(HEAD, marshal.dumps((_IN_SLOT, slot, new, sizes)))
            return
        for start in range(0, len(sizes), 1000):
            last = start + 1000 >= len(sizes)
            self.put(HEAD, marshal.dumps((_IN_PIECES, sizes[start : start + 1000], last)))
        for part in parts:
            for start in range(0, len(part), LONGEST):
                self.put(PIECE, part[start : start + LONGEST])

    def move_on(self) -> None:
        """Writes as much of the backlog as fits."""
        backlog, ring = self.backlog, self.ring
        while backlog and ring.write(*backlog[0]):
            backlog.popleft()
        if ring.words[ASLEEP]:
            self.ring_bell()

    def trim(self) -> None:
        """Gives back the memory of the free slots."""
        for slot, memory in enumerate(self.slots):
            if memory is not None and not self.ring.words[SLOT + slot]:
                self.slots[slot] = None
                self.put(HEAD, marshal.dumps((_DROP, slot)))
        kept = any(memory is not None for memory in self.slots)
        self.trim_at = monotonic() + _KEEP if kept else inf

    def ring_bell(self) -> None:
        self.ring.words[ASLEEP] = 0
        with suppress(OSError):  # full of bells already, or lost, which the socket will show
            self.sock.send(b".", QUIETLY)

    def _slot(self, size: int) -> tuple[int, mmap.mmap, bool] | None:
        words = self.ring.words
        free = [(s, m) for s, m in enumerate(self.slots) if not words[SLOT + s]]
        self.ring.fence()
        if not free:
            return None
        fitting = [(len(m), s, m) for s, m in free if m is not None and len(m) >= size]
        if fitting:
            _, slot, memory = min(fitting)
        else:
            slot = min(free, key=lambda pair: pair[1] is None)[0]  # one too small goes first
            try:
                segment = Segment.create(size + size // 8)  # pages cost only once they are used
                memory = _map(segment)
                _pass(self.sock, b".", segment)
            except OSError:
                return None
            self.slots[slot] = memory
        words[SLOT + slot] = 1
        self.trim_at = monotonic() + _KEEP
        return slot, memory, not fitting


class Inbound:
    """The reader's end."""

    def __init__(self, sock: socket.socket, rank: int, fd: int) -> None:
        self.sock, self.rank = sock, rank
        self.ring = Ring(fd)
        self.fds: deque[int] = deque()
        self.slots: list[mmap.mmap | None] = [None] * SLOTS
        self.lent: set[int] = set()
        self.parts: list[bytearray] = []  # of a frame that is arriving in pieces
        self.unfilled: deque[memoryview] = deque()
        self.took_bells = False

    def drain(self, arrivals: list[Arrival]) -> None:
        ring = self.ring
        words, last_lap = ring.words, ring.lap + SIZE // 8  # a fast writer cannot keep this going
        while words[ring.at] and ring.lap <= last_lap:
            kind, data = ring.read()
            if kind == FRAME:
                arrivals.append((self.rank, data, ()))
            elif kind and (parts := self._head(data) if kind == HEAD else self._piece(data)):
                arrivals.append((self.rank, bytes(parts[0]), parts[1:]))

    def listen(self) -> bool:
        """Empties the socket. False means that the writer has gone."""
        while True:
            try:
                data, fds, flags, _ = socket.recv_fds(self.sock, 4096, 8)
            except BlockingIOError:
                return True
            except OSError:
                return False
            self.fds += fds
            if not data or flags & socket.MSG_CTRUNC:
                return False
            if not fds and len(data) < 4096:
                return True

    def close(self) -> None:
        while self.fds:
            os.close(self.fds.pop())

    def _descriptor(self) -> int:
        if not self.fds:
            self.listen()
            self.took_bells = True
        if not self.fds:
            raise OSError("a segment did not arrive: this process may be out of descriptors")
        fd = self.fds.popleft()
        os.set_inheritable(fd, False)
        return fd

    def _head(self, data: bytes) -> Sequence[Any] | None:
        way, *rest = marshal.loads(data)
        if way == _IN_SLOT:
            return self._from_slot(*rest)
        if way == _SHARED:
            return rest[0], Segment(self._descriptor())
        if way == _DROP:
            self.slots[rest[0]] = None
            return None
        sizes, last = rest
        self.parts += map(bytearray, sizes)
        if not last:
            return None
        self.unfilled = deque(memoryview(part) for part in self.parts if part)
        return self._if_whole()

    def _piece(self, data: bytes) -> Sequence[Any] | None:
        view = self.unfilled.popleft()
        view[: len(data)] = data
        if len(data) < len(view):
            self.unfilled.appendleft(view[len(data) :])
        return self._if_whole()

    def _if_whole(self) -> Sequence[Any] | None:
        if self.unfilled:
            return None
        parts, self.parts = self.parts, []
        return parts

    def _from_slot(self, slot: int, new: bool, sizes: list[int]) -> Sequence[Any]:
        if new:
            self.slots[slot] = _map(Segment(self._descriptor()))
        memory = self.slots[slot]
        assert memory is not None
        spans = [slice(at, at + size) for at, size in zip(_offsets(sizes), sizes, strict=False)]
        if len(sizes) == 1 or len(self.lent) >= _MOST_LENT:
            parts = [bytearray(memoryview(memory)[span]) for span in spans]
            _free(self.ring, slot, self.lent, os.getpid())
            return parts
        import numpy

        # Every view keeps its exporter alive, so the exporter's end marks the last one's.
        exporter = numpy.frombuffer(memory, "B")
        self.lent.add(slot)
        weakref.finalize(exporter, _free, self.ring, slot, self.lent, os.getpid()).atexit = False
        view = exporter.data
        return [view[span] for span in spans]


def _free(ring: Ring, slot: int, lent: set[int], pid: int) -> None:
    # The collector may call this anywhere, so it takes no lock that its thread could be holding.
    if os.getpid() == pid:  # a forked child's copy of an array is not the last
        lent.discard(slot)
        ring.words[SLOT + slot] = 0


# These take the segment and not its descriptor, since compiled code frees a local, and so closes
# that, straight after its last use.
def _map(segment: Segment) -> mmap.mmap:
    return mmap.mmap(segment.fd, 0)


def _pass(sock: socket.socket, data: bytes, segment: Segment) -> None:
    rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, segment.fd.to_bytes(4, sys.byteorder)
    sock.sendmsg([data], [rights], QUIETLY)
