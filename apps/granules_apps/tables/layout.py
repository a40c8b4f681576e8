"""Works out a table's separator, header and decimal mark from its first lines.

Where two readings are likely and give different numbers, it stops and names the option to pass.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from granules import DatasetError
from granules_apps.tables import TableFormat
from granules_apps.tables.cells import Row, is_number, is_numeric, is_word, number, split

SEPARATORS = "\t;|,"
INDEX_NAMES = ("", "#", "Unnamed: 0")
YEARS = range(1900, 2101)


class Layout(NamedTuple):
    separator: str
    decimal: str
    names: list[str]
    """One for each column, empty where it has none."""
    least: int
    """The fewest cells in a row. Only trailing separators make the rest."""
    indexed: bool
    """Whether the first column labels the rows, as pandas and R write them."""
    start: int
    """The line of the header or, without one, of the first row."""
    first: int
    """The line on which the data starts."""
    titles: list[int]
    """The lines above the header, or above the data, that are no part of the table."""


def find_layout(path: str, lines: Sequence[str], form: TableFormat) -> Layout:
    separator = form.separator or _separator(path, lines)
    rows = list(split(path, lines, separator, strict=False))
    if not rows:
        raise DatasetError(f"{path}: has no points")
    numeric = _numeric_columns(rows)
    if not numeric:
        raise DatasetError(f"{path}: has no rows of numbers")
    top = _top([cells for _, cells in rows], numeric)
    above, data = rows[:top], rows[top:]
    width = _width(data)

    header = None
    if form.header is not False:
        header = _header(path, above, data, separator, numeric)
        if header is None and (form.header or _names_are_numbers(path, data)):
            header = data.pop(0)
    if header:
        data = [row for row in rows if row[0] > header[0]]
        if not data:
            raise DatasetError(f"{path}: has no points")
    names = [name.strip() for name in header[1]] if header else []
    if len(names) == width - 1 and _counts_up(data):  # R gives the row names no heading
        names.insert(0, "")
    while len(names) > width and not names[-1]:
        names.pop()
    names += [""] * (width - len(names))
    least = max(_filled(names), *(_filled(cells[:width]) for _, cells in data))
    indexed = any(names[1:]) and names[0] in INDEX_NAMES
    decimal = form.decimal or _decimal(path, data, numeric, separator)
    start = (header or data[0])[0]
    titles = [line for line, _ in above if line < start]
    if titles and not header and not form.separator and form.header is None:
        _refuse_split_decimals(path, lines[data[0][0] - 1 :], data[0][0])
    return Layout(separator, decimal, names, least, indexed, start, data[0][0], titles)


def _separator(path: str, lines: Sequence[str]) -> str:
    """The one that leaves most digits in numbers. White space must also explain the others."""
    lines = [line for line in lines if line.strip()][:100]
    scores: dict[str, int] = {}
    for separator in (*SEPARATORS, " "):
        rows = [cells for _, cells in split(path, lines, separator, strict=False)]
        rows = [cells for cells in rows if len(cells) > 1]
        numbers = "".join(cell for cells in rows for cell in cells if is_numeric(cell))
        if separator == " " and scores:
            words = [cell for cells in rows[-20:][1:] for cell in cells if not is_numeric(cell)]
            if any(rival == "\t" or rival in word for rival in scores for word in words):
                break
        # A separator that only a stray line holds is none.
        if numbers and 2 * len(rows) >= sum(any(map(str.isdigit, line)) for line in lines):
            scores[separator] = sum(map(str.isdigit, numbers))
    return max(scores, key=scores.__getitem__, default=",")


def _numeric_columns(rows: Sequence[Row]) -> list[int]:
    """The columns that hold numbers, judged by the last rows, which are clear of any titles."""
    rows = [row for row in rows if any(map(is_numeric, row[1]))][-50:]
    votes: Counter[int] = Counter()
    for _, cells in rows:
        votes.update(column for column, cell in enumerate(cells) if is_numeric(cell))
    most = max(votes.values(), default=0)
    return sorted(column for column, count in votes.items() if 2 * count >= most)


def _top(rows: Sequence[Sequence[str]], numeric: Sequence[int]) -> int:
    """Where the data starts. Odd rows above a row of names are titles, numbers and all."""
    first = next((n for n, cells in enumerate(rows) if _is_data(cells, numeric)), len(rows) - 1)
    for n, cells in enumerate(rows):
        values = [cells[column] if column < len(cells) else "" for column in numeric]
        if all(map(is_numeric, values)):
            break
        if all(map(is_word, values)):
            return next((m for m in range(n, len(rows)) if _is_data(rows[m], numeric)), first)
    return first


def _is_data(cells: Sequence[str], numeric: Sequence[int]) -> bool:
    """Whether a row is data, sound or not. A title may have a number too, but words with it."""
    values = [cells[column] for column in numeric if column < len(cells)]
    numbers, words = sum(map(is_numeric, values)), sum(map(is_word, values))
    if not words:
        return numbers > 0 or any(value.strip() for value in values)
    return numbers > 0 and len(values) == len(numeric) and numbers + words > len(numeric) / 2


def _width(data: Sequence[Row]) -> int:
    return Counter(len(cells) for _, cells in data).most_common(1)[0][0]


def _filled(cells: Sequence[str]) -> int:
    """The number of cells, without the empty ones that trailing separators make."""
    return max((column + 1 for column, cell in enumerate(cells) if cell.strip()), default=0)


def _header(
    path: str, above: Sequence[Row], data: Sequence[Row], separator: str, numeric: Sequence[int]
) -> Row | None:
    """The row of names among those `above` the data."""
    least, most = max(numeric[-1] + 1, _filled(data[0][1])), _width(data)

    def fits(cells: Sequence[str]) -> bool:
        if len(cells) == most - 1 and separator != ",":
            return _counts_up(data) and (separator != " " or most > 2)
        return min(least, most) <= len(cells) and numeric[-1] < _filled(cells) <= most

    header = None
    for row in reversed(above):
        # Of two such rows together the second is bad data, or units, and must not pass unseen.
        together = header and row[0] == header[0] - 1 and not any(map(is_numeric, row[1]))
        if fits(row[1]) and (header is None or together):
            header = row
        elif header:
            break
    if header is None and above and separator != " ":
        line, cells = above[-1]
        if line == data[0][0] - 1 and _filled(cells) > 1:
            if len(cells) >= most or (len(cells) == most - 1 and _counts_up(data)):
                return above[-1]
            raise DatasetError(
                f"{path}: line {data[0][0]}: has {most} cells, but the header on line {line} "
                f"has {len(cells)}; if line {line} is a title, pass --no-header"
            )
    return header


def _counts_up(data: Sequence[Row]) -> bool:
    """Whether the first column numbers the rows."""
    column = [cells[0].strip() for _, cells in data]
    return len(column) > 1 and any(
        column == [str(start + n) for n in range(len(column))] for start in (0, 1)
    )


def _names_are_numbers(path: str, data: Sequence[Row]) -> bool:
    """Whether a first row of numbers is a header. It is an error if it only might be."""
    (line, first), rest = data[0], [cells for _, cells in data[1:]]
    columns = [column for column, cell in enumerate(first) if is_number(cell)]
    names = [first[column].strip() for column in columns]
    if not rest or not names or not all(name.isdecimal() and len(name) < 5 for name in names):
        return False
    values = list(map(int, names))
    counting = values == list(range(values[0], values[0] + len(values)))
    if counting and values[0] == 0 and not first[0].strip() and _counts_up(data[1:]):
        return True  # pandas, with its index
    below = [[cells[column].strip() for column in columns if column < len(cells)] for cells in rest]
    if len(values) > 1 and values == sorted(set(values)) and all(v in YEARS for v in values):
        odd = not any(all(_in_years(cell) for cell in cells) for cells in below)
    elif counting and values[0] in (0, 1) and values[-1] > 2 * values[0]:
        odd = not any(all(cell.lstrip("-").isdecimal() for cell in cells) for cells in below)
    else:
        odd = False
    if odd:
        raise DatasetError(
            f"{path}: line {line}: {', '.join(names[:3])}{', ...' * (len(names) > 3)} could be "
            "the columns' names or a point; pass --header or --no-header"
        )
    return False


def _in_years(cell: str) -> bool:
    return YEARS.start <= (number(cell, ".") or 0) < YEARS.stop


def _decimal(path: str, data: Sequence[Row], numeric: Sequence[int], separator: str) -> str:
    votes: Counter[str] = Counter()
    doubtful = None
    for line, cells in data[: 1 + 20_000 // len(numeric)]:
        for cell in (cells[column] for column in numeric if column < len(cells)):
            if "." not in cell and "," not in cell:
                continue
            point, comma = number(cell, "."), number(cell, ",")
            if (point is None) != (comma is None):
                votes["." if comma is None else ","] += 1
            # Files with semicolons come from places where a point groups thousands.
            elif point != comma and ("," in cell or separator == ";"):
                doubtful = doubtful or (line, cell, point, comma)
    if doubtful and not votes:
        line, cell, point, comma = doubtful
        raise DatasetError(
            f"{path}: line {line}: {cell!r} could be {point:g} or {comma:g}; "
            "pass --decimal . or --decimal ,"
        )
    return "," if votes[","] > votes["."] else "."


def _refuse_split_decimals(path: str, lines: Sequence[str], first: int) -> None:
    """One name above lines like `5,1` heads a single column, unless it is a title."""
    cells = [line.strip() for line in lines if line.strip()]
    if "," in cells[0] and all(re.fullmatch(r"-?\d+(,\d+)?", cell) for cell in cells):
        raise DatasetError(
            f"{path}: line {first}: {cells[0]!r} could be one number or two; "
            "pass --separator ';' for one, or --separator , for two"
        )
