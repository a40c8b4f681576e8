"""The direct broker in the host, which keeps every rank's table of subscribers up to date."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

from granules import NoSubscriber
from granules.plugin import Channel, Channels, Claim, Keyed, Packed
from granules.plugin.topics import covers, is_pattern
from granules_plugins.streams.direct.endpoint import HOST, Endpoint
from granules_plugins.streams.direct.entries import Earlier
from granules_plugins.streams.direct.journal import Arrival, Journal, Line
from granules_plugins.streams.direct.table import Matches, Part, Subscriber

if TYPE_CHECKING:
    from concurrent.futures import Future

AT_ONCE: Final = 1024  # values for one write to a journal


class HostEndpoint(Endpoint):
    def __init__(self, channels: Channels) -> None:
        super().__init__(channels)
        self.journals: dict[int, Journal] = {}  # by subscriber
        self.claims: dict[int, list[Claim]] = {}  # likewise: two, while a job is being updated

    def journal_at(self, path: str) -> Journal | None:
        with self.channels.lock:
            return self.journals.get(self.subscriber_at(path))

    def subscriber_at(self, path: str) -> int:
        """A journal subscribes as the first claim that it served. It is -1 if none is open."""
        return next((n for n, one in self.journals.items() if one.path == Path(path)), -1)

    def open(self, subscriber: Subscriber, index: int) -> Channel:
        journal = self.journals.get(subscriber.claim)
        return journal.line(index) if journal else super().open(subscriber, index)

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
            subscribers.update(ranks if index is None else ranks[index : index + 1] or [HOST])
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
                journal.note(("closed", index))
                journal.ends.add(index)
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
        for start in range(0, len(values) if matches else 0, AT_ONCE):
            part = values[start : start + AT_ONCE]
            packed = [(self.pack(topic, value, key, matches), key) for value, key in part]
            with self.channels.lock:
                claims = (t.subscriber.claim for t, at in matches if at is None or t.reaches(at))
                if not others and self.journals.keys().isdisjoint(claims):
                    raise NoSubscriber(f"the subscribers to {topic!r} have ended")
                for target, index in matches:
                    if journal := self.journals.get(target.subscriber.claim):
                        had = journal.writers.get(writer, 0)
                        arrivals: list[Arrival] = [
                            (line.index, forms[target.form], (writer, count))
                            for count, (forms, key) in enumerate(packed, first + start + 1)
                            if count > had and isinstance(line := target.channel(index, key), Line)
                        ]
                        if arrivals:
                            journal.add(arrivals)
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
        subscriber = self._served(name[0])[0]
        journal = self.journals.get(subscriber)
        if not journal or journal.line(name[1]).name == name:
            self.end([(subscriber, name[1])])

    def hear_replay(self, _: int, name: Any, position: int, earlier: Earlier) -> None:
        subscriber, size = self._served(name[0])
        if not size:
            return
        journal, target = self.journals[subscriber], self.table.targets.get(subscriber)
        journal.deal(size)
        line = journal.line(index := name[1])
        if target and index in target.ended and not journal.is_closed(index):
            self.expected.pop((subscriber, index), None)  # a recovery has brought it back
            self.seals.pop((subscriber, index), None)
            line.sealed = False
            self.announce(target.subscriber, target.ended - {index})
        line.replay(name, position, earlier)
        self.on_room()

    def hear_committed(self, _: int, name: Any, position: int) -> None:
        journal = self.journals.get(self._served(name[0])[0])
        if journal and (line := journal.line(name[1])).name == name:
            line.commit(position)

    def _served(self, claim: int) -> tuple[int, int]:
        """A claim's subscriber and, if it has a journal, its size."""
        for subscriber, claims in self.claims.items():
            for one in reversed(claims):
                if one.id == claim:
                    return subscriber, len(one.ranks)
        return claim, 0
