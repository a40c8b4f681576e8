"""Which instance a key goes to: the same for equal keys, in every process."""

import sys
from collections.abc import Mapping
from datetime import UTC, date, datetime, timedelta
from enum import Enum
from numbers import Number
from typing import Any
from zlib import crc32

from granules.model.errors import GraphError

_MASK = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15
_LONGEST = 300
_MOST_KNOWN = 1 << 16

_known: dict[int, dict[Any, int]] = {}


class Digest(int):
    """Stands for a key that could not travel, and goes where that key would."""


def digest_of(key: Any) -> int:
    return _digest(key) & _MASK


def index_of(key: Any, size: int) -> int:
    """The index, below `size`, that `key` belongs to."""
    # Mixed, so that keys with a common stride do not all meet at one instance.
    mixed = _digest(key) * _GOLDEN & _MASK
    return ((mixed ^ mixed >> 32) * _GOLDEN & _MASK) * size >> 64


def known_indices(size: int) -> dict[Any, int]:
    """What `learn_index` has found lately, by key. The process has one table for each size."""
    return _known.setdefault(size, {})


def learn_index(key: Any, size: int) -> int:
    """As `index_of`, and remembered. It gives -1 for a key that is too long to keep."""
    if key.__sizeof__() > _LONGEST:
        return -1
    known = known_indices(size)
    if len(known) >= _MOST_KNOWN:
        known.clear()
    index = known[key] = index_of(key, size)
    return index


def indices_of(keys: Any, size: int) -> Any:
    """`index_of` for a list of keys or an array of integers, as an array."""
    import numpy

    if isinstance(keys, numpy.ndarray):
        digests = _hashes(keys)
    else:
        try:
            digests = numpy.fromiter(map(crc32, map(str.encode, keys)), "u8", len(keys))
        except (TypeError, UnicodeError):
            digests = numpy.fromiter(map(digest_of, keys), "u8", len(keys))
    golden, half = numpy.uint64(_GOLDEN), numpy.uint64(32)
    mixed = digests * golden
    mixed = (mixed ^ mixed >> half) * golden
    # The top half of a product of 128 bits, taken in two parts.
    low = (mixed & numpy.uint64(0xFFFFFFFF)) * numpy.uint64(size) >> half
    return (((mixed >> half) * numpy.uint64(size) + low) >> half).astype(numpy.intp)


def check_many(name: str, values: Any, key: Any) -> None:
    """The arguments of a call that sends several values."""
    if isinstance(values, str | bytes | Mapping) or hasattr(values, "columns"):
        raise GraphError(f"{name} takes a list of values, not a {type(values).__name__}")
    if key is not None and not callable(key):
        raise GraphError(f"the key of {name} is a function of the value, not {key!r}")


def _hashes(integers: Any) -> Any:
    """Python's `hash` of each, as 64 bits."""
    if not len(integers) or 0 <= integers.min() <= integers.max() < sys.hash_info.modulus:
        return integers.astype("u8")
    return sys.modules["numpy"].fromiter(map(digest_of, integers.tolist()), "u8", len(integers))


def _digest(key: Any) -> int:
    # `hash` will not do: for strings it differs between processes, and for most objects it is an
    # address. For numbers it is fixed by the language, and equal for equal values of any type.
    if isinstance(key, str):
        return crc32(key.encode("utf-8", "surrogatepass"))
    if type(key) is int:
        return hash(key)
    if isinstance(key, tuple):
        total = len(key)
        for item in key:
            total = (total * 1_000_003 + _digest(item)) & _MASK
        return total
    if isinstance(key, bytes):
        return crc32(key)
    if type(key) is Digest:
        return key
    if key is None:
        return 0x4E6F6E65
    if (numpy := sys.modules.get("numpy")) and isinstance(key, numpy.generic):
        # A datetime64 equals both a date and a datetime, and a long double hashes as a short one.
        if key.dtype.kind not in "biufc" or key.dtype.char in "gG":
            raise _refusal(key)
        key = key.item()
    if isinstance(key, Number):
        if key != key:
            raise GraphError("NaN cannot be a key: it is not equal to itself")
        return hash(key)
    return _rare_digest(key)


def _rare_digest(key: Any) -> int:
    from pathlib import PurePosixPath
    from uuid import UUID

    if isinstance(key, frozenset):
        return sum(_digest(item) * _GOLDEN for item in key) & _MASK
    if isinstance(key, datetime):
        moment = key if key.utcoffset() is None else key.replace(fold=0).astimezone(UTC)
        return hash((*moment.timetuple()[:6], moment.microsecond))
    if isinstance(key, date):
        return key.toordinal()
    if isinstance(key, timedelta):
        return hash((key.days, key.seconds, key.microseconds))
    if isinstance(key, UUID):
        return hash(key.int)
    if isinstance(key, PurePosixPath):
        return _digest(str(key))
    if isinstance(key, Enum):
        return _digest(key.name)
    raise _refusal(key)


def _refusal(key: Any) -> GraphError:
    return GraphError(
        f"a {type(key).__name__} cannot be a key, since equal ones might go to different "
        "instances: use a string, bytes, a number or a tuple of those"
    )
