"""Reads the columns of numbers in a text file, as people and spreadsheets save them."""

import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from granules import DatasetError
from granules_apps.kmeans.columns import COMMENT, TOTAL, Column, read_at_once
from granules_plugins.datasets.csv.cells import is_missing, is_numeric, is_word, number, readings
from granules_plugins.datasets.csv.header import Row, counts_up
from granules_plugins.datasets.csv.layout import Layout, Numbers, Options, find_layout
from granules_plugins.datasets.csv.rows import ParseError, Rows
from granules_plugins.datasets.lines.blocks import TextFile
from granules_plugins.datasets.options import text_encoding
from granules_plugins.datasets.paths import naming

BATCH_ROWS = 512
FEWEST_COUNTED = 10
"""With fewer rows than this, a column may count up by chance."""
_SKIP = "if the table starts further down, pass skip= with the lines above it"
INDEX_NAMES = ("", "#", "Unnamed: 0")
YEARS = range(1900, 2101)

_ID_NAME = re.compile(r"(?i:(.*[\W_])?id)|.*[a-z](Id|ID)")


def _separator(given: str | None) -> str | None:
    separator = given and {"tab": "\t", "\\t": "\t", "space": " "}.get(given, given)
    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        raise ValueError(f"a separator is one character, 'tab' or 'space', not {given!r}")
    return separator


