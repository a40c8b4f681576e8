"""The values for one stage of a job with checkpoints, kept until a checkpoint has taken them.

Values are numbered as they arrive, and an instance's position is the number of the last that it
took. Each instance has a line of values. The file does not depend on how many there are, so a stage
may change its size. A value is in the file before its publish returns. The file is part of the
stored format: a series of these records.

    ("value", *entry)            an `Entry`, and then perhaps the fields of "writer"
    ("first", index, n, size)    that instance of a stage of that size has let go of all up to n
    ("closed", index)            its topic has been closed, or with None that of all
    ("writer", name, count)      how many of a checkpointed job's values have been published

Format 2 had `("value", index, data)` and `("first", index, n)`, and numbered each line by itself.
"""

import os
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any, Final, TypeAlias

from granules import CheckpointError, DatasetError
from granules.plugin import Channel, Channels, Packed, system
from granules.plugin.topics import stranded
from granules_plugins.streams.direct.endpoint import Credit
from granules_plugins.streams.direct.entries import (
    ADDRESSED,
    UNKNOWN,
    Earlier,
    Entry,
    split_key,
    with_number,
)
from granules_plugins.streams.direct.records import encode_record, read_records
from granules_plugins.streams.direct.table import CAPACITY

MOST: Final = 1 << 30

Arrival: TypeAlias = tuple[int, Packed, tuple[str, int] | tuple[()]]
"""An instance's index, a value for it, and its writer's name and count, if it has a writer."""


class Journal:
    """It changes its file only after a `sync`. All but that and its constructor hold the lock."""

    def __init__(self, channels: Channels, path: str, topic: str, size: int) -> None:
        self.channels, self.path, self.topic, self.size = channels, Path(path), topic, size
        self.lines: dict[int, Line] = {}  # also of the instances that other sizes have
        self.floors: dict[tuple[int, int], int] = {}  # by size and index, as in "first"
        self.ends: set[int | None] = set()  # as in "closed"
        self.writers: dict[str, int] = {}
        self.owing: set[Line] = set()  # those that withhold credit, as they are full
        self.backlog = self.length = 0  # bytes of values, and of the file
        self.since: list[bytes] | None = None  # what is written while the file is being rewritten
        self.torn, self.closed, self.fd = True, False, -1
        self.last = time.time_ns()  # so that numbers rise even if the file is removed
        counts, entries = Counter[int](), []
        for kind, *fields in read_records(self.path):
            if kind == "writer":
                self.writers[fields[0]] = fields[1]
            elif kind == "value":
                counts[fields[0]] += 1
                entries.append(Entry._make([*fields, counts[fields[0]], UNKNOWN][:4]))
                if len(fields) > 4:
                    self.writers[fields[4]] = fields[5]
            elif kind == "first":
                index, counts[fields[0]], of = [*fields, 0][:3]
                self.floors[of, index] = counts[index]
            else:
                self.ends.add(fields[0] if "{index}" in topic else None)
        self.keep(entries)
        self.last = max([self.last, *self.floors.values()])

    def line(self, index: int) -> "Line":
        return self.lines.get(index) or self.lines.setdefault(index, Line(self, index))

    def is_closed(self, index: int) -> bool:
        return None in self.ends or index in self.ends

    def entry(self, home: int, message: bytes) -> Entry:
        key, data = split_key(message)
        self.last += 1
        return Entry(home, data, self.last, ADDRESSED if "{index}" in self.topic else key)

    def add(self, arrivals: Sequence[Arrival]) -> None:
        """Publishes in the host. A value and its count are one record, so no crash parts them."""
        if self.backlog > MOST:
            raise CheckpointError(
                f"more than {MOST:,} bytes of a stream wait for its subscriber's next checkpoint"
            )
        entries, records = [], []
        for home, (encoded, _, buffers), writer in arrivals:
            entries.append(self.entry(home, bytes(buffers[0]) if buffers else encoded))
            records.append(("value", *entries[-1], *writer))
        self.write(*records)
        self.writers.update(writer for _, _, writer in arrivals if writer)
        self.keep(entries)

    def keep(self, entries: Iterable[Entry]) -> None:
        shares = defaultdict[int, list[Entry]](list)
        for entry in entries:
            self.last = max(self.last, entry.number)
            shares[entry.owner(self.size)].append(entry)
        for index, share in shares.items():
            self.line(index).extend(share)

    def deal(self, size: int) -> None:
        """Makes its lines those of a stage of that size."""
        if size != self.size:
            entries, self.size, self.backlog = self._entries(), size, 0
            for line in self.lines.values():
                line.detach()
                line.values, line.waiting, line.name = deque(), 0, None
            self.keep(entries)

    def refusal(self, size: int, earlier: Earlier, passed: int = 0) -> DatasetError | None:
        """Why a stage that has changed to that size cannot take the values after `passed`."""
        for entry in self._entries() if earlier else ():
            if entry.number <= passed or entry.was_taken(earlier):
                continue
            if entry.key == UNKNOWN and "{index}" not in self.topic and size != len(earlier[0]):
                return DatasetError(
                    f"values wait on the topic {self.topic!r} that an earlier release stored "
                    "without their keys: let the stage take them before it changes its size"
                )
            if (index := entry.owner(size)) >= size:
                return stranded(self.topic, index)
        return None

    def has_all_after(self, index: int, position: int, earlier: Earlier) -> bool:
        """It has not, if the instance resumes from a checkpoint before the last."""
        for (size, other), floor in self.floors.items():
            if other == index or size not in (0, self.size):
                alike = [
                    one[other] for one in earlier if size in (0, len(one)) and other < len(one)
                ]
                if max([position, *alike]) < floor:
                    return False
        return True

    def let_go(self, earlier: Earlier) -> None:
        """Of what the instances of earlier sizes took."""
        floors = [((len(one), index), n) for one in earlier for index, n in enumerate(one)]
        if risen := [(place, n) for place, n in floors if n > self.floors.get(place, 0)]:
            self.floors |= dict(sorted(risen))
            for line in self.lines.values():
                line.values = deque(one for one in line.values if not one.was_taken(earlier))
            self.backlog = sum(entry.weight() for entry in self._entries())

    def write(self, *records: tuple[Any, ...]) -> None:
        """If that fails, the file is left as it was."""
        data = b"".join(map(encode_record, records))
        try:
            if system.write_at(self.fd, data, self.length) < len(data):
                system.write_at(self.fd, b"\0", self.length + len(data))  # which gives the reason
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
            system.sync(self.fd)

    def close(self) -> None:
        self.closed = True
        if self.fd >= 0:
            os.close(self.fd)
        for line in self.lines.values():
            line.detach()

    def _entries(self) -> list[Entry]:
        every = (entry for line in self.lines.values() for entry in line.values)
        return sorted(every, key=lambda entry: entry.number)

    def _rewrite(self) -> None:
        with self.channels.lock:
            records: list[tuple[Any, ...]] = [("writer", *item) for item in self.writers.items()]
            records += [("first", index, n, size) for (size, index), n in self.floors.items()]
            records += [("value", *entry) for entry in self._entries()]
            records += [("closed", index) for index in self.ends]
            self.since, torn, self.torn = [], self.torn, False
        part = self.path.with_suffix(".part")
        try:
            with open(
                part, "wb", opener=lambda path, flags: system.open_file(path, flags, 0o600)
            ) as file:
                file.writelines(map(encode_record, records))
                file.flush()
                system.sync(file.fileno())
                with self.channels.lock:
                    file.writelines(self.since)
                    file.flush()
                    if not self.closed:
                        self._swap(part, file.fileno())
                        self.length, torn = file.tell(), False
        finally:
            self.since, self.torn = None, self.torn or torn
            part.unlink(missing_ok=True)

    def _swap(self, part: Path, descriptor: int) -> None:
        """The old file is closed first, since not every system can replace one that is open."""
        old, self.fd = self.fd, -1
        if old >= 0:
            os.close(old)
        try:
            system.replace(part, self.path)
        except OSError:
            if old >= 0:
                self.fd = system.open_file(self.path, os.O_WRONLY)
            raise
        self.fd = os.dup(descriptor)


