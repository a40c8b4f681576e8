"""The `nats` broker: all topics are subjects of one JetStream stream."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from importlib.util import find_spec
from typing import Any

from granules import DatasetError
from granules.plugin import Broker, Selection, Subscription
from granules_plugins.streams.nats.messages import END, encode, subject_of
from granules_plugins.streams.nats.options import parse


class NatsBroker(Broker):
    """A position is a stream sequence, with the time at which that stream was made."""

    def __init__(self, **options: Any) -> None:
        self.options = parse(options)
        if find_spec("nats") is None:
            raise DatasetError(
                'the nats broker needs nats-py: run pip install ".[nats]" in a clone of Granules'
            )
        from granules_plugins.streams.nats import connection, log, subscription

        self.connection = connection.Connection(self.options)
        self.log = log.Log(self.connection)
        self._subscribe = partial(subscription.NatsSubscription, self.connection)

    def open(self) -> None:
        self.connection.run(self.log.open).result()

    def position(self) -> tuple[int, str]:
        info = self.connection.run(
            partial(self.connection.retry, "subscribing", self.connection.info)
        ).result()
        return info["state"]["last_seq"], info["created"]

    def subscribe(
        self, selection: Selection, position: Any, notify: Callable[[], None]
    ) -> Subscription:
        return self._subscribe(selection, position, notify)

    def publish(self, topic: str, values: Sequence[tuple[Any, str | int | None]]) -> Future[None]:
        messages = [encode(topic, value, key) for value, key in values]
        return self.connection.run(
            partial(self.log.store, subject_of(self.options.prefix, topic), messages)
        )

    def end(self, topic: str) -> Future[None]:
        subject = f"{self.options.prefix}.{END}"
        return self.connection.run(partial(self.log.store, subject, [(topic.encode(), {})]))

    def close(self) -> None:
        self.connection.close()
