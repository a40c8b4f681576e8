"""Sinks that append to a file."""

import os
from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any

from granules.plugin import Sink
from granules_plugins.datasets.lines.blocks import TextFile
from granules_plugins.datasets.packing import pack
from granules_plugins.datasets.paths import compressed
from granules_plugins.datasets.records import blaming_output, converted, listed
from granules_plugins.datasets.write.append import Appender, Rehearser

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

    def hold(self, data: bytes, records: int) -> None:
        self._held.append(data)
        self._bytes += len(data)
        self._records += records
        if self._bytes > MOST_HELD:
            self.flush()

    def flush(self) -> None:
        if self._rehearsed:  # one flush has shown what is wrong with the file, if anything is
            self._held, self._bytes, self._records = [], 0, 0
        if not self._held:
            return
        with blaming_output(), self.output.locked() as descriptor:
            data, header = self.frame(descriptor, b"".join(self._held), self._records)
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
    """Writes the line that a function makes of each record. Each flush is packed by itself."""

    def __init__(self, file: TextFile, writer: str | None, line: Callable[[Any], str]) -> None:
        super().__init__(file.path, writer)
        self.file, self._line = file, line
        self._checked = False

    def write(self, records: Any) -> None:
        lines = converted(self.file.path, listed(self.file.path, records), self.encode)
        self.hold(b"".join(lines), len(lines))

    def encode(self, record: Any) -> bytes:
        return (self._line(record) + "\n").encode(self.file.encoding)

    def heading(self) -> bytes:
        """What a new file starts with."""
        return b""

    def frame(self, descriptor: int, data: bytes, records: int) -> tuple[bytes, bytes]:
        last = self.last_byte(descriptor)
        if not last:
            data = self.heading() + data
            if data.startswith(mark := "\ufeff".encode()):  # a reader drops the first one
                data = mark + data
        elif data and last not in b"\r\n":
            data = b"\n" + data
        if compressed(self.file.path) and (data or not os.fstat(descriptor).st_size):
            self._checked = bool(data)
            data = pack(self.file.path, data)
        return data, b""

    def last_byte(self, descriptor: int) -> bytes:
        size = os.fstat(descriptor).st_size
        if not size or not compressed(self.file.path):
            return os.pread(descriptor, 1, max(size - 1, 0))
        if self._checked:
            return b"\n"
        # Unpacking it all also refuses a damaged file, after which nothing could be read back.
        last = b"".join(deque(self.file.chunks(), 1))[-1:]
        self._checked = last == b"\n"
        return last
