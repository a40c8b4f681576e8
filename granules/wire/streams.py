"""Who subscribes to what, as each rank knows it, and the publisher's end of a stream.

A stream is no object anywhere. Every rank holds the list of subscriptions, and sends each value
straight to the instances that want it. Their channels open on first use, and are named
`(subscription, index, publishing rank)`. Credit works as it does on an edge.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any, Final, NamedTuple, TypeAlias

from granules.kernel.credit import Outlet
from granules.model.errors import GraphError, NoSubscriber
from granules.wire.keys import index_of

STREAM_CAPACITY: Final = 1 << 20
"""Bytes that may wait for one instance from one publishing process."""

Part: TypeAlias = tuple[int, int | None]
"""A subscription, and one of its instances or None for all."""

_MOST_CACHED: Final = 200_000


class StreamPlan(NamedTuple):
    """A stage's use of a stream. It subscribes with an `id`, or on a broker at a `position`."""

    topic: str
    topics: bool
    key: bytes | None
    id: int | None
    position: Any = None

    @property
    def subscribes(self) -> bool:
        return self.id is not None or self.position is not None


class Subscription(NamedTuple):
    id: int
    job: int
    topic: str
    ranks: Sequence[int]  # by index
    topics: bool  # whether values arrive as (topic, value)
    kept: bool = False  # whether they go through the host, each with its job and its size


def is_pattern(topic: str) -> bool:
    return "*" in topic or "{index}" in topic


def matcher(pattern: str) -> re.Pattern[str]:
    """`*` stands for any text, and `{index}` for an instance's index."""
    text = ".*".join(map(re.escape, pattern.split("*")))
    index = re.escape("{index}")
    text = text.replace(index, "(?<![0-9])(?P<index>0|[1-9][0-9]{0,8})", 1)
    return re.compile(text.replace(index, "(?P=index)"), re.DOTALL)


def check_topic(topic: object) -> str:
    if not isinstance(topic, str) or not topic:
        raise GraphError(f"a topic is a string that is not empty, not {topic!r}")
    return topic


class Target:
    """A subscription, with this rank's channels to it."""

    __slots__ = ("ended", "outlets", "subscription", "turn")

    def __init__(self, subscription: Subscription) -> None:
        self.subscription = subscription
        self.outlets: dict[int, Outlet] = {}
        self.ended: set[int] = set()
        self.turn = -1

    def changed(self, filled: int) -> None:
        """As a port hears it. A full stream holds back publishing, and not the start of rounds."""


class Publisher:
    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.targets: dict[int, Target] = {}
        self._exact: dict[str, list[Target]] = {}
        self._patterns: dict[Target, re.Pattern[str]] = {}
        self._cache: dict[str, list[tuple[Target, int | None]]] = {}

    def subscribe(self, subscription: Subscription) -> None:
        if subscription.id in self.targets:  # a recovery has brought its instances back
            self.targets[subscription.id].ended.clear()
            return
        target = self.targets[subscription.id] = Target(subscription)
        if is_pattern(subscription.topic):
            self._patterns[target] = matcher(subscription.topic)
        else:
            self._exact.setdefault(subscription.topic, []).append(target)
        self._cache.clear()

    def unsubscribe(self, id: int, index: int | None) -> None:
        if (target := self.targets.get(id)) is None:
            return
        if index is not None:
            target.ended.add(index)
            return
        del self.targets[id]
        self._cache.clear()
        if self._patterns.pop(target, None) is None:
            others = self._exact[target.subscription.topic]
            others.remove(target)
            if not others:
                del self._exact[target.subscription.topic]

    def outlet(self, channel: tuple[int, int, int]) -> Outlet | None:
        target = self.targets.get(channel[0])
        return target.outlets.get(channel[1]) if target else None

    def route(self, topic: str, key: Any) -> list[Outlet]:
        """An outlet to one instance of each subscribing stage. Some may be full."""
        if (matches := self._cache.get(topic)) is None:
            if is_pattern(check_topic(topic)):
                raise GraphError(f"{topic!r} is a pattern, and only a topic can be published to")
            if len(self._cache) >= _MOST_CACHED:
                self._cache.clear()
            matches = self._cache[topic] = list(self.matches(topic))
        outlets = []
        for target, index in matches:
            if index is None and key is None:
                outlet = self._next(target)
            else:
                size = len(target.subscription.ranks)
                outlet = self._open(target, index_of(key, size) if index is None else index)
            if outlet is not None:
                outlets.append(outlet)
        if not outlets:
            wanted = sorted({t.subscription.topic for t in self.targets.values()})
            raise NoSubscriber(
                f"no running task subscribes to {topic!r}, so the value would be lost"
                + (f" (there are subscribers to {', '.join(wanted[:5])})" if wanted else "")
            )
        return outlets

    def matches(self, topic: str) -> Iterator[tuple[Target, int | None]]:
        for target in self._exact.get(topic, ()):
            yield target, None
        for target, pattern in self._patterns.items():
            if found := pattern.fullmatch(topic):
                index = int(found["index"]) if pattern.groups else None
                if index is None or index < len(target.subscription.ranks):
                    yield target, index

    def _open(self, target: Target, index: int) -> Outlet | None:
        if index in target.ended:
            return None
        if (outlet := target.outlets.get(index)) is None:
            channel = (target.subscription.id, index, self.rank)
            rank = target.subscription.ranks[index]
            outlet = target.outlets[index] = Outlet(channel, rank, STREAM_CAPACITY, target)
        return outlet

    def _next(self, target: Target) -> Outlet | None:
        """Instances take turns, and one that has no room is passed over."""
        size, full = len(target.subscription.ranks), None
        for _ in range(size):
            target.turn = (target.turn + 1) % size
            if (outlet := self._open(target, target.turn)) is not None:
                if has_room(outlet):
                    return outlet
                full = outlet
        return full


def has_room(outlet: Outlet) -> bool:
    return outlet.emitted - outlet.returned < outlet.capacity
