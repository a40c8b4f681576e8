"""How records are spelled as CSV rows, a column at a time."""

import datetime
import numbers
import re
from decimal import Decimal
from pathlib import PurePath
from types import NoneType
from typing import Any
from uuid import UUID

import msgspec

from granules_plugins.datasets.csv.cells import guard
from granules_plugins.datasets.csv.layout import DELIMITERS

_SCALARS = numbers.Number, Decimal, datetime.date, datetime.time, PurePath, UUID
_BREAK = re.compile("[\r\n]").search
# These two look at the start of each cell of a column, which follows a NUL.
_MAY_RUN = re.compile(r"\0[\s'=+\-@\uff1d\uff0b\uff0d\uff20]").search
_MAY_HIDE = re.compile(r"\0[\s#%/]").search


class Speller:
    """Whatever a reader might take for the delimiter, padding or a comment is quoted."""

    def __init__(self, delimiter: str, width: int, quoting: bool) -> None:
        self.delimiter, self.quoting = delimiter, quoting
        self.marks = f'"\r\n{DELIMITERS}{delimiter}' + " " * (width == 1)
        """A cell that holds one of these is quoted. A lone cell with a space looks like several."""
        marked = f"[{re.escape(self.marks)}]"
        self._marked = re.compile(marked).search
        self._awkward = re.compile(rf"{marked}|^(\s|#|%|//)" + "|^$" * (delimiter == " ")).search

    def rows(self, columns: list[list[Any]], header: tuple[str, ...] = ()) -> str:
        """The lines of columns of values, with none like `header`. It raises `ValueError`."""
        plain = [_numerals(column) if self.delimiter in DELIMITERS else None for column in columns]
        cells = [found or texts(column) for found, column in zip(plain, columns, strict=True)]
        if not self.quoting:
            self._check_bare(cells)
        elif self.delimiter in "\t|" and any(_BREAK("".join(column)) for column in cells):
            # Or a reader might take one row for two.
            broken = [_BREAK("".join(row)) for row in zip(*cells, strict=True)]
            cells = [_forced(self.quoted(column), broken) for column in cells]
        else:
            cells = [found or self.quoted(each) for found, each in zip(plain, cells, strict=True)]
        if all("" in column for column in cells):  # readers leave out an empty row
            cells[0] = [row[0] if any(row) else '""' for row in zip(*cells, strict=True)]
        if self.quoting and len(header) > 1 and not plain[0] and header[0] in columns[0]:
            # Readers leave out a line that repeats the header.
            alike = [row == header for row in zip(*columns, strict=True)]
            cells = [_forced(column, alike) for column in cells]
        step = 2 * len(cells)
        pieces = ([self.delimiter] * (step - 1) + ["\n"]) * len(cells[0])
        for number, column in enumerate(cells):
            pieces[2 * number :: step] = column
        return "".join(pieces)

    def quoted(self, cells: list[str]) -> list[str]:
        joined = "\0" + "\0".join(cells)
        if self.delimiter == " " or _MAY_HIDE(joined):
            needs = self._awkward
        elif any(mark in joined for mark in self.marks):
            needs = self._marked
        else:
            return cells
        return ['"' + cell.replace('"', '""') + '"' if needs(cell) else cell for cell in cells]

    def _check_bare(self, cells: list[list[str]]) -> None:
        rows = list(map("".join, zip(*cells, strict=True)))
        joined = "".join(rows)
        if not all(map(str.strip, rows)) or self.delimiter in joined or _BREAK(joined):
            raise ValueError("an empty row, a delimiter or a line end needs quoting=True")


def _forced(cells: list[str], rows: list[Any]) -> list[str]:
    """Puts quotes around the cells of some rows, unless they have them."""
    pairs = zip(cells, rows, strict=True)
    return [f'"{cell}"' if force and cell[:1] != '"' else cell for cell, force in pairs]


def texts(values: list[Any]) -> list[str]:
    """The cells of values, before any quotes. Text that a spreadsheet would run is guarded."""
    if not set(map(type, values)) <= {str, NoneType}:
        return list(map(_text, values))
    cells = values if all(values) else [value or "" for value in values]
    return list(map(guard, cells)) if _MAY_RUN("\0" + "\0".join(cells)) else cells


def _numerals(values: list[Any]) -> list[str] | None:
    """The cells of a column of plain numbers, which need no guard or quotes. Otherwise None."""
    kinds = {str} if isinstance(values[0], str) else set(map(type, values))
    if not kinds <= {int, float, NoneType}:
        return None
    # msgspec is several times as fast as `str`, and differs only in NaN and in exponents.
    text = msgspec.json.encode(values)[1:-1].decode()
    exponents = float in kinds and ("e" in text or "0.0000" in text)
    if not exponents and "n" not in text:
        return text.split(",")
    if not exponents and text.count("n") == values.count(None):
        return text.replace("null", "").split(",")
    return ["" if value is None else str(value) for value in values]


def _text(value: object) -> str:
    if isinstance(value, str):
        return guard(value)
    if value is None:
        return ""
    if isinstance(value, _SCALARS) or getattr(value, "shape", None) == ():
        return str(value) if isinstance(value, numbers.Number) else guard(str(value))
    raise ValueError(f"a cell cannot hold a {type(value).__name__}; convert it to a string")
