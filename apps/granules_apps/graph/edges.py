"""Finds how an edge list, or a list of vertices, is laid out, from the top of its file."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable
from contextlib import closing, suppress
from itertools import islice
from typing import NamedTuple

from granules_plugins.datasets.csv.cells import is_numeric, is_word
from granules_plugins.datasets.csv.header import Row, counts_up
from granules_plugins.datasets.csv.layout import (
    MOST_COMMENTS,
    Layout,
    Numbers,
    Options,
    find_layout,
)
from granules_plugins.datasets.csv.rows import Dialect
from granules_plugins.datasets.lines.blocks import Excerpt, TextFile

SAMPLE_ROWS = 60

COMMENT = re.compile(r'^```|^[\s,;|"]*%|^[\s,;|"\x1a]*(#|$)|#')
COMMENT_AMONG_NAMES = re.compile(r'```|\s*[#%]([\s#%]|$)|[\s,;|"\x1a]*$')
"""A name may start with `#` or `%`."""

_REMARK = re.compile(r"\s+#(\s.*)?$")
_NO_DELIMITERS = re.compile(r'"[^"]*"|\s(\d+,\d+|\{.*\}|#\s.*)\s*$')
_WORDS = re.compile(r"[^\W\d]+( [^\W\d]+)*")
_VERTEX = re.compile(r"(node|vertex)?[ _]?(id|name|label)?|nodes|vertices", re.IGNORECASE)
_SUFFIX = r"[ _]?(node|vertex)?[ _]?(id)?"
_ROLES = (
    re.compile(rf"(source|src|from){_SUFFIX}", re.IGNORECASE),
    re.compile(rf"(target|dst|dest|destination|to){_SUFFIX}", re.IGNORECASE),
    re.compile("weight", re.IGNORECASE),
)
_MEASURE = re.compile(
    r"(?<![a-z])(weight|cost|dist|distance|length|duration|km|mile)s?(?![a-z])", re.IGNORECASE
)
_ROW_LABEL = re.compile(r"|#|unnamed: 0|index|row|(edge|link)[ _]?(id|no)?", re.IGNORECASE)
_BANNER = re.compile(r"%%matrixmarket matrix coordinate (real|integer|pattern) (general|symmetric)")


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
    named: bool = False
    """Whether vertices are names, and not numbers."""
    hashtags: bool = False
    """Whether a line such as `#a b` is known to start with a name."""
    doubtful: tuple[str, ...] = ()
    """The ends of the first edge, if its line may be a header instead."""


def find_listing(
    file: TextFile,
    width: int,
    weighted: bool,
    note: Callable[[str], object],
    names: bool | None = None,
    header: bool | None = None,
) -> Listing:
    """For a file whose lines have `width` vertices. `names` and `header` are the user's word."""
    top = _Top(file, width)
    if names is None and not top.banner.startswith("%%matrixmarket"):
        if top.has_names():
            return _of_names(file, top, weighted, note, header)
    elif names:
        return _of_names(file, top, weighted, note, header)._replace(hashtags=True)
    layout = find_layout(top.file, Options(header=header), Numbers(COMMENT, width))
    if top.banner.startswith("%%matrixmarket"):
        return _matrix_market(
            file, top.banner, layout, Listing(tuple(range(width + weighted)), weighted)
        )
    above = [*layout.titles, *filter(None, [layout.header])]
    headings = list(layout.names or (above[-1].cells if above else ()))
    short = layout.header and layout.rows[4:] and layout.header.width == layout.width - 1
    if short and counts_up(layout.rows):
        headings.insert(0, "")  # R gives the row names no heading
    places = _choose(file, above, headings, width, weighted, note)
    delimiter = layout.dialect.delimiter.strip(None if is_leading(places) else " ") or None
    first = layout.rows[0].line if layout.rows else file.line_number(layout.start)
    return Listing(places, weighted, delimiter, layout.decimal(places[width:]), first - 1)


def is_leading(places: tuple[int, ...]) -> bool:
    return places == tuple(range(len(places)))


def split_names(line: str, delimiter: str | None) -> list[str]:
    """The cells of a line whose vertices are names."""
    line = _REMARK.sub("", line) if "#" in line and '"' not in line else line
    if '"' in line:
        text = line if delimiter else line.replace("\t", " ").strip()
        cells = next(
            csv.reader([text[:100_000]], delimiter=delimiter or " ", skipinitialspace=True)
        )
    else:
        cells = line.split(delimiter) if delimiter else re.findall(r"[^ \t]+", line)
    return [cell.strip() for cell in cells]


