"""Writes frames to a stream of bytes, and parses them out of one.

    | frame's length: 4 | buffers: 4 | each buffer's length: 8 | frame | buffers |

Only a peer that has proved itself is ever parsed, and even its lengths are checked. Memory for a
large part is mapped and not filled, so a length alone costs nothing.
"""

import mmap
import struct
import weakref
from collections import deque
from collections.abc import Sequence
from math import inf
from time import monotonic
from typing import Any, Final

from granules.plugin import system

HEAD: Final = struct.Struct("<II")
MOST_BUFFERS: Final = 1 << 20
LONGEST_BUFFER: Final = 1 << 40
MAPPED: Final = 1 << 20
_SMALL: Final = 1 << 16
_KEEP: Final = 5.0


def heading(frame: bytes, buffers: Sequence[memoryview]) -> bytes:
    return struct.pack(f"<II{len(buffers)}Q", len(frame), len(buffers), *map(len, buffers))


class Spares:
    """Large blocks of memory, used again while they are in demand: new pages cost five copies."""

    def __init__(self) -> None:
        self._free: deque[mmap.mmap] = deque(maxlen=4)
        self.trim_at = inf

    def take(self, size: int) -> memoryview:
        """A block that comes back by itself when its last view has gone."""
        if size < MAPPED:
            return memoryview(bytearray(size))
        import numpy

        for _ in range(len(self._free)):
            memory = self._free.popleft()
            if size <= len(memory) <= 2 * size:
                break
            self._free.append(memory)
        else:
            memory = system.private_memory(size + size // 8)
        exporter = numpy.frombuffer(memory, "B", size)
        weakref.finalize(exporter, self._give_back, memory).atexit = False
        return exporter.data

    def trim(self, now: float) -> None:
        if now >= self.trim_at:
            self.trim_at = inf
            self._free.clear()

    def _give_back(self, memory: mmap.mmap) -> None:
        self._free.append(memory)
        self.trim_at = monotonic() + _KEEP


class Parser:
    """Give it bytes with `feed`. While `target` is set, they may be put there and `filled` told."""

    def __init__(self, spares: Spares) -> None:
        self.frames: list[tuple[bytes, Sequence[Any]]] = []
        self.target: memoryview | None = None
        self._spares = spares
        self._rest = b""
        self._sizes: deque[int] = deque()
        self._parts: list[memoryview] = []
        self._listed = False  # whether `_parts` is past the list of lengths
        self._length = 0

    def feed(self, data: bytes) -> None:
        if self._rest:
            data, self._rest = self._rest + data, b""
        at, end = 0, len(data)
        while at < end:
            if (target := self.target) is not None:
                count = min(len(target), end - at)
                target[:count] = memoryview(data)[at : at + count]
                at += count
                self.filled(count)
                continue
            if end - at < HEAD.size:
                break
            length, buffers = HEAD.unpack_from(data, at)
            if buffers or length > _SMALL:
                if buffers > MOST_BUFFERS:
                    raise ConnectionError(f"a frame claims {buffers:,} buffers")
                at += HEAD.size
                self._length, self._listed = length, False
                self._sizes.append(8 * buffers)
                self._next_part()
            elif at + HEAD.size + length <= end:
                at += HEAD.size + length
                self.frames.append((data[at - length : at], ()))
            else:
                break
        if at < end:
            self._rest = data[at:]

    def filled(self, count: int) -> None:
        assert self.target is not None
        self.target = self.target[count:]
        if not self.target:
            self._next_part()

    def _next_part(self) -> None:
        while True:
            if not self._sizes and not self._listed:
                sizes = [size for (size,) in struct.iter_unpack("<Q", self._parts.pop())]
                if sum(sizes) > LONGEST_BUFFER:
                    raise ConnectionError(f"a frame claims {sum(sizes):,} bytes")
                self._sizes += (self._length, *sizes)
                self._listed = True
            if not self._sizes:
                self.frames.append((bytes(self._parts[0]), self._parts[1:]))
                self.target, self._parts = None, []
                return
            self.target = self._spares.take(self._sizes.popleft())
            self._parts.append(self.target)
            if self.target:
                return