class Line:
    """One instance's values. It is the host's own `Channel` to it, and the nodes' `Receiver`.

    While a stage changes its size, a value that comes to one line may belong in another.
    """

    def __init__(self, journal: Journal, index: int) -> None:
        self.journal, self.channels, self.index = journal, journal.channels, index
        self.values: deque[Entry] = deque()
        self.waiting = 0  # bytes, which matter until it has an inbox
        self.sealed = False
        self.credits: dict[int, Credit] = {}
        self.channel: Channel | None = None
        self.name: Any = None  # of the instance's inbox
        self.earlier: Earlier = ()  # the inbox's, until it has committed

    @property
    def full(self) -> bool:
        return self.channel.full if self.channel else self.waiting >= CAPACITY

    @property
    def room(self) -> int:
        return 0  # a publish must wait until the journal has it

    def put(self, value: Packed) -> None:
        self.put_all([value])

    def put_all(self, values: Sequence[Packed]) -> None:
        self.journal.add([(self.index, value, ()) for value in values])

    def extend(self, entries: Sequence[Entry]) -> None:
        weight = sum(map(Entry.weight, entries))
        self.values += entries
        self.waiting += weight
        self.journal.backlog += weight
        if channel := self.channel:
            packed = map(self.channels.pack, map(with_number, entries))
            for has_buffers, values in groupby(packed, lambda value: bool(value[2])):
                if has_buffers:
                    for value in values:
                        channel.put(value)
                else:
                    channel.put_all(list(values))

    def receive(self, sender: int, name: Any, values: list[Any], size: int) -> None:
        entries = [self.journal.entry(self.index, one) for one in self.channels.unpack(values)]
        self.journal.note(*(("value", *entry) for entry in entries))
        self.journal.keep(entries)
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

    def replay(self, name: Any, position: int, earlier: Earlier) -> None:
        """Sends a new inbox all that follows its position."""
        self.detach()
        journal = self.journal
        failure = None if self.index else journal.refusal(journal.size, earlier, position)
        if failure or not journal.has_all_after(self.index, position, earlier):
            cause = failure or "the stream's values since this checkpoint are no longer kept"
            self.channels.tell(name[2], ("over", name, str(cause)))
            return
        journal.last = max(journal.last, position, *map(max, earlier))
        self.name, self.earlier = name, earlier
        self.channel = self.channels.open(name[2], name, CAPACITY)
        for entry in self.values:
            if entry.number > position and not entry.was_taken(earlier):
                self.channel.put(self.channels.pack(with_number(entry)))
        if self.sealed:
            self.seal()

    def commit(self, position: int) -> None:
        journal, earlier, self.earlier = self.journal, self.earlier, ()
        journal.let_go(earlier)
        place = journal.size, self.index
        journal.floors[place] = max(position, journal.floors.get(place, 0))
        while self.values and self.values[0].number <= position:
            journal.backlog -= self.values.popleft().weight()

    def detach(self) -> None:
        if self.channel:
            self.channel.close()
        self.channel = None

    def close(self) -> None:
        """The host publishes to it no longer."""
