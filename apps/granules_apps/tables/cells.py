"""From lines to cells, and from cells to numbers."""

import csv
import re
from collections.abc import Iterable, Iterator
from math import isfinite
from typing import TypeAlias

from granules import DatasetError

Row: TypeAlias = tuple[int, list[str]]
"""A line's number, and its cells."""

_MISSING = re.compile(
    r"|[-+]?(nan|inf|infinity)|na|n/a|<na>|null|none|[-?.]|#(n/a|div/0!|[a-z]+[!?])", re.IGNORECASE
)
# The minus sign, and the full-width forms of East Asian keyboards.
_ASCII_TWINS = {0x2212: ord("-")} | {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_DIGITS = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{other}\s'\u2019]\d{{3}})+([{mark}]\d+)?")
    for mark, other in (".,", ",.")
}
_AMOUNT = re.compile(r"[-+(]?[$€£¥]?\s?([-+]?[\d.,]+(?:\s[\d.,]+)*)\s?[$€£¥%]?[-)]?")


def split(path: str, lines: Iterable[str], separator: str, strict: bool = True) -> Iterator[Row]:
    """The rows that are not blank."""
    if separator == " ":
        lines = (" ".join(line.split()) for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            # A lone `""` is how a single column spells an empty cell.
            if cells and (cells[0].strip() or "".join(cells).strip() or cells == [""]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise DatasetError(f"{path}: line {line}: a quote is out of place ({error})") from None


def number(cell: str, decimal: str) -> float | None:
    """The finite number that a cell spells with that decimal mark, if any."""
    text = _plain(cell)
    if _GROUPED[decimal].fullmatch(text):
        text = re.sub(rf"[^-\d{decimal}]", "", text)
    if decimal == ",":
        if "." in text:
            return None
        text = text.replace(",", ".")
    return value if _DIGITS.fullmatch(text) and isfinite(value := float(text)) else None


def _plain(cell: str) -> str:
    return cell.strip() if cell.isascii() else cell.strip().translate(_ASCII_TWINS)


def is_number(cell: str) -> bool:
    """Whether a cell is a number with either decimal mark."""
    return number(cell, ".") is not None or number(cell, ",") is not None


def is_numeric(cell: str) -> bool:
    """Whether a cell is meant as a number, even as one that is refused, such as `$5` or `5%`."""
    if amount := _AMOUNT.fullmatch(_plain(cell)):
        return is_number(amount[1])
    return ("e" in cell or "E" in cell or "'" in cell) and is_number(cell)


def is_missing(cell: str) -> bool:
    """Whether a cell is empty, or one of the usual ways to say that there is no value."""
    return _MISSING.fullmatch(cell.strip()) is not None


def is_word(cell: str) -> bool:
    return not is_missing(cell) and not is_numeric(cell)
