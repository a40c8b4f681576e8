"""Reads the columns of numbers in a text file."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, dropwhile, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from granules import DatasetError
from granules_apps.tables import TableFormat
from granules_apps.tables.cells import Row, is_missing, is_numeric, is_word, number, split
from granules_apps.tables.layout import Layout, find_layout

HEAD_LINES = 1000
BATCH_ROWS = 512

# Not a spreadsheet's `#N/A`, a colour, or the `#` that heads a column of row numbers.
_COMMENT = re.compile(r'\s*"?#(?![,;|\t"]\S|N/A|DIV/0!|[A-Z]+[!?]|[0-9a-fA-F]{6}\b)')
_TOTAL = re.compile(r"(grand )?(total[es]?|sum|summe|gesamt|mean|average)\b", re.IGNORECASE)


class Table(NamedTuple):
    rows: NDArray[np.float64]
    names: tuple[str, ...]
    """Of the columns that were used. Empty without a header."""


class Column:
    """One column's numbers so far or, from its first other cell on, what kinds of cell it has."""

    def __init__(self, place: int, name: str, decimal: str) -> None:
        self.place, self.name, self.decimal = place, name, decimal
        self.label = f"column {place + 1}" + (f" ({name})" if name else "")
        self.parts: list[NDArray[np.float64]] = []
        self.numbers = self.words = 0
        self.fault: tuple[int, str] | None = None
        """The line and the text of the first cell that is no number."""

    def add(self, lines: Sequence[int], cells: Sequence[str]) -> None:
        if self.fault is None:
            values = self._convert(cells)
            if np.isfinite(values).all():
                self.parts.append(values)
                self.numbers += len(values)
                return
            first = int(np.isfinite(values).argmin())
            self.fault = lines[first], cells[first].strip()
        for cell, count in Counter(cells).items():
            if is_numeric(cell):
                self.numbers += count
            elif not is_missing(cell):
                self.words += count

    def _convert(self, cells: Sequence[str]) -> NDArray[np.float64]:
        """NaN stands for a cell that is no number."""
        text = "".join(cells)
        # `float` is twenty times quicker than `number`, and agrees with it on such cells.
        if "_" not in text and (self.decimal == "." or "." not in text):
            plain = cells if self.decimal == "." else [cell.replace(",", ".") for cell in cells]
            with suppress(ValueError):
                return np.fromiter(map(float, plain), np.float64, len(cells))
        return np.array([number(cell, self.decimal) for cell in cells], np.float64)

    @property
    def numeric(self) -> bool:
        return self.numbers >= max(self.words, 1)


def read_table(
    path: str,
    form: TableFormat | None = None,
    note: Callable[[str], object] = lambda text: None,
) -> Table:
    """The table's columns of numbers. `note` is told what was left out."""
    form = form or TableFormat()
    comments: list[int] = []
    try:
        with open(path, encoding=form.encoding) as file:
            lines = _blank_comments(file, comments)
            head = _head(lines)
            layout = find_layout(path, head, form)
            places = form.chosen(path, layout.names) or range(layout.indexed, len(layout.names))
            columns = [Column(place, layout.names[place], layout.decimal) for place in places]
            rows = split(path, chain(head, lines), layout.separator)
            rows = dropwhile(lambda row: row[0] < layout.first, rows)
            last = _fill(path, columns, rows, layout)
    except OSError as error:
        raise DatasetError(f"{path}: {(error.strerror or str(error)).lower()}") from None
    except UnicodeError as error:
        raise DatasetError(
            f"{path}: cannot be decoded as {form.encoding} ({getattr(error, 'reason', error)}); "
            "name its encoding with --encoding"
        ) from None

    used = [column for column in columns if form.columns or column.numeric]
    if faults := [(column.fault, column.place, column) for column in used if column.fault]:
        (line, cell), _, column = min(faults, key=lambda fault: fault[:2])
        raise DatasetError(f"{path}: line {line}, {column.label}: {_cause(line, cell, layout)}")
    if not used:
        raise DatasetError(f"{path}: has no column of numbers")

    if skipped := sorted(layout.titles + [line for line in comments if line > layout.start]):
        note(f"{path}: skipped as a title or comment: {_some(f'line {n}' for n in skipped)}")
    if layout.indexed and not form.columns:
        note(f"{path}: left out column 1, which labels the rows")
    if others := [
        c.label for c in columns if c not in used and (c.place < layout.least or c.words)
    ]:
        note(f"{path}: left out as not numeric: {', '.join(others)}")
    table = np.empty((used[0].numbers, len(used)))
    for place, column in enumerate(used):
        table[:, place] = np.concatenate(column.parts)
    table = _without_total(path, table, last, note)
    return Table(table, tuple(column.name for column in used) if any(layout.names) else ())