def _columns(given: Iterable[str | int]) -> tuple[str | int, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


@attrs.frozen
class TableFormat:
    """How to read a table. What is left open is worked out from the file's first lines."""

    columns: tuple[str | int, ...] = attrs.field(default=(), converter=_columns)
    """Names, or numbers from 1. With none, every column of numbers is used."""
    header: bool | None = None
    separator: str | None = attrs.field(default=None, converter=_separator)
    """A space stands for any run of spaces and tabs."""
    decimal: str | None = attrs.field(
        default=None, validator=attrs.validators.in_((None, ".", ","))
    )
    encoding: str = "utf-8"
    skip: int = attrs.field(
        default=0, validator=[attrs.validators.instance_of(int), attrs.validators.ge(0)]
    )
    """Lines to pass over at the top."""
    quoting: bool | None = None
    """False if quotes are plain text."""

    def chosen(self, path: str, names: Sequence[str]) -> list[int]:
        """Where `columns` are among `names`. A column with no name has an empty one."""
        places = []
        for column in self.columns:
            if isinstance(column, str) and column and column in names:
                places.append(names.index(column))
            elif str(column).isdecimal() and 1 <= int(column) <= len(names):
                places.append(int(column) - 1)
            else:
                known = "".join(f"{name!r}, " for name in names[:20] if name)
                raise DatasetError(
                    f"{path}: has no column {column!r}: choose from {known}1 to {len(names)}"
                )
        return places


class Table(NamedTuple):
    rows: NDArray[np.float64]
    names: tuple[str, ...]
    """The names of the columns that were used. Empty without a header."""


def read_table(
    path: str,
    form: TableFormat | None = None,
    note: Callable[[str], object] = lambda text: None,
) -> Table:
    """The table's columns of numbers. `note` is told what was left out."""
    form = form or TableFormat()
    file = TextFile(path, text_encoding(form.encoding))
    with ExitStack() as stack:
        if Path(path).is_fifo() or Path(path).is_char_device():  # which can be read only once
            file.path = str(Path(stack.enter_context(tempfile.TemporaryDirectory()), "copy"))
            with naming(path), open(path, "rb") as pipe, open(file.path, "wb") as copy:
                shutil.copyfileobj(pipe, copy)
        try:
            return _read(file, form, note)
        except DatasetError as error:
            error.add_note("kmeans takes the options for a table as form=TableFormat(...)")
            raise


def _read(file: TextFile, form: TableFormat, note: Callable[[str], object]) -> Table:
    path, layout = file.name, _layout(file, form)
    names, decimal = _names(file, layout), form.decimal or _decimal(file, layout)
    indexed = any(names[1:]) and names[0] in INDEX_NAMES
    places = form.chosen(path, names) or range(indexed, len(names))
    columns = [Column(place, names[place], decimal) for place in places]
    # The fewest cells in a row. Only trailing separators make the rest.
    least = max(len(row.cells[: len(names)]) for row in layout.rows)
    least = max([least, *(at + 1 for at, name in enumerate(names) if name)])
    last: tuple[int, list[str]] = 0, []
    with closing(Rows(file, layout.dialect, layout.start, None)) as parser:
        rows = _even_rows(parser, len(names), least)
        if whole := read_at_once(file, layout, columns, len(names), bool(form.columns)):
            columns = whole
        while not whole and (batch := list(islice(rows, BATCH_ROWS))):
            lines, cells = zip(*batch, strict=True)
            by_column, last = list(zip(*cells, strict=True)), batch[-1]
            for column in columns:
                column.add(lines, by_column[column.place])

    used = [column for column in columns if form.columns or column.numeric]
    if faults := [(column.fault, column.place, column) for column in used if column.fault]:
        (line, cell), _, column = min(faults, key=lambda fault: fault[:2])
        raise file.error(line, f"{column.label}: {_cause(line, cell, layout, decimal)}")
    if not used:
        raise DatasetError(f"{path}: has no column of numbers")

    first, top = parser.line_number(0), (layout.header or layout.rows[0]).line
    comments = [first + before for before in parser.comments if first + before > top]
    if skipped := [row.line for row in layout.titles] + comments:
        listed = ", ".join(f"line {line}" for line in skipped[:5])
        more = f" and {len(skipped) - 5:,} more" * (len(skipped) > 5)
        note(f"{path}: skipped as a title or comment: {listed}{more}")
    if indexed and not form.columns:
        note(f"{path}: left out column 1, which labels the rows")
    if others := [c.label for c in columns if c not in used and (c.place < least or c.words)]:
        note(f"{path}: left out as not numeric: {', '.join(others)}")
    table, start = np.empty((used[0].numbers, len(used))), 0
    for parts in zip(*(column.parts for column in used), strict=True):
        np.stack(parts, axis=1, out=table[start : (start := start + len(parts[0]))])
    table = _without_total(path, table, last, note)
    ids = [c for c, values in zip(used, table.T, strict=True) if _is_id(c.name, values)]
    if ids and len(ids) < len(used) and not form.columns:
        note(f"{path}: left out as an id: {', '.join(column.label for column in ids)}")
        table = np.ascontiguousarray(table[:, [column not in ids for column in used]])
        used = [column for column in used if column not in ids]
    return Table(table, tuple(column.name for column in used) if any(names) else ())


def _is_id(name: str, values: NDArray[np.float64]) -> bool:
    """Whether a column of whole numbers is named as an id, or counts the rows."""
    if _ID_NAME.fullmatch(name):
        return bool((values % 1 == 0).all())
    counts = len(values) >= FEWEST_COUNTED and values[0] in (0, 1)
    return counts and values[1] == values[0] + 1 and bool((np.diff(values) == 1).all())


def _layout(file: TextFile, form: TableFormat) -> Layout:
    options, numbers = (
        Options(form.separator, form.skip, None, form.header, form.quoting),
        Numbers(COMMENT),
    )
    layout = find_layout(file, options, numbers)
    if not layout.numeric:
        with closing(Rows(file, layout.dialect, layout.start, None)) as parser:
            rows = list(islice(_even_rows(parser, 0, 0), 1000))  # a misplaced quote may be why
        raise DatasetError(f"{file.name}: has no {'rows of numbers' if rows else 'points'}")
    if layout.header or form.header is not None:
        return layout
    if _names_are_numbers(file, layout.rows):
        return find_layout(file, options._replace(header=True), numbers)
    # One name above lines like `5,1` heads a single column, unless it is a title.
    lines = [line.strip() for line in next(file.blocks(layout.start)).lines() if line.strip()]
    split = "," in lines[0] and all(re.fullmatch(r"-?\d+(,\d+)?", line) for line in lines)
    if split and layout.titles and not form.separator:
        raise file.error(
            layout.rows[0].line,
            f"{lines[0]!r} could be one number or two; "
            "pass separator=';' for one, or separator=',' for two",
        )
    return layout


def _names_are_numbers(file: TextFile, rows: Sequence[Row]) -> bool:
    """Whether a first row of numbers is a header. It is an error if it only might be."""
    first, rest = rows[0].cells, rows[1:]
    columns = [at for at, cell in enumerate(first) if readings(cell)]
    names = [first[at] for at in columns]
    if not rest or not names or not all(name.isdecimal() and len(name) < 5 for name in names):
        return False
    values = list(map(int, names))
    counting = values == list(range(values[0], values[0] + len(values)))
    if counting and values[0] == 0 and not first[0] and counts_up(rest):
        return True  # pandas, with its index
    below = [[row.cells[at] for at in columns if at < len(row.cells)] for row in rest]
    if len(values) > 1 and values == sorted(set(values)) and all(v in YEARS for v in values):
        alike = any(all(int(number(c, ".") or 0) in YEARS for c in cells) for cells in below)
    elif counting and values[0] in (0, 1) and values[-1] > 2 * values[0]:
        alike = any(all(cell.lstrip("-").isdecimal() for cell in cells) for cells in below)
    else:
        return False
    if not alike:
        raise file.error(
            rows[0].line,
            f"{', '.join(names[:3])}{', ...' * (len(names) > 3)} could be "
            "the columns' names or a point; pass header=True or header=False",
        )
    return False


def _names(file: TextFile, layout: Layout) -> list[str]:
    """A name for each column, empty where it has none."""
    names, header, width = list(layout.names), layout.header, layout.width
    if header and header.width == width - 1 and counts_up(layout.rows):
        names.insert(0, "")  # R gives the row names no heading
    elif header and header.width < min(width, len(layout.rows[0].cells)):
        raise file.error(
            layout.rows[0].line,
            f"has {width} cells, but the header on line {header.line} has {header.width}; "
            f"if line {header.line} is a title, pass header=False",
        )
    return names + [""] * (width - len(names))


def _decimal(file: TextFile, layout: Layout) -> str:
    columns = layout.numeric
    mark = layout.decimal(columns)
    for row in () if mark else layout.rows:
        for cell in (row.cells[at] for at in columns if at < len(row.cells)):
            # Files with semicolons come from places where a point groups thousands.
            if ("," in cell or layout.dialect.delimiter == ";") and len(readings(cell)) > 1:
                cause = f"{cell!r} could be {number(cell, '.'):g} or {number(cell, ','):g}"
                raise file.error(row.line, f"{cause}; pass decimal='.' or decimal=','")
    return mark or "."


def _even_rows(parser: Rows, width: int, least: int) -> Iterator[tuple[int, list[str]]]:
    """Each row's line and cells. It evens out trailing separators, and refuses a ragged row."""
    first, before = parser.line_number(0), 0
    try:
        for cells in parser.reader:
            parser.unparsed = 0
            if parser.reader.line_num > before + 1:
                parser.check_joined(cells, before)
            # A lone `""` is how a single column spells an empty cell.
            if "".join(cells).strip() or (len(cells) == 1 and not parser.is_empty(cells)):
                if len(cells) != width and width:
                    if "".join(cells[width:]).strip() or len(cells) < least:
                        count = f"{len(cells)} cell{'s' * (len(cells) != 1)}"
                        cause = f"a ragged row, with {count} instead of {width}"
                        cause += f"; {_SKIP}" * (before < 100)
                        raise parser.file.error(first + before, cause)
                    cells = cells[:width] + [""] * (width - len(cells))
                yield first + before, cells
            before = parser.reader.line_num
    except ParseError as error:
        raise parser.explain(error, before) from None


def _without_total(
    path: str,
    table: NDArray[np.float64],
    last: tuple[int, list[str]],
    note: Callable[[str], object],
) -> NDArray[np.float64]:
    """Drops a last row that is labelled as the total, and is one."""
    line, cells = last
    if len(table) < 2 or not any(TOTAL.match(cell.strip()) for cell in cells):
        return table
    if np.allclose(table[-1], table[:-1].sum(axis=0), rtol=1e-3):
        note(f"{path}: left out line {line}, which is the total of the rest")
        return table[:-1]
    note(f"{path}: line {line} was read as a point; remove it if it is a summary")
    return table


def _cause(line: int, cell: str, layout: Layout, decimal: str) -> str:
    if not cell:
        return "the cell is empty; fill it in, remove the row or choose columns="
    if line == layout.rows[0].line and not layout.header and is_word(cell):
        fix = "if this line holds names, pass header=True"
    elif line == layout.rows[0].line and is_word(cell):
        fix = f"if this line is no point, pass skip={line}"
    elif is_numeric(cell):
        fix = f"write it plainly, with {decimal!r} as its decimal mark, or choose columns="
    else:
        fix = "correct it, remove the row or choose columns="
    return f"{cell[:40]!r} is not a {'finite ' * is_missing(cell)}number; {fix}"
