"""One followed log: its open file, and how far that has been read.

Rotation changes a log's name, and copying its inode, so it is also known by checksums of its bytes.
"""

import os
import time
import zlib
from math import inf
from typing import Any

from granules.plugin import system
from granules_plugins.datasets.follow.listing import (
    Signature,
    rotated_from,
    signature,
)
from granules_plugins.datasets.lines.counter import LineCounter
from granules_plugins.datasets.options import warn
from granules_plugins.datasets.packing import packing
from granules_plugins.datasets.paths import compressed, naming

WINDOW = 4096  # the bytes compared, at the top of a file and before the place reached
LONGEST_TOP = 1 << 20
SETTLE = 2.0  # seconds that a closed file must stay unchanged, if its last line has no end


class OpenFile:
    """An open file, which stays readable when it is renamed or removed."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.descriptor = system.open_file(path, os.O_RDONLY | system.NONBLOCKING)
        self.identity = system.identity(self.descriptor)
        self.ended = False
        """Whether the last read reached an end that the file's format marks."""

    def read(self, start: int, size: int) -> bytes:
        with naming(self.path):
            return system.read_at(self.descriptor, size, start)

    def top(self, size: int) -> bytes:
        return self.read(0, size)

    def hole(self) -> int:
        """The length of the NULs at the top.

        A writer that keeps its own offset leaves them, once its file has been truncated.
        """
        start, size = 0, 1
        while (chunk := self.read(start, size)) and not chunk.lstrip(b"\0"):
            start, size = self._next_data(start + len(chunk)), 1 << 20
        return start + len(chunk) - len(chunk.lstrip(b"\0"))

    def _next_data(self, start: int) -> int:
        return system.next_data(self.descriptor, start)

    def wait(self) -> float:
        """The seconds until a last line with no line end may be taken as whole."""
        quiet = time.time() - os.fstat(self.descriptor).st_mtime
        if abs(quiet) < SETTLE:
            return SETTLE - quiet
        if (busy := system.being_written(self.descriptor)) is None:
            return 0 if rotated_from(self.path) else inf
        return SETTLE if busy else 0

    def key(self, lines: int) -> int | None:
        """A checksum of the first lines, which copying and packing keep; None until they exist."""
        if hole := self.hole():
            lines = 1  # no header follows a hole
        for size in WINDOW, LONGEST_TOP:
            top = self.read(hole, size)
            found = top.splitlines()
            unended = not top.endswith((b"\n", b"\r"))
            if len(found) - unended >= lines:
                return zlib.crc32(b"\n".join(found[:lines]))
        if len(found) == lines and len(top) < LONGEST_TOP and (self.ended or not self.wait()):
            return zlib.crc32(b"\n".join(found))
        return zlib.crc32(top) if len(top) == LONGEST_TOP or (top and self.ended) else None

    def close(self) -> None:
        os.close(self.descriptor)


class _Packed(OpenFile):
    """Reads forward through what is there of a packed file, keeping the last stretch."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._raw = open(self.descriptor, "rb", closefd=False)  # noqa: SIM115
        self._signature: Signature | None = None
        self._top = b""
        self._rewind()

    def _rewind(self) -> None:
        self._raw.seek(0)
        self._stream = packing(self.path).open(self._raw)
        self._start, self._held = 0, bytearray()
        self._dry = self._whole = False

    def read(self, start: int, size: int) -> bytes:
        now = signature(os.fstat(self.descriptor))
        if start < self._start or now != self._signature:
            self._signature = now
            self._rewind()
        with naming(self.path):
            while not self._dry and self._start + len(self._held) <= start + size:
                try:
                    chunk = self._stream.read1(1 << 16) if now and now[1] > 1 else b""
                    self._dry = self._whole = not chunk
                except EOFError:
                    chunk, self._dry = b"", True
                self._held += chunk
                spare = min(max(start - 2 * WINDOW - self._start, 0), len(self._held))
                del self._held[:spare]
                self._start += spare
        self.ended = self._whole and start + size >= self._start + len(self._held)
        return bytes(self._held[start - self._start : start - self._start + size])

    def _next_data(self, start: int) -> int:
        return start

    def wait(self) -> float:
        return inf  # its format marks its end

    def top(self, size: int) -> bytes:
        if len(self._top) < size:
            self._top = self.read(0, size)
        return self._top[:size]

    def close(self) -> None:
        self._raw.close()
        super().close()


def open_file(path: str) -> OpenFile | None:
    with naming(path):
        try:
            return system.patiently(lambda: _Packed(path) if compressed(path) else OpenFile(path))
        except (FileNotFoundError, NotADirectoryError):
            return None


class Log:
    """A followed file and how far it has been read, with checksums by which to know it again."""

    def __init__(self, path: str, identity: tuple[int, int], key: int, name: str) -> None:
        self.path, self.identity, self.key = path, identity, key
        self.name = name
        """Its path when it was first seen, from the dataset's folder."""
        self.origin = f"{name} {key:08x}"
        self.offset = self.top = self.tail = 0
        self.layout: Any = None
        self.counter = LineCounter()
        self.drained: Signature | None = None
        """The file's state when all its whole records had been read."""
        self.unended = False
        """Whether part of a record lies after the last whole one."""
        self._mark: tuple[Any, ...] | None = None

    @classmethod
    def restore(cls, mark: tuple[Any, ...], path: str, name: str) -> "Log":
        """`path` is where the mark's file should be now. Formats 1 and 2 stored no `name`."""
        log = cls(path, mark[1], mark[2], mark[7] if len(mark) > 7 else name)
        log.offset, log.top, log.tail, log.layout = mark[3:7]
        return log

    def mark(self) -> tuple[Any, ...]:
        """Its part of a cursor."""
        if self._mark is None:
            place = self.offset, self.top, self.tail, self.layout
            self._mark = self.path, self.identity, self.key, *place, self.name
        return self._mark

    def move(self, path: str, identity: tuple[int, int]) -> None:
        self.path, self.identity, self.drained, self._mark = path, identity, None, None

    def leave(self) -> None:
        self.counter.close()
        if self.unended:
            warn(f"{self.path}: the last record has no end yet, so it has not been read")
            self.unended = False

    def advance(self, offset: int, top: bytes, before: bytes) -> None:
        """`top` is the file's first bytes, and `before` those that end at the new offset."""
        self.offset, self._mark = offset, None
        self.top, self.tail = zlib.crc32(top[: min(offset, WINDOW)]), zlib.crc32(before[-WINDOW:])

    def fits(self, file: OpenFile, lines: int) -> bool:
        """Whether the file still holds, or is a copy of, what has been read."""
        if not self.offset:
            return file.key(lines) == self.key
        size = min(self.offset, WINDOW)
        return (
            zlib.crc32(file.top(size)) == self.top
            and zlib.crc32(file.read(self.offset - size, size)) == self.tail
        )
