"""Reads the rows of a CSV file as dicts. What this accepts and refuses defines the format."""

import io
from collections.abc import Callable, Iterator
from functools import cache
from itertools import chain
from operator import itemgetter
from typing import Any, AnyStr, NoReturn

from granules_plugins.datasets.csv.cells import MAYBE_GUARDED, unguard
from granules_plugins.datasets.csv.rows import Dialect, ParseError, Rows, parse, within_limits
from granules_plugins.datasets.lines.blocks import UNDECODED, Block
from granules_plugins.datasets.lines.partitions import Span, SpanReader
from granules_plugins.datasets.tables.shape import Shape
from granules_plugins.datasets.tables.values import Misfit, Spelling, convert_texts

WIDEST_QUICK = 2000  # columns, past which compiling a maker of dicts costs more than it saves
_BEFORE_A_LINE = {*"\r\n\ufeff", *b"\r\n\xbf"}  # in text, and in UTF-8


def dialect_of(layout: dict[str, Any], quoting: bool | None) -> Dialect:
    return Dialect(layout["delimiter"], layout["padded"], quoting=quoting)


def spelling_of(layout: dict[str, Any], shape: Shape) -> Spelling:
    """Files with semicolons mostly come from where the comma is the decimal mark."""
    return shape.spelling._replace(
        decimal=shape.spelling.decimal or layout.get("decimal"),
        day_first=layout.get("day_first"),
        grouping_points=layout["delimiter"] == ";",
    )


def has_line(text: AnyStr, line: AnyStr) -> bool:
    """Whether a line of the text may be that one, perhaps behind a byte-order mark."""
    at = text.find(line) if line else -1
    while at > 0 and text[at - 1] not in _BEFORE_A_LINE:
        at = text.find(line, at + 1)
    return at >= 0