def _blank_comments(lines: Iterable[str], comments: list[int]) -> Iterator[str]:
    """The lines, with comments and Markdown fences blanked so that the rest keep their numbers."""
    for line_number, line in enumerate(lines, 1):
        if line_number == 1:
            line = line.removeprefix("\ufeff")
        if ("#" in line and _COMMENT.match(line)) or line.startswith("```"):
            comments.append(line_number)
            line = "\n"
        yield "\n" if line.isspace() else line


def _head(lines: Iterator[str]) -> list[str]:
    """The first lines, however many blank ones come before them."""
    head: list[str] = []
    for line in lines:
        head.append(line)
        if line.strip():
            break
    return head + list(islice(lines, HEAD_LINES))


def _fill(path: str, columns: Sequence[Column], rows: Iterator[Row], layout: Layout) -> Row:
    """Gives each column its cells, and returns the last row."""
    width = len(layout.names)
    while batch := list(islice(rows, BATCH_ROWS)):
        lines, table = zip(*batch, strict=True)
        if set(map(len, table)) != {width}:
            for line, cells in batch:
                _fit(path, line, cells, layout)
        by_column = list(zip(*table, strict=True))
        for column in columns:
            column.add(lines, by_column[column.place])
    return lines[-1], table[-1]


def _without_total(
    path: str, table: NDArray[np.float64], last: Row, note: Callable[[str], object]
) -> NDArray[np.float64]:
    """Drops a last row that is labelled as the total, and is one."""
    line, cells = last
    if len(table) < 2 or not any(_TOTAL.match(cell.strip()) for cell in cells):
        return table
    if np.allclose(table[-1], table[:-1].sum(axis=0), rtol=1e-3):
        note(f"{path}: left out line {line}, which is the total of the rest")
        return table[:-1]
    note(f"{path}: line {line} was read as a point; remove it if it is a summary")
    return table


def _fit(path: str, line: int, cells: list[str], layout: Layout) -> None:
    """Evens out trailing separators, and refuses a ragged row."""
    width = len(layout.names)
    extra = "".join(cells[width:]).strip()
    if extra or len(cells) < layout.least:
        count = f"{len(cells)} cell{'s' * (len(cells) != 1)}"
        raise DatasetError(f"{path}: line {line}: a ragged row, with {count} instead of {width}")
    cells[:] = cells[:width] + [""] * (width - len(cells))


def _cause(line: int, cell: str, layout: Layout) -> str:
    if not cell:
        return "the cell is empty; fill it in, remove the row or choose --columns"
    if line == layout.first and not any(layout.names) and is_word(cell):
        fix = "if this line holds names, pass --header"
    elif is_numeric(cell):
        fix = f"write it plainly, with {layout.decimal!r} as its decimal mark, or choose --columns"
    else:
        fix = "correct it, remove the row or choose --columns"
    return f"{cell[:40]!r} is not a {'finite ' * is_missing(cell)}number; {fix}"


def _some(items: Iterable[str], most: int = 5) -> str:
    listed = list(items)
    rest = len(listed) - most
    return ", ".join(listed[:most]) + (f" and {rest:,} more" if rest > 0 else "")
