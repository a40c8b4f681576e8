"""Writing .npy files: rows go on the end, and only then does the header count them."""

import os
import warnings
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from granules import DatasetError
from granules.plugin import system
from granules_plugins.datasets.npy.header import Array, Header
from granules_plugins.datasets.paths import Paths, compressed
from granules_plugins.datasets.records import blaming_output, listed
from granules_plugins.datasets.write.replace import FileReplacement
from granules_plugins.datasets.write.sink import FileSink


class NpySink(FileSink):
    def __init__(self, path: str, writer: str | None) -> None:
        _refuse_packed(path)
        super().__init__(path, writer)
        self._path = path
        self._form: Header | None = None

    def write(self, records: Any) -> None:
        rows = self._array(records)
        if not len(rows) and rows.ndim == 1:  # which says nothing of the rows to come
            return
        if self._form is None:
            with self.output.locked() as descriptor:
                if os.fstat(descriptor).st_size:
                    self._form = _header(descriptor, self._path)
                else:
                    header = Header.new(rows.dtype, rows.shape[1:])
                    self.output.append(descriptor, header.encode(self._path), 0)
                    self._form = header
        self.hold([self._cast(rows, self._form).tobytes()], len(rows))

    def frame(self, descriptor: int, data: bytes, records: int) -> tuple[bytes, bytes]:
        assert self._form
        path, size = self._path, os.fstat(descriptor).st_size
        if not size:
            return self._form._replace(rows=records).encode(path) + data, b""
        header = _header(descriptor, path)
        if header[:2] != self._form[:2]:
            raise DatasetError(f"{path}: the file was replaced by one with other rows")
        if size < header.end:
            raise DatasetError(f"{path}: the file is truncated")
        if system.read_at(descriptor, 6, header.end) == npy_format.MAGIC_PREFIX:
            raise DatasetError(f"{path}: it holds several arrays, so it cannot be appended to")
        if size > header.end:  # rows that a killed writer never counted
            os.ftruncate(descriptor, header.end)
        return data, header._replace(rows=header.rows + records).encode(path)

    def _array(self, records: Any) -> Array:
        given = records if isinstance(records, np.ndarray) else listed(self._path, records)
        try:
            rows = np.asarray(given)
        except ValueError:
            raise DatasetError(f"{self._path}: the rows are not all of one shape") from None
        if not rows.ndim:
            raise DatasetError(f"{self._path}: write takes rows; put a single value in [ ]")
        mixed = rows is not given and rows.dtype.kind in "US"
        if mixed:  # numpy turns numbers among strings into strings
            mixed = not all(isinstance(v, str | bytes) for v in np.array(given, object).flat)
        if rows.dtype.hasobject or mixed or np.ma.is_masked(given):
            raise DatasetError(
                f"{self._path}: rows must be all numbers or all strings, with no objects or mask"
            )
        return rows

    def _cast(self, rows: Array, form: Header) -> Array:
        if rows.shape[1:] == form.row:
            if rows.dtype == form.dtype:
                return rows
            kinds = {rows.dtype.kind, form.dtype.kind}
            if kinds <= set("biuf") or kinds in ({"c"}, {"U"}, {"S"}):
                with warnings.catch_warnings(action="ignore"):
                    cast = rows.astype(form.dtype)
                    back = cast.astype(rows.dtype)
                nan = rows.dtype.kind in "fc"
                if np.array_equal(cast, rows, nan) and np.array_equal(back, rows, nan):
                    return cast
        raise DatasetError(
            f"{self._path}: its rows are {form.form}, which cannot hold "
            f"these, of {rows.dtype} and shape {rows.shape[1:]}"
        )


class ArrayReplacement(FileReplacement):
    def __init__(self, paths: Paths, name: str, instances: int) -> None:
        _refuse_packed(paths.target(0))
        super().__init__(paths, name, instances, NpySink)

    def fill(self, draft: str, models: list[str]) -> None:
        header = Header.new(np.dtype(float), ())
        for path in models:
            with suppress(OSError, DatasetError), open(path, "rb") as file:
                header = Header.new(*_header(file.fileno(), path)[:2])
                break
        with open(draft, "wb") as file:
            file.write(header.encode(draft))


@blaming_output()
def _header(descriptor: int, path: str) -> Header:
    if (header := Header.read(descriptor, path)) is None:
        raise DatasetError(f"{path}: the file is truncated")
    return header


def _refuse_packed(path: str) -> None:
    if compressed(path):
        raise DatasetError(f"{path}: a packed array cannot be written; name a plain .npy file")
