"""`rt.stream`: publishing from the host."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from functools import partial
from itertools import islice
from math import inf
from time import monotonic
from typing import Any, Final, Self

from granules.host.cluster.environment import check_process
from granules.host.cluster.interrupts import on_interrupt
from granules.host.jobs.runs import Runs
from granules.kernel.schedule import seconds
from granules.model.errors import GranulesError
from granules.model.keys import check_many
from granules.plugin.broker import Keyed
from granules.plugin.topics import check_topic, is_pattern, portable

TURN: Final = 0.001
"""Seconds for which a coroutine that publishes may keep the event loop."""

AT_ONCE: Final = 1000


class Stream:
    """A topic to publish to. Each subscribing stage gets each value, at one of its instances.

    `Runtime.stream` returns it. Leaving its `with` block closes it. An exception leaves the topic
    open, with a warning, so that half a feed does not pass for the whole.

    Attributes:
        topic: The topic's name. A pattern can be closed, but not published to.
    """

    def __init__(self, runs: Runs, topic: str) -> None:
        self.topic = check_topic(topic)
        self._runs, self._cluster, self._broker = runs, runs.cluster, runs.broker.broker()
        self._channels = runs.broker
        self._closed, self._shut = False, is_pattern(topic)  # shut: it takes no values
        self._turn_ends = -inf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        elif not self._closed:
            message = "the stream %r stays open, as %s cut its values short"
            logging.getLogger("granules").warning(message, self.topic, kind.__name__)

    def publish(
        self, value: Any, key: Any = None, timeout: float | timedelta | None = None
    ) -> None:
        """Sends a value, once every subscriber has room. Values with one `key` go to one instance.

        It raises `NoSubscriber` if nobody would get the value, and `TimeoutError` after `timeout`.
        With the built-in broker, no subscriber has then been sent the value.
        """
        limit = None if timeout is None else seconds(timeout)
        check_process(self._cluster.pid)
        own = key if type(key) is str and len(key) <= 200 else portable(key)
        # An offer spares the main thread a hand-over, which costs fifty times a small value.
        if self._shut or not self._channels.offer(self.topic, value, own):
            self._check_open()
            self._cluster.shield.run(partial(self._publish, [(value, portable(key))], limit))

    def publish_many(self, values: Iterable[Any], key: Callable[[Any], Any] | None = None) -> None:
        """As one `publish` for each value. `key` is a function of the value.

        On NATS, the values of a list are confirmed together.
        """
        check_many("publish_many", values, key)
        self._check_open()
        keyed = ((value, portable(key(value)) if key else None) for value in values)
        # A server confirms many values as soon as one. An iterator may change what it has given.
        more = AT_ONCE if isinstance(values, Sequence) and not self._broker.withdraws else 0
        offer, topic = self._channels.offer, self.topic
        for value, own in keyed:
            if not offer(topic, value, own):
                self._check_open()
                batch = [(value, own), *islice(keyed, more)]
                self._cluster.shield.run(partial(self._publish, batch, None))

    async def apublish(
        self, value: Any, key: Any = None, timeout: float | timedelta | None = None
    ) -> None:
        """As `publish`, without blocking the event loop."""
        import asyncio

        limit = None if timeout is None else seconds(timeout)
        self._check_open()
        send = partial(self._send, [(value, key := portable(key))])
        offered = self._channels.offer(self.topic, value, key)
        if not offered and (publishing := self._cluster.shield.run(send)):
            try:
                await asyncio.wait_for(asyncio.wrap_future(publishing), limit)
            except TimeoutError:
                self._give_up(publishing)
        elif monotonic() > self._turn_ends:  # while there is room, nothing else would yield
            await asyncio.sleep(0)
            self._turn_ends = monotonic() + TURN

    def close(self) -> None:
        """Ends the input of this topic's subscribers, after all that has been published.

        A subscription with a `*` ends only when a pattern that covers it is closed, or its job is
        stopped.
        """
        self._cluster.check()
        if not self._closed and not self._cluster.closed:
            self._cluster.shield.run(self._end)
        self._closed = self._shut = True

    def _end(self) -> None:
        self._runs.release_publishes(self.topic)
        if ending := self._broker.end(self.topic):
            self._cluster.check_may_wait()
            ending.result()

    def _check_open(self) -> None:
        self._cluster.check()
        self._cluster.check_open()
        if self._shut:
            check_topic(self.topic, published=True)
            raise GranulesError(f"the stream {self.topic!r} is closed")

    def _send(self, values: Keyed) -> Future[None] | None:
        if self._cluster.acts:
            self._cluster.do(self._cluster.catch_up)
        if publishing := self._broker.publish(self.topic, values):
            on_interrupt(publishing.cancel)
        return publishing

    def _publish(self, values: Keyed, limit: float | None) -> None:
        if publishing := self._send(values):
            try:
                self._cluster.check_may_wait()
                publishing.result(limit)
            except TimeoutError:
                self._give_up(publishing)
            finally:
                publishing.cancel()

    def _give_up(self, publishing: Future[None]) -> None:
        if not self._broker.withdraws:
            raise TimeoutError(
                f"the broker did not confirm a value for {self.topic!r} in time, "
                "and may yet store it"
            ) from None
        if publishing.cancel():
            raise TimeoutError(
                f"a subscriber to {self.topic!r} had no room, so nothing was published"
            ) from None
        publishing.result()
