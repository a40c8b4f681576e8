"""From lines of an edge list, or of a list of vertices, to arrays.

numpy parses a whole batch at once. Only a batch that it refuses is gone through line by line, to
pass over what is harmless or to name what is wrong.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from granules import DatasetError

Array: TypeAlias = NDArray[Any]

_ID = re.compile(r"[+-]?[0-9]{1,30}")
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_NOTHING = re.compile(r'[\s,;|"\x1a]*([#%]|$)|sep=.$')
_AFTER_FIRST_CELL = re.compile(r"[^\s,;|]*\s*([,;|])?")
_PLACES = {"source": 0, "src": 0, "from": 0, "target": 1, "dst": 1, "to": 1}

if np.lib.NumpyVersion(np.__version__) < "2.3.0":  # which would read the id 1.5 as 1
    warnings.filterwarnings("error", r"loadtxt\(\): Parsing an integer via a float")


class Summary(NamedTuple):
    """What the other members must know of one's share. Lines count from the share's start."""

    lines: int
    rows: int
    header: tuple[int, str] | None
    problem: tuple[int, str] | None
    negative: bool
    huge: bool


class Share:
    """A run of lines that each start with `width` ids and then, if `weighted`, a weight.

    Ids are kept as signed numbers with the same bits. `huge` says that some were 2**63 or more.
    """

    def __init__(self, width: int, weighted: bool = False) -> None:
        self.width, self.weighted = width, weighted
        self.lines = self.rows = 0
        self.header: tuple[int, str] | None = None
        self.problem: tuple[int, str] | None = None
        self.negative = self.huge = False
        self._ids: list[Array] = [np.empty((0, width), np.int64)]
        self._weights: list[Array] = [np.empty(0)]

    def read(self, batches: Iterable[list[str]]) -> Share:
        for lines in batches:
            if not self._at_once(lines):
                self._one_by_one(lines)
            if self.problem:
                break
            self.lines += len(lines)
        return self

    def summary(self) -> Summary:
        return Summary(self.lines, self.rows, self.header, self.problem, self.negative, self.huge)

    def take(self) -> tuple[Array, Array]:
        """The ids, with a row for each line, and the weights."""
        ids, weights, self._ids, self._weights = self._ids, self._weights, [], []
        return np.concatenate(ids), np.concatenate(weights)

    def _at_once(self, lines: list[str]) -> bool:
        if _NOTHING.match(lines[0]):
            return False
        for kind in np.int64, np.uint64:
            fields = [("ids", kind, (self.width,)), *[("weight", np.float64)] * self.weighted]
            with suppress(ValueError, DeprecationWarning):
                table = np.loadtxt(
                    lines,
                    np.dtype(fields),
                    comments=None,
                    delimiter=_delimiter(lines[0]),
                    quotechar=None,
                    usecols=range(self.width + self.weighted),
                    ndmin=1,
                )
                break
        else:
            return False
        if self.weighted:
            if not (table["weight"].min() >= 0 and table["weight"].max() < np.inf):
                return False
            self._weights.append(table["weight"])
        self.negative |= bool(table["ids"].min() < 0)
        self.huge |= kind is np.uint64
        self._ids.append(table["ids"].view(np.int64))
        self.rows += len(table)
        return True

    def _one_by_one(self, lines: list[str]) -> None:
        ids: list[int] = []
        weights = []
        for number, line in enumerate(lines, self.lines + 1):
            try:
                if line.startswith("%%MatrixMarket"):
                    raise ValueError("this is a Matrix Market file: remove its banner and sizes")
                if _NOTHING.match(line):
                    continue
                delimiter = _delimiter(line)
                cells = [c.strip().strip('"') for c in line.partition("#")[0].split(delimiter)]
                if not (self.rows or self.header) and self._is_header(cells):
                    self.header = number, cells[0]
                    continue
                if len(cells) < self.width:
                    raise ValueError(f"an edge needs a source and a target, not {line[:40]!r}")
                ids += map(self._id, cells[: self.width])
                if self.weighted:
                    weights.append(_weight(cells, delimiter))
                self.rows += 1
            except ValueError as error:
                self.problem = number, str(error)
                return
        self._ids.append(np.array(ids, np.uint64).view(np.int64).reshape(-1, self.width))
        self._weights.append(np.array(weights))

    def _is_header(self, cells: list[str]) -> bool:
        if len(cells) < self.width or any(map(_NUMBER.fullmatch, cells)):
            return False
        places = {**_PLACES, "weight": 2} if self.weighted else _PLACES
        if not cells[0] or any(places.get(c.lower(), at) != at for at, c in enumerate(cells)):
            wanted = (
                "the vertex" if self.width == 1 else "source, target" + ", weight" * self.weighted
            )
            raise ValueError(f"the columns must start with {wanted}, not {', '.join(cells)[:60]!r}")
        return True

    def _id(self, cell: str) -> int:
        value = int(cell) if _ID.fullmatch(cell) else _whole(cell)
        if not -(2**63) <= value < 2**64:
            raise ValueError(f"the vertex {value} does not fit in 64 bits")
        self.negative |= value < 0
        self.huge |= value >= 2**63
        return value % 2**64


def check(path: str, shares: Sequence[Summary], note: Callable[[str], object]) -> None:
    """Raises the first problem of a file, given all its shares in order."""
    before, begun = 0, False
    for share in shares:
        problem = share.problem
        if share.header and begun:
            problem = share.header[0], _not_an_id(share.header[1])
        elif share.header:
            note(f"{path}, line {before + share.header[0]}: skipped as a header")
        if problem:
            raise DatasetError(f"{path}, line {before + problem[0]}: {problem[1]}")
        before += share.lines
        begun = begun or bool(share.rows or share.header)


def _delimiter(line: str) -> str | None:
    """What follows the first cell, or None for white space."""
    found = _AFTER_FIRST_CELL.match(line.lstrip())
    return found[1] if found else None


def _whole(cell: str) -> int:
    """An id that was saved as a float, such as 12.0, unless that may have lost digits."""
    if len(cell) <= 30 and _NUMBER.fullmatch(cell) and abs(float(cell)) < 2**53:
        digits, _, exponent = cell.lower().partition("e")
        if float(cell).is_integer() and 0 <= int(exponent or 0) <= len(digits.partition(".")[2]):
            return int(float(cell))
    raise ValueError(_not_an_id(cell))


def _not_an_id(cell: str) -> str:
    return f"a vertex must be a whole number, not {cell[:40]!r}"


def _weight(cells: list[str], delimiter: str | None) -> float:
    if len(cells) < 3 or not cells[2]:
        raise ValueError("the edge has no weight in column 3; without weights, use bfs")
    text = cells[2].replace(",", ".") if delimiter == ";" else cells[2]
    if not _NUMBER.fullmatch(text) or float(text) == np.inf:
        raise ValueError(f"a weight must be a finite number such as 0.5, not {cells[2][:40]!r}")
    if float(text) < 0:
        raise ValueError(f"the weight {cells[2]} is negative")
    return float(text)
