"""Encoding the values that travel between ranks.

An immutable built-in value stands for itself, as does a tuple of those, and a copy of a dict of
those. So a batch of such records needs no work for each beyond `marshal`'s or, if they hold dates
and times, `pickle`'s. Anything else is captured, at once, as a list that starts with a tag. Large
blocks of memory stay outside that list, as buffers that still alias the sender's value: the caller
must have the transport copy them before it returns.
"""

import io
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import date, datetime, timezone
from importlib import import_module
from typing import Any, Final, TypeAlias

from granules.model.errors import GranulesError
from granules.wire import code
from granules.wire.arrays import is_polars

Encoded: TypeAlias = tuple[Any, int, Sequence[Any]]
"""What goes in the frame, the bytes that the value counts for, and its buffers."""

PLAIN: Final = frozenset[type]({bool, bytes, complex, float, int, str, type(None)})
LARGE: Final = 32 << 10
OVERHEAD: Final = 64
_ITEM: Final = 16  # what each item of a record counts for, besides its text
_DEEPEST: Final = 3  # levels of tuples in a record

ARRAY: Final = 0  # type code, shape, bytes or None for a buffer
PICKLE: Final = 1  # the pickle and then its own buffers, each as bytes or None for a buffer
SCALAR: Final = 2  # type code, the Python number
TUPLE: Final = 3  # encoded items
BYTES: Final = 4  # one buffer
ATTACHED: Final = 5  # an encoded value and its buffers; never sent
ENVELOPE: Final = 6  # an encoded value, key, final flag and id; the receiver's context opens it
ELSEWHERE: Final = 7  # the sender, number and size of a gang's letter that has gone ahead
LIST: Final = 8  # items that stand for themselves
DECODED: Final = 9  # a value that has been decoded ahead of its turn; never sent
NAMED: Final = 10  # items that stand for themselves, and the module and name of a named tuple

# numpy takes longer to import than the rest of a node, so these are filled when it shows up.
_ndarray: Any = None
_codes: dict[Any, str] = {}  # by dtype and by scalar type
_scalars: dict[str, Any] = {}


_names: dict[Any, tuple[str, str]] = {}
_new_tuple: Any = tuple.__new__
_careful: set[type] = set()  # types that a plain pickle was tried on in vain


def _meet_numpy() -> None:
    global _ndarray
    import numpy

    for letter in "?bBhHiIqQlLefdFD":
        dtype = numpy.dtype(letter)
        _codes[dtype] = _codes[dtype.type] = letter
        _scalars[letter] = dtype.type
    _ndarray = numpy.ndarray


def encode(value: Any, pickler: Callable[..., code.Pickler] | None = None) -> Encoded:
    """Captures a value. The host passes `pickler`, as its `__main__` means nothing to a node."""
    kind = type(value)
    if kind is tuple:
        if (size := _weigh(value, _DEEPEST)) < LARGE:
            return value, size, ()
        if len(value) <= 8 and (mixed := _mixed_tuple(value, pickler is None)):
            return mixed
    elif kind in PLAIN:
        size = value.__sizeof__()
        if size < LARGE:
            return value, size, ()
        if kind is bytes:
            return [BYTES], size, (value,)
    elif kind is dict:
        if (size := _weigh_dict(value)) < LARGE:
            return value.copy(), size, ()
    elif kind is _ndarray:
        # Pickling a small array takes 10 microseconds more than this.
        dtype = value.dtype
        if (
            pickler is None
            and (letter := _codes.get(dtype))
            and dtype.metadata is None
            and (value.flags.c_contiguous or _by_rows(value))
        ):
            size = value.nbytes
            if size < LARGE:
                return [ARRAY, letter, value.shape, value.tobytes()], size + OVERHEAD, ()
            return [ARRAY, letter, value.shape, None], size, (value.ravel().view("B"),)
    elif kind is list:
        if len(value) <= 32 and (size := _weigh(items := tuple(value), _DEEPEST)) < LARGE:
            return [LIST, items], size, ()
    elif kind in _codes:
        return [SCALAR, _codes[kind], value.item()], OVERHEAD, ()
    elif pickler is None and isinstance(value, tuple):
        name = _name_of(kind)
        if name and (size := _weigh(fields := tuple(value), _DEEPEST)) < LARGE:
            return [NAMED, fields, name], size + OVERHEAD, ()
    if _ndarray is None and "numpy" in sys.modules:
        _meet_numpy()
    return _pickled(value, pickler)


