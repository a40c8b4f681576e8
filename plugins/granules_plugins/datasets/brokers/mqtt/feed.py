"""A subscription's messages as records."""

from typing import Any

from granules.plugin import Batch, Feed
from granules_plugins.datasets.brokers.mqtt.inbox import Cursor, Taken
from granules_plugins.datasets.brokers.mqtt.subscriber import Subscriber
from granules_plugins.datasets.brokers.payloads import Payloads, malformed

BATCH = 4096


class MqttFeed(Feed):
    untried = False
    """It brings a first round, in which a task that takes it for an output is told otherwise."""

    def __init__(
        self,
        subscriber: Subscriber,
        payloads: Payloads,
        lenient: bool,
        pairs: bool,
        source: str | None,
    ) -> None:
        self.subscriber, self.inbox = subscriber, subscriber.inbox
        self.payloads, self.lenient, self.pairs, self.source = payloads, lenient, pairs, source

    def wait_ready(self) -> None:
        self.subscriber.ready.wait()
        if self.subscriber.failure is not None:
            raise self.subscriber.failure

    def read(self, limit: int | None) -> Batch:
        subscriber, inbox, self.untried = self.subscriber, self.inbox, False
        with subscriber.lock:
            waiting = inbox.peek(BATCH if limit is None else limit)
        if not waiting.topics and subscriber.failure is not None:
            raise subscriber.failure
        records, count = self._records(waiting)
        with subscriber.lock:
            was_full, cursor = inbox.is_full(), inbox.take(count)
        if was_full:
            subscriber.wake()
        # A cursor tells the next reader that the broker has been there, and is to be waited for.
        known = subscriber.subscribed or inbox.taken
        return Batch(records, cursor if known else None, inbox.taken < inbox.received)

    def committed(self, cursor: Cursor) -> None:
        if cursor[0] > self.inbox.committed:
            self.inbox.committed = cursor[0]
            self.subscriber.wake()

    def wants_commit(self) -> bool:
        return self.subscriber.wants_commit()

    def traffic(self) -> tuple[int, int]:
        waiting = self.inbox.payloads[:]
        return self.inbox.bytes_taken, len(waiting) - waiting.count(None)

    def state(self) -> tuple[bool, bool]:
        live = not self.subscriber.sealed  # first, as messages may come until it is
        return bool(self.inbox.topics or self.subscriber.failure or self.untried), live

    def stop(self) -> None:
        self.subscriber.stop()

    def close(self) -> None:
        self.subscriber.close()

    def _records(self, waiting: Taken) -> tuple[list[Any], int]:
        """The records of the first messages, and how many messages those are."""
        topics, payloads = waiting
        places: Any = range(len(topics))
        if None in payloads:
            places = [place for place in places if payloads[place] is not None]
            topics, payloads = [topics[n] for n in places], [payloads[n] for n in places]
        values, faults = self.payloads.decode(payloads)
        if self.source is not None:
            values = self._with_source(self.source, values, topics, faults)
        count = len(waiting.topics)
        if faults and not self.lenient:
            if not (first := min(faults)):
                raise malformed(self._place(topics[0]), faults[0])
            values, topics, count = values[:first], topics[:first], places[first]
        elif faults:
            for index in sorted(faults):
                self.reject(self._place(topics[index]), payloads[index], faults[index])
            topics = [topic for index, topic in enumerate(topics) if index not in faults]
        return (list(zip(topics, values, strict=True)) if self.pairs else values), count

    def _with_source(
        self, key: str, values: list[Any], topics: list[str], faults: dict[int, str]
    ) -> list[Any]:
        """Adds to `faults` the values that cannot take their topic."""
        good, indices = [], [index for index in range(len(topics)) if index not in faults]
        for index, value in zip(indices, values, strict=True):
            if type(value) is not dict:
                faults[index] = "source= needs a JSON object, while topics=True takes any value"
            elif value.setdefault(key, topics[index]) != topics[index]:
                faults[index] = f"it has a key {key!r} of its own, so source= needs another name"
            else:
                good.append(value)
        return good

    def _place(self, topic: str) -> str:
        return f"a message on the MQTT topic {topic!r}"
