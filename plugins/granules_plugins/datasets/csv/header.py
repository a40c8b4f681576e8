"""Tells which of a table's first rows is its header, and where its data starts."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from granules_plugins.datasets.csv.cells import is_datum, is_missing, is_numeric, is_word
from granules_plugins.datasets.lines.blocks import UNDECODED, TextFile

_UNIT = re.compile(
    r"[(\[].*[)\]]|.*[°%²³µ$€£].*|\w{1,3}/\w{1,3}|[kcm]?[mgsl]|[km]?[VW]|[hk]?Pa|k?Hz|deg ?[CF]?"
)


class Row(NamedTuple):
    cells: list[str]  # stripped, and without empty ones at the end
    width: int  # with them
    line: int
    end: int
    after_gap: bool


def without_repeats(rows: list[Row]) -> list[Row]:
    """Files that were joined end to end have their header again, perhaps with a byte-order mark."""
    first = next((row for row in rows if len(row.cells) > 1), None)
    if first is None or not is_names(first):
        return rows
    return [
        row
        for row in rows
        if row is first or [cell.strip('\ufeff"') for cell in row.cells] != first.cells
    ]


def sure_header(file: TextFile, rows: list[Row]) -> Row:
    """The row that names the columns. What is above it must plainly be a title."""
    width = Counter(len(row.cells) for row in rows[1:] or rows).most_common(1)[0][0]
    _refuse_rivals(file, rows, width)
    at = next(i for i, row in enumerate(rows) if len(row.cells) >= width)
    first, header, below = rows[0], rows[at], rows[at + 1 :]
    if at:
        titles = all(len(row.cells) == 1 and not _data(row) for row in rows[:at])
        set_apart = header.after_gap and not (below and below[0].after_gap)
        if titles and is_names(header) and (set_apart or heads_numbers(header, below)):
            return header
        if is_names(header) or len(first.cells) == 1:
            raise file.error(
                header.line,
                f"this row has {len(header.cells)} cells, but line {first.line} has "
                f"{len(first.cells)}; if a title is above the table, pass skip={header.line - 1}, "
                f"or if line {first.line} is the header, check delimiter= and pass header=True",
            )
        header, below = first, rows[1:]  # the rows are ragged, which the reader reports
    if numbers := _data(header) & set().union(*map(_data, below or [header])):
        raise file.error(
            header.line,
            f"{header.cells[min(numbers)][:40]!r} looks like data, not a column's name; "
            "pass columns=[...] if the file has no header, or header=True if this is it",
        )
    if len(below) > 1 and all(row.width < len(header.cells) for row in below):
        raise file.error(
            below[0].line,
            f"the rows have {below[0].width} cells, but line {header.line} has "
            f"{len(header.cells)}; if a title is above the table, pass skip={below[0].line - 1}",
        )
    return header


def _refuse_rivals(file: TextFile, rows: list[Row], width: int) -> None:
    """Raises if a row right above the numbers, and not the first wide one, may be the header."""
    at = last_heading(rows)
    wide = next(row for row in rows if len(row.cells) >= width)
    if at is None or rows[at].line <= wide.line or rows[at].cells == wide.cells:
        return
    last, below, top = rows[at], rows[at + 1 :], at
    while top and not _data(rows[top - 1]) and width <= len(rows[top - 1].cells) <= last.width:
        top -= 1
    if top < at and rows[top].cells[0] == "TOA5":  # a logger's line about itself
        top += 1
    first = rows[top]
    units = f"skip={last.line} and columns={first.cells}"
    between = rows[top + 1 : at + 1]
    titled = are_units(between[1:]) and is_names(between[0]) and not are_units(between[:1])
    if titled:
        units += f" (or columns={between[0].cells}, if line {first.line} is a title)"
    if are_units(between) or (titled and len(between) > 2):
        raise file.error(
            rows[top + 1].line,
            f"this row looks like units; pass {units} to leave it out, "
            f"or skip={first.line - 1} and header=True to read it as a record",
        )
    second = rows[at - 1] is wide and (len(below) > 1 or last.after_gap)
    if (
        len(last.cells) >= width
        and heads_numbers(last, below)
        and (second or starts_table(rows, at))
    ):
        raise file.error(
            last.line,
            f"either this row or line {wide.line} may be the header; pass skip={last.line - 1} "
            f"for this one, or {f'skip={wide.line - 1} and ' * (wide is not rows[0])}header=True "
            f"for that one{f', or {units} if this one holds units' * (first is not last)}",
        )


def last_heading(rows: list[Row]) -> int | None:
    """The last row that has no numbers, and a word above a column of nothing else."""
    columns: set[int] | None = None
    for at in reversed(range(len(rows))):
        cells, data = rows[at].cells, _data(rows[at])
        if columns and not data and any(_is_name(c) for n, c in enumerate(cells) if n in columns):
            return at
        if data:
            columns = data if columns is None else columns & data
    return None


def starts_table(rows: list[Row], at: int) -> bool:
    """Whether a row of names heads numbers that the rows above it do not lead up to."""
    below = rows[at + 1 :]
    columns = set.intersection(*map(_data, below))
    if rows[at].after_gap and columns and not any(row.after_gap for row in below):
        return len(below) > 1
    return len(below) > 1 and len(columns) > 1 and bool(columns.difference(*map(_data, rows[:at])))


def are_units(rows: Sequence[Row]) -> bool:
    """Whether the rows between a header and its numbers give units, as loggers write them."""
    cells = [cell for row in rows for cell in row.cells]
    if not 0 < len(rows) <= 3 or not all(_UNIT.fullmatch(c) or len(c) < 12 for c in cells):
        return False
    return any(map(_UNIT.fullmatch, cells)) or (len(rows) > 1 and not rows[-1].cells[0])


def _is_name(cell: str) -> bool:
    return not is_missing(cell) and cell not in ("--", "\\N")


def _data(row: Row) -> set[int]:
    return {at for at, cell in enumerate(row.cells) if is_datum(cell)}


def is_names(row: Row) -> bool:
    return all(map(_is_name, row.cells[not row.cells[0] :])) and not _data(row)


def heads_numbers(row: Row, below: list[Row]) -> bool:
    """Whether the row is all names, above a column that is all numbers."""
    return is_names(row) and bool(below) and bool(set.intersection(*map(_data, below)))


def numeric_columns(rows: Sequence[Row]) -> list[int]:
    """The columns that hold numbers, judged by the last rows, which are clear of any titles."""
    last = [row for row in rows if any(map(is_numeric, row.cells))][-50:]
    width = max(usual_width(last[::-1]), last[-1].width) if last else 0
    cells = (pair for row in last for pair in enumerate(row.cells[:width]))
    votes = Counter(at for at, cell in cells if is_numeric(cell))
    return sorted(at for at, count in votes.items() if 2 * count >= max(votes.values()))


def usual_width(rows: Sequence[Row]) -> int:
    return Counter(row.width for row in rows).most_common(1)[0][0]


def counts_up(rows: Sequence[Row]) -> bool:
    """Whether the first column numbers the rows."""
    column = [row.cells[0] for row in rows]
    runs = ([str(first + n) for n in range(len(rows))] for first in (0, 1))
    return len(rows) > 1 and column in runs


def first_data(rows: list[Row], columns: list[int]) -> int:
    """Where the data starts. Odd rows above a row of names are titles, numbers and all."""
    first, named = None, False
    for at, row in enumerate(rows):
        values = [row.cells[c] if c < len(row.cells) else "" for c in columns if c < row.width]
        numbers, words = sum(map(is_numeric, values)), sum(map(is_word, values))
        whole = len(values) == len(columns) and 2 * (numbers + words) > len(columns)
        if words == len(columns):
            named = True
        elif numbers and whole if words else any(values):
            first = at if first is None or named else first
            if named or numbers == len(columns):
                break
    return 1 if first is None else first


def header_above(rows: list[Row], top: int, columns: list[int], delimiter: str) -> Row | None:
    """The row of names among those above the data, which starts at `top`."""
    data = rows[top:] or rows
    least, most = max(columns[-1] + 1, len(data[0].cells)), usual_width(data)

    def fits(row: Row) -> bool:
        if row.width == most - 1 and delimiter != ",":  # R gives the row names no heading
            return counts_up(data) and (delimiter != " " or most > 2)
        return min(least, most) <= row.width and columns[-1] < len(row.cells) <= most

    header = None
    for row in reversed(rows[:top]):
        # Of two such rows together the second is bad data, or units, and must not pass unseen.
        together = header and row.line == header.line - 1 and not any(map(is_numeric, row.cells))
        if fits(row) and (header is None or together):
            header = row
        elif header:
            break
    if header is None and top and delimiter != " ":
        last = rows[top - 1]
        return last if last.line == data[0].line - 1 and len(last.cells) > 1 else None
    return header


def check_names(file: TextFile, header: Row) -> None:
    if UNDECODED.search("".join(header.cells)):
        raise file.error(
            header.line,
            f"the header is not {file.encoding} text; pass encoding= with the file's encoding, "
            "such as 'cp1252' or 'utf-16'",
        )
    for name, count in Counter(header.cells).items():
        if count > 1:
            cause = f"are named {name[:40]!r}" if name else "have no name"
            raise file.error(
                header.line,
                f"{count} columns {cause}; name them with columns=[...] and header=True, "
                "or pass skip= if this is not the header",
            )
