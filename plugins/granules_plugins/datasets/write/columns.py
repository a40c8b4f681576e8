"""Spelling whole Arrow columns as text, just as Python spells each of their values.

Text is a `large_string` array, and a null stays a null.
"""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from granules_plugins.datasets.tables.lists import (
    bounds_of,
    bytes_of,
    in_microseconds,
    literal,
    nulls_of,
    numbers_of,
    texts_of,
    values_of,
)

TEXT = pa.large_string()


def is_text(array: Any) -> bool:
    return array.type in (pa.string(), TEXT)


def spelled(array: Any, truths: tuple[str, str]) -> Any:
    """Numbers and truth values as text. None for a column of another type."""
    if pa.types.is_integer(array.type) or pa.types.is_null(array.type):
        return array.cast(TEXT)
    if pa.types.is_boolean(array.type):
        return pc.if_else(array, *map(literal, truths))
    return _floats(array.cast(pa.float64())) if pa.types.is_floating(array.type) else None


def dated(array: Any, before_time: str) -> Any:
    """Dates, and times in UTC or in no zone, as ISO 8601. None for a column of another type."""
    if pa.types.is_date(array.type):
        return array.cast(TEXT)
    if not pa.types.is_timestamp(array.type) or array.type.tz not in (None, "UTC"):
        return None
    if (array := in_microseconds(array)).type.unit != "us":
        return None
    texts = pc.replace_substring(array.cast(pa.timestamp("us")).cast(TEXT), ".000000", "")
    if before_time != " ":
        texts = pc.replace_substring(texts, " ", before_time)
    return wrapped("", texts, "+00:00") if array.type.tz else texts


def from_strings(cells: Sequence[str]) -> Any:
    data = list(map(str.encode, cells))
    return texts_of(b"".join(data), np.cumsum(list(map(len, data))))


def wrapped(before: str, texts: Any, after: str) -> Any:
    return pc.binary_join_element_wise(literal(before), literal(after), texts)


def mended(texts: Any, mask: Any, mend: Callable[[Any], Any]) -> Any:
    """Passes the cells of a numpy mask through a function from text to text."""
    if not mask.any():
        return texts
    chosen = _arrow_mask(mask)
    return pc.replace_with_mask(texts, chosen, mend(texts.filter(chosen)))


def matching(texts: Any, pattern: str) -> Any:
    """A numpy mask of the cells in which an RE2 pattern is found. They have no nulls."""
    return numbers_of(pc.match_substring_regex(texts, pattern).cast(pa.uint8()), np.bool_)


def lines(parts: Sequence[Any]) -> bytes:
    """The bytes of all rows. A part is a column of text without nulls, or a string for each row."""
    return bytes_of(_joined(parts, ""))[0]


def rows(cells: Sequence[Any], delimiter: str) -> bytes:
    """As `lines`, with a delimiter of one byte between the columns, and a line end after them."""
    joined = _joined([*cells, ""], delimiter)
    np.frombuffer(joined.buffers()[2], np.uint8)[bounds_of(joined)[1:] - 1] = ord("\n")
    return bytes_of(joined)[0]


def _joined(parts: Sequence[Any], between: str) -> Any:
    columns = [literal(part) if isinstance(part, str) else part for part in parts]
    return pc.binary_join_element_wise(*columns, literal(between))


def filled(texts: Any, null: str) -> Any:
    return pc.coalesce(texts, literal(null)) if texts.null_count else texts


def _floats(array: Any) -> Any:
    """Arrow would spell 1.0 as 1. msgspec spells as `repr` does, but for the tiny or huge."""
    numbers = numbers_of(array, np.float64)
    data = msgspec.json.encode(numbers.tolist())[1:-1] + b","
    commas = np.flatnonzero(np.frombuffer(data, np.uint8) == ord(","))
    texts = texts_of(data.translate(None, b","), commas - np.arange(len(commas)))
    size = np.abs(numbers)
    odd = ~((size >= 1e-4) & (size < 1e16)) & (size != 0)
    texts = mended(texts, odd, lambda _: from_strings(list(map(repr, numbers[odd].tolist()))))
    if not array.null_count:
        return texts
    buffers = [_arrow_mask(~nulls_of(array)).buffers()[1], *texts.buffers()[1:]]
    return pa.Array.from_buffers(TEXT, len(texts), buffers)


def _arrow_mask(mask: Any) -> Any:
    bits = pa.py_buffer(np.packbits(mask, bitorder="little"))
    return pa.Array.from_buffers(pa.bool_(), len(mask), [None, bits])


def through_python(array: Any, spell: Callable[[list[Any]], Sequence[str]]) -> Any:
    """The text of a column that has no quicker way."""
    return from_strings(spell(values_of(array)))
