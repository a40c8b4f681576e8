"""Streams on a broker plugin, on a node."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import wait
from typing import TYPE_CHECKING, Any

from granules.kernel.state import INITIALIZE
from granules.model.errors import Cancelled, DatasetError, GraphError
from granules.node.streams import StreamFeed
from granules.plugin.broker import Broker, Subscription
from granules.wire.brokers import check_publishable, portable, select
from granules.wire.failure import describe
from granules.wire.streams import StreamPlan

if TYPE_CHECKING:
    from granules.node.instance import Instance


class Outside:
    """The node's broker, which is built at its first use. It is called without the node's lock."""

    def __init__(self, make: Callable[[], Broker]) -> None:
        self._make, self._lock = make, threading.Lock()
        self._broker: Broker | None = None
        self._closed = False

    def broker(self) -> Broker:
        with self._lock:
            if self._closed:
                raise Cancelled("the node is closing")
            self._broker = self._broker or self._make()
            return self._broker

    def feed(self, instance: Instance, name: str, plan: StreamPlan) -> StreamFeed:
        return BrokerFeed(instance, name, plan, self)

    def publish(self, instance: Instance, topic: str, values: Sequence[tuple[Any, Any]]) -> None:
        """Waits until they are stored, so a checkpoint never follows a value that could be lost."""
        if instance.life.state is INITIALIZE:
            raise GraphError("setup cannot publish: use Schedule(at_start=True)")
        check_publishable(topic)
        instance.check_live()
        stored = self.broker().publish(topic, [(value, portable(key)) for value, key in values])
        try:
            while not wait([stored], 0.1).done:
                instance.check_live()
            stored.result()
        finally:
            stored.cancel()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if self._broker is not None:
            self._broker.close()


class BrokerFeed(StreamFeed):
    """One instance's use of a `"stream"` dataset. A checkpoint holds its position, not values."""

    subscription: Subscription | None = None
    waiting = stopped = False

    def __init__(self, instance: Instance, name: str, plan: StreamPlan, outside: Outside) -> None:
        super().__init__(instance, name, plan)
        self.outside, self.broker, self.position = outside, outside.broker(), plan.position

    def attach(self) -> None:
        if not self.cut and not self.instance.restoring:  # or else `seek` will
            self._subscribe()

    def detach(self) -> None:
        if self.subscription is not None:
            self.position = self.subscription.position()
            self.subscription.close()
        self.subscription, self.waiting = None, False

    def place(self) -> tuple[Any, bool]:
        """Where it has got to, and whether that is its end."""
        with self.instance.node.lock:
            position = self.subscription.position() if self.subscription else self.position
            return position, self.cut and not self.waiting

    def seek(self, position: Any, ended: bool) -> None:
        with self.instance.node.lock:
            self.position, self.cut = position, ended
            if not self.cut and not self.instance.job.cancelled:
                self._subscribe()
            self._count()

    def read(self, limit: int | None) -> list[Any]:
        if self.is_output:
            raise DatasetError(self.one_way())
        if (
            instance := self.instance
        ).restoring:  # what setup read the first time is in the saved state
            return []
        with instance.node.lock:
            self.was_read, self.ignored = True, False
            try:
                values = self.subscription.take(limit) if self.subscription else []
            except DatasetError as error:  # no later round could go on, whatever `on_error` says
                where = (instance.plan.name, instance.index, instance.life.round)
                instance.job.fail(describe(error, f"reading {self.name!r} in {instance}", *where))
                raise
            if values:
                instance.life.box.fresh = True
            self._count()
        self.records += len(values)
        return values

    def _unsubscribe(self) -> None:
        self.detach()

    def _publish(self, topic: str, pairs: Iterable[tuple[Any, Any]]) -> None:
        if values := list(pairs):
            self.outside.publish(self.instance, topic, values)

    def end(self) -> None:
        self.stopped = True
        if self.subscription is not None:
            self.subscription.stop()

    def retire(self) -> None:
        self.detach()
        self.is_output = self.cut = True

    def _subscribe(self) -> None:
        selection = select(self.plan, self.instance.index, self.instance.size)
        self.subscription = self.broker.subscribe(selection, self.position, self._news)
        if self.stopped:
            self.subscription.stop()

    def _news(self) -> None:
        node = self.instance.node
        with node.lock:
            if self.subscription is not None and not node.pool.closing:
                self._changed()
                node.flush()
                node.pool.fill()

    def _count(self) -> None:
        if self.subscription is not None:
            self.waiting, live = self.subscription.state()
            self.cut, self.skipped = not live, self.subscription.skipped
        stocked = (self.waiting or self.untried) and not self.is_output
        self.count(stocked, not self.cut and not self.ignored)
