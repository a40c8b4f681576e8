"""Encoding the values that travel between ranks.

An immutable built-in value stands for itself. Anything else is captured, at once, as a tuple that
starts with a tag. Large blocks of memory stay outside that tuple, as buffers that still alias the
sender's value: the caller must have the transport copy them before it returns.
"""

import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final, TypeAlias

from granules.model.errors import GranulesError
from granules.wire import code

Encoded: TypeAlias = tuple[Any, int, Sequence[Any]]
"""What goes in the frame, the bytes that the value counts for, and its buffers."""

PLAIN: Final = frozenset[type]({bool, bytes, complex, float, int, str, type(None)})
LARGE: Final = 32 << 10
OVERHEAD: Final = 64

ARRAY: Final = 0  # type code, shape, bytes or None for a buffer
PICKLE: Final = 1  # the pickle and then its own buffers, each as bytes or None for a buffer
SCALAR: Final = 2  # type code, the Python number
TUPLE: Final = 3  # encoded items
BYTES: Final = 4  # one buffer
ATTACHED: Final = 5  # an encoded value, its buffers, whether others read them too; never sent
ENVELOPE: Final = 6  # an encoded value, key, final flag and id; the receiver's context opens it
ELSEWHERE: Final = (
    7  # the sender, number and size of a letter that has gone ahead; the gang takes it
)

# numpy takes longer to import than the rest of a node, so these are filled when it shows up.
_ndarray: Any = None
_codes: dict[Any, str] = {}  # by dtype and by scalar type
_scalars: dict[str, Any] = {}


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
    if kind is _ndarray and pickler is None:
        # Pickling a small array takes 10 microseconds more than this.
        dtype = value.dtype
        if (
            (letter := _codes.get(dtype))
            and dtype.metadata is None
            and (value.flags.c_contiguous or _by_rows(value))
        ):
            size = value.nbytes
            if size < LARGE:
                return (ARRAY, letter, value.shape, value.tobytes()), size + OVERHEAD, ()
            return (ARRAY, letter, value.shape, None), size, (value.ravel().view("B"),)
    elif kind in PLAIN:
        size = value.__sizeof__()
        if size < LARGE:
            return value, size, ()
        if kind is bytes:
            return (BYTES,), size, (value,)
    elif kind is tuple:
        if len(value) <= 8 and (flat := _flat_tuple(value, pickler is None)):
            return flat
    elif kind in _codes:
        return (SCALAR, _codes[kind], value.item()), OVERHEAD, ()
    if _ndarray is None and "numpy" in sys.modules:
        _meet_numpy()
    return _pickled(value, pickler)


def _by_rows(array: Any) -> bool:
    """Whether a copy of an array with gaps would be in C order, as `tobytes` gives it."""
    steps = [abs(step) for step, size in zip(array.strides, array.shape, strict=True) if size > 1]
    return steps == sorted(steps, reverse=True)


def _flat_tuple(value: tuple[Any, ...], arrays: bool) -> Encoded | None:
    """A tuple of small values that hold no others, so that none can refer to another."""
    items, total = [TUPLE], OVERHEAD
    for item in value:
        kind = type(item)
        if kind in PLAIN:
            total += item.__sizeof__()
        elif kind in _codes or (arrays and kind is _ndarray and _stands_alone(item, value)):
            item, size, _ = encode(item)
            total += size
        else:
            return None
        items.append(item)
    return (tuple(items), total, ()) if total < LARGE else None


def _stands_alone(array: Any, among: tuple[Any, ...]) -> bool:
    once = list(map(id, among)).count(id(array)) == 1
    return once and array.nbytes < LARGE and array.dtype in _codes


def _plain_pickle(value: Any, found: list[pickle.PickleBuffer], in_host: bool) -> bytes | None:
    """The quick way, or None where that could change the value."""
    try:
        data = pickle.dumps(value, 5, buffer_callback=found.append)
    except Exception:  # a class that cannot be imported, or what the next try will explain
        return None
    if in_host:
        return data if code.travels_by_name(data) else None
    if _ndarray is not None and b"reconstruct\x94" in data:  # numpy's way for unusual arrays
        if type(value).__module__ != "builtins" and len(_careful) < 100:
            _careful.add(type(value))
        return None
    return data


def _pickled(value: Any, pickler: Callable[..., code.Pickler] | None) -> Encoded:
    found: list[pickle.PickleBuffer] = []
    data = None if type(value) in _careful else _plain_pickle(value, found, pickler is not None)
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
        return (PICKLE, data), len(data) + OVERHEAD, ()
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
    return (PICKLE, *inline), sum(map(len, parts)) + OVERHEAD, large


def decode(encoded: Any, buffers: Iterator[Any] = iter(())) -> Any:  # noqa: B008 (it is empty)
    """A value of the caller's own."""
    if type(encoded) is not tuple:
        return encoded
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
    if tag == TUPLE:
        items = encoded[1:]
        return tuple(map(decode, items)) if tuple in map(type, items) else items
    if tag == SCALAR:
        if _ndarray is None:
            _meet_numpy()
        return _scalars[encoded[1]](encoded[2])
    if tag == BYTES:
        return bytes(next(buffers))
    _, inner, attached, others_read = encoded
    return decode(inner, map(copy, attached) if others_read else iter(attached))


def attach(encoded: Any, buffers: Sequence[Any]) -> Any:
    """An encoded value together with the buffers that arrived for it, ready for `decode`."""
    if not buffers:
        return encoded
    if encoded[0] == ENVELOPE:
        return (ENVELOPE, attach(encoded[1], buffers), *encoded[2:])
    return ATTACHED, encoded, buffers, False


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
    return (PICKLE, code.Pickler(code.defined).dumps(value)) if buffers else encoded
