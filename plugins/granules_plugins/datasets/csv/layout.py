"""Finds a table's delimiter, its header and the start of its data, from the top of its file.

The csv dataset and the apps all ask `find_layout`. A guess is made only where the file leaves no
real doubt; otherwise the error names the option that settles it. A caller who knows that the data
are numbers says so, and then the numbers settle what a table of any text would leave in doubt.
"""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from typing import Any, NamedTuple

from granules_plugins.datasets.csv.cells import is_datum, is_missing, is_numeric, is_word, number
from granules_plugins.datasets.csv.rows import Dialect, ParseError, Rows
from granules_plugins.datasets.text.blocks import UNDECODED, TextFile

DELIMITERS = ",;\t|"
SAMPLE_ROWS = 50
SAMPLE_CHARACTERS = 32 << 10

_SEP_LINE = re.compile(r'"?sep=([^"])"?[,;\t|]*', re.IGNORECASE)
_QUOTED = re.compile(r'(?<![^,;\t|\n ])(?:"[^"]*(?:"|\Z))+')


class Options(NamedTuple):
    """What the user has said of a table."""

    delimiter: str | None = None
    skip: int = 0
    columns: tuple[str, ...] | None = None
    header: bool | None = None


class Numbers(NamedTuple):
    """Says that the data are numbers. Such a table needs no header, and spaces may part cells."""

    comment: re.Pattern[str]
    leading: int = 0
    """How many columns at the left hold them, if that is known."""


class Row(NamedTuple):
    cells: list[str]  # stripped, and without empty ones at the end
    width: int  # with them
    line: int
    end: int
    after_gap: bool


