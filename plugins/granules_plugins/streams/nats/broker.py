"""The `nats` broker: all topics are subjects of one JetStream stream."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import lru_cache, partial
from importlib.util import find_spec
from typing import Any, TypeAlias

from granules import DatasetError
from granules.plugin import Broker, Selection, Subscription
from granules_plugins.streams.nats.history import History
from granules_plugins.streams.nats.log import Log, largest
from granules_plugins.streams.nats.messages import END, Message, encode, subject_of
from granules_plugins.streams.nats.options import parse
from granules_plugins.streams.nats.writer import Writer

Keyed: TypeAlias = Sequence[tuple[Any, str | int | None]]


class NatsBroker(Broker):
    """A position is a stream sequence, followed by the fields of the stream's `History`."""

    numbered = True

    def __init__(self, **options: Any) -> None:
        self.options = parse(options)
        if find_spec("nats") is None:
            raise DatasetError(
                'the nats broker needs nats-py: run pip install ".[nats]" in a clone of Granules'
            )
        from granules_plugins.streams.nats import connection, subscription

        self.connection = connection.Connection(self.options)
        self.log = Log(self.connection)
        self._subscribe = partial(subscription.NatsSubscription, self.log)
        self._writer = lru_cache(4096)(partial(Writer, self.log))

    def open(self) -> None:
        self.connection.run(self.log.open).result()

    def position(self) -> tuple[Any, ...]:
        ask = partial(self.connection.retry, "subscribing", self.connection.info)
        history = History.of(self.connection.run(ask).result())
        return history.sequence, *history

    def subscribe(
        self, selection: Selection, position: Any, notify: Callable[[], None]
    ) -> Subscription:
        return self._subscribe(selection, position, notify)

    def check(self, topic: str, values: Keyed) -> None:
        """Raises what `publish` would for this topic or these values, and stores nothing.

        It waits for the server only the first time, and for a value that seems too large.
        """
        subject, messages = self._encode(topic, values)
        if largest(messages) > self.log.largest:
            self.connection.run(partial(self.log.check, subject, messages)).result()

    def publish(self, topic: str, values: Keyed) -> Future[None]:
        return self.connection.run(partial(self.log.store, *self._encode(topic, values)))

    def publish_once(self, topic: str, values: Keyed, writer: str, first: int) -> Future[None]:
        """As `publish`, but value i is known as `(writer, first + i)`, and a repeat is left out.

        A writer must give a topic its values in the order of their numbers.
        """
        subject, messages = self._encode(topic, values)
        return self.connection.run(lambda: self._writer(writer, subject).store(messages, first))

    def end(self, topic: str) -> Future[None]:
        subject = f"{self.options.prefix}.{END}"
        return self.connection.run(partial(self.log.store, subject, [(topic.encode(), {})]))

    def close(self) -> None:
        self.connection.close()

    def _encode(self, topic: str, values: Keyed) -> tuple[str, list[Message]]:
        subject = subject_of(self.options.prefix, topic)
        return subject, [encode(topic, value, key) for value, key in values]
