"""The search of one batch of pieces, wherever it runs."""

from __future__ import annotations

import os
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterable
from itertools import accumulate, repeat
from typing import Any, NamedTuple

from granules_apps.grep.matcher import Matcher
from granules_apps.grep.pattern import Pattern
from granules_apps.grep.pieces import Piece, read

AHEAD = 3  # batches for each core
LARGE = 64 << 20  # bytes of a file whose lines are worth importing numpy to number
CHECKING = 8  # the cost of checking a line in Python, in matching lines


class Found(NamedTuple):
    """What one piece holds. `text` is the matching lines, each with its LF and any CR before it.

    `numbers` are theirs, and `length` counts all the lines, if the search numbers them. `last` says
    that the file ends. `effort` is the work that held the GIL, in matching lines.
    """

    path: str
    last: bool
    matches: int = 0
    text: bytes = b""
    numbers: Iterable[int] = ()
    length: int = 0
    binary: bool = False
    error: str | None = None
    effort: int = 0


class Search:
    """Searches batches. Without `lines` it only counts the matches."""

    def __init__(
        self, pattern: Pattern, lines: bool, numbered: bool, folder: str | None = None
    ) -> None:
        self.pattern, self.lines, self.numbered = pattern, lines, numbered
        self.folder = folder or os.getcwd()
        self.matcher = Matcher(pattern)

    def __reduce__(self) -> tuple[Any, ...]:
        return Search, (self.pattern, self.lines, self.numbered, self.folder)

    def __call__(self, pieces: list[Piece]) -> list[Found]:
        return [self._search(piece) for piece in pieces]

    def _search(self, piece: Piece) -> Found:
        if piece.error:
            return Found(piece.path, piece.last, error=piece.error)
        try:
            data = read(self.folder, piece)
        except OSError as error:
            return Found(piece.path, piece.last, error=error.strerror)
        if not piece.start:
            if data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
                return Found(piece.path, piece.last, error="is UTF-16 text; save it as UTF-8")
            data = data.removeprefix(BOM_UTF8)
        if data and not data.endswith(b"\n"):
            data += b"\n"
        ends, checked = self.matcher.ends(data)
        effort = len(ends) + CHECKING * checked
        if not self.lines:
            return Found(piece.path, piece.last, len(ends), effort=effort)
        if self.numbered and piece.end + piece.left >= LARGE:
            starts, numbers, length = _number_at_once(data, ends)
        else:
            starts = [data.rfind(b"\n", 0, end - 1) + 1 for end in ends]
            numbers, length = _number(data, ends) if self.numbered else ([], 0)
        text = b"".join([data[start:end] for start, end in zip(starts, ends, strict=True)])
        binary = b"\0" in data
        return Found(piece.path, piece.last, len(ends), text, numbers, length, binary, None, effort)


def _number(data: bytes, ends: list[int]) -> tuple[list[int], int]:
    """The number of each line that ends at one of `ends`, and of the last line."""
    *numbers, length = accumulate(map(data.count, repeat(b"\n"), [0, *ends], [*ends, len(data)]))
    return numbers, length


def _number_at_once(data: bytes, ends: list[int]) -> tuple[list[int], list[int], int]:
    """Where those lines start, and what `_number` gives."""
    import numpy as np

    edges = np.concatenate([[0], np.flatnonzero(np.frombuffer(data, np.uint8) == 10) + 1])
    numbers = edges.searchsorted(np.fromiter(ends, np.intp, len(ends)))
    return edges[numbers - 1].tolist(), numbers.tolist(), len(edges) - 1
