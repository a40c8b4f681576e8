"""Finds where a CSV file's rows start, without parsing it from the top.

A line starts a row unless it lies inside quotes. Counting quotes does not tell, as one may be plain
text, as in `5" disk`. But runs of quotes do. A run of even length changes nothing. An odd one where
a cell could start opens or closes quotes. After any other odd run the parser is outside quotes,
whether the run closed a cell or was plain text. So it is enough to look back to the last of those.

In a file with few quotes that may be far. Then the cut is made at the line, and the readers on both
sides settle it, each for itself and at the speed of a search for one byte.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress

from granules_plugins.datasets.csv.rows import LONGEST_CELL, Dialect, ParseError, Rows
from granules_plugins.datasets.lines.blocks import LINE_END, TextFile
from granules_plugins.datasets.paths import opened

NEAR = 8 << 10  # bytes that are looked at before each cut, when a job is submitted
WINDOW = 256 << 10  # the most bytes that are read at once
_LONGEST_QUOTED = 4 * LONGEST_CELL  # bytes


def likely_row_starts(
    file: TextFile, dialect: Dialect, top: int, offsets: Sequence[int]
) -> Iterator[int]:
    """A `Cutter` for the rows from `top` on. Pass each of its places through `row_start`."""
    place = top
    for offset in offsets:
        if offset > place:
            if (line := file.next_line(offset)) is None:
                return
            yield (place := row_start(file, dialect, top, line, NEAR))


def row_start(file: TextFile, dialect: Dialect, known: int, line: int, reach: int = 0) -> int:
    """The start of the first row at or after a line's start, given a row that starts at `known`.

    With a `reach`, it gives up and returns `line` after looking back that many bytes.
    """
    if dialect.quoting is False or not _is_quoted(file, dialect, known, line, reach):
        return max(line, known)
    inside = True
    with closing(file.raw_blocks(line, None)) as blocks:
        for start, data, _ in blocks:
            for each in data.splitlines(True) if b'"' in data else [data]:
                reset, flipped = _effect(each.decode(file.codec, "replace"), dialect)
                inside, line = flipped ^ (inside and not reset), (start := start + len(each))
                if not inside:
                    return line
    return line  # the quote is never closed, and its row's reader will say so


def last_row_end(file: TextFile, dialect: Dialect, known: int, line: int) -> int:
    """The end of the last whole row before a line's start, given a row that starts at `known`."""
    if dialect.quoting is False or not _is_quoted(file, dialect, known, line, 0):
        return line
    with closing(Rows(file, dialect, known, line)) as rows, suppress(ParseError):
        for _ in rows.reader:  # a row is half written, which is rare enough for a parse
            known, rows.unparsed = rows.place, 0
    return known


def _is_quoted(file: TextFile, dialect: Dialect, known: int, line: int, reach: int) -> bool:
    inside, end, quote, size = False, line, line, NEAR
    with opened(file.path) as stream:
        while end > known and quote - end < _LONGEST_QUOTED:
            if reach and line - end >= reach:
                return False
            start = stream.seek(max(end - size, known))
            if b'"' in (data := stream.read(end - start)):
                if start > known:  # whole lines only, so that what precedes each quote is seen
                    found = LINE_END.search(data)
                    if not found or found.end() == len(data):
                        size *= 2
                        continue
                    start, data = start + found.end(), data[found.end() :]
                text = data.decode(file.codec, "replace")
                reset, flipped = _effect(text if start else text.removeprefix("\ufeff"), dialect)
                inside, quote = inside ^ flipped, start
                if reset:
                    break
            end, size = start, min(2 * size, WINDOW)
    return inside


def _effect(lines: str, dialect: Dialect) -> tuple[bool, bool]:
    """Whether a place in the lines is surely outside quotes, and whether the rest flips that."""
    text, flipped = lines.replace('""', ""), False
    at = len(text)
    while (at := text.rfind('"', 0, at)) >= 0:
        while dialect.padded and dialect.delimiter != " " and at and text[at - 1] == " ":
            at -= 1
        if at and text[at - 1] not in dialect.delimiter + "\r\n":
            return True, flipped
        flipped = not flipped
    return False, flipped
