"""From lines of an edge list, or of a list of vertices, to arrays.

numpy parses a whole batch at once. Only a batch that it refuses is gone through line by line, to
pass over what is harmless or to name what is wrong.
"""

from __future__ import annotations

import csv
import re
import warnings
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from granules_plugins.datasets.csv.cells import number, readings
from granules_plugins.datasets.csv.header import counts_up
from granules_plugins.datasets.csv.layout import Layout, Numbers, Options, find_layout
from granules_plugins.datasets.lines.blocks import TextFile

Array: TypeAlias = NDArray[Any]

_ID = re.compile(r"[+-]?[0-9]{1,30}")
_PLAIN = re.compile(r"[-+.0-9eE]+")
_COMMENT = re.compile(r'^```|^[\s,;|"]*%|^[\s,;|"\x1a]*(#|$)|#')
_SUFFIX = r"[ _]?(node|vertex)?[ _]?(id)?"
_ROLES = (
    re.compile(rf"(source|src|from){_SUFFIX}", re.IGNORECASE),
    re.compile(rf"(target|dst|dest|destination|to){_SUFFIX}", re.IGNORECASE),
    re.compile("weight", re.IGNORECASE),
)
_ROW_LABEL = re.compile(r"|#|unnamed: 0|index|row|(edge|link)[ _]?(id|no)?", re.IGNORECASE)
_BANNER = re.compile(r"%%matrixmarket matrix coordinate (real|integer|pattern) (general|symmetric)")

if np.lib.NumpyVersion(np.__version__) < "2.3.0":  # which would read the id 1.5 as 1
    warnings.filterwarnings("error", r"loadtxt\(\): Parsing an integer via a float")


class Listing(NamedTuple):
    """How a file is read."""

    places: tuple[int, ...]
    """The columns of the ids and then, if `weighted`, of the weight."""
    weighted: bool = False
    delimiter: str | None = None
    """None stands for white space."""
    decimal: str | None = None
    skip: int = 0
    """The lines above the data."""
    sizes: tuple[int, int] | None = None
    """The numbers of vertices and of edges, where the file states them."""
    symmetric: bool = False


def find_listing(
    file: TextFile, width: int, weighted: bool, note: Callable[[str], object]
) -> Listing:
    """For a file whose lines have `width` ids."""
    layout = find_layout(file, Options(), Numbers(_COMMENT, width))
    places = tuple(range(width + weighted))
    with closing(file.blocks()) as blocks:
        banner = next((block.text[:200] for block in blocks), "").lower()
    if banner.startswith("%%matrixmarket"):
        return _matrix_market(file, banner, layout, Listing(places, weighted))
    above = [*layout.titles, *filter(None, [layout.header])]
    for row in above:
        note(f"{file.name}, line {row.line}: skipped as a header")
    names = list(layout.names or (above[-1].cells if above else ()))
    short = layout.header and layout.rows[4:] and layout.header.width == layout.width - 1
    if short and counts_up(layout.rows):
        names.insert(0, "")  # R gives the row names no heading
    try:
        chosen = _places(names, width, weighted)
    except ValueError as error:
        if above:
            raise file.error(above[-1].line, str(error)) from None
        chosen = places  # they came from a comment, which need not be a header
    delimiter = layout.dialect.delimiter.strip(" " if chosen != places else None) or None
    if chosen != places:
        listed = ", ".join(str(place + 1) for place in chosen)
        note(f"{file.name}: read the columns {listed}, as their names say")
    decimal = layout.decimal(chosen[width:])
    return Listing(chosen, weighted, delimiter, decimal, file.line_number(layout.start) - 1)


def _places(names: list[str], width: int, weighted: bool) -> tuple[int, ...]:
    """Which columns to read, given their names."""
    source, target, weight = (
        next((at for at, name in enumerate(names) if role.fullmatch(name)), None) for role in _ROLES
    )
    first = 0
    if len(names) > width and width == 1:
        first = int(not names[0])
    elif len(names) > width and not _is_pair(names):
        first = int(bool(_ROW_LABEL.fullmatch(names[0])) or _is_pair(names[1:]))
    if width == 1:
        return (first,)
    if source is None or target is None:
        if (
            source not in (None, first)
            or target not in (None, first + 1)
            or weight in (first, first + 1)
        ):
            raise ValueError(
                f"which of {', '.join(names)[:60]!r} are an edge's ends is in doubt; "
                "name them source and target"
            )
        source, target = first, first + 1
    if weight is None:
        weight = max(source, target) + 1
    return (source, target, weight)[: 2 + weighted]