def _weigh(items: tuple[Any, ...], depth: int) -> int:
    """The bytes that they count for, or `LARGE` at least unless each stands for itself."""
    size = OVERHEAD + _ITEM * len(items)
    if size >= LARGE:
        return size
    for item in items:
        kind = type(item)
        if kind is str:
            text: str = item
            size += len(text)
        elif kind is int:
            number: int = item
            size += number.bit_length() >> 3
        elif kind is float:
            pass
        elif kind in PLAIN:
            size += item.__sizeof__()
        elif kind is tuple and depth and size < LARGE:
            size += _weigh(item, depth - 1)
        elif not _is_time(item):
            return LARGE
    return size


def is_short_constant(value: Any) -> bool:
    """Whether it stands for itself, cannot change, and is small enough to keep many of."""
    return _weigh((value,), _DEEPEST) < 512


def _weigh_dict(record: dict[Any, Any]) -> int:
    """As `_weigh`. The usual fields are looked at in place, which halves the time for a record."""
    size = OVERHEAD + 2 * _ITEM * len(record)
    if size >= LARGE:
        return size
    for name, item in record.items():
        kind = type(item)
        if type(name) is not str or len(name) > _ITEM * 4:
            size += _weigh((name, item), _DEEPEST)
        elif kind is str:
            text: str = item
            size += len(text)
        elif kind is int:
            number: int = item
            size += number.bit_length() >> 3
        elif kind is not float and item is not None and not _is_time(item):
            size += _weigh((item,), _DEEPEST)
    return size


def _is_time(item: Any) -> bool:
    """Whether it is a date or a datetime that any process can load, and that cannot change."""
    if type(item) is not datetime:
        return type(item) is date
    zone: Any = item.tzinfo
    if zone is None or type(zone) is timezone:
        return True
    zones = sys.modules.get("zoneinfo")
    return zones is not None and type(zone) is zones.ZoneInfo and zone.key is not None


def _name_of(kind: Any) -> tuple[str, str] | None:
    """The module and name of a named tuple that can be imported, and pickles in the usual way."""
    if (name := _names.get(kind)) is None:
        own = kind.__dict__
        usual = not any([one in own for one in ("__reduce__", "__reduce_ex__", "__getstate__")])  # noqa: C419
        if not (usual and kind.__bases__ == (tuple,) and "_fields" in own) or len(_names) > 100:
            return None
        name = sys.intern(kind.__module__), sys.intern(kind.__qualname__)
    if name[0] == "__main__" or getattr(sys.modules.get(name[0]), name[1], None) is not kind:
        return None
    _names[kind] = name
    return name


def _named(items: Any, name: Any) -> Any:
    kind = getattr(sys.modules.get(name[0]), name[1], None)
    return _new_tuple(kind or getattr(import_module(name[0]), name[1]), items)


def _by_rows(array: Any) -> bool:
    """Whether a copy of an array with gaps would be in C order, as `tobytes` gives it."""
    steps = [abs(step) for step, size in zip(array.strides, array.shape, strict=True) if size > 1]
    return steps == sorted(steps, reverse=True)


def _mixed_tuple(value: tuple[Any, ...], arrays: bool) -> Encoded | None:
    """A tuple of small values, none of which can be changed through another."""
    items, total = [TUPLE], OVERHEAD
    for item in value:
        kind = type(item)
        if kind in PLAIN:
            total += item.__sizeof__()
        elif kind in _codes or (_is_small(item, arrays) and _stands_alone(item, value)):
            item, size, _ = encode(item)
            total += size
        else:
            return None
        items.append(item)
    return (items, total, ()) if total < LARGE else None


def _is_small(value: Any, arrays: bool) -> bool:
    if type(value) is dict:
        return _weigh_dict(value) < LARGE
    return arrays and type(value) is _ndarray and value.nbytes < LARGE and value.dtype in _codes


def _stands_alone(item: Any, among: tuple[Any, ...]) -> bool:
    return list(map(id, among)).count(id(item)) == 1


def _is_tally(table: dict[Any, Any]) -> bool:
    """Whether it holds numbers by plain keys, so that nothing in it is worth referring to twice."""
    for key, value in table.items():
        if (type(key) is not str and type(key) is not int) or (
            type(value) is not float and type(value) is not int
        ):
            return False
    return True


def pickle_flat(value: Any) -> bytes:
    """Remembering each of many strings, in case it comes again, takes most of a pickle's time."""
    pickler = pickle.Pickler(file := io.BytesIO(), 5)
    pickler.fast = True
    pickler.dump(value)
    return file.getvalue()


def _plain_pickle(value: Any, found: list[pickle.PickleBuffer], in_host: bool) -> bytes | None:
    """The quick way, or None where that could change the value."""
    if type(value) is dict and len(value) > 1000 and _is_tally(value):
        return pickle_flat(value)
    try:
        data = pickle.dumps(value, 5, buffer_callback=found.append)
    except Exception:  # a class that cannot be imported, or what the next try will explain
        return None
    if in_host:
        return data if code.travels_by_name(data) else None
    # That is numpy's way for unusual arrays, and Arrow's way takes a slice's whole table along.
    if _ndarray is not None and (b"reconstruct\x94" in data or b"pyarrow.lib" in data):
        if type(value).__module__ != "builtins" and len(_careful) < 100:
            _careful.add(type(value))
        return None
    return data


