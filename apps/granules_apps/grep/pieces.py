"""Files, folders and globs, cut into pieces of whole lines."""

from __future__ import annotations

import io
import os
import stat
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from granules.plugin import system
from granules_plugins.datasets.packing import damage, packing

STDIN = "/dev/stdin"
PIECE = 1 << 20
BATCH = 4  # pieces
OPENING = 32 << 10  # the cost of opening a file, in bytes searched


class Piece(NamedTuple):
    """The lines of a file that start between two offsets, or `data` that the host has read.

    `left` is how many bytes are known to follow.
    """

    path: str
    start: int
    end: int
    last: bool
    data: bytes | None = None
    error: str | None = None
    left: int = 0


def batches(names: Iterable[str], output: os.stat_result | None) -> Iterator[list[Piece]]:
    """The pieces of all the files, in order. `output` is a file that must not be read."""
    batch, size = [], 0
    for name in names:
        for piece in _named(name, output):
            batch.append(piece)
            size += piece.end - piece.start + OPENING
            if size >= BATCH * PIECE:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def read(folder: str, piece: Piece) -> bytes:
    """The lines of a piece. The file is not mapped: a log that is cut would kill the process."""
    if piece.data is not None:
        return piece.data
    with open(os.path.join(folder, piece.path), "rb", 0, opener=system.open_file) as file:
        start = piece.start and _line_end(file, piece.start - 1, piece.end)
        if start >= piece.end:
            return b""
        left, parts = _line_end(file, piece.end - 1) - start, []
        file.seek(start)
        while left and (part := file.read(left)):
            parts.append(part)
            left -= len(part)
        return b"".join(parts)


def _line_end(file: io.FileIO, at: int, limit: float = float("inf")) -> int:
    """Where the line that holds a byte ends. It gives up once it is past `limit`."""
    file.seek(at)
    size = 512
    while at < limit and (chunk := file.read(size)):
        if end := chunk.find(b"\n") + 1:
            return at + end
        at, size = at + len(chunk), min(4 * size, PIECE)
    return at


def _named(name: str, output: os.stat_result | None) -> Iterator[Piece]:
    name = STDIN if name == "-" else os.path.expanduser(name)
    matches = []
    if not os.path.lexists(name):
        from glob import glob

        matches = sorted(glob(name, recursive=True))
    if "**" in name:  # which has gone through the folders already
        matches = [match for match in matches if not os.path.isdir(match)]
    for path in matches or [name]:
        yield from _pieces(path, output)


def _pieces(path: str, output: os.stat_result | None) -> Iterator[Piece]:
    try:
        status = os.stat(0 if path == STDIN else path)
        if stat.S_ISDIR(status.st_mode):
            for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
                if not entry.is_symlink() and (entry.is_file() or entry.is_dir()):
                    yield from _pieces(entry.path, output)
        elif output and stat.S_ISREG(status.st_mode) and os.path.samestat(status, output):
            raise OSError("input file is also the output")
        elif path == STDIN:  # opening it anew would fail for a socket, and rewind a file
            with open(0, "rb", closefd=False) as file:
                yield from _read_through(path, file)
        elif packing(path) or not status.st_size or path.startswith(("/dev/", "/proc/")):
            with packing(path).open(path) if packing(path) else open(path, "rb") as file:
                yield from _read_through(path, file)
        else:
            for at in range(0, status.st_size, PIECE):
                end = min(at + PIECE, status.st_size)
                yield Piece(path, at, end, end == status.st_size, left=status.st_size - end)
    except Exception as error:
        cause = damage(path, error) or getattr(error, "strerror", None)
        if not cause and not isinstance(error, OSError):
            raise
        yield Piece(path, 0, 0, True, error=cause or str(error))


def _read_through(path: str, file: io.BufferedIOBase) -> Iterator[Piece]:
    """The pieces of a file that nodes cannot split. What precedes an error is searched too."""
    held, at = bytearray(), 0
    try:
        while chunk := file.read1(PIECE):
            held += chunk
            if len(held) >= PIECE and b"\n" in chunk:
                cut = held.rindex(b"\n") + 1
                yield Piece(path, at, at + cut, False, bytes(held[:cut]))
                del held[:cut]
                at += cut
    except Exception:
        yield Piece(path, at, at + len(held), False, bytes(held))
        raise
    yield Piece(path, at, at + len(held), True, bytes(held))
