"""A subscription's messages, from their arrival until the broker has their acknowledgements.

Messages are numbered as they arrive, and four counts pass over them: `received`, `taken` by the
task, `committed` by the job, and `acknowledged` to the broker.

After a lost connection, the broker first sends again what it has no acknowledgement for, with the
same packet ids and marked as duplicates. So each message leaves a stamp, of its packet id and its
checksum, and a cursor holds the stamps of those that may come again. One that does is numbered anew
and acknowledged in its turn, but is not given to the task.
"""

import sys
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias
from zlib import crc32

WINDOW = 20_000  # unacknowledged messages; well under the 65,535 packet ids, which come round
MOST_BYTES = 16 << 20  # of the messages that wait for the task

Cursor: TypeAlias = tuple[int, bytes]
"""The messages taken, and the stamps of the last of them."""


class Taken(NamedTuple):
    """Neighbouring messages. A payload of None is not for the task."""

    topics: list[str]
    payloads: list[Any]


class Inbox:
    """Its owner holds a lock around each use."""

    def __init__(self, cursor: Cursor | None) -> None:
        count, stamps = cursor or (0, b"")
        self.stamps = _little_endian(array("Q", stamps))
        self.first = count - len(self.stamps)  # the number of `stamps[0]`
        self.received = self.taken = self.committed = self.acknowledged = count
        self.topics: list[str] = []
        self.payloads: list[bytes | None] = []
        self.bytes_received = self.bytes_taken = 0
        self.expected: set[int] = set()  # the stamps of what may come again
        self.repeats_end = 0  # the number after the last message that came again

    def reconnect(self, same_session: bool) -> None:
        """What came on an earlier connection is acknowledged only if it comes again."""
        self.expected = set(self.stamps) if same_session else set()
        self.acknowledged = self.received

    def receive(self, messages: Sequence[Any], unwanted: Sequence[int]) -> None:
        """`unwanted` are the indices of those that are only to be acknowledged."""
        topics = [message.topic for message in messages]
        payloads = [message.payload for message in messages]
        stamps = [
            crc32(payload, crc32(topic.encode())) << 16 | message.mid  # which is 0 with QoS 0
            for message, topic, payload in zip(messages, topics, payloads, strict=True)
        ]
        for index, message in enumerate(messages if self.expected else ()):
            if message.dup and stamps[index] in self.expected:
                payloads[index], self.repeats_end = None, self.received + index + 1
            elif message.qos and not message.dup:
                self.expected = set()
                break
        for index in unwanted:
            payloads[index] = None
        self.stamps.extend(stamps)
        self.topics += topics
        self.payloads += payloads
        self.received += len(messages)
        self.bytes_received += _size(topics, payloads)

    def peek(self, limit: int) -> Taken:
        return Taken(self.topics[:limit], self.payloads[:limit])

    def take(self, count: int) -> Cursor:
        self.bytes_taken += _size(*self.peek(count))
        del self.topics[:count], self.payloads[:count]
        self.taken += count
        return self.taken, _little_endian(self.stamps[: self.taken - self.first]).tobytes()

    def acknowledge(self, count: int) -> list[int]:
        """The packet ids that are still to be acknowledged, among the first `count` messages."""
        if count <= self.acknowledged:
            return []
        stamps = self.stamps[self.acknowledged - self.first : count - self.first]
        self.acknowledged = count
        return [id for stamp in stamps if (id := stamp & 0xFFFF)]

    def forget(self, count: int) -> None:
        """The broker has the acknowledgements of the first `count`."""
        if (count := min(count, self.taken)) >= max(self.repeats_end, self.first):
            del self.stamps[: count - self.first]
            self.first = count

    def is_full(self) -> bool:
        return (
            self.received - min(self.acknowledged, self.taken) >= WINDOW
            or self.bytes_received - self.bytes_taken >= MOST_BYTES
        )


def _size(topics: list[str], payloads: list[Any]) -> int:
    return sum(map(len, topics)) + sum(map(len, filter(None, payloads)))


def _little_endian(stamps: "array[int]") -> "array[int]":
    if sys.byteorder == "big":
        stamps.byteswap()
    return stamps
