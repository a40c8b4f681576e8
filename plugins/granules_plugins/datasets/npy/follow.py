"""The reader of followed .npy files, which grow as the `npy` sink writes them."""

import os
import zlib
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from granules import DatasetError
from granules.plugin import Batch, Reader
from granules_plugins.datasets.follow.cursors import Layers, layered, merged, relocated
from granules_plugins.datasets.follow.listing import Listing, Signature, signature, watch_paths
from granules_plugins.datasets.follow.log_file import OpenFile, open_file
from granules_plugins.datasets.follow.watcher import Pace
from granules_plugins.datasets.npy.header import BATCH_BYTES, Array, Header
from granules_plugins.datasets.paths import Paths, compressed


class ArrayFollower(Reader):
    """Its cursor has, for each file, the rows read and a checksum of the last.

    A file goes by the path that it would have had when the job began, wherever its folder is now.
    """

    def __init__(
        self, paths: Paths, share: dict[str, Any], cursor: Any, notify: Callable[[], None]
    ) -> None:
        self._patterns, self._share = paths.patterns(), share
        self._folders = paths.folders()
        self._layers = _layers_of(cursor or share.get("start"))
        self._places: dict[str, tuple[int, int]] = merged(self._layers)
        self._drained: dict[str, Signature | None] = {}
        self._todo: OrderedDict[str, Signature | None] = OrderedDict()
        self._names: dict[str, str] = {}  # of its own files, by path
        self._latest: Callable[[str], float] | None = None
        self._notify, self._news = notify, True
        self._empty: Array = np.empty(0)
        self._watch = watch_paths(paths, True, self._heard, cursor is None and not share["index"])
        self._pace = Pace()

    def _heard(self) -> None:
        self._news = True
        self._notify()

    def read(self, limit: int | None) -> Batch:
        if scanned := not self._todo or bool(self._latest and self._news):
            self._watch.again(self._pace.run(self._scan))
        while self._todo:
            path = self._choose()
            if compressed(path):
                raise DatasetError(f"{path}: a packed array cannot be followed")
            if file := open_file(path):
                with closing(file):
                    rows, last = self._take(file, limit)
                if len(rows):
                    if last:
                        del self._todo[path]
                    self.origin = self._names[path]
                    return Batch(rows, {"layers": self._layers}, True)
            self._drained[path] = self._todo.pop(path)
        return Batch(self._empty, {"layers": self._layers}, not scanned)

    def origins(self) -> Collection[str]:
        return self._names.values()

    def order_by(self, latest: Callable[[str], float]) -> None:
        self._latest = latest

    def close(self) -> None:
        self._watch.close()

    def _name(self, path: str) -> str:
        return relocated(path, self._folders, self._share.get("folders", self._folders))

    def _choose(self) -> str:
        if (latest := self._latest) is None:
            return next(iter(self._todo))
        return min(self._todo, key=lambda path: latest(self._names[path]))

    def _scan(self) -> None:
        self._news = False
        files = Listing(self._patterns, logs=False).files
        names = {self._name(path): path for path in files}
        self._drained = {path: was for path, was in self._drained.items() if path in files}
        self._places = {name: was for name, was in self._places.items() if name in names}
        self._layers = (dict(self._places),)
        awaited = {
            self._name(path): path
            for path, pattern in self._patterns
            if not pattern and not os.path.exists(path)
        }
        index, size = self._share["index"], self._share["of"]
        self._names = {
            path: name for name, path in (awaited | names).items() if _owner(name, size) == index
        }
        states = {path: signature(files[path]) for path in self._names if path in files}
        self._todo = OrderedDict(
            (path, state) for path, state in states.items() if self._drained.get(path) != state
        )

    def _take(self, file: OpenFile, limit: int | None) -> tuple[Array, bool]:
        """The next rows, and whether they are the last that the file has now."""
        if (header := Header.read(file.descriptor, file.path)) is None:
            return self._empty, True
        name = self._name(file.path)
        width, present = header.row_bytes, header.present(file.descriptor)
        done, check = self._places.get(name, (0, 0))
        start = header.size + done * width
        if done > present or (done and zlib.crc32(file.read(start - width, width)) != check):
            raise DatasetError(
                f"{file.path}: the array was replaced, but a followed one may only grow"
            )
        self._empty = np.empty((0, *header.row), header.dtype)
        most = (1 << 30 if limit else BATCH_BYTES) // max(width, 1) or 1
        count = min(present - done, most, limit or most)
        if not count:
            return self._empty, True
        data = bytearray(file.read(start, count * width))
        self._places[name] = done + count, zlib.crc32(data[-width:])
        self._layers = layered(self._layers, {name: self._places[name]})
        return np.ndarray((count, *header.row), header.dtype, data), done + count == present


def cursor_at_end(paths: Paths) -> dict[str, Any]:
    """A cursor, for any instance, past all the rows that are there now."""
    places = {}
    for path in Listing(paths.patterns(), logs=False).files:
        if not compressed(path) and (file := open_file(path)):
            with closing(file):
                header = Header.read(file.descriptor, path)
                if header and (rows := header.present(file.descriptor)):
                    last = file.read(header.size + (rows - 1) * header.row_bytes, header.row_bytes)
                    places[path] = rows, zlib.crc32(last)
    return {"layers": (places,)}


def cursor_past(cursors: Sequence[Any]) -> dict[str, Any]:
    """A cursor, for any instance, past the rows that a stage's instances have read between them."""
    places = {
        name: place
        for index, cursor in enumerate(cursors)
        for name, place in merged(_layers_of(cursor)).items()
        if _owner(name, len(cursors)) == index
    }
    return {"layers": (places,)}


def _layers_of(cursor: Any) -> Layers:
    return tuple(cursor.get("layers", [cursor.get("files")])) if cursor else ()


def _owner(name: str, instances: int) -> int:
    return zlib.crc32(os.fsencode(name)) % instances