class _Top:
    """A file's first rows, read as if its vertices were names."""

    def __init__(self, file: TextFile, width: int) -> None:
        self.width, self.banner, self.remark = width, "", ""
        found: list[tuple[int, str]] = []
        unmarked = end = 0
        with closing(file.blocks()) as blocks:
            lines = ((block, *pair) for block in blocks for pair in enumerate(block.lines(), 1))
            for number, (block, count, line) in enumerate(islice(lines, MOST_COMMENTS), 1):
                self.banner = self.banner if number > 1 else line[:200].lower()
                if COMMENT_AMONG_NAMES.match(line):
                    self.remark = self.remark if found else line
                elif not (marked := line.startswith(("#", "%"))) or len(found) < SAMPLE_ROWS:
                    found.append((number, line[:10_000]))
                    unmarked += not marked
                if unmarked == SAMPLE_ROWS:
                    end = block.offset_after(count)
                    break
        self.file = file
        """The file up to the last of those rows, in which `find_layout` has far less to try."""
        if end:
            self.file = Excerpt(file, 0, b"".join(file.chunks(0, end)))
            self.file.growing = False
        bare = [_NO_DELIMITERS.sub("", line).strip(" ") for _, line in found[-20:]]
        usual = (c for c in "\t;|," if 2 * sum(c in line for line in bare) > len(bare))
        # A list of vertices has one name on each line, spaces and all.
        self.delimiter = next(usual, None if width > 1 else "\t")
        self.rows = []
        for number, line in found:
            cells = split_names(line, self.delimiter)
            self.rows.append(Row(cells, len(cells), number, 0, False))

    def heading(self) -> int | None:
        """Which row plainly names the columns."""
        for at, row in enumerate(islice(self.rows, 20 if self.width > 1 else 1)):
            cells = [cell.lstrip("#%") for cell in row.cells]
            below = [other.cells for other in self.rows[at + 1 :]]
            if self.width == 1:
                return 0 if all(map(_VERTEX.fullmatch, cells[:1])) else None
            if _has_ends(cells) and not any(map(is_numeric, cells)):
                return at
            if not below or len(cells) != len(below[-1]) or any(map(is_numeric, cells)):
                continue
            if any(is_word(cells[c]) and is_numeric(below[-1][c]) for c in range(2, len(cells))):
                return at if all(any(map(is_numeric, b[2:])) for b in below[:1]) else None
            stem = cells[0][:2]
            if not at and _is_pair(cells) and len(cells[0]) > 2:  # node1 node2, above other names
                return None if any(c.startswith(stem) for b in below for c in b[:2]) else at
        return None

    def has_names(self) -> bool:
        """Whether words stand for vertices, and not only for a title or on a stray line."""
        at, rows, places = self.heading(), self.rows, tuple(range(self.width))
        if at is not None:
            with suppress(ValueError):
                places = _places(rows[at].cells, self.width, False)
            rows = rows[at + 1 :]
        rows = [row for row in rows if row.width > max(places)]
        ends = [tuple(row.cells[place].partition("#")[0] for place in places) for row in rows]
        hashed = [row.cells[0].startswith(("#", "%")) for row in rows]
        wordy = [any(_is_name(cell) for cell in pair) for pair in ends]
        first = next((at for at in range(len(rows)) if not (wordy[at] or hashed[at])), None)
        if first is None:
            return bool(rows)
        named = [at for at in range(len(rows)) if wordy[at] and not hashed[at]]
        titles = {ends[at] for at in named if at < first and rows[at].width == rows[first].width}
        numbered = sum(not word for word in wordy)
        return len({ends[at] for at in named if at > first}) > 1 or len(titles) > numbered


def _is_name(cell: str) -> bool:
    """Numbers with other delimiters between them are no name: the file was joined from several."""
    return not cell.isdecimal() and any(map(is_word, re.split(r"[\s,;|]+", cell)))


def _has_ends(headings: list[str]) -> bool:
    return all(any(map(role.fullmatch, headings)) for role in _ROLES[:2])


def _of_names(
    file: TextFile, top: _Top, weighted: bool, note: Callable[[str], object], header: bool | None
) -> Listing:
    rows, at = top.rows, None if header is False else top.heading()
    titles = next((n for n, row in enumerate(rows) if sum(map(bool, row.cells)) >= top.width), 0)
    at = titles if header and at is None else at
    first = titles if at is None else at + 1
    above, rows = rows[:first], rows[first:]
    headings = [cell.lstrip("#%") for cell in above[-1].cells] if at is not None and above else []
    remark = split_names(top.remark.lstrip("#% "), top.delimiter)
    if not above and rows and len(remark) == rows[0].width and _has_ends(remark):
        headings = remark
    places = _choose(file, above, headings, top.width, weighted, note)
    decimal = Layout((), Dialect(","), 0, rows=rows).decimal(places[top.width :])
    skip = rows[0].line - 1 if rows else above[-1].line if above else 0
    listing = Listing(places, weighted, top.delimiter, decimal, skip, named=True)
    if header is None and not headings and top.width > 1 and len(rows) > 1:
        cells = rows[0].cells
        words = all(map(_WORDS.fullmatch, cells[:2])) and not any(map(is_numeric, cells))
        if words or rows[0].width > max(row.width for row in rows[1:]):
            return listing._replace(doubtful=tuple(cells[:2]))
    return listing


def _choose(
    file: TextFile,
    above: list[Row],
    headings: list[str],
    width: int,
    weighted: bool,
    note: Callable[[str], object],
) -> tuple[int, ...]:
    """The columns to read. It tells of them, and of the rows `above` the data."""
    for row in above:
        note(f"{file.name}, line {row.line}: skipped as a header")
    try:
        places = _places(headings, width, weighted)
    except ValueError as error:
        if above:
            raise file.error(above[-1].line, str(error)) from None
        return tuple(range(width + weighted))  # they came from a comment, which may be no header
    if weighted and above and (rival := _rival(headings, places)):
        raise file.error(
            above[-1].line,
            f"the weights may be {headings[places[-1]][:30]!r} or {rival[:30]!r}; "
            "name their column weight",
        )
    if not is_leading(places):
        listed = ", ".join(str(place + 1) for place in places)
        note(f"{file.name}: read the columns {listed}, as their names say")
    return places


def _rival(names: list[str], places: tuple[int, ...]) -> str | None:
    """An unread column that is named like a weight, if the one read as the weight is not."""
    if places[-1] >= len(names) or _MEASURE.search(names[places[-1]]):
        return None
    unread = (name for at, name in enumerate(names) if at not in places)
    return next(filter(_MEASURE.search, unread), None)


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
