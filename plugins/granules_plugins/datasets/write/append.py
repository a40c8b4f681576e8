"""Appending to a file that several processes share, once only if the writer has a name.

Every append holds the file's `flock`, which the system frees if its holder dies. A named writer
first puts its new count and the bytes to come in a journal beside the file. That is the moment of
commit: whoever next takes the lock finishes an append that was cut short. Finishing, unlike cutting
back, takes nothing away from a reader that follows the file.

The journal is a line of JSON, and then the bytes of an append that is under way.
"""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile
from typing import Any

from granules import DatasetError
from granules.plugin import system
from granules_plugins.datasets.paths import naming
from granules_plugins.datasets.records import blaming_output


class Appender:
    """A file to append to. It is open only while locked, so it may be rotated between appends."""

    def __init__(self, path: str, writer: str | None) -> None:
        self.path, self._writer = path, writer
        self._journal = journal_of(path)
        self._counts: dict[str, int] = {}
        self.done = 0
        """The records that the writer has committed."""
        if writer is not None and os.path.exists(self._journal):
            with self.locked():
                self.done = self._counts.get(writer, 0)

    @contextmanager
    def locked(self) -> Iterator[int]:
        with naming(self.path):
            descriptor = system.open_file(self.path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
            try:
                lock(descriptor)
                with blaming_output():
                    self._recover(descriptor)
                yield descriptor
            finally:
                os.close(descriptor)

    def append(self, descriptor: int, data: bytes, records: int, header: bytes = b"") -> None:
        """Adds `data` at the end, and then puts `header` over the start."""
        if self._writer is None:
            _extend(descriptor, data, header)
            return
        if self._counts.get(self._writer, 0) != self.done:
            raise DatasetError(f"{self.path}: another process is writing as {self._writer!r}")
        self._counts[self._writer] = self.done + records
        start = os.fstat(descriptor).st_size
        self._save(descriptor, {"start": start, "header": header.hex()}, data)
        self.done += records
        self._finish(descriptor, data, header)

    def _finish(self, descriptor: int, data: bytes, header: bytes) -> None:
        _extend(descriptor, data, header)
        system.sync(descriptor)
        self._save(descriptor, None, b"")

    def _recover(self, descriptor: int) -> None:
        try:
            with open(self._journal, "rb") as file:
                state, data = json.loads(file.readline()), file.read()
            self._counts, append = state["done"], state["append"]
        except FileNotFoundError:
            self._counts = {}
            return
        except (ValueError, KeyError, TypeError):
            raise DatasetError(f"{self._journal}: the journal is damaged") from None
        if append is None:
            return
        there = system.read_at(descriptor, len(data), append["start"])
        if os.fstat(descriptor).st_size < append["start"] or not data.startswith(there):
            raise DatasetError(
                f"{self.path}: a write was cut short at byte {append['start']}, and the file has "
                f"been changed since; the records of that write are in {self._journal}"
            )
        self._finish(descriptor, data[len(there) :], bytes.fromhex(append["header"]))

    def _save(self, descriptor: int, append: dict[str, Any] | None, data: bytes) -> None:
        state = json.dumps({"format": 1, "done": self._counts, "append": append})
        mode = os.fstat(descriptor).st_mode & 0o666  # it holds records, so it is as private
        new = self._journal + "-new"
        created = system.open_file(new, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode)
        try:
            with open(created, "wb") as file:
                file.writelines([state.encode(), b"\n", data])
                file.flush()
                system.sync(created)
        except OSError:  # it would keep a full disk full
            os.unlink(new)
            raise
        system.replace(new, self._journal)
        if append is not None:  # if the other rename is lost, recovery finds the append whole
            sync(os.path.dirname(self.path))


class Rehearser(Appender):
    """Shows a sink the file as it is, but makes none and appends nothing."""

    @contextmanager
    def locked(self) -> Iterator[int]:
        if os.path.exists(self.path):
            with super().locked() as descriptor:
                yield descriptor
        else:
            with naming(self.path), TemporaryFile(dir=os.path.dirname(self.path)) as empty:
                yield empty.fileno()

    def append(self, descriptor: int, data: bytes, records: int, header: bytes = b"") -> None:
        pass


def journal_of(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name}.granules")


def sync(*paths: str) -> None:
    """Waits until files, or the entries of folders, are on disk."""
    for path in paths:
        system.sync_path(path)


def lock(descriptor: int) -> None:
    """Waits in short sleeps, between which a cancel can interrupt."""
    pause = 0.0002
    while not system.try_lock(descriptor):
        time.sleep(pause)
        pause = min(pause * 2, 0.005)


def _extend(descriptor: int, data: bytes, header: bytes) -> None:
    size, left = os.fstat(descriptor).st_size, memoryview(data)
    try:
        while left:
            left = left[os.write(descriptor, left) :]
    except BaseException:  # a full disk or a cancel must not leave half a record
        os.ftruncate(descriptor, size)
        raise
    if header:
        system.overwrite_start(descriptor, header)
