"""The CSV rows of an Arrow record batch. Only cells that start oddly pass through Python."""

from typing import Any

import numpy as np
import pyarrow.compute as pc

from granules_plugins.datasets.csv.layout import DELIMITERS
from granules_plugins.datasets.csv.spelling import Speller, texts
from granules_plugins.datasets.tables.lists import bounds_of, bytes_of, values_of
from granules_plugins.datasets.write import columns

# What may need a guard or quotes for how it starts: first by its first byte, then as RE2 sees it.
_ODD_BYTE = np.isin(np.arange(256), [*range(33), *b"'=+-@#%/\xc2\xe1\xe2\xe3\xef"])
_ODD_START = r"^[\x00-\x20\x{85}\p{Z}'=+\-@#%/\x{ff1d}\x{ff0b}\x{ff0d}\x{ff20}]"
_NEGATIVE = r"^-\d+(\.\d+)?$"


def table_rows(arrays: list[Any], speller: Speller) -> bytes:
    """The same bytes as `speller.rows` gives for the values of these columns."""
    if speller.quoting and speller.delimiter in DELIMITERS:
        cells = [_cells(array, speller) for array in arrays]
        if speller.delimiter not in "\t|" or not any(map(_has_break, cells)):
            cells[0] = columns.mended(cells[0], _empty_rows(cells), _in_quotes)
            return columns.rows(cells, speller.delimiter)
    return speller.rows(list(map(values_of, arrays))).encode()


def _cells(array: Any, speller: Speller) -> Any:
    def slowly(some: Any) -> Any:
        return columns.through_python(some, lambda values: speller.quoted(texts(values)))

    if (cells := columns.spelled(array, ("True", "False"))) is not None:
        return columns.filled(cells, "")
    cells = array.cast(columns.TEXT) if columns.is_text(array) else columns.dated(array, " ")
    if cells is None:
        return slowly(array)
    cells = columns.filled(cells, "")
    data, bounds = bytes_of(cells)
    if not data:
        return cells
    codes = np.frombuffer(data, np.uint8)
    odd = _ODD_BYTE.take(codes.take(bounds[:-1], mode="clip"))
    if odd.any():
        odd &= columns.matching(cells, _ODD_START) & ~columns.matching(cells, _NEGATIVE)
    marked = np.zeros(len(cells), np.bool_)
    for mark in set(speller.marks.encode()):
        if mark in data:
            marked[bounds.searchsorted(np.flatnonzero(codes == mark), "right") - 1] = True
    return columns.mended(columns.mended(cells, marked & ~odd, _in_quotes), odd, slowly)


def _in_quotes(cells: Any) -> Any:
    return columns.wrapped('"', pc.replace_substring(cells, '"', '""'), '"')


def _has_break(cells: Any) -> bool:
    data = bytes_of(cells)[0]
    return b"\n" in data or b"\r" in data


def _empty_rows(cells: list[Any]) -> Any:
    empty = np.ones(len(cells[0]), np.bool_)
    for column in cells:
        if empty.any():
            empty &= np.diff(bounds_of(column)) == 0
    return empty