def _is_pair(names: list[str]) -> bool:
    """Whether the first two names are such as `node1, node2`, `u, v` or `from, to`."""
    a, b = (name.lower() for name in [*names, "", ""][:2])
    ends = ("1", "2"), ("0", "1"), ("a", "b"), ("u", "v"), ("i", "j"), ("start", "end")
    twins = any(x in a and b in (a.replace(x, y, 1), a.removesuffix(x) + y) for x, y in ends)
    return twins or bool(_ROLES[0].fullmatch(a) and _ROLES[1].fullmatch(b))


def _matrix_market(file: TextFile, banner: str, layout: Layout, listing: Listing) -> Listing:
    """Entry i, j of a square sparse matrix is an edge from i to j."""
    kind = _BANNER.match(" ".join(banner.split()))
    sizes = layout.rows[0].cells if layout.rows else []
    if not (kind and len(sizes) == 3 and "".join(sizes).isdecimal() and sizes[0] == sizes[1]):
        raise file.error(
            1,
            "a Matrix Market file must hold a square matrix in coordinate form, of real, integer "
            "or pattern entries, that is general or symmetric",
        )
    if int(sizes[0]) > 2**31:
        raise file.error(layout.rows[0].line, "the matrix has more than the limit of 2**31 rows")
    stated = int(sizes[0]), int(sizes[2])
    return listing._replace(
        skip=layout.rows[0].line, sizes=stated, symmetric=kind[2] == "symmetric"
    )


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
        self.places, self.weighted, self.delimiter, self.decimal, self.skip, *_ = listing
        self.width = len(self.places) - self.weighted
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
        # numpy would take a delimiter inside quotes, or a point that groups digits, at face value.
        doubtful = self.decimal == ","
        doubtful |= max(self.places) >= len(self.places) and '"' in "".join(lines)
        if doubtful or _COMMENT.match(lines[0]):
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
                    usecols=self.places,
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
                found, delimiter = _cells(line, self.delimiter, self.places[0])
                cells = [found[place] if place < len(found) else None for place in self.places]
                if None in cells[: self.width]:
                    raise ValueError(f"an edge needs a source and a target, not {line[:40]!r}")
                ids += (self._id(cell or "") for cell in cells[: self.width])
                if self.weighted:
                    weights.append(self._weight(cells[2], delimiter))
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

    def _weight(self, cell: str | None, delimiter: str | None) -> float:
        if not cell:
            column = self.places[2] + 1
            raise ValueError(f"the edge has no weight in column {column}; without weights, use bfs")
        values = readings(cell)
        if len(values) > 1:
            mark = self.decimal or ("." if "." in cell else "," if delimiter == ";" else None)
            if mark is None:
                low, high = sorted(values)
                raise ValueError(f"the weight {cell!r} could be {low:g} or {high:g}; write one")
            values = {value for value in values if value == number(cell, mark)}
        if not values:
            raise ValueError(f"a weight must be a finite number such as 0.5, not {cell[:40]!r}")
        if min(values) < 0:
            raise ValueError(f"the weight {cell} is negative")
        return min(values)


def _cells(line: str, usual: str | None, first: int) -> tuple[list[str], str | None]:
    """A line's cells, and its delimiter, which in files that were joined may not be the usual."""
    for delimiter in usual, ",", ";", "|", None, usual:
        if '"' in line:
            text = line if delimiter else " ".join(line.split())
            cells = next(
                csv.reader([text[:100_000]], delimiter=delimiter or " ", skipinitialspace=True)
            )
        else:
            cells = (line if first else line.partition("#")[0]).split(delimiter)
        cells = [cell.partition("#")[0].strip() for cell in cells]
        if len(cells) > max(first, 1) and _PLAIN.fullmatch(cells[first]):
            break
    return cells, delimiter


def _whole(cell: str) -> int:
    """An id that was saved as a float, such as 12.0, unless that may have lost digits."""
    if len(cell) <= 30 and _PLAIN.fullmatch(cell) and (value := number(cell, ".")) is not None:
        digits, _, exponent = cell.lower().partition("e")
        exact = abs(value) < 2**53 and 0 <= int(exponent or 0) <= len(digits.partition(".")[2])
        if exact and value.is_integer():
            return int(value)
    if len(cell) <= 30 and not _PLAIN.fullmatch(cell):  # its digits may be grouped, as in 2,004
        whole = [value for value in readings(cell) if value.is_integer() and abs(value) < 2**53]
        if len(whole) == 1:
            return int(whole[0])
    raise ValueError(f"a vertex must be a whole number, not {cell[:40]!r}")
