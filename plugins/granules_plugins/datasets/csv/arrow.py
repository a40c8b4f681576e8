"""Parses CSV with pyarrow, wherever that is sure to give what `RowReader` would."""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv

from granules_plugins.datasets.csv.cells import unguard
from granules_plugins.datasets.csv.quotes import whole_rows
from granules_plugins.datasets.csv.reader import dialect_of, has_line, spelling_of
from granules_plugins.datasets.csv.rows import within_limits
from granules_plugins.datasets.lines.blocks import LINE_END
from granules_plugins.datasets.lines.partitions import Span
from granules_plugins.datasets.tables.arrow import arrow_type, pyarrow, reading
from granules_plugins.datasets.tables.reader import in_utf8
from granules_plugins.datasets.tables.shape import Shape
from granules_plugins.datasets.tables.values import Misfit, points_are_decimal

_NULLS = ["", "NA", "N/A", "null", "NULL", "None"]  # the commonest of those in `MISSING`
_SPACE_STARTS = bytes([*range(33), 0xC2, 0xE1, 0xE2, 0xE3])  # in UTF-8
_SPACE_ENDS = bytes([*range(33), *range(0x80, 0xB0)])
_TWO_BYTES = ("cp932", "cp949", "cp950")  # a character's second byte may look like "@" or above


class CsvParser:
    """A `Parser` for the rows of one file."""

    def __init__(self, span: Span, quoting: bool | None, shape: Shape, schema: Any) -> None:
        self._shape, self._schema, self._codec = shape, schema, span.file.codec
        self._names: tuple[str, ...] = span.layout["names"]
        self._header: bytes = span.layout.get("header", "").encode(errors="replace")
        self._dialect = dialect_of(span.layout, quoting)
        self._spelling = spelling = spelling_of(span.layout, shape)
        plain = [int, float] if spelling.decimal or points_are_decimal(spelling) else [int]
        self._numbers = {name: kind for name, kind in shape.types.items() if kind in plain}
        delimiter = self._dialect.delimiter
        self._able = bool(self._names) and delimiter.isascii() and delimiter not in " \0"
        self._able &= delimiter < "@" or self._codec not in _TWO_BYTES

    def __call__(self, data: bytes) -> tuple[Any, int] | None:
        dialect, size = self._dialect, len(data)
        if not self._able or not within_limits(size) or b"\0" in data:
            return None
        multiline = False
        if dialect.quoting is not False and b'"' in data:
            size, multiline = whole_rows(data, ord(dialect.delimiter))
            if not size or dialect.padded or (multiline and dialect.may_join_rows):
                return None
        if (text := in_utf8(data[:size], self._codec)) is None or has_line(text, self._header):
            return None
        for numbers in [self._numbers, {}] if self._has_plain_numbers(text) else [{}]:
            with suppress(pa.ArrowInvalid, Misfit):
                table = self._parse(text, numbers, multiline)
                full = any(all(map(_is_filled, column.chunks)) for column in table.columns)
                if not full and _has_empty_row(text, dialect.delimiter):
                    return None
                return table, size
        return None

    def _has_plain_numbers(self, text: bytes) -> bool:
        """pyarrow would also take `0x1F` for an int, and `nan(1)` for a float."""
        codes, kinds = np.frombuffer(text, np.uint8), self._numbers.values()
        pairs = [b"0x", b"0X"] * (int in kinds) + [b"n(", b"N("] * (float in kinds)
        return bool(kinds) and not any(
            second in text and ((codes[:-1] == first) & (codes[1:] == second)).any()
            for first, second in map(tuple, pairs)
        )

    def _parse(self, text: bytes, numbers: dict[str, type], multiline: bool) -> Any:
        """pyarrow converts the `numbers` itself. Columns go by their places."""
        dialect, width = self._dialect, len(self._names)
        places = {name: str(at) for at, name in enumerate(self._names)}
        kinds = {places[name]: numbers.get(name, str) for name in self._schema.names}
        spare = [str(width + at) for at in range(self._spare_cells(text))]
        kinds |= dict.fromkeys(spare, str)
        table = csv.read_csv(
            reading(text),
            csv.ReadOptions(
                use_threads=False,  # the other instances have the other cores
                block_size=len(text) + 1,
                column_names=[*places.values(), *spare],
            ),
            csv.ParseOptions(
                delimiter=dialect.delimiter,
                quote_char=dialect.quoting is not False and '"',
                newlines_in_values=multiline,
            ),
            csv.ConvertOptions(
                check_utf8=False,
                column_types={place: arrow_type(kind) for place, kind in kinds.items()},
                include_columns=list(kinds),
                null_values=_NULLS,
                decimal_point=self._spelling.decimal or ".",
            ),
        )
        if any(table[place].unique().to_pylist() != [""] for place in spare):
            raise Misfit("a row has too many cells")
        guarded = b"'" in text
        columns = [
            column if name in numbers else self._finish(name, column, guarded)
            for name, column in zip(self._schema.names, table.columns, strict=False)
        ]
        return pa.Table.from_arrays(columns, schema=self._schema)

    def _spare_cells(self, text: bytes) -> int:
        """The empty cells past the last column, going by the first line."""
        delimiter, end = self._dialect.delimiter.encode(), LINE_END.search(text)
        line = text[: end.start()] if end else text
        trailing = len(line) - len(line.rstrip(delimiter))
        return min(trailing, line.count(delimiter) + 1 - len(self._names))

    def _finish(self, name: str, texts: Any, guarded: bool) -> Any:
        if self._dialect.padded:
            texts = pyarrow("compute").utf8_ltrim(texts, " ")
        if guarded:
            compute, texts = pyarrow("compute"), texts.combine_chunks()
            marked = compute.starts_with(texts, "'")
            if cells := texts.filter(marked).to_pylist():
                texts = compute.replace_with_mask(texts, marked, pa.array(map(unguard, cells)))
        if self._shape.types.get(name, str) is str:
            return texts
        return self._shape.parse_column(name, texts, self._spelling)


def _is_filled(cells: Any) -> bool:
    """Whether surely no cell is blank. It is the cheap way to see that no row is empty."""
    if cells.type != pa.string() or not len(cells):
        return not cells.null_count
    _, offsets, data = cells.buffers()
    starts = np.frombuffer(offsets, np.int32, len(cells) + 1, 4 * cells.offset)
    if (starts[1:] == starts[:-1]).any():
        return False
    return (
        not _among(_SPACE_STARTS, " ").take(np.frombuffer(data, np.uint8).take(starts[:-1])).any()
    )


def _has_empty_row(text: bytes, delimiter: str) -> bool:
    """Whether a line has only delimiters and spaces, which pyarrow would take for a record."""
    codes = np.frombuffer(text, np.uint8)
    breaks = np.flatnonzero((codes == 10) | (codes == 13) if b"\r" in text else codes == 10)
    starts, ends = np.append(0, breaks + 1), np.append(breaks, len(codes))
    lines = np.flatnonzero(_among(_SPACE_STARTS, delimiter).take(codes.take(starts, mode="clip")))
    lines = lines[starts[lines] < ends[lines]]
    lines = lines[_among(_SPACE_ENDS, delimiter)[codes[ends[lines] - 1]]]
    return any(
        not text[start:end].decode().replace(delimiter, "").strip()
        for start, end in zip(starts[lines].tolist(), ends[lines].tolist(), strict=True)
    )


def _among(codes: bytes, delimiter: str) -> Any:
    table = np.zeros(256, bool)
    table[[*codes, ord(delimiter)]] = True
    return table
