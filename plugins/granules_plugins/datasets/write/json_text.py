"""Records as JSON text, with each value kept or refused.

msgspec encodes a whole batch of JSON's own types. It would spell others in ways that do not come
back, such as bytes, sets and keys that are numbers, so those are left to the standard library.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, time
from enum import Enum
from itertools import chain
from math import isfinite
from types import NoneType
from typing import Any
from uuid import UUID

import msgspec

_SCALARS = frozenset({str, int, float, bool, NoneType})
_OWN = _SCALARS | {dict, list, tuple}
_encode_lines = msgspec.json.Encoder().encode_lines


def json_line(value: object) -> str:
    """One value. Unlike `json_lines`, it refuses what would come back as a string."""
    line = _encode(value, _STRICT)
    _check_keys(value)
    return line


def json_lines(records: Sequence[Any]) -> bytes:
    with suppress(ValueError, TypeError, RecursionError, msgspec.EncodeError):
        data = _encode_lines(records)  # first, as it finds a value that holds itself
        if _are_own(records, b"null" in data):
            return data
    text = "".join([f"{_encode(record)}\n" for record in records])
    _check_keys(records)
    return text.encode()


def _are_own(values: Sequence[Any], nulls: bool) -> bool:
    """Whether JSON has them as they are. msgspec would write NaN as one of the `nulls`."""
    if not (kinds := set(map(type, values))) <= _OWN:
        return False
    if nulls and float in kinds and not all(isfinite(v) for v in values if type(v) is float):
        return False
    if kinds <= _SCALARS:
        return True
    dicts = values if kinds == {dict} else [one for one in values if type(one) is dict]
    inner = list(chain.from_iterable(map(dict.values, dicts)))
    if not kinds.isdisjoint((list, tuple)):
        inner += chain.from_iterable([one for one in values if type(one) in (list, tuple)])
    return set(map(type, set().union(*dicts))) <= {str} and _are_own(inner, nulls)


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
