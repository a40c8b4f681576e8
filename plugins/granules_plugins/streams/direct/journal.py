"""The values for one stage of a job with checkpoints, kept until a checkpoint has taken them.

Each instance has a line of values, numbered from the first that it ever had, so its position is one
number. A value is in the journal's file before its publish returns. The file is part of the stored
format: a series of records, each a length, a CRC-32 and a pickle of one of these tuples.

    ("value", index, data)       the next value of a line, frozen
    ("first", index, number)     the number of that line's next value, at the start of the file
    ("closed", index)            its topic has been closed
    ("writer", name, count)      how many of a checkpointed job's values have been published
"""

import os
import pickle
import struct
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, Final

from granules import CheckpointError
from granules.plugin import Channel, Channels, Packed
from granules_plugins.streams.direct.endpoint import Credit
from granules_plugins.streams.direct.table import CAPACITY

MOST: Final = 1 << 30
_HEAD: Final = struct.Struct("<QI")
_OVERHEAD: Final = 64


class Journal:
    """All but its constructor and `sync` hold the lock."""

    def __init__(self, channels: Channels, path: str, size: int) -> None:
        self.channels, self.path = channels, Path(path)
        self.lines = [Line(self, index) for index in range(size)]
        self.writers: dict[str, int] = {}
        self.owing: set[Line] = set()  # those that withhold credit, as they are full
        self.backlog = self.length = 0  # bytes of values, and of the file
        self.since: list[bytes] | None = None  # what is written while the file is being rewritten
        self.torn = self.closed = False
        self.fd = -1
        for kind, *fields in self._read():
            if kind == "writer":
                self.writers[fields[0]] = fields[1]
            elif kind == "value":
                self.lines[fields[0]].keep(fields[1])
            elif kind == "first":
                self.lines[fields[0]].first = fields[1]
            else:
                self.lines[fields[0]].closed = True
        self._rewrite()

    def write(self, *records: tuple[Any, ...]) -> None:
        """If that fails, the file is left as it was."""
        data = b"".join(map(_record, records))
        try:
            if os.pwrite(self.fd, data, self.length) < len(data):
                os.pwrite(self.fd, b"\0", self.length + len(data))  # which gives the reason
                raise OSError(0, "the disk is full")
        except OSError as error:
            with suppress(OSError):
                os.ftruncate(self.fd, self.length)
            raise CheckpointError(f"{self.path} cannot be written: {error.strerror}") from None
        self.length += len(data)
        if self.since is not None:
            self.since.append(data)

    def note(self, *records: tuple[Any, ...]) -> None:
        """As `write`, where nobody waits for the answer. After a failure, `sync` writes it all."""
        try:
            self.write(*records)
        except CheckpointError:
            self.torn = True

    def sync(self) -> None:
        if self.torn or self.length > 2 * self.backlog + CAPACITY:
            self._rewrite()
        else:
            os.fsync(self.fd)

    def close(self) -> None:
        self.closed = True
        os.close(self.fd)
        for line in self.lines:
            line.detach()

    def _read(self) -> Iterator[tuple[Any, ...]]:
        """Up to a last record that a crash cut short."""
        broken = False
        with suppress(FileNotFoundError), open(self.path, "rb") as file:
            if (status := os.fstat(file.fileno())).st_uid not in (os.geteuid(), 0):
                raise CheckpointError(f"{self.path} belongs to another user, and is not trusted")
            while len(head := file.read(_HEAD.size)) == _HEAD.size:
                length, checksum = _HEAD.unpack(head)
                data = file.read(min(length, status.st_size))
                if not data:
                    break
                if zlib.crc32(data) != checksum:
                    broken = True
                elif broken:
                    raise CheckpointError(
                        f"{self.path} is damaged, and a value of the stream is lost: put the file "
                        "back, or remove it to go on without the values that wait in it"
                    )
                else:
                    yield pickle.loads(data)

    def _rewrite(self) -> None:
        with self.channels.lock:
            records: list[tuple[Any, ...]] = [("writer", *item) for item in self.writers.items()]
            for line in self.lines:
                records += [("first", line.index, line.first)] * bool(line.first)
                records += [("value", line.index, data) for data in line.values]
                records += [("closed", line.index)] * line.closed
            self.since, torn, self.torn = [], self.torn, False
        part = self.path.with_suffix(".part")
        try:
            with open(part, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.writelines(map(_record, records))
                file.flush()
                os.fsync(file.fileno())
                with self.channels.lock:
                    file.writelines(self.since)
                    file.flush()
                    if not self.closed:
                        part.replace(self.path)
                        if self.fd >= 0:
                            os.close(self.fd)
                        self.fd, self.length, torn = os.dup(file.fileno()), file.tell(), False
        finally:
            self.since, self.torn = None, self.torn or torn
            part.unlink(missing_ok=True)


class Line:
    """One instance's values. It is the host's own `Channel` to it, and the nodes' `Receiver`."""

    def __init__(self, journal: Journal, index: int) -> None:
        self.journal, self.channels, self.index = journal, journal.channels, index
        self.values: deque[bytes] = deque()
        self.first = 0  # the number of `values[0]`
        self.waiting = 0  # bytes, which matter until it has an inbox
        self.closed = self.sealed = False
        self.credits: dict[int, Credit] = {}
        self.channel: Channel | None = None
        self.name: Any = None  # of the instance's inbox

    @property
    def full(self) -> bool:
        return self.channel.full if self.channel else self.waiting >= CAPACITY

    @property
    def room(self) -> int:
        return 0  # a publish must wait until the journal has it

    def put(self, value: Packed, *beside: tuple[Any, ...]) -> None:
        """A publish in the host."""
        data = bytes(value[2][0]) if value[2] else value[0]
        if self.journal.backlog > MOST:
            raise CheckpointError(
                f"more than {MOST:,} bytes of a stream wait for its subscriber's next checkpoint"
            )
        self.journal.write(("value", self.index, data), *beside)
        self.keep(data)

    def put_all(self, values: Sequence[Packed]) -> None:
        for value in values:
            self.put(value)

    def keep(self, data: bytes) -> None:
        self.values.append(data)
        self.journal.backlog += len(data) + _OVERHEAD
        self.waiting += len(data) + _OVERHEAD
        if self.channel:
            self.channel.put(self.channels.pack(data))

    def receive(self, sender: int, name: Any, values: list[Any], size: int) -> None:
        values = self.channels.unpack(values)
        self.journal.note(*(("value", self.index, data) for data in values))
        for data in values:
            self.keep(data)
        self.credits.setdefault(sender, Credit(sender, name)).owed += size
        self.pay()

    def pay(self) -> None:
        if self.full:
            self.journal.owing.add(self)
            return
        self.journal.owing.discard(self)
        for credit in self.credits.values():
            credit.pay(self.channels)

    def seal(self) -> None:
        self.sealed = True
        if self.channel:
            self.channels.tell(self.name[2], ("over", self.name, None))

    def replay(self, name: Any, position: int) -> None:
        """Sends a new inbox all that follows its position."""
        self.detach()
        if position < self.first:
            failure = "the stream's values since this checkpoint are no longer kept"
            self.channels.tell(name[2], ("over", name, failure))
            return
        if position > self.first + len(self.values):  # a power cut took values that it has had
            self.commit(self.first + len(self.values))
            self.first, self.journal.torn = position, True
        self.name, self.channel = name, self.channels.open(name[2], name, CAPACITY)
        for data in islice(self.values, position - self.first, None):
            self.channel.put(self.channels.pack(data))
        if self.sealed:
            self.seal()

    def commit(self, position: int) -> None:
        while self.first < position:
            self.first += 1
            self.journal.backlog -= len(self.values.popleft()) + _OVERHEAD

    def detach(self) -> None:
        if self.channel:
            self.channel.close()
        self.channel = None

    def close(self) -> None:
        """The host publishes to it no longer."""


def _record(record: tuple[Any, ...]) -> bytes:
    data = pickle.dumps(record, 5)
    return _HEAD.pack(len(data), zlib.crc32(data)) + data
