"""Finds a table's delimiter, its header and the start of its data, from the top of its file.

The csv dataset and the apps all ask `find_layout`. A guess is made only where the file leaves no
real doubt; otherwise the error names the option that settles it. A caller who knows that the data
are numbers says so, and then the numbers settle what a table of any text would leave in doubt.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice, takewhile
from typing import Any, NamedTuple

from granules_plugins.datasets.csv import header as headers
from granules_plugins.datasets.csv.cells import is_numeric, is_word, number, unguard
from granules_plugins.datasets.csv.header import Row
from granules_plugins.datasets.csv.rows import Dialect, ParseError, Rows
from granules_plugins.datasets.lines.blocks import TextFile

DELIMITERS = ",;\t|"
SAMPLE_ROWS = 50
MOST_COMMENTS = 100_000
SAMPLE_CHARACTERS = 32 << 10

_SEP_LINE = re.compile(r'"?sep=([^"])"?[,;\t|]*', re.IGNORECASE)
_REMARK = re.compile(r"#(?![,;\t|])|%[% ]|//")
_ARFF_END = re.compile(r"\s*@data\s*", re.IGNORECASE)
_QUOTED = re.compile(r'(?<![^,;\t|\n ])(?:"[^"]*(?:"|\Z))+')


class Options(NamedTuple):
    """What the user has said of a table."""

    delimiter: str | None = None
    skip: int = 0
    columns: tuple[str, ...] | None = None
    header: bool | None = None
    quoting: bool | None = None


class Numbers(NamedTuple):
    """Says that the data are numbers. Such a table needs no header, and spaces may part cells."""

    comment: re.Pattern[str]
    leading: int = 0
    """How many columns at the left hold them, if that is known."""


class Layout(NamedTuple):
    names: tuple[str, ...]
    dialect: Dialect
    start: int
    """The place where the data starts."""
    header: Row | None = None
    titles: Sequence[Row] = ()
    rows: Sequence[Row] = ()
    """The first rows of data."""
    header_line: str = ""
    """The header as the file has it, if a line like it is surely no record."""

    @property
    def width(self) -> int:
        return headers.usual_width(self.rows)

    @property
    def numeric(self) -> list[int]:
        return headers.numeric_columns(self.rows)

    def decimal(self, columns: Sequence[int]) -> str | None:
        """The decimal mark that most numbers with only one reading use, if there are any."""
        rows = self.rows[: 1 + 20_000 // (len(columns) or 1)]
        cells = (row.cells[at] for row in rows for at in columns if at < len(row.cells))
        marked = (cell for cell in cells if "." in cell or "," in cell)
        votes = [(number(cell, ".") is None) - (number(cell, ",") is None) for cell in marked]
        return ("," if sum(votes) > 0 else ".") if any(votes) else None

    def plain(self) -> dict[str, Any]:
        """What a reader needs, in built-in types, since checkpoints keep it."""
        dialect = self.dialect
        plain = {"names": self.names, "delimiter": dialect.delimiter, "padded": dialect.padded}
        return plain | {"header": self.header_line}


def find_layout(file: TextFile, options: Options, numbers: Numbers | None = None) -> Layout:
    file.delimiters = options.delimiter or DELIMITERS + " " * bool(numbers)
    start, declared = _skip(file, options.skip)
    options = options._replace(delimiter=options.delimiter or declared)
    if not (numbers or options.columns or options.header):
        if (below := _below_comments(file, start, options)) is None:
            return Layout((), Dialect(","), start)
        start = below
    delimiter, lines = options.delimiter, _sample_lines(file, start, options)
    if lines and "\0" in lines[0]:
        raise file.error(
            file.line_number(start),
            "the text has NUL characters; pass encoding= with the file's encoding, "
            "such as 'utf-16-le'",
        )
    if numbers:
        return _table_of_numbers(file, start, options, numbers)
    if file.growing and not (delimiter or options.columns):
        wide = [any(candidate in line for candidate in DELIMITERS) for line in lines]
        if wide[-1:] == [True] and sum(wide) == 1 and len(lines) < 4:
            return Layout((), Dialect(","), start)  # a header, perhaps below a title
    delimiter = delimiter or _delimiter(file, start, lines)
    dialect = Dialect(delimiter, _padded(lines, delimiter), quoting=options.quoting)
    rows = _sample_rows(file, dialect, start, SAMPLE_ROWS)
    if options.columns or not rows:
        line = ""
        if (
            rows
            and options.header is not False
            and (options.header or tuple(map(unguard, rows[0].cells)) == options.columns)
        ):
            start, rows, line = rows[0].end, rows[1:], _header_line(file, start, rows[0])
        return Layout(options.columns or (), dialect, start, rows=rows, header_line=line)
    rows = headers.without_repeats(rows)
    if not (options.delimiter or options.header) and all(row.width == 1 for row in rows):
        _check_lone_column(file, start, lines)
    header = rows[0] if options.header else headers.sure_header(file, rows)
    headers.check_names(file, header)
    data = [row for row in rows if row.line > header.line]
    names, line = tuple(map(unguard, header.cells)), _header_line(file, start, header)
    return Layout(names, dialect, header.end, header, rows=data, header_line=line)


def _header_line(file: TextFile, start: int, header: Row) -> str:
    """In a lone column, the name may well be among the values."""
    if len(header.cells) < 2 or any("\n" in cell or "\r" in cell for cell in header.cells):
        return ""
    line = next(line for line, end in _lines(file, start) if end >= header.end)
    return line if line.count('"') % 2 == 0 else ""


def _table_of_numbers(file: TextFile, start: int, options: Options, numbers: Numbers) -> Layout:
    def dialect_of(delimiter: str) -> Dialect:
        return Dialect(delimiter, True, numbers.comment, delimiter == " ", options.quoting)

    delimiter, headed = options.delimiter, options.header
    for line, end in takewhile(lambda pair: pair[0].lstrip()[:1] in "@%", _lines(file, start)):
        if _ARFF_END.fullmatch(line):
            start = end
    if delimiter is None:
        dialects = {candidate: dialect_of(candidate) for candidate in "\t;|, "}
        dialects["\t"] = dialects["\t"]._replace(quoting=False)  # or a stray quote would hide tabs
        samples = {c: _sample_rows(file, d, start, 100, False) for c, d in dialects.items()}
        delimiter = _between_numbers(samples, numbers.leading)
    dialect = dialect_of(delimiter)
    rows = _sample_rows(file, dialect, start, 1000, strict=False)
    columns = list(range(numbers.leading)) or headers.numeric_columns(rows)
    if not rows or not columns:
        return Layout((), dialect, start, rows=rows)
    top = headers.first_data(rows, columns)
    later = None if numbers.leading else headers.last_heading(rows)
    if (
        later
        and later > top
        and headers.is_names(rows[later])
        and headers.starts_table(rows, later)
    ):
        top = later + 1  # the rows above it describe the table
    header = None if headed is False else headers.header_above(rows, top, columns, delimiter)
    if header is None and headed:
        header = rows[min(top, len(rows) - 1)]
    if header is None:
        names = _commented_names(file, start, dialect, rows[top:]) if headed is None else ()
        start = rows[top - 1].end if top else start
        return Layout(names, dialect, start, None, rows[:top], rows[top:])
    at = rows.index(header)
    first = top if headers.are_units(rows[at + 1 : top]) else at + 1
    titles = rows[:at] + rows[at + 1 : first]
    return Layout(tuple(header.cells), dialect, rows[first - 1].end, header, titles, rows[first:])


def _commented_names(
    file: TextFile, start: int, dialect: Dialect, rows: list[Row]
) -> tuple[str, ...]:
    """The names in a comment right above the data, where numpy and others put them."""
    above = rows[0].line - file.line_number(start) if rows else 0
    for line, _ in islice(_lines(file, start), max(above - 1, 0), above):
        cells = line.lstrip("#% ").split(dialect.delimiter.strip() or None)
        if line.startswith(("#", "%")) and len(cells) == rows[0].width and all(map(is_word, cells)):
            return tuple(cell.strip(' "') for cell in cells)
    return ()


def _lines(file: TextFile, start: int) -> Iterator[tuple[str, int]]:
    """Each line, and the place after it."""
    with closing(file.blocks(start)) as blocks:
        for block in blocks:
            for count, line in enumerate(block.lines(), 1):
                yield line, block.offset_after(count)


def _below_comments(file: TextFile, start: int, options: Options) -> int | None:
    """The place after the comments at the top, or None if a growing file does not yet show it.

    The last of them are no comments if they fit the table: a header may start with `#` too.
    """
    block: list[tuple[str, int]] = []  # each comment, and its place
    below = start
    for line, end in islice(_lines(file, start), MOST_COMMENTS):
        if _REMARK.match(line):
            block.append((line, below))
        elif line.strip(DELIMITERS + " ") or len(line) > SAMPLE_CHARACTERS:
            break
        below = end
    if not block:
        return start
    prose = block[-1][0].startswith(("# ", "##", "%", "//")) or block[-1][0] == "#"
    lines = _sample_lines(file, below, options)
    if len(lines) < 2 and file.growing and prose and not any(map(str.isdigit, "".join(lines))):
        return None
    if not lines or _REMARK.match(lines[0]):
        return start
    delimiter = options.delimiter or _delimiter(file, below, lines)
    dialect = Dialect(delimiter, _padded(lines, delimiter), quoting=options.quoting)
    if not (rows := _sample_rows(file, dialect, below, SAMPLE_ROWS)):
        return start
    if prose and rows[0].width == 1 and len(block) > 1:
        return below
    if prose and headers.is_names(rows[0]) and not rows[0].cells[0][:1].isdigit():
        spaced = delimiter + " " in block[-1][0] and not dialect.padded
        if spaced or rows[0].width == 1 or headers.heads_numbers(rows[0], rows[1:]):
            return below
    for _, place in reversed(block):
        found = _sample_rows(file, dialect, place, 1, strict=False)
        if not found or not len(rows[0].cells) <= len(found[0].cells) <= rows[0].width:
            break
        below = place
        if prose:
            break
    return below


def _check_lone_column(file: TextFile, start: int, lines: list[str]) -> None:
    """Raises if what has no delimiter in its first rows looks like a wider table all the same."""
    top, *rows = [line.split() for line in lines] or [[]]
    if len({len(cells) for cells in rows}) == 1 and len(rows[0]) > 1:
        numeric = sum(all(map(is_numeric, column)) for column in zip(*rows, strict=True))
        if numeric and (len(top) == len(rows[0]) or numeric > 2):
            raise file.error(
                file.line_number(start),
                "cells may be separated by spaces; pass delimiter=' ' if they are, "
                "or header=True if this is one column",
            )
    further = [line for line, _ in islice(_lines(file, start), 20 * SAMPLE_ROWS)]
    for delimiter in DELIMITERS:
        count = further[-1].count(delimiter)
        even = takewhile(lambda line: line.count(delimiter) == count, reversed(further))  # noqa: B023
        table = [line for line in even if '"' not in line]
        if count and len(table) > 2 and any(map(is_numeric, table[0].split(delimiter))):
            line = file.line_number(start) + len(further) - len(table)
            raise file.error(
                line,
                f"a table starts here, below lines of one cell; pass skip={line - 1} to read it, "
                "or header=True if this is one column",
            )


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


def _sample_lines(file: TextFile, start: int, options: Options) -> list[str]:
    """The first lines that are not blank, with each quoted cell reduced to one quote."""
    lines: list[str] = []
    size, whole = 0, True
    with closing(file.blocks(start)) as blocks:
        for block in blocks:
            lines += [line[: 1 << 20] for line in block.lines()]
            size, whole = size + len(block.text), block.last
            if size > SAMPLE_CHARACTERS:
                break
    if options.quoting is False:
        lines = [line.replace('"', "'") for line in lines]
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
        split = [[c.strip('"') for c in r.cells[: leading or None]] for r in rows if r.width > 1]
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
                rows.unparsed = 0
                if strict and rows.reader.line_num > lines + 1:
                    rows.check_joined(row, lines)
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
