"""The direct broker in the host, which keeps every rank's table of subscribers up to date."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from granules import NoSubscriber
from granules.plugin import Channel, Channels, Claim, Keyed, Lease, Packed
from granules.plugin.topics import covers, is_pattern
from granules_plugins.streams.direct.endpoint import HOST, Endpoint
from granules_plugins.streams.direct.journal import Journal, Line
from granules_plugins.streams.direct.table import Matches, Part, Subscriber

if TYPE_CHECKING:
    from concurrent.futures import Future


class HostEndpoint(Endpoint):
    def __init__(self, channels: Channels) -> None:
        super().__init__(channels)
        self.journals: dict[int, Journal] = {}  # by claim

    def open(self, subscriber: Subscriber, index: int) -> Channel:
        journal = self.journals.get(subscriber.claim)
        return journal.lines[index] if journal else super().open(subscriber, index)

    def announce(self, subscriber: Subscriber, ended: Iterable[int]) -> None:
        note = ("subscribe", tuple(subscriber), list(ended))
        for rank in [HOST, *self.channels.nodes()]:
            self.channels.tell(rank, note)

    def end(self, parts: Iterable[Part], seal: bool = True) -> None:
        """Ends subscriptions. With `seal`, their tasks see the end after the last value."""
        targets, subscribers = self.table.targets, set[int]()
        parts = [
            part for part in parts if part[0] in targets and part[1] not in targets[part[0]].ended
        ]
        for claim, index in parts if seal else ():
            ranks = targets[claim].subscriber.ranks
            subscribers.update(ranks if index is None else [ranks[index]])
        everyone = [HOST, *self.channels.nodes()]
        for rank in everyone if parts else ():
            self.channels.tell(rank, ("end", parts, [*subscribers & {*everyone}], everyone))

    def close_topic(self, topic: str) -> None:
        """Ends each subscription that can get nothing but this topic, or this pattern's topics."""
        parts: list[Part]
        if is_pattern(topic):
            targets = self.table.targets.items()
            parts = [(claim, None) for claim, t in targets if covers(topic, t.subscriber.topic)]
        else:
            found = [(target.subscriber, index) for target, index in self.table.matches(topic)]
            parts = [(one.claim, index) for one, index in found if "*" not in one.topic]
        for claim, index in parts:
            if journal := self.journals.get(claim):
                lines = journal.lines if index is None else [journal.lines[index]]
                journal.note(*(("closed", line.index) for line in lines))
                for line in lines:
                    line.closed = True
        self.end(parts)

    def room(self, topic: str) -> tuple[int, int]:
        rooms = [target.room(index) for target, index in self.table.matches(topic)]
        if self.closed or not rooms:
            return 0, 0
        return min(keyed for keyed, _ in rooms), min(free for _, free in rooms)

    def send(self, values: Iterable[tuple[str, str | int | None, Packed]]) -> None:
        last, matches, boxes = "", Matches(), defaultdict[Channel, list[Packed]](list)
        for topic, key, value in values:
            if topic is not last:
                last, matches = topic, self.table.matches(topic)
            for target, index in matches:
                known = index is None and target.known.get(key)
                if channel := known or target.channel(index, key):
                    boxes[channel].append(
                        self.channels.with_topic(topic, value) if target.form[0] else value
                    )
        for channel, box in boxes.items():
            channel.put_all(box)

    def publish_once(
        self, topic: str, values: Keyed, writer: str, first: int
    ) -> Future[None] | None:
        """Journals are given the values that they lack, whether or not they have room.

        Otherwise a job that publishes to itself would wait for its own next round.
        """
        with self.channels.lock:
            every = self.table.matches(topic)
        matches = [match for match in every if match[0].form[1]]
        others = [match for match in every if match not in matches]
        for number, (value, key) in enumerate(values, first):
            forms = self.pack(topic, value, matches)
            with self.channels.lock:
                claims = (target.subscriber.claim for target, _ in matches)
                if matches and not others and self.journals.keys().isdisjoint(claims):
                    raise NoSubscriber(f"the subscribers to {topic!r} have ended")
                for target, index in matches:
                    journal = self.journals.get(target.subscriber.claim)
                    if not journal or journal.writers.get(writer, 0) > number:
                        continue
                    if isinstance(line := target.channel(index, key), Line):
                        line.put(forms[target.form], ("writer", writer, number + 1))
                        journal.writers[writer] = number + 1
        return self.publish(topic, values, others) if others or not matches else None

    def on_room(self) -> None:
        for journal in self.journals.values():
            for line in [*journal.owing]:
                line.pay()
        super().on_room()

    def on_node(self, rank: int, joined: bool) -> None:
        for target in self.table.targets.values() if joined else ():
            self.channels.tell(rank, ("subscribe", tuple(target.subscriber), list(target.ended)))
        for other in () if joined else [HOST, *self.channels.nodes()]:
            self.channels.tell(other, ("gone", rank))

    def hear_withdraw(self, _: int, name: Any) -> None:
        journal = self.journals.get(name[0])
        if not journal or journal.lines[name[1]].name == name:
            self.end([name[:2]])

    def hear_replay(self, _: int, name: Any, position: int) -> None:
        if not (journal := self.journals.get(name[0])):
            return
        line, target = journal.lines[name[1]], self.table.targets.get(name[0])
        if target and line.index in target.ended and not line.closed:  # a recovery brought it back
            self.expected.pop(name[:2], None)
            self.seals.pop(name[:2], None)
            line.sealed = False
            self.announce(target.subscriber, target.ended - {line.index})
        line.replay(name, position)
        self.on_room()

    def hear_committed(self, _: int, name: Any, position: int) -> None:
        if journal := self.journals.get(name[0]):
            journal.lines[name[1]].commit(position)


class DirectLease(Lease):
    def __init__(self, host: HostEndpoint, claim: Claim) -> None:
        self.host, self.id, size = host, claim.id, len(claim.ranks)
        self.journal = Journal(host.channels, claim.journal, size) if claim.journal else None
        ranks = [HOST] * size if self.journal else list(claim.ranks)
        self.subscriber = Subscriber(
            claim.id, claim.topic, ranks, (claim.topics, bool(self.journal))
        )
        if self.journal:
            with host.channels.lock:
                host.journals[self.id] = self.journal
                host.receivers[self.id] = dict(enumerate(self.journal.lines))

    @property
    def backlog(self) -> int:  # type: ignore[override]
        return self.journal.backlog if self.journal else 0

    def start(self) -> None:
        closed = [line for line in self.journal.lines if line.closed] if self.journal else []
        self.host.announce(self.subscriber, [line.index for line in closed])
        for line in closed:
            line.seal()

    def stop(self) -> None:
        self.host.end([(self.id, None)])

    def sync(self, last: bool) -> None:
        host = self.host
        while last:  # what is on its way from other jobs' tasks belongs in it too
            with host.channels.lock:
                self.stop()
                if host.closed or not any(claim == self.id for claim, _ in host.expected):
                    break
            time.sleep(0.002)
        if self.journal:
            self.journal.sync()

    def release(self) -> None:
        self.host.end([(self.id, None)], seal=False)
        if journal := self.host.journals.pop(self.id, None):
            self.host.forget(self.id)
            journal.close()
