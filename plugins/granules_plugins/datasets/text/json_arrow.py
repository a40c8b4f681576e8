"""Parses JSON Lines with pyarrow, wherever that is sure to give what `ValueReader` would."""

import re
from datetime import date, datetime
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import json

from granules_plugins.datasets.tables.arrow import reading
from granules_plugins.datasets.tables.lists import numbers_of
from granules_plugins.datasets.tables.reader import in_utf8, line_ends
from granules_plugins.datasets.tables.shape import Shape
from granules_plugins.datasets.tables.values import EXACT, Misfit

# Numbers that pyarrow reads and Python's json does not, each with a byte that is quick to look for.
_NOT_JSON = {b"I": re.compile(rb"Inf\s*[,}\]]"), b"N": re.compile(rb"-NaN")}


def parse_objects(shape: Shape, schema: Any, codec: str, data: bytes) -> tuple[Any, int] | None:
    """A `Parser`, once it has its first three arguments."""
    text = in_utf8(data, codec)
    if text is None or not len(schema) or not (count := _count_objects(text)):
        return None
    if any(byte in text and pattern.search(text) for byte, pattern in _NOT_JSON.items()):
        return None
    dated = [name for name, kind in shape.types.items() if kind in (date, datetime)]
    parsed = pa.schema([f.with_type(pa.string()) if f.name in dated else f for f in schema])
    try:
        table = json.read_json(
            reading(text),
            json.ReadOptions(use_threads=False, block_size=len(text) + 1),
            json.ParseOptions(
                explicit_schema=parsed,
                unexpected_field_behavior="ignore" if _may_ignore(shape, schema) else "error",
            ),
        )
        for name in dated:
            column = shape.parse_column(name, table[name], shape.spelling)
            table = table.set_column(schema.get_field_index(name), name, column)
    except (pa.ArrowInvalid, Misfit):
        return None
    judged = (table[name].chunks for name in table.column_names if name not in shape.types)
    if len(table) != count or any(_may_be_rounded(one) for chunks in judged for one in chunks):
        return None
    return table, len(data)


def _may_be_rounded(array: Any) -> bool:
    """pyarrow makes any integer among floats a float, even one that it has to round for that."""
    if pa.types.is_struct(array.type):
        return any(map(_may_be_rounded, array.flatten()))
    if pa.types.is_list(array.type):
        return _may_be_rounded(array.values)
    if not pa.types.is_floating(array.type) or not len(array):
        return False
    return bool((np.abs(numbers_of(array, np.float64)) >= EXACT).any())


def _may_ignore(shape: Shape, schema: Any) -> bool:
    """pyarrow ignores unknown keys at every depth or at none, and inner ones must not be lost."""
    return bool(shape.columns) and not any("struct" in str(field.type) for field in schema)


def _count_objects(text: bytes) -> int:
    """The number of lines, or 0 unless each starts with `{` and ends with `}`.

    Then no value goes on over two lines, which pyarrow would allow.
    """
    codes, ends = np.frombuffer(text, np.uint8), line_ends(text)
    if not len(ends) or codes[0] != ord("{") or (codes[ends[:-1]] != ord("{")).any():
        return 0
    last = ends - 1
    for line_end in b"\n\r":
        last -= codes[last] == line_end
    return len(ends) if (codes[last] == ord("}")).all() else 0
