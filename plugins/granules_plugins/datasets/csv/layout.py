"""Works out from the top of a CSV file its delimiter, its header and where its data starts.

A guess is made only where the file leaves no real doubt. Otherwise the error names the option that
settles it.
"""

import re
from collections import Counter
from contextlib import closing
from typing import Any, NamedTuple

from granules_plugins.datasets.csv.rows import Dialect, ParseError, Rows
from granules_plugins.datasets.text.blocks import UNDECODED, TextFile

DELIMITERS = ",;\t|"
SAMPLE_ROWS = 50
SAMPLE_CHARACTERS = 32 << 10

_SEP_LINE = re.compile(r'"?sep=([^"])"?[,;\t|]*', re.IGNORECASE)
_QUOTED = re.compile(r'(?<![^,;\t|\n ])(?:"[^"]*(?:"|\Z))+')
_NUMBER = re.compile(r"[-+]?[$€£]?[.,]?\d[\d.,:/ T+-]*(?:[eE][-+]?\d+|[%Z])?")  # or date, or time
_MISSING = {"-", "--", "?", "#n/a", "n/a", "na", "nan", "none", "null", "inf", "-inf", "\\n"}


class Options(NamedTuple):
    delimiter: str | None
    skip: int
    columns: tuple[str, ...] | None
    header: bool | None


class Layout(NamedTuple):
    names: tuple[str, ...]
    dialect: Dialect

    def plain(self) -> dict[str, Any]:
        return {"names": self.names, **self.dialect._asdict()}


class _Row(NamedTuple):
    cells: list[str]  # stripped, and without empty ones at the end
    line: int
    end: int
    after_gap: bool


def survey(file: TextFile, options: Options) -> tuple[Layout, int]:
    """The layout of a file, and the place where its data starts."""
    start, declared = _skip(file, options.skip)
    lines = _sample_lines(file, start)
    if lines and "\0" in lines[0]:
        raise file.error(
            file.line_number(start),
            "the text has NUL characters; pass encoding= with the file's encoding, "
            "such as 'utf-16-le'",
        )
    if file.growing and not (options.delimiter or declared or options.columns):
        wide = [any(candidate in line for candidate in DELIMITERS) for line in lines]
        if (
            wide[-1:] == [True] and sum(wide) == 1 and len(lines) < 4
        ):  # a header, perhaps below a title
            return Layout((), Dialect(",")), start
    delimiter = options.delimiter or declared or _delimiter(file, start, lines)
    dialect = Dialect(delimiter, _padded(lines, delimiter))
    rows = _sample_rows(file, dialect, start)
    if options.columns:
        if rows and options.header is not False:
            headed = options.header or tuple(rows[0].cells) == options.columns
            start = rows[0].end if headed else start
        return Layout(options.columns, dialect), start
    if not rows:
        return Layout((), dialect), start
    header = rows[0] if options.header else _header(file, rows)
    _check_names(file, header)
    return Layout(tuple(header.cells), dialect), header.end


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


def _padded(lines: list[str], delimiter: str) -> bool:
    """Whether the file is typed as `a, b, c`: with a space before every bare cell but the first."""
    if delimiter == " ":
        return True
    text = "\n".join(line.rstrip(delimiter + " ") for line in lines)
    tight = re.search(f'{re.escape(delimiter)}[^ "{re.escape(delimiter)}]', text)
    top = next((line for line in text.split("\n") if delimiter in line), "")
    return delimiter + " " in top and not tight


def _sample_rows(file: TextFile, dialect: Dialect, start: int) -> list[_Row]:
    sample: list[_Row] = []
    first, lines, gap = file.line_number(start), 0, False
    with closing(Rows(file, dialect, start, None)) as rows:
        try:
            for row in rows.reader:
                cells = [cell.strip() for cell in row]
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    sample.append(_Row(cells, first + lines, rows.place, gap))
                if len(sample) == SAMPLE_ROWS:
                    break
                lines, gap = rows.reader.line_num, not cells
        except ParseError as error:
            if not rows.unfinished(error):
                raise rows.explain(error, lines) from None
    return sample


def _header(file: TextFile, rows: list[_Row]) -> _Row:
    """The row that names the columns. What is above it must plainly be a title."""
    width = Counter(len(row.cells) for row in rows[1:] or rows).most_common(1)[0][0]
    at = next(i for i, row in enumerate(rows) if len(row.cells) >= width)
    first, header, below = rows[0], rows[at], rows[at + 1 :]
    if at:
        titles = all(len(row.cells) == 1 and not _numbers(row) for row in rows[:at])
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
    if numbers := _numbers(header) & set().union(*map(_numbers, below or [header])):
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


def _numbers(row: _Row) -> set[int]:
    return {at for at, cell in enumerate(row.cells) if _NUMBER.fullmatch(cell)}


def _is_names(row: _Row) -> bool:
    missing = any(cell.lower() in _MISSING for cell in row.cells)
    return all(row.cells[1:]) and not missing and not _numbers(row)


def _heads_numbers(row: _Row, below: list[_Row]) -> bool:
    """Whether the row is all names, above a column that is all numbers."""
    return _is_names(row) and bool(below) and bool(set.intersection(*map(_numbers, below)))


def _check_names(file: TextFile, header: _Row) -> None:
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
