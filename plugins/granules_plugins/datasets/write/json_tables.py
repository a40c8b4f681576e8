"""The JSON Lines of an Arrow record batch, made a column at a time."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from granules_plugins.datasets.tables.lists import bytes_of
from granules_plugins.datasets.write import columns
from granules_plugins.datasets.write.json_text import json_line, json_lines

_ESCAPES = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"}  # the backslash first


def table_lines(batch: Any) -> bytes:
    parts: list[Any] = []
    before = "{"
    for name, array in zip(batch.schema.names, batch.columns, strict=True):
        texts, quote = _column(array)
        if quote and texts.null_count:
            texts, quote = columns.wrapped(quote, texts, quote), ""
        parts += [f"{before}{json_line(name)}:{quote}", columns.filled(texts, "null")]
        before = f"{quote},"
    return columns.lines([*parts, before[:-1] + "}\n"])


def _column(array: Any) -> tuple[Any, str]:
    """The text of each value, and the quote that goes round it."""
    if pa.types.is_floating(array.type):
        array = array.cast(pa.float64())
        if pc.all(pc.is_finite(array)).as_py() is False:
            raise ValueError("a number is not finite")
    if (texts := columns.spelled(array, ("true", "false"))) is not None:
        return texts, ""
    texts = _escaped(array) if columns.is_text(array) else columns.dated(array, "T")
    if texts is not None:
        return texts, '"'
    return columns.through_python(array, lambda v: json_lines(v).decode().split("\n")[:-1]), ""


def _escaped(array: Any) -> Any:
    """None if a cell has one of the rarer control characters."""
    texts = array.cast(columns.TEXT)
    data = bytes_of(texts)[0]
    codes = np.frombuffer(data, np.uint8)
    if codes[codes < ord(" ")].tobytes().translate(None, b"\n\r\t"):
        return None
    for mark, escape in _ESCAPES.items():
        if mark.encode() in data:
            texts = pc.replace_substring(texts, mark, escape)
    return texts