def _pickled(value: Any, pickler: Callable[..., code.Pickler] | None) -> Encoded:
    found: list[pickle.PickleBuffer] = []
    careful = type(value) in _careful or is_polars(value)
    data = None if careful else _plain_pickle(value, found, pickler is not None)
    if data is None or (found and any(buffer.raw().readonly for buffer in found)):
        found.clear()
        try:
            make = pickler or (lambda on_buffer: code.Pickler(code.defined, None, on_buffer))
            data = make(on_buffer=found.append).dumps(value)
        except Exception as error:
            raise GranulesError(
                f"cannot send this {type(value).__name__}, as it cannot be pickled: {error}"
            ) from error
    if not found and len(data) < LARGE:
        return [PICKLE, data], len(data) + OVERHEAD, ()
    parts: list[bytes | memoryview] = [data, *(buffer.raw() for buffer in found)]
    inline: list[bytes | None] = []
    large, room = [], 1 << 20
    for part in parts:
        if len(part) < min(LARGE, room):
            room -= len(part)
            inline.append(bytes(part))
        else:
            inline.append(None)
            large.append(part)
    return [PICKLE, *inline], sum(map(len, parts)) + OVERHEAD, large


def decode(encoded: Any, buffers: Iterator[Any] = iter(())) -> Any:  # noqa: B008 (it is empty)
    """A value of the caller's own."""
    if type(encoded) is not list:
        return encoded.copy() if type(encoded) is dict else encoded
    tag = encoded[0]
    if tag == ARRAY:
        if _ndarray is None:
            _meet_numpy()
        _, letter, shape, data = encoded
        if data is None:
            # `frombuffer` keeps the buffer's memory alive; `ndarray(buffer=)` may not.
            return sys.modules["numpy"].frombuffer(next(buffers), letter).reshape(shape)
        return _ndarray(shape, letter, bytearray(data))
    if tag == PICKLE:
        data = next(buffers) if encoded[1] is None else encoded[1]
        if len(encoded) == 2:
            return pickle.loads(data)
        own = [next(buffers) if part is None else bytearray(part) for part in encoded[2:]]
        return pickle.loads(data, buffers=own)
    if tag == NAMED:
        return _named(encoded[1], encoded[2])
    if tag == TUPLE:
        return tuple([decode(item) for item in encoded[1:]])
    if tag == LIST:
        return list(encoded[1])
    if tag == SCALAR:
        if _ndarray is None:
            _meet_numpy()
        return _scalars[encoded[1]](encoded[2])
    if tag == BYTES:
        return bytes(next(buffers))
    return encoded[1] if tag == DECODED else decode(encoded[1], iter(encoded[2]))


def decode_all(batch: list[Any]) -> list[Any]:
    """The values of a batch that is the caller's alone. It may be the batch itself."""
    if are_plain(batch):
        return batch
    return [decode(encoded) if type(encoded) is list else encoded for encoded in batch]


def are_plain(batch: list[Any]) -> bool:
    """Whether all stand for themselves."""
    for encoded in batch:  # noqa: SIM110 (compiled, this loop takes a fifth of the time)
        if type(encoded) is list:
            return False
    return True


def again(encoded: Any) -> Any:
    """An encoded value for one more batch in this process, whose receiver must have its own."""
    return encoded.copy() if type(encoded) is dict else encoded


def is_tagged(encoded: Any, tag: int) -> bool:
    return type(encoded) is list and bool(encoded[0] == tag)


def attach(encoded: Any, buffers: Sequence[Any]) -> Any:
    """An encoded value together with the buffers that arrived for it, ready for `decode`."""
    if not buffers:
        return encoded
    if encoded[0] == ENVELOPE:
        return [ENVELOPE, attach(encoded[1], buffers), *encoded[2:]]
    return [ATTACHED, encoded, buffers]


def by_value(on_buffer: Callable[[pickle.PickleBuffer], object]) -> code.Pickler:
    """The `pickler` for a value of the host's that belongs to no job."""
    return code.Pickler((), None, on_buffer)


def detach(value: Encoded) -> Any:
    """An encoded value with copies of its buffers, which can wait here for `decode`."""
    return attach(value[0], [copy(buffer) for buffer in value[2]])


def copy(buffer: Any) -> bytearray:
    return bytearray(memoryview(buffer))


def freeze(value: Any) -> Any:
    """An encoded value that needs no buffers, for small things such as keys."""
    encoded, _, buffers = encode(value)
    return [PICKLE, code.Pickler(code.defined).dumps(value)] if buffers else encoded
