"""Values as they lie in a board's memory, each described by one word, its code.

A plain array is its bytes alone, and its code, above 0, packs its dtype and shape. Any other value
is encoded and marshalled, with its large buffers behind that. Its code is minus twice its size,
less one if it has buffers. That leaves two codes for numbers that take one word.
"""

from __future__ import annotations

import sys
import weakref
from collections import deque
from struct import calcsize
from typing import Any, Final

from granules.model.errors import GraphError
from granules.wire.codec import PLAIN, Encoded, attach, decode, encode
from granules.wire.protocol.frames import dumps, unpack

FLOAT: Final = 0
INTEGER: Final = -1

_LETTERS: Final = "?bBhHiIlLqQefdFD"
_LAST_NARROW: Final = _LETTERS.index("L" if calcsize("l") < 8 else "I")
_BITS: Final = 52  # for all of a shape
_MOST_CACHED: Final = 4096
RECYCLED: Final = 2 << 20
"""An array of this size is made in memory that an earlier one had, since new pages are slow."""

_dtypes: Final[dict[Any, int]] = {}
_shapes: Final[dict[Any, int]] = {}
_forms: Final[dict[int, tuple[Any, Any]]] = {}


class Numpy:
    """numpy takes longer to import than the rest of a node, so it is used only once it is there."""

    def __init__(self) -> None:
        self.module: Any = None
        self.ndarray: Any = None
        self.scalars: set[type] = set()

    def load(self) -> Any:
        if self.ndarray is None:
            import numpy

            for number, letter in enumerate(_LETTERS):
                _dtypes.setdefault(numpy.dtype(letter), number)
                self.scalars.add(numpy.dtype(letter).type)
            self.module, self.ndarray = numpy, numpy.ndarray
        return self.module


NUMPY: Final = Numpy()


def form_of(value: Any, ordered: bool = True) -> int:
    """The code of a plain array of numbers, or else 0. If `ordered`, one in Fortran order is 0."""
    if type(value) is not NUMPY.ndarray:
        if NUMPY.ndarray is not None or type(value) in PLAIN or "numpy" not in sys.modules:
            return 0
        if type(value) is not NUMPY.load().ndarray:
            return 0
    shape, dtype = value.shape, value.dtype
    code, letter = _shapes.get(shape), _dtypes.get(dtype)
    if code is None:
        code = _pack(shape)
    if not code or letter is None or dtype.metadata is not None:
        return 0
    if ordered and code & 7 > 1 and value.flags.fnc:
        return 0
    return code << 4 | letter


def is_narrow(code: int) -> bool:
    """Whether an array of that form has integers of fewer than 64 bits."""
    return 0 < code & 15 <= _LAST_NARROW


def float_form(value: Any) -> int:
    """A form that no array has, for a float of Python's or a double of numpy's. Or else 0."""
    if type(value) is float:
        return 3
    return 4 if isinstance(value, float) and type(value) in NUMPY.scalars else 0


def _pack(shape: tuple[int, ...]) -> int:
    code = 0
    if 0 < len(shape) < 8 and min(shape) > 0 and not max(shape) >> _BITS // len(shape):
        for length in shape:
            code = code << _BITS // len(shape) | length
        code = code << 3 | len(shape)
    if len(_shapes) >= _MOST_CACHED:
        _shapes.clear()
    _shapes[shape] = code
    return code


def unpack_form(code: int) -> tuple[Any, Any]:
    """The shape and the dtype."""
    if (form := _forms.get(code)) is None:
        axes = code >> 4 & 7
        bits = _BITS // axes
        shape = [code >> 7 + bits * axis & (1 << bits) - 1 for axis in range(axes)]
        if len(_forms) >= _MOST_CACHED:
            _forms.clear()
        form = _forms[code] = tuple(shape[::-1]), NUMPY.load().dtype(_LETTERS[code & 15])
    return form


def aligned(at: int) -> int:
    return at + 63 & ~63


def prepare(value: Any) -> tuple[int, int, Any]:
    """A value's code and size, and what `Records.write` and `parts` take."""
    if code := form_of(value):
        return code, value.nbytes, value
    encoded = encode(value)
    if not encoded[2]:
        data: bytes = dumps(encoded[0], 2)
        return -2 * len(data), len(data), data
    head: bytes = dumps((encoded[0], [len(buffer) for buffer in encoded[2]]), 2)
    found, size = [(0, len(head).to_bytes(8, "little") + head)], aligned(8 + len(head))
    for buffer in encoded[2]:
        found.append((size, buffer))
        size = aligned(size + len(buffer))
    return -2 * size - 1, size, (found, encoded)


