"""The reader of followed .npy files, which grow as the `npy` sink writes them."""

import os
import zlib
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np

from granules import DatasetError
from granules.plugin import Batch, Reader
from granules_plugins.datasets.follow.listing import Listing, Signature, signature, watch_paths
from granules_plugins.datasets.follow.log_file import OpenFile, open_file
from granules_plugins.datasets.npy.header import BATCH_BYTES, Array, Header
from granules_plugins.datasets.paths import Paths, compressed


class ArrayFollower(Reader):
    """Its cursor has, for each path, the rows read and a checksum of the last."""

    def __init__(
        self, paths: Paths, share: dict[str, int], cursor: Any, notify: Callable[[], None]
    ) -> None:
        self._patterns, self._share = paths.patterns(), share
        self._places: dict[str, tuple[int, int]] = dict(cursor["files"]) if cursor else {}
        self._drained: dict[str, Signature | None] = {}
        self._empty: Array = np.empty(0)
        self._watch = watch_paths(paths, True, notify, cursor is None and not share["index"])

    def read(self, limit: int | None) -> Batch:
        files = Listing(self._patterns, logs=False).files
        self._drained = {path: was for path, was in self._drained.items() if path in files}
        self._places = {path: was for path, was in self._places.items() if path in files}
        for path, found in files.items():
            ours = zlib.crc32(os.fsencode(path)) % self._share["of"] == self._share["index"]
            if not ours or self._drained.get(path) == signature(found):
                continue
            if compressed(path):
                raise DatasetError(f"{path}: a packed array cannot be followed")
            if file := open_file(path):
                with closing(file):
                    rows = self._take(file, limit) if _has_header(file) else self._empty
                if len(rows):
                    return Batch(rows, {"files": dict(self._places)}, True)
            self._drained[path] = signature(found)
        return Batch(self._empty, {"files": dict(self._places)}, False)

    def close(self) -> None:
        self._watch.close()

    def _take(self, file: OpenFile, limit: int | None) -> Array:
        header = Header.read(file.descriptor, file.path)
        width, present = header.row_bytes, header.present(file.descriptor)
        done, check = self._places.get(file.path, (0, 0))
        start = header.size + done * width
        if done > present or (done and zlib.crc32(file.read(start - width, width)) != check):
            raise DatasetError(
                f"{file.path}: the array was replaced, but a followed one may only grow"
            )
        self._empty = np.empty((0, *header.row), header.dtype)
        most = (1 << 30 if limit else BATCH_BYTES) // max(width, 1) or 1
        count = min(present - done, most, limit or most)
        if not count:
            return self._empty
        data = bytearray(file.read(start, count * width))
        self._places[file.path] = done + count, zlib.crc32(data[-width:])
        return np.ndarray((count, *header.row), header.dtype, data)


def _has_header(file: OpenFile) -> bool:
    top = file.top(1 << 16)
    return b"\n" in top[10:] or len(top) == 1 << 16
