"""Streams in the host: the list of subscriptions, which it keeps for all ranks, and publishing."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from math import inf
from time import monotonic
from typing import Any, Final, Self

from granules.host.cluster.members import Cluster, own
from granules.host.journal import Entry, Journal
from granules.host.waiting import until
from granules.kernel.schedule import seconds
from granules.model.errors import CheckpointError, GranulesError, NodeLost
from granules.wire import frames
from granules.wire.codec import TOPIC, Encoded, copy
from granules.wire.frames import HOST, Frame
from granules.wire.plan import BACKLOG
from granules.wire.streams import (
    Part,
    Publisher,
    Subscription,
    Target,
    check_topic,
    has_room,
    is_pattern,
    matcher,
)

TURN: Final = 0.001
"""Seconds for which a coroutine that publishes may keep the event loop."""


class Broker:
    """Its methods are called with the cluster's lock held."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.publisher = Publisher(HOST)
        self.room = threading.Condition(cluster.lock)
        self.listeners: set[Callable[[], None]] = set()
        cluster.handlers[frames.CREDIT] = self._on_credit
        self.journals: dict[int, Journal] = {}  # by subscription
        cluster.handlers[frames.SEAL] = self._on_seal
        cluster.handlers[frames.RETRACT] = self._on_retract
        cluster.on_joined.append(lambda rank: self._tell(self.publisher.targets.values(), [rank]))
        cluster.on_lost.append(self._on_lost)

    def subscribe(
        self, subscriptions: Sequence[Subscription], journal: Journal | None = None
    ) -> None:
        publisher = self.publisher
        for one in subscriptions:
            if journal is not None:
                one = one._replace(ranks=[HOST] * len(one.ranks), kept=True)
                self.journals[one.id] = journal
            publisher.subscribe(one)
        if journal is not None:
            for (id, index), line in journal.lines.items():
                target = line.outlet.port = publisher.targets[id]
                target.outlets[index] = line.outlet
            for part in [*journal.ended, *journal.sealing]:
                publisher.unsubscribe(*part)
        targets = [publisher.targets[s.id] for s in subscriptions if s.id in publisher.targets]
        self._tell(targets, self.cluster.peers)

    def withdraw(self, parts: Sequence[Part], seal: bool) -> None:
        """Ends subscriptions at their own job's wish."""
        for id, index in parts:
            target = self.publisher.targets.get(id)
            if target and index not in target.ended and id in self.journals:
                self.journals[id].withdrawn.add((id, index))
        self.end(parts, seal)

    def renew(self, subscriptions: Sequence[Subscription], journal: Journal) -> None:
        """A job has gone back to a checkpoint, so it wants again what it has withdrawn from."""
        if journal.withdrawn:
            for part in journal.withdrawn:
                journal.sealing.pop(part, None)
            for (id, _), line in journal.lines.items():
                if id not in self.publisher.targets:  # its publishers will count from nothing
                    line.owed.clear()
            closed, journal.closed, journal.withdrawn = journal.closed, set(), set()
            self.subscribe(subscriptions, journal)
            for topic in closed:
                self.end([p for p in self._fed_by(topic) if p[0] in journal.sizes], seal=True)

    def drop(self, journal: Journal) -> None:
        for id in journal.sizes:
            self.journals.pop(id, None)

    def on_data(self, frame: Frame, buffers: Sequence[Any]) -> None:
        if journal := self.journals.get(frame[1][0]):
            journal.on_data(frame[1], frame[2], frame[3], own(buffers))

    def end(self, parts: Iterable[Part], seal: bool) -> None:
        """Ends subscriptions. With `seal`, their tasks see the end after the last value."""
        targets = self.publisher.targets
        parts = [p for p in parts if p[0] in targets and p[1] not in targets[p[0]].ended]
        if not parts:
            return
        subscribers: set[int] = set()
        for id, index in parts:
            ranks = targets[id].subscription.ranks
            subscribers.update(ranks if index is None else [ranks[index]])
            self.publisher.unsubscribe(id, index)
        nodes = [rank for rank, peer in self.cluster.peers.items() if peer.address]
        sealed = [rank for rank in nodes if rank in subscribers and seal]
        kept = [part for part in parts if part[0] in self.journals]
        for part in kept:
            self.journals[part[0]].sealing[part] = {HOST, *nodes}
            self.journals[part[0]].sealed([part], HOST)
        parts = [part for part in parts if part[0] not in self.journals]
        for rank in nodes:
            if kept:
                self.cluster.send(rank, (frames.UNSUBSCRIBE, kept, [HOST]))
            self.cluster.send(rank, (frames.UNSUBSCRIBE, parts, sealed))
        for rank in sealed:
            self.cluster.send(rank, (frames.SEAL, parts, HOST, nodes))
        self.announce()

    def close(self, topic: str) -> None:
        """Ends each subscription that can get nothing but this topic, or this pattern's topics."""
        for journal in self.journals.values():
            if journal.withdrawn:
                journal.closed.add(topic)
        self.end(self._fed_by(topic), seal=True)

    def _fed_by(self, topic: str) -> list[Part]:
        if is_pattern(topic):
            covers = matcher(topic.replace("{index}", "*")).fullmatch
            targets = self.publisher.targets.items()
            return [(id, None) for id, target in targets if covers(target.subscription.topic)]
        found = [(t.subscription, index) for t, index in self.publisher.matches(topic)]
        return [(s.id, index) for s, index in found if "*" not in s.topic]

    def offer(self, topic: str, key: Any, value: Encoded) -> bool:
        """Sends a value to all its subscribers, or to none if one of them has no room."""
        self.cluster.check_open()
        outlets = self.publisher.route(topic, key)
        if not all(map(has_room, outlets)):
            return False
        encoded, size, buffers = value
        if self.journals and any(
            j.size > BACKLOG for o in outlets if (j := self.journals.get(o.id[0]))
        ):
            raise CheckpointError(
                f"more than {BACKLOG:,} bytes of {topic!r} wait for a subscriber's next checkpoint"
            )
        for outlet in outlets:
            subscription = outlet.port.subscription
            labelled = (TOPIC, topic, encoded) if subscription.topics else encoded
            if subscription.kept:
                journal = self.journals[subscription.id]
                entry = Entry(labelled, size, [copy(buffer) for buffer in buffers], False)
                journal.add(journal.lines[outlet.id[:2]], entry)
            else:
                outlet.emitted += size
                self.cluster.send(outlet.rank, (frames.DATA, outlet.id, [labelled], size), buffers)
        return True

    def announce(self) -> None:
        self.room.notify_all()
        while self.listeners:
            self.listeners.pop()()

    def _tell(self, targets: Iterable[Target], ranks: Iterable[int]) -> None:
        if entries := [(tuple(target.subscription), list(target.ended)) for target in targets]:
            for rank in ranks:
                self.cluster.send(rank, (frames.SUBSCRIBE, entries))

    def _on_credit(self, rank: int, frame: Frame, _: Sequence[Any]) -> None:
        if outlet := self.publisher.outlet(frame[1]):
            outlet.returned = frame[2]
            if journal := self.journals.get(frame[1][0]):
                journal.credit(journal.lines[frame[1][:2]])
            self.announce()

    def _on_seal(self, rank: int, frame: Frame, _: Sequence[Any]) -> None:
        for part in frame[1]:
            if journal := self.journals.get(part[0]):
                journal.sealed([part], rank)

    def _on_retract(self, rank: int, frame: Frame, _: Sequence[Any]) -> None:
        self.withdraw([(frame[1], frame[2])], seal=frame[2] is None)

    def _on_lost(self, rank: int, error: NodeLost) -> None:
        for journal in set(self.journals.values()):
            journal.sealed(list(journal.sealing), rank)
        for other in self.cluster.peers:
            self.cluster.send(other, (frames.GONE, rank))


