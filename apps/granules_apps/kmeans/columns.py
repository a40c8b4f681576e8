"""Turns a table's cells into columns of numbers."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from granules_apps.arrays import chunks_of
from granules_plugins.datasets.csv.cells import is_missing, is_numeric, number
from granules_plugins.datasets.csv.layout import Layout
from granules_plugins.datasets.lines.blocks import TextFile, bytewise

FEWEST_BYTES = 512 << 10
"""A smaller file is read row by row before pyarrow would be imported."""

# Not a spreadsheet's `#N/A`, a colour, or the `#` that heads a column of row numbers.
COMMENT = re.compile(r'^(```|\s*"?#(?![,;|\t"]\S|N/A|DIV/0!|[A-Z]+[!?]|[0-9a-fA-F]{6}\b))')
TOTAL = re.compile(r"(grand )?(total[es]?|sum|summe|gesamt|mean|average)\b", re.IGNORECASE)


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
        self.tally(Counter(cells))

    def tally(self, counts: Mapping[str, int]) -> None:
        for cell, count in counts.items():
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


def read_at_once(
    file: TextFile, layout: Layout, columns: list[Column], width: int, required: bool
) -> list[Column] | None:
    """Those empty columns filled by pyarrow, on all cores, if the table is large and regular.

    It gives None wherever a row would need a note or an error: a comment, a total, a ragged row,
    or a cell that is not a plain number. `required` says that every column must hold numbers.
    """
    if os.path.getsize(file.path) < FEWEST_BYTES or not find_spec("pyarrow"):
        return None
    numeric = {column.place for column in columns}.intersection(layout.numeric)
    if not numeric or (layout.dialect.delimiter == " " and len(numeric) < width):
        return None
    with ThreadPoolExecutor(1) as thread:  # on the main one, pyarrow would install signal handlers
        table = thread.submit(_parse, file, layout, width, numeric, columns[0].decimal).result()
    if table is None:
        return None
    texts = {place: table[place] for place in range(width) if place not in numeric}
    if any(_is_irregular(cells, first=not place) for place, cells in texts.items()):
        return None
    filled = [Column(column.place, column.name, column.decimal) for column in columns]
    for column in filled:
        if column.place in numeric:
            column.parts, column.numbers = chunks_of(table[column.place], np.float64), len(table)
            if not all(np.isfinite(part).all() for part in column.parts):
                return None
        else:
            found = texts[column.place].value_counts()
            column.tally(dict(zip(*(part.to_pylist() for part in found.flatten()), strict=True)))
            if required or column.numeric:
                return None
    return filled


def _parse(file: TextFile, layout: Layout, width: int, numeric: set[int], decimal: str) -> Any:
    import pyarrow as pa
    from pyarrow import csv

    types = {str(at): pa.float64() if at in numeric else pa.string() for at in range(width)}
    encoding = file.encoding if bytewise(file.encoding) else "utf-8"
    try:
        if file.splittable:
            with pa.memory_map(file.path) as mapped:
                data = mapped.read_buffer()[layout.start :]
        else:
            data = pa.py_buffer(b"".join(file.chunks(layout.start)))
        return csv.read_csv(
            data,
            csv.ReadOptions(column_names=list(types), encoding=encoding),
            csv.ParseOptions(
                delimiter=layout.dialect.delimiter,
                quote_char=layout.dialect.quoting is not False and '"',
            ),
            csv.ConvertOptions(column_types=types, null_values=[], decimal_point=decimal),
        )
    except (ValueError, OSError):
        return None


def _is_irregular(cells: Any, first: bool) -> bool:
    """Whether a column of text may hold a stray quote's lines, a comment or a total's label."""
    from pyarrow import compute

    pattern = r'[\r\n]|^\s+"' + r"|^\s*(#|```)" * first
    odd = compute.any(compute.match_substring_regex(cells, pattern)).as_py()
    return bool(odd or TOTAL.match(cells[-1].as_py().strip()))
