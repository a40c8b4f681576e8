"""Reads a span of a text file as Arrow tables.

pyarrow parses large blocks, where it is sure to agree with the format's reader of dicts. Any other
block goes to that reader, so both forms of batch give the same values and name the same bad line.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from granules_plugins.datasets.lines.blocks import LINE_END, Excerpt
from granules_plugins.datasets.lines.partitions import Span, SpanReader
from granules_plugins.datasets.tables.arrow import table_of
from granules_plugins.datasets.tables.shape import Shape

LARGE = 2 << 20  # bytes that pyarrow parses at once
SMALL = 64 << 10  # the same, within a large block that it could not take whole

Parser: TypeAlias = Callable[[bytes], tuple[Any, int] | None]
"""Of whole lines, a table of the first records and the bytes that they take. None if in doubt."""


class TableReader(SpanReader):
    def __init__(
        self,
        span: Span,
        cursor: int | None,
        shape: Shape,
        schema: Any,
        parser: Parser,
        dicts: Callable[[Span], SpanReader],
    ) -> None:
        super().__init__(span, cursor)
        self._file, self._layout, self._shape, self._schema = span.file, span.layout, shape, schema
        self._parser, self._open_dicts = parser, dicts
        self._blocks = span.file.raw_blocks(self.cursor, span.end, LARGE)
        self._start, self._data, self._last = self.cursor, b"", False
        self._need = 1  # bytes: more after a try that found no whole record
        self._wary_until = 0
        self._dicts: SpanReader | None = None
        self._excerpt = 0, 0  # the places between which `_dicts` reads
        self._table: Any = None  # rows that a limit left over
        self._ends: Any = None  # the place after each of those

    def step(self, limit: int) -> Any:
        if self._table is None and self._dicts is None and (table := self._parse(limit)):
            return table
        if self._table is not None:
            table, self._table = self._table[:limit], self._table[limit:] or None
            self._move(int(self._ends[len(table) - 1]))
            self._ends = self._ends[len(table) :]
            return table
        return self._convert(self._dicts, limit) if self._dicts else []

    def join(self, steps: list[Any]) -> Any:
        labelled = [self._shape.label(table, self._file.path) for table in steps]
        return self._shape.join(labelled, self._schema)

    def _parse(self, limit: int) -> Any:
        """The next lines as a table, unless they are left in `_table` or to `_dicts`."""
        start, data = self.cursor, self._next_lines()
        if not data:
            self.more = False
            return None
        if found := self._parser(data):
            table, size = found
            if len(table) <= limit:
                self._move(start + size)
                return table
            if len(ends := line_ends(data[:size])) == len(table):
                self._table, self._ends = table, ends + start
                return None
        if len(data) > 2 * max(SMALL, self._need) and start >= self._wary_until:
            self._wary_until = start + len(data)
            return None
        lines = Excerpt(self._file, start, data)
        lines.growing = self._file.growing or not self._is_end(lines.end)
        self._excerpt = start, lines.end
        self._dicts = self._open_dicts(Span(lines, start, None, self._layout))
        return None

    def _next_lines(self) -> bytes:
        while not self._last and self._start + len(self._data) < self.cursor + self._need:
            _, data, self._last = next(self._blocks, (0, b"", True))
            self._start, self._data = self.cursor, self._data[self.cursor - self._start :] + data
        at, end = self.cursor - self._start, None
        if self.cursor < self._wary_until:
            end = LINE_END.search(self._data, at + max(SMALL, self._need))
        return self._data[at : end.end() if end else None]

    def _convert(self, dicts: SpanReader, limit: int) -> Any:
        dicts.first_skipped, dicts.dead_letters = self.first_skipped, self.dead_letters
        dicts.counter = self.counter
        records, cursor, more = dicts.read(limit)
        self.first_skipped, self.skipped = dicts.first_skipped, self.skipped + dicts.skipped
        dicts.skipped = 0
        self._move(cursor)
        if not more:
            dicts.close()
            self._dicts, (start, end) = None, self._excerpt
            self.more = not self._is_end(end)
            self._need = 2 * (end - start) if cursor == start else 1
        return table_of(records, self._schema)

    def _move(self, place: int) -> None:
        self.cursor, self.more, self._need = place, not self._is_end(place), 1

    def _is_end(self, place: int) -> bool:
        return self._last and place == self._start + len(self._data)

    def close(self) -> None:
        self._blocks.close()
        super().close()


def line_ends(data: bytes) -> Any:
    """The offset after each line. There are none if a line ends in a lone CR."""
    codes = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(codes == 10) + 1
    if b"\r" in data and np.count_nonzero(codes == 13) != (codes[ends[ends > 1] - 2] == 13).sum():
        return ends[:0]
    return ends if data.endswith(b"\n") else np.append(ends, len(data))


def in_utf8(data: bytes, codec: str) -> bytes | None:
    """None if it does not decode, or starts with a byte-order mark, which pyarrow would drop."""
    if data.isascii():
        return data
    try:
        text = data.decode(codec)
    except UnicodeDecodeError:
        return None
    return None if text.startswith("\ufeff") else data if codec == "utf-8" else text.encode()