class Stream:
    """A topic to publish to. Each subscribing stage gets each value, at one of its instances."""

    def __init__(self, broker: Broker, topic: str, capture: Callable[[Any], Encoded]) -> None:
        self.topic = check_topic(topic)
        self._broker, self._cluster, self._capture = broker, broker.cluster, capture
        self._closed = False
        self._turn_ends = -inf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def publish(
        self, value: Any, key: Any = None, timeout: float | timedelta | None = None
    ) -> None:
        """Sends a value, once every subscriber has room. Values with one key go to one instance.

        It raises `NoSubscriber` if nobody would get it, and `TimeoutError` if none was sent it.
        """
        encoded = self._prepare(value)
        deadline = inf if timeout is None else monotonic() + seconds(timeout)
        with self._cluster.lock:
            while not self._broker.offer(self.topic, key, encoded):
                if (left := deadline - monotonic()) <= 0:
                    raise self._no_room()
                self._cluster.check_may_wait()
                self._broker.room.wait(min(left, 3600))

    async def apublish(
        self, value: Any, key: Any = None, timeout: float | timedelta | None = None
    ) -> None:
        """As `publish`, without blocking the event loop."""
        import asyncio

        encoded, broker = self._prepare(value), self._broker

        def offer() -> bool:
            nonlocal encoded
            if broker.offer(self.topic, key, encoded):
                return True
            # Other coroutines run meanwhile, and may change the value.
            encoded = (*encoded[:2], [bytes(buffer) for buffer in encoded[2]])
            return False

        try:
            async with asyncio.timeout(None if timeout is None else seconds(timeout)):
                await until(offer, self._cluster.lock, broker.listeners)
        except TimeoutError:
            raise self._no_room() from None
        if monotonic() > self._turn_ends:  # while there is room, nothing else would yield
            await asyncio.sleep(0)
            self._turn_ends = monotonic() + TURN

    def close(self) -> None:
        """Ends the input of this topic's subscribers, after all that has been published."""
        self._cluster.check()
        with self._cluster.lock:
            if not self._closed:
                self._closed = True
                self._broker.close(self.topic)

    def _prepare(self, value: Any) -> Encoded:
        self._cluster.check()
        if self._closed:
            raise GranulesError(f"the stream {self.topic!r} is closed")
        return self._capture(value)

    def _no_room(self) -> TimeoutError:
        return TimeoutError(f"a subscriber to {self.topic!r} had no room, so nothing was published")
