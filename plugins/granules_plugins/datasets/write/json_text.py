"""Records as JSON text, with each value kept or refused.

orjson encodes a whole batch. The standard library takes over where orjson has no answer, as for a
huge integer, and finds the NaN that orjson would write as null.
"""

import json
from collections.abc import Sequence
from datetime import date, time
from enum import Enum
from itertools import chain, repeat
from operator import is_
from typing import Any
from uuid import UUID

import orjson

_BREAK = orjson.Fragment(b"\n")  # which is found nowhere else in orjson's output
_EXACT = (
    orjson.OPT_PASSTHROUGH_DATACLASS
    | orjson.OPT_PASSTHROUGH_DATETIME
    | orjson.OPT_PASSTHROUGH_SUBCLASS
)


def json_line(value: object) -> str:
    """One value. Unlike `json_lines`, it refuses what would come back as a string."""
    line = _encode(value, _STRICT)
    _check_keys(value)
    return line


def json_lines(records: Sequence[Any]) -> bytes:
    spaced = [_BREAK] * (2 * len(records) + 1)
    spaced[1::2] = records
    try:
        data = orjson.dumps(spaced, _plain, _EXACT)
    except orjson.JSONEncodeError:
        text = "".join([f"{_encode(record)}\n" for record in records])
        _check_keys(records)
        return text.encode()
    if b"null" in data and data.count(b"null") != _nones(records):
        _encode(records)
    return (data[3:-1] + b",").replace(b",\n,", b"\n")


def _nones(records: Sequence[Any]) -> int:
    """How many of the records, or of their values if all are dicts, are None."""
    flat = set(map(type, records)) == {dict}
    values = chain.from_iterable(map(dict.values, records)) if flat else records
    return sum(map(is_, values, repeat(None)))


def _from_numpy(value: Any) -> Any:
    if type(value).__module__ == "numpy" and value.dtype.kind in "biufU":
        plain = value.tolist()
        if type(plain) is not type(value):  # a long double stays one
            return plain
    raise ValueError(f"JSON has no {type(value).__name__}; convert it first")


def _plain(value: Any) -> Any:
    if isinstance(value, date | time) and value == value:  # pandas' NaT is a datetime too
        return value.isoformat()
    if isinstance(value, dict):
        return dict(value.items())
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, UUID | Enum):
        return value.value if isinstance(value, Enum) else str(value)
    return _from_numpy(value)


_STRICT = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_from_numpy)
_COMPACT = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_plain
)


def _encode(value: object, encoder: json.JSONEncoder = _COMPACT) -> str:
    try:
        return encoder.encode(value)
    except (ValueError, TypeError, RecursionError) as error:
        if "Out of range" in str(error):
            raise ValueError("JSON has no NaN or infinity; write None instead") from None
        raise ValueError(str(error)) from None


def _check_keys(value: object) -> None:
    """Refuses keys that are not strings, which would read back as something else."""
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise ValueError(f"JSON's keys are strings, and {key!r} is not")
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            if isinstance(item, dict | list | tuple):
                _check_keys(item)
