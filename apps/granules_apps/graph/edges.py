"""From lines of an edge list, or of a list of vertices, to arrays.

numpy parses a whole batch at once. Only a batch that it refuses is gone through line by line, to
pass over what is harmless or to name what is wrong.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from granules_plugins.datasets.csv.cells import number
from granules_plugins.datasets.csv.layout import Numbers, Options, find_layout
from granules_plugins.datasets.text.blocks import TextFile

Array: TypeAlias = NDArray[Any]

_ID = re.compile(r"[+-]?[0-9]{1,30}")
_PLAIN = re.compile(r"[-+.0-9eE]+")
_COMMENT = re.compile(r'^[\s,;|"]*%|^[\s,;|"\x1a]*(#|$)|#')
_PLACES = {"source": 0, "src": 0, "from": 0, "target": 1, "dst": 1, "to": 1, "weight": 2}

if np.lib.NumpyVersion(np.__version__) < "2.3.0":  # which would read the id 1.5 as 1
    warnings.filterwarnings("error", r"loadtxt\(\): Parsing an integer via a float")


class Listing(NamedTuple):
    """How a file is read. Each line starts with `width` ids and then, if `weighted`, a weight."""

    width: int
    weighted: bool = False
    delimiter: str | None = None
    """None stands for white space."""
    skip: int = 0
    """The lines above the data."""


def find_listing(
    file: TextFile, width: int, weighted: bool, note: Callable[[str], object]
) -> Listing:
    if next(file.chunks(), b"").startswith(b"%%MatrixMarket"):
        raise file.error(1, "this is a Matrix Market file: remove its banner and sizes")
    layout = find_layout(file, Options(), Numbers(_COMMENT, width))
    above = [*layout.titles, *filter(None, [layout.header])]
    for row in above:
        note(f"{file.name}, line {row.line}: skipped as a header")
    if above and (names := above[-1].cells):
        places = [_PLACES.get(name.lower(), at) for at, name in enumerate(names)]
        if not names[0] or any(at != p < 2 + weighted for at, p in enumerate(places)):
            wanted = "the vertex" if width == 1 else "source, target" + ", weight" * weighted
            cause = f"the columns must start with {wanted}, not {', '.join(names)[:60]!r}"
            raise file.error(above[-1].line, cause)
    skip = file.line_number(layout.start) - 1
    return Listing(width, weighted, layout.dialect.delimiter.strip() or None, skip)


class Summary(NamedTuple):
    """What the other members must know of one's share."""

    problem: tuple[int, str] | None
    negative: bool
    huge: bool


class Share:
    """One member's run of lines.

    Ids are kept as signed numbers with the same bits. `huge` says that some were 2**63 or more.
    """

    def __init__(self, listing: Listing, batches: Iterable[list[str]]) -> None:
        self.width, self.weighted, self.delimiter, self.skip = listing
        self.lines = 0
        self.problem: tuple[int, str] | None = None
        self.negative = self.huge = False
        self._ids: list[Array] = [np.empty((0, self.width), np.int64)]
        self._weights: list[Array] = [np.empty(0)]
        self._top: list[str] = []  # lines that may prove to lie above the data
        for lines in batches:
            held = lines[: self.skip - len(self._top)]
            self._top += held
            self._parse(lines[len(held) :] if held else lines, self.lines + len(held))
            self.lines += len(lines)
            if self.problem:
                break

    def finish(self, before: int) -> Summary:
        """Parses the first lines too, now that it is known how many come `before` the share."""
        skip = max(self.skip - before, 0)
        later, self._ids, self._weights = (self._ids, self._weights), [], []
        self._parse(self._top[skip:], skip)
        self._ids += later[0]
        self._weights += later[1]
        problem = self.problem and (before + self.problem[0], self.problem[1])
        return Summary(problem, self.negative, self.huge)

    def take(self) -> tuple[Array, Array]:
        """The ids, with a row for each line, and the weights."""
        ids, weights, self._ids, self._weights = self._ids, self._weights, [], []
        return np.concatenate(ids), np.concatenate(weights)

    def _parse(self, lines: list[str], before: int) -> None:
        if lines and not self._at_once(lines):
            self._one_by_one(lines, before)

    def _at_once(self, lines: list[str]) -> bool:
        if _COMMENT.match(lines[0]):
            return False
        for kind in np.int64, np.uint64:
            fields = [("ids", kind, (self.width,)), *[("weight", np.float64)] * self.weighted]
            with suppress(ValueError, DeprecationWarning):
                table = np.loadtxt(
                    lines,
                    np.dtype(fields),
                    comments=None,
                    delimiter=self.delimiter,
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
        return True

    def _one_by_one(self, lines: list[str], before: int) -> None:
        ids: list[int] = []
        weights = []
        for at, line in enumerate(lines, before + 1):
            if _COMMENT.match(line):
                continue
            try:
                cells, delimiter = _cells(line.partition("#")[0], self.delimiter)
                if len(cells) < self.width:
                    raise ValueError(f"an edge needs a source and a target, not {line[:40]!r}")
                ids += map(self._id, cells[: self.width])
                if self.weighted:
                    weights.append(_weight(cells, delimiter))
            except ValueError as error:
                self.problem = at, str(error)
                return
        self._ids.append(np.array(ids, np.uint64).view(np.int64).reshape(-1, self.width))
        self._weights.append(np.array(weights))

    def _id(self, cell: str) -> int:
        value = int(cell) if _ID.fullmatch(cell) else _whole(cell)
        if not -(2**63) <= value < 2**64:
            raise ValueError(f"the vertex {value} does not fit in 64 bits")
        self.negative |= value < 0
        self.huge |= value >= 2**63
        return value % 2**64


def _cells(line: str, usual: str | None) -> tuple[list[str], str | None]:
    """A line's cells, and its delimiter, which in files that were joined may not be the usual."""
    for delimiter in usual, ",", ";", "|", None, usual:
        cells = [cell.strip().strip('"') for cell in line.split(delimiter)]
        if len(cells) > 1 and _PLAIN.fullmatch(cells[0]):
            break
    return cells, delimiter


def _whole(cell: str) -> int:
    """An id that was saved as a float, such as 12.0, unless that may have lost digits."""
    if len(cell) <= 30 and _PLAIN.fullmatch(cell) and (value := number(cell, ".")) is not None:
        digits, _, exponent = cell.lower().partition("e")
        exact = abs(value) < 2**53 and 0 <= int(exponent or 0) <= len(digits.partition(".")[2])
        if exact and value.is_integer():
            return int(value)
    raise ValueError(f"a vertex must be a whole number, not {cell[:40]!r}")


def _weight(cells: list[str], delimiter: str | None) -> float:
    if len(cells) < 3 or not cells[2]:
        raise ValueError("the edge has no weight in column 3; without weights, use bfs")
    text = cells[2].replace(",", ".") if delimiter == ";" else cells[2]
    if "," in text or (weight := number(text, ".")) is None:
        raise ValueError(f"a weight must be a finite number such as 0.5, not {cells[2][:40]!r}")
    if weight < 0:
        raise ValueError(f"the weight {cells[2]} is negative")
    return weight
