"""Turns a cell into a value of its column's type. Both forms of batch go by these rules."""

import json
import reprlib
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any, NamedTuple

from granules_plugins.datasets.tables.dates import Ambiguous, moment, naive
from granules_plugins.datasets.tables.numbers import number

MISSING = frozenset(["", "na", "n/a", "#n/a", "<na>", "null", "none", "nan", "nat", "\\n"])
"""In lower case, the cells that stand for no value in a column that is not text."""
WIDEST = 1 << 63
EXACT = 1 << 53  # floats hold every integer up to here
_TRUTHS = {
    **dict.fromkeys(["true", "t", "yes", "y", "1"], True),
    **dict.fromkeys(["false", "f", "no", "n", "0"], False),
}


class Misfit(ValueError):
    """A value does not fit its column. The message is the cause, without the place.

    Unless it is `malformed`, the options are at fault and not the record: then the message has the
    cure, and the record must not be skipped.
    """

    def __init__(self, cause: str, malformed: bool = True) -> None:
        super().__init__(cause)
        self.malformed = malformed


class Spelling(NamedTuple):
    """How a file spells its numbers and dates, as far as is known."""

    decimal: str | None = None
    day_first: bool | None = None
    date_format: str | None = None
    grouping_points: bool = False
    """Whether, with no known decimal mark, `1.234` may be over a thousand."""


def convert(name: str, kind: type, value: Any, spelling: Spelling) -> Any:
    """The value of a cell in the column `name`, or None if it is missing. It raises `Misfit`."""
    if value is None:
        return None
    cell = value
    if isinstance(value, str) and kind is not str:
        cell = value.strip()
        if (lower := cell.lower()) in MISSING and not (kind is float and lower == "nan"):
            return None
    try:
        return _CONVERTERS[kind](cell, spelling)
    except Ambiguous as error:
        raise Misfit(f"{reprlib.repr(value)} in column {name!r} {error}", False) from None
    except (ValueError, TypeError, OverflowError):
        wanted = "an int of 64 bits" if kind is int else f"a {kind.__name__}"
        raise Misfit(f"{reprlib.repr(value)} in column {name!r} is not {wanted}") from None


def convert_texts(name: str, kind: type, cells: list[str], spelling: Spelling) -> list[Any]:
    """As `convert` for each cell, but with no Python for each if all are plain numbers."""
    if kind is str:
        return cells
    if kind in (int, float) and cells and _is_plain("".join(cells), spelling):
        with suppress(ValueError):
            comma = kind is float and spelling.decimal == ","
            values = list(map(kind, [c.replace(",", ".") for c in cells] if comma else cells))
            if kind is float or -WIDEST <= min(values) <= max(values) < WIDEST:
                return values
    known = {cell: convert(name, kind, cell, spelling) for cell in set(cells)}
    return list(map(known.__getitem__, cells))


def points_are_decimal(spelling: Spelling) -> bool:
    return spelling.decimal == "." or not (spelling.decimal or spelling.grouping_points)


def _is_plain(text: str, spelling: Spelling) -> bool:
    """Whether Python's own `int` and `float` read it rightly, if they read it at all."""
    return "_" not in text and ("." not in text or points_are_decimal(spelling))


def _number(text: str, spelling: Spelling) -> float:
    if _is_plain(text, spelling):
        with suppress(ValueError):
            return float(text.replace(",", ".") if spelling.decimal == "," else text)
    found = {number(text, mark) for mark in spelling.decimal or ".,"}
    if len(values := [value for value in found if value is not None]) > 1:
        raise Ambiguous("may have a decimal mark or a thousands mark; pass decimal='.' or ','")
    if not values:
        raise ValueError
    return values[0]


def _float(value: Any, spelling: Spelling) -> float:
    if isinstance(value, str):
        return _number(value, spelling)
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        raise TypeError
    return float(value)


def _int(value: Any, spelling: Spelling) -> int:
    if isinstance(value, str) and "_" not in value:
        with suppress(ValueError):
            value = int(value)
    if type(value) is not int:
        value = _float(value, spelling)
        if not value.is_integer() or abs(value) >= EXACT:
            raise ValueError
    if not -WIDEST <= value < WIDEST:
        raise ValueError
    return int(value)


def _bool(value: Any, _: Spelling) -> bool:
    if not isinstance(value, str | int) or (found := _TRUTHS.get(str(value).lower())) is None:
        raise ValueError
    return found


def _str(value: Any, _: Spelling) -> str:
    if isinstance(value, bytes):
        raise TypeError
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False)
    return str(value)


def _moment(value: Any, spelling: Spelling) -> datetime:
    if isinstance(value, str):
        return moment(value, spelling.day_first, spelling.date_format)
    return value if isinstance(value, datetime) else datetime.combine(value, time())


def _date(value: Any, spelling: Spelling) -> date:
    """Spreadsheets write a date with the time of midnight. Any other time would be lost."""
    if (found := _moment(value, spelling)).time() != time():
        raise ValueError
    return found.date()


_CONVERTERS: dict[type, Callable[[Any, Spelling], Any]] = {
    int: _int,
    float: _float,
    bool: _bool,
    str: _str,
    date: _date,
    datetime: lambda value, spelling: naive(_moment(value, spelling)),
}
TYPES = tuple(_CONVERTERS)
