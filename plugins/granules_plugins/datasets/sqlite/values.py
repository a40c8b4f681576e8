"""The values that SQLite is given for records, checked a column at a time."""

from array import array
from contextlib import suppress
from datetime import date, time
from itertools import groupby
from types import NoneType
from typing import Any, NamedTuple

from granules_plugins.datasets.records import columns_of, keys


class Rows(NamedTuple):
    """Rows that have the same columns, with all their values in one list, row after row."""

    names: tuple[str, ...]
    values: list[Any]


def rows_of_list(records: list[Any]) -> list[Rows]:
    """It raises `ValueError` for a record that SQLite would not store as it is."""
    names = keys(records[0])
    try:
        runs = [(names, columns_of(records, names))]
    except ValueError:  # a record may leave columns out
        runs = [(each, columns_of(list(run), each)) for each, run in groupby(records, keys)]
    return [_rows(*run) for run in runs]


def rows_of_batch(batch: Any) -> list[Rows]:
    from granules_plugins.datasets.tables.lists import values_of  # here, as it imports numpy

    return [_rows(tuple(batch.schema.names), list(map(values_of, batch.columns)))]


def _rows(names: tuple[str, ...], columns: list[list[Any]]) -> Rows:
    values: list[Any] = [None] * (len(names) * len(columns[0]))
    for number, column in enumerate(columns):
        values[number :: len(names)] = column if _is_plain(column) else map(_value, column)
    return Rows(names, values)


def _is_plain(column: list[Any]) -> bool:
    """Whether `_value` would give each value back."""
    kinds = set(map(type, column))
    given = [value for value in column if value is not None] if NoneType in kinds else column
    kinds -= {NoneType, bool}
    with suppress(OverflowError, UnicodeError, TypeError):
        if kinds == {str}:
            "".join(given).encode()
            return True
        if kinds == {int}:
            array("q", given)
            return True
        if kinds == {float}:
            return bool((total := sum(given)) == total)
    return kinds <= {bytes}


def _value(value: Any) -> Any:
    if type(value).__module__ == "numpy" and not value.shape and value.dtype.kind in "biufUS":
        value = value.item()  # or SQLite would store its bytes
    if isinstance(value, float):
        if value != value:
            raise ValueError("SQLite would store NaN as NULL; write None if that is meant")
    elif isinstance(value, int):
        if not -(1 << 63) <= value < 1 << 63:
            raise ValueError("SQLite's integers have 64 bits")
    elif isinstance(value, str):
        if not value.isascii():
            value.encode()  # a lone surrogate is refused now, rather than at the flush
    elif isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    elif isinstance(value, date | time) and value == value:  # pandas' NaT is a datetime too
        return str(value)
    elif value is not None:
        raise ValueError(f"SQLite has no {type(value).__name__}; convert it to a string or number")
    return value
