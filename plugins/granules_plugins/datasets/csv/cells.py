"""What a cell holds: a number however it is spelled, a word, a formula, or nothing."""

import re

from granules_plugins.datasets.tables.numbers import in_ascii, is_plain
from granules_plugins.datasets.tables.numbers import number as number

_MISSING = re.compile(
    r"|[-+]?(nan|inf|infinity)|na|n/a|<na>|null|none|[-?.]|#(n/a|div/0!|[a-z]+[!?])", re.IGNORECASE
)
_DATUM = re.compile(r"[-+]?[$€£]?[.,]?\d[\d.,:/ T+-]*(?:[eE][-+]?\d+|[%Z])?")
_FORMULA = re.compile(
    r"'*(?![-+][\d.,]*\d\.?([eE][-+]?\d+)?%?\Z|[-+]\Z)(\s*[-=+@\uff1d\uff0b\uff0d\uff20]|[\t\r])"
)
MAYBE_GUARDED = re.compile(r"'(\s*[-=+@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]|\s+\Z)")
"""Finds, in text that is not yet parsed, what `unguard` may have to shorten."""
_AMOUNT = re.compile(r"[-+(]?[$€£¥]?\s?([-+]?[\d.,]+(?:\s[\d.,]+)*)\s?[$€£¥%]?[-)]?")


def readings(cell: str) -> set[float]:
    """What a cell may mean, with either decimal mark."""
    return {value for mark in ".," if (value := number(cell, mark)) is not None}


def is_numeric(cell: str) -> bool:
    """Whether a cell is meant as a number, even as one that is refused, such as `$5` or `5%`."""
    if is_plain(cell):
        return True
    if amount := _AMOUNT.fullmatch(in_ascii(cell)):
        return bool(readings(amount[1]))
    return ("e" in cell or "E" in cell or "'" in cell) and bool(readings(cell))


def is_datum(cell: str) -> bool:
    """Whether a cell looks like a number, a date or a time, and so unlike a column's name."""
    return _DATUM.fullmatch(cell) is not None


def is_missing(cell: str) -> bool:
    """Whether a cell is empty, or one of the usual ways to say that there is no value."""
    return _MISSING.fullmatch(cell.strip()) is not None


def is_word(cell: str) -> bool:
    return not is_missing(cell) and not is_numeric(cell)


def guard(text: str) -> str:
    """Puts `'` before text that a spreadsheet would run, or that `unguard` would shorten."""
    return "'" + text if _FORMULA.match(text) else text


def unguard(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
