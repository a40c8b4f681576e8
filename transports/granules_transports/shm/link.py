"""The two ends of a one-way link between processes of a machine: a ring and a socket.

The socket wakes a sleeping reader, passes descriptors, and tells each end of the other's death.
Windows passes none. There a segment goes by name, and the writer keeps it until it has been opened.

A small frame is one record. Anything else starts with a HEAD record and goes in one of three ways:

- in a slot, which is a segment that the writer fills and the reader lends out without a copy. The
  slot is free again when the last array on it is. A reused segment fills ten times faster than a
  new one;
- in pieces through the ring, when it is small or no slot can be had;
- as the same memory, when it is a `Segment` already.
"""

import marshal
import mmap
import os
import socket
import struct
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate
from math import inf
from typing import Any, Final

from granules.plugin import Arrival, Segment, system
from granules.plugin.system import monotonic
from granules_transports.shm.ring import (
    ASLEEP,
    FRAME,
    HEAD,
    LONGEST,
    OPENED,
    ORDERED,
    PIECE,
    SIZE,
    SLOT,
    SLOTS,
    Ring,
    fence,
    mapping,
)

_IN_SLOT, _IN_PIECES, _SHARED, _DROP = range(4)
_MOST_LENT: Final = SLOTS - 3  # past this a reader that keeps its arrays gets copies
_KEEP: Final = 5.0  # seconds for which unused slots stay
_HOLD: Final = 0.05  # seconds between looks at whether segments sent by name have been opened
GREETING: Final = struct.Struct("32sq32s")  # the receiver's token, the sender's rank, a ring's name
QUIETLY: Final = system.quiet_flag()  # the host may not be ignoring SIGPIPE


def _offsets(sizes: Sequence[int]) -> list[int]:
    return [0, *accumulate(size + 63 & ~63 for size in sizes)]


class Outbound:
    """The writer's end."""

    def __init__(
        self, sock: socket.socket, token: bytes, rank: int, create: Callable[[int], Segment]
    ) -> None:
        self.sock, self.create = sock, create
        segment = create(SIZE)
        self.ring = Ring(segment)
        _pass(sock, GREETING.pack(token, rank, system.memory_name(segment.fd).encode()), segment)
        self.held: deque[Segment] = deque()  # sent by name, and perhaps not opened yet
        self.released = 0
        self.backlog: deque[tuple[int, bytes]] = deque()
        self.slots: list[mmap.mmap | None] = [None] * SLOTS
        self.trim_at = self.slots_until = inf

    def put(self, kind: int, data: bytes | memoryview) -> None:
        ring = self.ring
        if self.backlog or not ring.write(kind, data):
            self.backlog.append((kind, bytes(data)))
        elif ring.words[ASLEEP]:
            self.ring_bell()

    def put_large(self, frame: bytes, buffers: Sequence[Any]) -> None:
        if len(buffers) == 1 and isinstance(buffers[0], Segment) and len(frame) < LONGEST // 2:
            with suppress(OSError):
                name, size = _pass(self.sock, b".", buffers[0])
                if name:
                    self.held.append(buffers[0])
                    self.trim_at = min(self.trim_at, monotonic() + _HOLD)
                self.put(HEAD, marshal.dumps((_SHARED, frame, (name, size))))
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
        """Lets go of the segments that the reader has opened, and of slots long unused."""
        now, words = monotonic(), self.ring.words
        while self.released < words[OPENED]:
            self.held.popleft()
            self.released += 1
        if now >= self.slots_until:
            for slot, memory in enumerate(self.slots):
                if memory is not None and not words[SLOT + slot]:
                    self.slots[slot] = None
                    self.put(HEAD, marshal.dumps((_DROP, slot)))
            kept = any(memory is not None for memory in self.slots)
            self.slots_until = now + _KEEP if kept else inf
        self.trim_at = min(self.slots_until, now + _HOLD if self.held else inf)

    def ring_bell(self) -> None:
        self.ring.words[ASLEEP] = 0
        with suppress(OSError):  # full of bells already, or lost, which the socket will show
            self.sock.send(b".", QUIETLY)

    def _slot(self, size: int) -> tuple[int, mmap.mmap, tuple[str, int] | None] | None:
        """A free slot, its memory and, if that is new, how the reader finds it."""
        words = self.ring.words
        free = [(s, m) for s, m in enumerate(self.slots) if not words[SLOT + s]]
        fence()  # the reader was done with a slot before it stored that 0
        if not free:
            return None
        fitting = [(len(m), s, m) for s, m in free if m is not None and len(m) >= size]
        new: tuple[str, int] | None = None
        if fitting:
            _, slot, memory = min(fitting)
        else:
            slot = min(free, key=lambda pair: pair[1] is None)[0]  # one too small goes first
            try:
                segment = self.create(size + size // 8)  # so that a slightly larger value fits too
                memory = mapping(segment)
                new = _pass(self.sock, b".", segment)
            except OSError:
                return None
            self.slots[slot] = memory
        words[SLOT + slot] = 1
        self.slots_until = monotonic() + _KEEP
        self.trim_at = min(self.trim_at, self.slots_until)
        return slot, memory, new


class Inbound:
    """The reader's end."""

    def __init__(self, sock: socket.socket, rank: int, segment: Segment) -> None:
        self.sock, self.rank = sock, rank
        self.ring = Ring(segment)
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
                data, fds = system.receive_memory(self.sock, 4096)
            except BlockingIOError:
                return True
            except OSError:
                return False
            self.fds += fds
            if not data:
                return False
            if not fds and len(data) < 4096:
                return True

    def close(self) -> None:
        while self.fds:
            os.close(self.fds.pop())

    def _segment(self, name: str, size: int) -> Segment:
        if name:
            return Segment(name, size)
        if not self.fds:
            self.listen()
            self.took_bells = True
        if not self.fds:
            raise OSError("a segment did not arrive: this process may be out of descriptors")
        return Segment(self.fds.popleft(), size)

    def _head(self, data: bytes) -> Sequence[Any] | None:
        way, *rest = marshal.loads(data)
        if way == _IN_SLOT:
            return self._from_slot(*rest)
        if way == _SHARED:
            frame, (name, size) = rest
            segment = self._segment(name, size)
            if name:
                self.ring.words[OPENED] += 1
            return frame, segment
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

    def _from_slot(self, slot: int, new: Any, sizes: list[int]) -> Sequence[Any]:
        if new:
            self.slots[slot] = mapping(self._segment(new[0], new[1]))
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
        if not ORDERED:
            fence()  # or a late load could see the next value, and a late store could spoil it
        ring.words[SLOT + slot] = 0


def _pass(sock: socket.socket, data: bytes, segment: Segment) -> tuple[str, int]:
    """Gives the name, if any, and the size, which the reader cannot ask: macOS rounds it to pages.

    It takes the segment and not its descriptor, since compiled code frees a local, and so closes
    that, straight after its last use.
    """
    system.send_memory(sock, data, segment.fd)
    return system.memory_name(segment.fd), len(segment)
