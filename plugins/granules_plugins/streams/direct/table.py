"""Who subscribes to what, as one rank knows it, and which channel a value takes to each."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Final, NamedTuple, TypeAlias

from granules.plugin import Channel
from granules.plugin.topics import is_pattern, matcher, owner

CAPACITY: Final = 1 << 20
"""Bytes that may wait for one instance from one publishing process."""

_MOST_CACHED: Final = 200_000
_MOST_KEYS: Final = 1 << 15

Part: TypeAlias = tuple[int, int | None]
"""A claim, and one of its instances or None for all."""

Form: TypeAlias = tuple[bool, bool]
"""How a subscriber wants its values: whether with their topics, and whether for a journal."""


class Subscriber(NamedTuple):
    """A stage. With a journal, all its `ranks` are the host's."""

    claim: int
    topic: str
    ranks: Sequence[int]
    form: Form


class Target:
    """A subscriber, with this rank's channels to it, which open at their first use."""

    def __init__(self, subscriber: Subscriber, open: Callable[[Subscriber, int], Channel]) -> None:
        self.subscriber, self.open, self.form = subscriber, open, subscriber.form
        self.channels: dict[int, Channel] = {}
        self.ended: set[int] = set()
        self.known: dict[str | int | None, Channel] = {}  # by key
        self.turn = -1

    def end(self, indices: set[int]) -> None:
        """These instances, and no others, take no more."""
        self.ended = indices
        self.known.clear()

    def reaches(self, index: int) -> bool:
        """Whether that instance takes values. An update may have removed it since it matched."""
        return index not in self.ended and index < len(self.subscriber.ranks)

    def room(self, index: int | None) -> tuple[int, int]:
        """The bytes that it surely takes, of values with keys and without."""
        if self.ended or self.form[1]:
            return 0, 0
        if index is not None:
            room = self.channels[index].room if index in self.channels else CAPACITY
            return room, room
        rooms = [channel.room for channel in self.channels.values()]
        rooms += [CAPACITY] * (len(rooms) < len(self.subscriber.ranks))
        return min(rooms), max(rooms)

    def channel(self, index: int | None, key: str | int | None) -> Channel | None:
        """With no index or key, instances take turns, and one that has no room is passed over."""
        size, full = len(self.subscriber.ranks), None
        if index is not None or size == 1:
            return self._channel(index or 0)
        if key is not None:
            return self.known.get(key) or self._learn(key)
        for _ in range(size):
            self.turn = (self.turn + 1) % size
            if (channel := self._channel(self.turn)) is not None:
                if not channel.full:
                    return channel
                full = channel
        self.turn += 1  # some values are sent all the same, and must not all go to one
        return full

    def _learn(self, key: str | int) -> Channel | None:
        if len(self.known) >= _MOST_KEYS:
            self.known.clear()
        if channel := self._channel(owner(key, len(self.subscriber.ranks))):
            self.known[key] = channel
        return channel

    def _channel(self, index: int) -> Channel | None:
        if not self.reaches(index):
            return None
        if index not in self.channels:
            self.channels[index] = self.open(self.subscriber, index)
        return self.channels[index]


Matches: TypeAlias = list[tuple[Target, int | None]]


class Table:
    def __init__(self) -> None:
        self.targets: dict[int, Target] = {}
        self.exact: dict[str, list[Target]] = {}
        self.patterns: dict[Target, re.Pattern[str]] = {}
        self.cache: dict[str, Matches] = {}

    def put(self, target: Target, subscriber: Subscriber) -> None:
        """One that is there already keeps its channels, as a journal does through an update."""
        if subscriber.claim in self.targets:
            self._unlist(target)
        target.subscriber, target.form = subscriber, subscriber.form
        self.targets[subscriber.claim], topic = target, subscriber.topic
        if is_pattern(topic):
            self.patterns[target] = matcher(topic)
        else:
            self.exact.setdefault(topic, []).append(target)
        self.cache = {}

    def remove(self, claim: int, index: int | None) -> None:
        if (target := self.targets.get(claim)) is None:
            return
        if index is not None:
            target.ended.add(index)
            target.known.clear()
            return
        del self.targets[claim]
        self.cache = {}
        for channel in target.channels.values():
            channel.close()
        self._unlist(target)

    def _unlist(self, target: Target) -> None:
        if self.patterns.pop(target, None) is None:
            others = self.exact[target.subscriber.topic]
            others.remove(target)
            if not others:
                del self.exact[target.subscriber.topic]

    def matches(self, topic: str) -> Matches:
        """Its subscribers, each with the index that the topic names, if it does."""
        if (found := self.cache.get(topic)) is None:
            if len(self.cache) >= _MOST_CACHED:
                self.cache = {}
            found = self.cache[topic] = list(self._matches(topic))
        return found

    def _matches(self, topic: str) -> Iterator[tuple[Target, int | None]]:
        for target in self.exact.get(topic, ()):
            yield target, None
        for target, pattern in self.patterns.items():
            if found := pattern.fullmatch(topic):
                index = int(found["index"]) if pattern.groups else None
                if index is None or index < len(target.subscriber.ranks):
                    yield target, index