class RowReader(SpanReader):
    """A block of plain rows is taken at once. From any other block on, it judges row by row."""

    def __init__(self, span: Span, cursor: int | None, quoting: bool | None, shape: Shape) -> None:
        super().__init__(span, cursor)
        self._file, self._shape = span.file, shape
        self._names: tuple[str, ...] = span.layout["names"]
        self._picked = shape.columns or self._names
        self._dialect = dialect_of(span.layout, quoting)
        self._spelling = spelling_of(span.layout, shape)
        self._file.delimiters = self._dialect.delimiter
        self._blocks = self._file.blocks(self.cursor, span.end)
        self._rows: Rows | None = None
        self._header: str = span.layout.get("header", "")

    def step(self, limit: int) -> Any:
        records: list[dict[str, Any]] | None = None
        if self._rows is None:
            if (block := next(self._blocks, None)) is None:
                self.more = False
                return []
            if (records := self._at_once(block, limit)) is None:
                blocks = chain([block], self._blocks)
                self._rows = Rows(self._file, self._dialect, block.start, None, blocks)
            else:
                self.cursor, self.more = block.end, not block.last
        if self._rows is not None:
            records = self._one_by_one(self._rows, limit)
        return self._shape.label(records, self._file.path)

    def _at_once(self, block: Block, limit: int) -> list[dict[str, Any]] | None:
        text, dialect, names = block.text, self._dialect, self._names
        if (
            not (0 < len(names) <= WIDEST_QUICK and within_limits(len(text)))
            or (self._file.damaged and UNDECODED.search(text))
            or ("'" in text and MAYBE_GUARDED.search(text))
            or has_line(text, self._header)
        ):
            return None
        quoted = dialect.quoting is not False and '"' in text
        rows: Iterator[Any]
        if parsed := quoted or dialect.padded:
            lines = io.StringIO(text, newline="").readlines()
            rows = filter(None, parse(lines, dialect))
        else:
            rows = filter(None, lines := block.lines())
        if len(lines) > limit:
            return None
        make = _dict_maker(len(names), tuple(map(names.index, self._picked)), parsed)
        try:
            records = make(rows, dialect.delimiter, _doubt, *self._picked)
            if quoted and len(records) < len(lines) and dialect.may_join_rows:
                return None
            for name, kind in self._shape.types.items():
                cells = list(map(itemgetter(name), records))
                values = convert_texts(name, kind, cells, self._spelling)
                for record, value in zip(records, values, strict=True):
                    record[name] = value
        except (ValueError, ParseError):
            return None
        return records

    def _one_by_one(self, rows: Rows, limit: int) -> list[dict[str, Any]]:
        names, width, file = self._names, len(self._names), self._file
        reader, plain = rows.reader, not self._shape.types and self._picked == names
        records: list[dict[str, Any]] = []
        lines = reader.line_num
        stop = rows.unparsed = 0
        last_name = next(parse([self._header], self._dialect))[-1] if self._header else None
        try:
            for row in reader:
                if reader.line_num > lines + 1:
                    rows.check_joined(row, lines)
                if file.damaged and UNDECODED.search("".join(row)):
                    self._refuse(rows, lines, f"not {file.encoding} text")
                elif last_name in row and rows.text(lines).lstrip("\ufeff") == self._header:
                    pass  # files were joined end to end
                elif (len(row) == width > 0 and row[0].strip()) or self._fits(rows, row, lines):
                    if rows.guarded:
                        row = list(map(unguard, row))
                    record = dict(zip(names, row))  # noqa: B905 (a keyword slows the call)
                    records += [record] if plain else self._shaped(rows, record, lines)
                lines = reader.line_num
                stop = stop or rows.fed
                if lines >= stop or len(records) == limit:
                    self.more = not rows.ended
                    break
            else:
                self.more = False
        except ParseError as error:
            if not rows.unfinished(error):
                raise rows.explain(error, lines) from None
            self.cursor, self.more = rows.place_after(lines), False
            return records
        self.cursor = rows.place
        if lines == rows.fed:
            self._rows = None
        return records

    def _shaped(self, rows: Rows, record: dict[str, Any], lines: int) -> list[dict[str, Any]]:
        try:
            return [self._shape.convert({n: record[n] for n in self._picked}, self._spelling)]
        except Misfit as misfit:
            if not misfit.malformed:
                raise self._file.error(rows.line_number(lines), str(misfit)) from None
            self._refuse(rows, lines, str(misfit))
            return []

    def _fits(self, rows: Rows, row: list[str], lines: int) -> bool:
        """Judges a row of the wrong width, or whose first cell is blank."""
        width = len(self._names)
        if not width or rows.is_empty(row):
            return False
        if len(row) >= width and not "".join(row[width:]).strip():
            return True
        cause = f"the row has {len(row)} cell{'s' * (len(row) != 1)} instead of {width}"
        self._refuse(rows, lines, cause)
        return False

    def _refuse(self, rows: Rows, lines: int, cause: str) -> None:
        self.malformed(rows.start, lines, rows.text(lines), cause)

    def close(self) -> None:
        self._blocks.close()
        super().close()


@cache
def _dict_maker(
    width: int, picked: tuple[int, ...], parsed: bool
) -> Callable[..., list[dict[str, Any]]]:
    """Makes dicts of rows, or of lines unless they are `parsed`, twice as fast as `dict(zip(...))`.

    A row of another width raises `ValueError`, and a blank one calls `doubt`. Only numbers go into
    the source.
    """
    cells = [f"c{n}" for n in range(width)]
    names = ", ".join(f"name{n}" for n in picked)
    items = ", ".join(f"name{n}: c{n}" for n in picked)
    filled = " or ".join(f"{cell}.strip()" for cell in cells)
    row = f"[{', '.join(cells)}]"
    loop = f"for {row} in rows" if parsed else f"for line in rows for {row} in [line.split(mark)]"
    loop += f" if {filled} or doubt()"
    maker: Callable[..., Any] = eval(f"lambda rows, mark, doubt, {names}: [{{{items}}} {loop}]", {})
    return maker


def _doubt() -> NoReturn:
    raise ValueError