class Layout(NamedTuple):
    names: tuple[str, ...]
    dialect: Dialect
    start: int
    """The place where the data starts."""
    header: Row | None = None
    titles: Sequence[Row] = ()
    rows: Sequence[Row] = ()
    """The first rows of data."""

    @property
    def width(self) -> int:
        return _usual_width(self.rows)

    @property
    def numeric(self) -> list[int]:
        return _numeric_columns(self.rows)

    @property
    def decimal(self) -> str | None:
        """The decimal mark that most numbers with only one reading use, if there are any."""
        columns = self.numeric
        rows = self.rows[: 1 + 20_000 // (len(columns) or 1)]
        cells = (row.cells[at] for row in rows for at in columns if at < len(row.cells))
        marked = (cell for cell in cells if "." in cell or "," in cell)
        votes = [(number(cell, ".") is None) - (number(cell, ",") is None) for cell in marked]
        return ("," if sum(votes) > 0 else ".") if any(votes) else None

    def plain(self) -> dict[str, Any]:
        """What a reader needs, in built-in types, since checkpoints keep it."""
        dialect = self.dialect
        return {"names": self.names, "delimiter": dialect.delimiter, "padded": dialect.padded}


def find_layout(file: TextFile, options: Options, numbers: Numbers | None = None) -> Layout:
    start, declared = _skip(file, options.skip)
    delimiter, lines = options.delimiter or declared, _sample_lines(file, start)
    if lines and "\0" in lines[0]:
        raise file.error(
            file.line_number(start),
            "the text has NUL characters; pass encoding= with the file's encoding, "
            "such as 'utf-16-le'",
        )
    if numbers:
        return _table_of_numbers(file, start, delimiter, options.header, numbers)
    if file.growing and not (delimiter or options.columns):
        wide = [any(candidate in line for candidate in DELIMITERS) for line in lines]
        if wide[-1:] == [True] and sum(wide) == 1 and len(lines) < 4:
            return Layout((), Dialect(","), start)  # a header, perhaps below a title
    delimiter = delimiter or _delimiter(file, start, lines)
    dialect = Dialect(delimiter, _padded(lines, delimiter))
    rows = _sample_rows(file, dialect, start, SAMPLE_ROWS)
    if options.columns or not rows:
        if rows and options.header is not False:
            headed = options.header or tuple(rows[0].cells) == options.columns
            start = rows[0].end if headed else start
        return Layout(options.columns or (), dialect, start)
    header = rows[0] if options.header else _header(file, rows)
    _check_names(file, header)
    return Layout(tuple(header.cells), dialect, header.end, header)


def _table_of_numbers(
    file: TextFile, start: int, delimiter: str | None, headed: bool | None, numbers: Numbers
) -> Layout:
    def dialect_of(delimiter: str) -> Dialect:
        return Dialect(delimiter, True, numbers.comment, tabs=delimiter == " ")

    if delimiter is None:
        samples = {c: _sample_rows(file, dialect_of(c), start, 100, False) for c in "\t;|, "}
        delimiter = _between_numbers(samples, numbers.leading)
    dialect = dialect_of(delimiter)
    rows = _sample_rows(file, dialect, start, 1000, strict=False)
    columns = list(range(numbers.leading)) or _numeric_columns(rows)
    if not rows or not columns:
        return Layout((), dialect, start, rows=rows)
    top = _first_data(rows, columns)
    header = None if headed is False else _header_above(rows, top, columns, delimiter)
    if header is None and headed:
        header = rows[min(top, len(rows) - 1)]
    if header is None:
        start = rows[top - 1].end if top else start
        return Layout((), dialect, start, None, rows[:top], rows[top:])
    at = rows.index(header)
    return Layout(tuple(header.cells), dialect, header.end, header, rows[:at], rows[at + 1 :])


def _skip(file: TextFile, count: int) -> tuple[int, str | None]:
    """The place after `count` lines or Excel's `sep=;` line, and the delimiter that it declares."""
    declared, left, end = None, count, 0
    with closing(file.blocks()) as blocks:
        for block in blocks:
            lines = block.lines()
            if not block.start and lines and (found := _SEP_LINE.fullmatch(lines[0])):
                declared, left = found[1], max(left, 1)
            if left <= len(lines):
                return block.offset_after(left), declared
            left, end = left - len(lines), block.end
    if count and file.growing:
        return end, declared
    if count:
        raise file.error(count - left or 1, f"the file ends here, before skip={count} lines")
    return 0, None


def _sample_lines(file: TextFile, start: int) -> list[str]:
    """The first lines that are not blank, with each quoted cell reduced to one quote."""
    lines: list[str] = []
    size, whole = 0, True
    with closing(file.blocks(start)) as blocks:
        for block in blocks:
            lines += block.lines()
            size, whole = size + len(block.text), block.last
            if size > SAMPLE_CHARACTERS:
                break
    if file.growing and (cells := _QUOTED.findall("\n".join(lines))) and cells[-1].count('"') % 2:
        whole = False  # the last row is still being written
    lines = [line for line in _QUOTED.sub('"', "\n".join(lines)).split("\n") if line.strip()]
    return (lines if whole else lines[:-1] or lines)[:SAMPLE_ROWS]


def _delimiter(file: TextFile, start: int, lines: list[str]) -> str:
    """The candidate that is on most lines, and then the one that splits them most evenly."""
    scores = {}
    for candidate in DELIMITERS:
        counts = [line.count(candidate) for line in lines]
        used = [count for count in counts if count]
        # A few cells of a lone column may hold any character. A table below a title has its
        # delimiter on every line from the header on.
        below_title = len(used) > 1 and all(counts[-len(used) :])
        if used and (counts[0] or below_title or 2 * len(used) > len(lines)):
            scores[candidate] = len(used), max(Counter(used).values()), bool(counts[0])
    best = [candidate for candidate in scores if scores[candidate] == max(scores.values())]
    if len(best) > 1:
        raise file.error(
            file.line_number(start),
            f"cells may be separated by {' or by '.join(map(repr, best))}; "
            "pass delimiter= to say which",
        )
    return best[0] if best else ","


def _between_numbers(samples: dict[str, list[Row]], leading: int) -> str:
    """The delimiter that leaves most digits in numbers. Spaces must also explain the others."""
    scores: dict[str, int] = {}
    for candidate, rows in samples.items():
        split = [row.cells[: leading or None] for row in rows if row.width > 1]
        if candidate == " " and scores and not leading:
            words = [cell for cells in split[-20:][1:] for cell in cells if not is_numeric(cell)]
            if any(rival == "\t" or rival in word for rival in scores for word in words):
                break
        if leading:
            split = [cells for cells in split if cells[0].lstrip("+-").isalnum() or "." in cells[0]]
        digits = sum(sum(map(str.isdigit, c)) for cells in split for c in cells if is_numeric(c))
        # A delimiter that only a stray line holds is none.
        if digits and 2 * len(split) >= sum(any(map(str.isdigit, "".join(r.cells))) for r in rows):
            scores[candidate] = digits
    return max(scores, key=scores.__getitem__, default=" " if leading else ",")


def _padded(lines: list[str], delimiter: str) -> bool:
    """Whether the file is typed as `a, b, c`: with a space before every bare cell but the first."""
    if delimiter == " ":
        return True
    text = "\n".join(line.rstrip(delimiter + " ") for line in lines)
    tight = re.search(f'{re.escape(delimiter)}[^ "{re.escape(delimiter)}]', text)
    top = next((line for line in text.split("\n") if delimiter in line), "")
    return delimiter + " " in top and not tight


def _sample_rows(
    file: TextFile, dialect: Dialect, start: int, most: int, strict: bool = True
) -> list[Row]:
    """The first rows that are not empty. Unless `strict`, a misplaced quote only ends them."""
    sample: list[Row] = []
    first, lines, gap = file.line_number(start), 0, False
    with closing(Rows(file, dialect, start, None)) as rows:
        try:
            for row in rows.reader:
                cells = [cell.strip() for cell in row]
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    sample.append(Row(cells, len(row), first + lines, rows.place, gap))
                if len(sample) == most:
                    break
                lines, gap = rows.reader.line_num, not cells
        except ParseError as error:
            if strict and not rows.unfinished(error):
                raise rows.explain(error, lines) from None
    return sample


def _header(file: TextFile, rows: list[Row]) -> Row:
    """The row that names the columns. What is above it must plainly be a title."""
    width = Counter(len(row.cells) for row in rows[1:] or rows).most_common(1)[0][0]
    at = next(i for i, row in enumerate(rows) if len(row.cells) >= width)
    first, header, below = rows[0], rows[at], rows[at + 1 :]
    if at:
        titles = all(len(row.cells) == 1 and not _data(row) for row in rows[:at])
        set_apart = header.after_gap and not (below and below[0].after_gap)
        if titles and _is_names(header) and (set_apart or _heads_numbers(header, below)):
            return header
        if _is_names(header) or len(first.cells) == 1:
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
    if len(below) > 1 and (len(below) > 2 or below[0].after_gap):
        second = below[0]
        if len(second.cells) >= width and _heads_numbers(second, below[1:]):
            raise file.error(
                second.line,
                f"either this row or line {header.line} may be the header; "
                f"pass skip={second.line - 1} for this one, or header=True for that one",
            )
    return header


def _data(row: Row) -> set[int]:
    return {at for at, cell in enumerate(row.cells) if is_datum(cell)}


def _is_names(row: Row) -> bool:
    missing = any(is_missing(cell) or cell in ("--", "\\N") for cell in row.cells if cell)
    return all(row.cells[1:]) and not missing and not _data(row)


def _heads_numbers(row: Row, below: list[Row]) -> bool:
    """Whether the row is all names, above a column that is all numbers."""
    return _is_names(row) and bool(below) and bool(set.intersection(*map(_data, below)))


def _numeric_columns(rows: Sequence[Row]) -> list[int]:
    """The columns that hold numbers, judged by the last rows, which are clear of any titles."""
    last = [row.cells for row in rows if any(map(is_numeric, row.cells))][-50:]
    votes = Counter(at for cells in last for at, cell in enumerate(cells) if is_numeric(cell))
    return sorted(at for at, count in votes.items() if 2 * count >= max(votes.values()))


def _usual_width(rows: Sequence[Row]) -> int:
    return Counter(row.width for row in rows).most_common(1)[0][0]


def counts_up(rows: Sequence[Row]) -> bool:
    """Whether the first column numbers the rows."""
    column = [row.cells[0] for row in rows]
    runs = ([str(first + n) for n in range(len(rows))] for first in (0, 1))
    return len(rows) > 1 and column in runs


def _first_data(rows: list[Row], columns: list[int]) -> int:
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


def _header_above(rows: list[Row], top: int, columns: list[int], delimiter: str) -> Row | None:
    """The row of names among those above the data, which starts at `top`."""
    data = rows[top:] or rows
    least, most = max(columns[-1] + 1, len(data[0].cells)), _usual_width(data)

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


def _check_names(file: TextFile, header: Row) -> None:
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