def parts(code: int, payload: Any) -> list[tuple[int, Any]]:
    """Its bytes, as flat buffers with their offsets."""
    if code > 0:
        return [(0, payload.ravel().view("B"))]
    found: list[tuple[int, Any]] = payload[0] if code & 1 else [(0, payload)]
    return found


def as_encoded(code: int, payload: Any) -> Encoded:
    """For a prepared value that must go in a frame after all."""
    if code > 0:
        return encode(payload)
    encoded: Encoded = payload[1] if code & 1 else (unpack(payload), len(payload), ())
    return encoded


def revive(code: int, data: Any) -> Any:
    """A value that is no plain array, from bytes that become its own."""
    if not code & 1:
        return decode(unpack(data))
    view = memoryview(data)
    at = 8 + int.from_bytes(view[:8], "little")
    encoded, sizes = unpack(view[8:at])
    buffers = []
    for size in sizes:
        buffers.append(view[aligned(at) : aligned(at) + size])
        at = aligned(at) + size
    return decode(attach(encoded, buffers))


def fill(out: Any, value: Any) -> Any:
    """Copies a value into the array that `out=` gave, which must suit it."""
    numpy = NUMPY.load()
    if not isinstance(out, numpy.ndarray):
        raise GraphError(f"out= takes an array, not a {type(out).__name__}")
    if numpy.shape(value) != out.shape:
        raise GraphError(f"out= has room for the shape {out.shape}, not {numpy.shape(value)}")
    given = getattr(value, "dtype", None)
    integers = out.dtype.kind in "iu" and getattr(given, "kind", None) in ("i", "u")
    try:
        numpy.copyto(out, value, "unsafe" if integers else "same_kind")
    except (TypeError, ValueError, OverflowError) as error:
        raise GraphError(f"out= cannot take the result: {error}") from None
    narrower = out.dtype.kind in "iu" and out.dtype != given
    if narrower and not numpy.array_equal(out, value):
        raise GraphError(f"out= cannot take the result: it does not fit in {out.dtype}")
    return out


class Records:
    def __init__(self, memory: Any) -> None:
        self.memory: Any = memory
        self.bytes: Any = memoryview(memory)
        self.words: Any = self.bytes.cast("q")
        self.doubles: Any = self.bytes.cast("d")
        self.views: dict[int, tuple[int, Any]] = {}  # by place, the last that was made there
        self.spares: deque[Any] = deque(maxlen=4)

    def view(self, code: int, at: int) -> Any:
        found = self.views.get(at)
        if found is None or found[0] != code:
            if len(self.views) >= _MOST_CACHED:
                self.views.clear()
            shape, dtype = unpack_form(code)
            found = self.views[at] = code, NUMPY.ndarray(shape, dtype, self.memory, at)
        return found[1]

    def put_number(self, word: int, value: Any) -> bool:
        """Stores the code and then the value, if that is a number which fits in a word."""
        if type(value) is float:
            self.words[word], self.doubles[word + 1] = FLOAT, value
        elif type(value) is int and value.bit_length() < 62:
            self.words[word], self.words[word + 1] = INTEGER, value
        else:
            return False
        return True

    def write(self, code: int, payload: Any, at: int, size: int) -> None:
        if code > 0:
            self.view(code, at)[...] = payload
        elif not code & 1:
            self.memory[at : at + size] = payload
        else:
            for offset, part in payload[0]:
                self.memory[at + offset : at + offset + len(part)] = part

    def read(self, code: int, at: int) -> Any:
        if code > 0:
            return self.view(code, at).copy()
        if not code & 1:
            return decode(unpack(self.memory[at : at + (-code >> 1)]))
        return revive(code, bytearray(self.bytes[at : at + (-code >> 1)]))

    def size(self, code: int, at: int) -> int:
        size: int = self.view(code, at).nbytes if code > 0 else -code >> 1
        return size

    def fresh(self, shape: tuple[int, ...], dtype: Any) -> Any:
        """An array to be filled. A large one's memory comes back when its last view has gone."""
        numpy, count = NUMPY.load(), 1
        for length in shape:
            count *= length
        size = count * dtype.itemsize
        if size < RECYCLED:
            return numpy.empty(shape, dtype)
        try:
            while not size <= len(memory := self.spares.pop()) <= 2 * size:
                pass
        except IndexError:
            memory = numpy.empty(size, "B")
        flat = numpy.frombuffer(memory.data, dtype, count)
        finalizer: Any = weakref.finalize(flat, self.spares.append, memory)
        finalizer.atexit = False
        return flat.reshape(shape)
