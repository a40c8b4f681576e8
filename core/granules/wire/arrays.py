"""Pickling arrays so that they arrive as they were: subclasses, memory maps and shared memory.

Stored checkpoints refer to `as_subclass`, `set_attributes` and `from_arrow`, which must stay.
"""

import mmap
import os
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from granules.model.errors import GranulesError
from granules.wire.attributes import attributes, put_back


class Region(NamedTuple):
    """The memory of one `rt.share`, as this process has mapped it."""

    address: int
    size: int
    writable: bool
    memory: Any = None  # on a node, an array of its bytes


regions: dict[bytes, Region] = {}
"""On a node, by token."""


class Place(NamedTuple):
    """Where an array lies in a region. With no `dtype`, it is an Arrow buffer."""

    token: bytes
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any

    def array(self, memory: Any = None) -> Any:
        import numpy

        memory = regions[self.token].memory if memory is None else memory
        dtype = "B" if self.dtype is None else self.dtype
        return numpy.ndarray(self.shape, dtype, memory, self.offset, self.strides)

    def resolve(self, memory: Any = None) -> Any:
        if self.dtype is None:
            return __import__("pyarrow").py_buffer(self.array(memory))
        return self.array(memory)


def is_array(value: Any) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("numpy"), "ndarray", ()))


def is_arrow_buffer(value: Any) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("pyarrow"), "Buffer", ()))


def address_of(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def locate(value: Any, shared: Mapping[bytes, Region]) -> Place | None:
    """The place of a plain array or an Arrow buffer, if it is in shared memory."""
    if is_arrow_buffer(value):
        address, layout = value.address, ((value.size,), (1,), None)
    elif is_array(value) and type(value) is sys.modules["numpy"].ndarray and value.base is not None:
        address, layout = address_of(value), (value.shape, value.strides, value.dtype)
    else:
        return None
    for token, region in list(shared.items()):
        if 0 <= address - region.address < region.size:
            return Place(token, address - region.address, *layout)
    return None


def is_polars(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("polars"), "DataFrame", None)


def as_arrow(value: Any) -> Any:
    """A polars table as Arrow's, whose buffers a pickle can see. None for any other value."""
    if not is_polars(value):
        return None
    try:
        table = value.to_arrow(compat_level=sys.modules["polars"].CompatLevel.newest())
        return table if from_arrow(table).schema == value.schema else None
    except Exception:  # pyarrow is not installed, or has no type for a column
        return None


def shared_table(value: Any, shared: Mapping[bytes, Region]) -> Any:
    """The recipe for a polars table that has columns in shared memory, or else None."""
    if (table := as_arrow(value)) is None:
        return None
    chunks = [one for column in table.columns for one in column.chunks]
    return (from_arrow, (table,)) if is_shared(chunks, shared) else None


def is_shared(chunks: list[Any], shared: Mapping[bytes, Region]) -> bool:
    """Whether any of these Arrow arrays has a buffer in shared memory."""
    return any(locate(part, shared) for one in chunks for part in one.buffers())


def from_arrow(table: Any) -> Any:
    return __import__("polars").from_arrow(table, rechunk=False)


def reduce_copy(array: Any) -> Any:
    """The recipe for an array that numpy's own would change, or else `NotImplemented`.

    numpy drops a subclass's attributes, turns a slice in Fortran order into C order, and keeps an
    array read-only. A subclass is taken apart into a plain array and its attributes.
    """
    numpy, kind = sys.modules["numpy"], type(array)
    if kind is numpy.ndarray:
        if array.flags.writeable and array.flags.forc:
            return NotImplemented
        return array.copy(order="K").__reduce_ex__(5)
    masked = getattr(sys.modules.get("numpy.ma"), "MaskedArray", numpy.ndarray)
    hooks = "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"
    if not any(
        all(getattr(kind, hook) is getattr(base, hook) for hook in hooks)
        for base in (numpy.ndarray, masked)
    ):
        return NotImplemented  # it has a recipe of its own
    state = attributes(array)
    if isinstance(array, numpy.memmap):
        state |= dict.fromkeys(("_mmap", "filename", "offset", "mode"))
    plain = numpy.ndarray.view(array, numpy.ndarray)
    return as_subclass, (plain, kind), state, None, None, set_attributes


def as_subclass(plain: Any, kind: type) -> Any:
    return plain.view(type=kind)


def set_attributes(array: Any, state: dict[str, Any]) -> None:
    put_back(array, state, set())


class GangMemory(mmap.mmap):
    """The memory of one `ctx.shared`."""


def in_gang_memory(array: Any) -> bool:
    while is_array(array):
        array = array.base
    return isinstance(getattr(array, "obj", array), GangMemory)


def written_map(array: Any) -> Any:
    """The `memmap` that an array is a part of, if writes to the array reach a file."""
    memmap, root = sys.modules["numpy"].memmap, array
    while is_array(root.base):
        root = root.base
    if isinstance(root, memmap) and isinstance(root.base, mmap.mmap) and array.size:
        return root if root.mode in ("r+", "w+") and array.flags.writeable else None
    return None


def reduce_map(array: Any, root: Any) -> Any:
    """The recipe that maps the same part of the same file."""
    if not root.filename or not os.path.exists(root.filename):
        raise GranulesError(
            "a writable memmap has no file name by which a node could write to it: use "
            "rt.share(array, writable=True), or np.array(array) for a copy"
        )
    file = os.fspath(root.filename), _identity(root.filename), root.offset, root.nbytes
    start = address_of(array) - address_of(root)
    return _open_map, (*file, type(array), array.shape, array.dtype, start, array.strides)


def _identity(path: str) -> tuple[str, int, int] | None:
    import socket

    try:
        status = os.stat(path)
    except OSError:
        return None
    return socket.gethostname(), status.st_dev, status.st_ino


def _open_map(
    path: str, identity: object, offset: int, size: int, kind: Any, shape: Any, *layout: Any
) -> Any:
    import numpy

    if _identity(path) != identity:
        raise GranulesError(
            f"the writable memmap of {path} cannot be opened: the file is gone, or this is another "
            "machine. Open it with mode='r' to send a copy"
        )
    whole = numpy.memmap(path, "B", "r+", offset, (size,))
    array = numpy.ndarray.__new__(kind, shape, layout[0], whole, *layout[1:])
    if isinstance(array, numpy.memmap):
        vars(array).update(vars(whole))
    return array
