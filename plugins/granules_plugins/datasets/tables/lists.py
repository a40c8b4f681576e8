"""Arrow columns as numpy arrays, as bytes and as Python values.

pyarrow's own `to_pylist` makes an object of its own for each cell first, and its `to_numpy`,
`array` and `scalar` import pandas wherever that is installed. These work on the buffers instead.
"""

from contextlib import suppress
from typing import Any

import numpy as np

from granules_plugins.datasets.tables.arrow import pyarrow


def numbers_of(array: Any, dtype: Any) -> Any:
    """A view of an array of fixed width. In the place of a null is any value."""
    size = np.dtype(dtype).itemsize
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * size)


def nulls_of(array: Any) -> Any:
    """A numpy mask of the nulls."""
    return numbers_of(array.is_null().cast(pyarrow().uint8()), np.bool_)


def bounds_of(texts: Any) -> Any:
    """Where in its buffer each cell of a `large_string` array starts, and the last one ends."""
    return np.frombuffer(texts.buffers()[1], np.int64, len(texts) + 1, texts.offset * 8)


def bytes_of(texts: Any) -> tuple[bytes, Any]:
    """The UTF-8 of a `large_string` array, and the bounds of the cells in it."""
    bounds = bounds_of(texts)
    start, end = int(bounds[0]), int(bounds[-1])
    return texts.buffers()[2][start:end].to_pybytes() if end > start else b"", bounds - start


def texts_of(data: bytes, ends: Any) -> Any:
    """The `large_string` array whose cells end at these places in the data."""
    arrow, bounds = pyarrow(), np.zeros(len(ends) + 1, np.int64)
    bounds[1:] = ends
    buffers = [None, arrow.py_buffer(bounds), arrow.py_buffer(data)]
    return arrow.Array.from_buffers(arrow.large_string(), len(ends), buffers)


def literal(text: str) -> Any:
    """A `large_string` scalar."""
    return texts_of(data := text.encode(), [len(data)])[0]


def in_microseconds(array: Any) -> Any:
    """Timestamps in the unit of Python's, unless that would drop nanoseconds."""
    with suppress(ValueError):
        return array.cast(pyarrow().timestamp("us", array.type.tz))
    return array


def values_of(array: Any) -> list[Any]:
    """As `array.to_pylist()`."""
    arrow, kind = pyarrow(), array.type
    if arrow.types.is_dictionary(kind):
        return values_of(array.dictionary_decode())
    if arrow.types.is_timestamp(kind):
        array = in_microseconds(array)
    values = _flat_values(array) if array.null_count < len(array) else None
    if values is None:
        return list(array.to_pylist())
    for place in np.flatnonzero(nulls_of(array)).tolist() if array.null_count else ():
        values[place] = None
    return values


def dicts_of(batch: Any) -> list[dict[str, Any]]:
    """As `to_pylist()` of a record batch."""
    records: list[dict[str, Any]] = [{} for _ in range(len(batch))]
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        for record, value in zip(records, values_of(column), strict=True):
            record[name] = value
    return records


def _flat_values(array: Any) -> list[Any] | None:
    """With any value in the place of a null. None if the type has no quick way."""
    arrow, kind = pyarrow(), array.type
    if arrow.types.is_integer(kind) or arrow.types.is_floating(kind):
        letter = {"u": "u", "i": "i"}.get(str(kind)[0], "f")
        values: list[Any] = numbers_of(array, f"{letter}{kind.bit_width // 8}").tolist()
    elif arrow.types.is_boolean(kind):
        values = numbers_of(array.cast(arrow.uint8()), np.bool_).tolist()
    elif kind in (arrow.date32(), arrow.timestamp("us")):
        raw = numbers_of(array, f"i{kind.bit_width // 8}")
        values = raw.astype("M8[D]" if kind == arrow.date32() else "M8[us]").tolist()
        if not {int, type(None)}.isdisjoint(map(type, values)):  # past the years that Python has
            return None
    elif kind in (arrow.string(), arrow.large_string()):
        data, bounds = bytes_of(array.cast(arrow.large_string()))
        if b"\0" in data:
            return None
        parted = np.insert(np.frombuffer(data, np.uint8), bounds[1:-1], 0)
        values = parted.tobytes().decode().split("\0")
    else:
        return None
    return values
