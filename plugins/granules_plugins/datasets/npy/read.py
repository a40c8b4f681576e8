"""Reads rows of a .npy file that is not followed.

They are copied into memory. A mapping, even a private one, would change under the task when the
file is saved again, and kill the node if the file were cut short.
"""

import os
import zlib
from contextlib import ExitStack
from io import BufferedIOBase
from math import prod
from typing import NamedTuple

import numpy as np

from granules import DatasetError
from granules.plugin import Batch, Reader, system
from granules_plugins.datasets.npy.header import BATCH_BYTES, Array, Header
from granules_plugins.datasets.paths import compressed, naming, opened

SAMPLE = 4096  # bytes, at each end of the array


class Rows(NamedTuple):
    """The detail of a partition. `sample` has the array's size in bytes, and a checksum."""

    path: str
    start: int
    stop: int
    form: str
    sample: tuple[int, int] | None = None


def header_of(stream: BufferedIOBase, path: str) -> Header:
    stream.seek(0)
    if (header := Header.parse(stream, path)) is None:
        cause = "the file is truncated" if stream.tell() else "not a .npy file: it is empty"
        raise DatasetError(f"{path}: {cause}")
    return header


def all_rows(path: str) -> Rows:
    with opened(path) as stream:
        header = header_of(stream, path)
        if stream.seek(0, os.SEEK_END) < header.end:  # which also verifies a packed file
            raise DatasetError(f"{path}: the file is truncated")
        size = 0 if compressed(path) else header.end - header.size
        return Rows(path, 0, header.rows, header.form, (size, _checksum(stream, header, size)))


class ArrayReader(Reader):
    """Its cursor is the number of the partition's rows that have been read."""

    def __init__(self, rows: Rows, cursor: int) -> None:
        self._rows, self._cursor = rows, cursor
        self._unpacked: Array | None = None
        with ExitStack() as stack:
            self._stream = stack.enter_context(opened(rows.path))
            self._state = self._stat()
            self._header = header = self._verified()
            if compressed(rows.path) and header.by_column:  # each batch would unpack it all
                self._unpacked = self._fetch(0, header.rows)
            self._stack = stack.pop_all()
        self._handy = BATCH_BYTES * (16 if header.by_column else 1) // max(header.row_bytes, 1) or 1

    def read(self, limit: int | None) -> Batch:
        size = self._rows.stop - self._rows.start
        first, count = (
            self._rows.start + self._cursor,
            min(limit or self._handy, size - self._cursor),
        )
        if self._unpacked is not None:
            array = self._unpacked[first : first + count]
        else:
            with naming(self._rows.path):
                array = self._fetch(first, count)
                if (state := self._stat()) != self._state:  # it may have grown, and no more
                    if state[0] <= self._state[0] or self._verified().size != self._header.size:
                        raise self._changed()
                    self._state = state
        self._cursor += count
        self.progress = self._cursor / max(size, 1)
        return Batch(array, self._cursor, self._cursor < size)

    def close(self) -> None:
        self._unpacked = None
        self._stack.close()

    def _fetch(self, first: int, count: int) -> Array:
        header = self._header
        data = np.empty(count * header.row_bytes, np.uint8)
        # Stored by column, the rows are a stretch of each.
        stretches = prod(header.row) if header.by_column and count < header.rows else 1
        for number, stretch in enumerate(data.reshape(stretches, -1) if data.size else ()):
            width = header.row_bytes // stretches
            self._stream.seek(header.size + (number * header.rows + first) * width)
            if self._stream.readinto(stretch.data) < len(stretch):
                raise self._changed()
        shape = count, *header.row
        return np.ndarray(shape, header.dtype, data, order="F" if header.by_column else "C")

    def _stat(self) -> tuple[int, int]:
        found = os.fstat(self._stream.fileno())
        return found.st_size, found.st_mtime_ns

    def _verified(self) -> Header:
        path, _, stop, form, sample = self._rows
        header = header_of(self._stream, path)
        if header.rows < stop or header.form != form:
            raise self._changed()
        if sample and _checksum(self._stream, header, sample[0]) != sample[1]:
            raise self._changed()
        return header

    def _changed(self) -> DatasetError:
        return DatasetError(f"{self._rows.path}: the file changed while it was being read")


def _checksum(stream: BufferedIOBase, header: Header, size: int) -> int:
    """Reads past the stream's buffer, which may hold what the file once did."""
    count = min(size, SAMPLE)
    ends = (system.read_at(stream.fileno(), count, header.size + at) for at in (0, size - count))
    return zlib.crc32(b"".join(ends))
