"""Sinks that append to a file."""

import os
from abc import abstractmethod
from codecs import BOM_UTF8
from collections import deque
from typing import Any

from granules.plugin import Sink, system
from granules_plugins.datasets.lines.blocks import TextFile
from granules_plugins.datasets.packing import pack
from granules_plugins.datasets.paths import compressed
from granules_plugins.datasets.records import blaming_output
from granules_plugins.datasets.write.append import Appender, Rehearser
from granules_plugins.datasets.write.tables import encoded, taken

MOST_HELD = 8 << 20  # bytes, past which a write flushes


class FileSink(Sink):
    def __init__(self, path: str, writer: str | None) -> None:
        self.output = Appender(path, writer)
        self.done = self.output.done
        self._held: list[bytes] = []
        self._bytes = self._records = 0
        self._rehearsed = False

    @abstractmethod
    def frame(self, descriptor: int, data: bytes, records: int) -> tuple[bytes, bytes]:
        """What to append to the locked file for these records, and what to put over its start."""

    def seal(self, data: bytes) -> bytes:
        """The data for `frame`. The file is not locked yet, so writers do this side by side."""
        return data

    def hold(self, pieces: list[bytes], records: int) -> None:
        self._held += pieces or [b""]
        self._bytes += sum(map(len, pieces))
        self._records += records
        if self._bytes > MOST_HELD:
            self.flush()

    def flush(self) -> None:
        if self._rehearsed:  # one flush has shown what is wrong with the file, if anything is
            self._held, self._bytes, self._records = [], 0, 0
        if not self._held:
            return
        sealed = self.seal(b"".join(self._held))
        with blaming_output(), self.output.locked() as descriptor:
            data, header = self.frame(descriptor, sealed, self._records)
            held, records, before = self._held, self._records, self.output.done
            self._held, self._bytes, self._records = [], 0, 0
            try:
                self.output.append(descriptor, data, records, header)
            except OSError:
                if self.output.done == before:  # neither the file nor the journal has them
                    self._held, self._records = held, records
                raise
        self._rehearsed = isinstance(self.output, Rehearser)

    def close(self) -> None:
        self.flush()


def rehearsing(sink: Sink) -> Sink:
    """Makes a new `FileSink` check its records and drop them."""
    assert isinstance(sink, FileSink)
    sink.output = Rehearser(sink.output.path, None)
    return sink


class LineSink(FileSink):
    """Writes a line for each record. Each flush is packed by itself."""

    def __init__(self, file: TextFile, writer: str | None) -> None:
        super().__init__(file.path, writer)
        self.file = file
        self._checked = self._marked = False

    @abstractmethod
    def lines(self, records: list[Any]) -> bytes:
        """The lines of one or more records, in UTF-8. It raises `ValueError` for a bad one."""

    def table_lines(self, batch: Any) -> bytes:
        """As `lines`, for an Arrow record batch."""
        raise ValueError("its rows must be given as records")

    def write(self, records: Any) -> None:
        records = taken(self.file.path, records)
        self.hold(self.encode(records), len(records))

    def encode(self, records: Any) -> list[bytes]:
        """The bytes of a list of records or an Arrow table, in the file's encoding."""
        return encoded(
            self.file.path,
            records,
            lambda some: self._recoded(self.lines(some)),
            lambda batch: self._recoded(self.table_lines(batch)),
        )

    def _recoded(self, data: bytes) -> bytes:
        return data if self.file.encoding == "utf-8" else data.decode().encode(self.file.encoding)

    def heading(self) -> bytes:
        """What a new file starts with."""
        return b""

    def seal(self, data: bytes) -> bytes:
        self._marked = data.startswith(BOM_UTF8)
        return pack(self.file.path, data) if data and compressed(self.file.path) else data

    def frame(self, descriptor: int, data: bytes, records: int) -> tuple[bytes, bytes]:
        if last := self.last_byte(descriptor):
            before = b"\n" if data and last not in b"\r\n" else b""
        else:
            before = self.heading()
            if before.startswith(BOM_UTF8) if before else self._marked:
                before = BOM_UTF8 + before  # a reader drops the first one
        if compressed(self.file.path):
            self._checked |= bool(before or data)
            if before or not (data or os.fstat(descriptor).st_size):
                before = pack(self.file.path, before)
        return before + data, b""

    def last_byte(self, descriptor: int) -> bytes:
        size = os.fstat(descriptor).st_size
        if not size or not compressed(self.file.path):
            return system.read_at(descriptor, 1, max(size - 1, 0))
        if self._checked:
            return b"\n"
        # Unpacking it all also refuses a damaged file, after which nothing could be read back.
        last = b"".join(deque(self.file.chunks(), 1))[-1:]
        self._checked = last == b"\n"
        return last
