"""Streams on a broker plugin, in the host: choosing the broker, and publishing to it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from datetime import timedelta
from functools import partial
from typing import Any

from granules.host.cluster.members import Cluster
from granules.host.streams import Stream
from granules.kernel.schedule import seconds
from granules.model.errors import GranulesError, GraphError
from granules.plugin.broker import Broker
from granules.plugin.registry import Plugins
from granules.wire.brokers import build, check_publishable, portable
from granules.wire.streams import check_topic


def anchor(streams: Any, folder: str | os.PathLike[str]) -> dict[str, Any]:
    """The options, with their paths starting from a folder. An error shows no value of them."""
    if not isinstance(streams, Mapping) or not isinstance(streams.get("broker"), str):
        raise GraphError('streams must be a table that names its broker, as in broker = "nats"')
    return {
        name: os.path.abspath(os.path.join(folder, os.path.expanduser(value)))
        if name.endswith("_file") and isinstance(value, str | os.PathLike)
        else value
        for name, value in streams.items()
    }


def maker(streams: Mapping[str, Any], plugins: Plugins) -> Callable[[], Broker]:
    options = anchor(streams, "")
    return partial(build, plugins.find("broker", options.pop("broker")), options)


class BrokerStream(Stream):
    """A value is published once the broker has stored it, whether or not anyone subscribes."""

    def __init__(self, outside: Broker, cluster: Cluster, topic: str) -> None:
        self.topic, self._closed = check_topic(topic), False
        self._outside, self._cluster = outside, cluster

    def publish(
        self, value: Any, key: Any = None, timeout: float | timedelta | None = None
    ) -> None:
        limit = None if timeout is None else seconds(timeout)
        stored = self._send(value, key)
        try:
            stored.result(limit)
        except TimeoutError:
            raise self._unconfirmed() from None
        finally:
            stored.cancel()

    async def apublish(
        self, value: Any, key: Any = None, timeout: float | timedelta | None = None
    ) -> None:
        import asyncio

        try:
            async with asyncio.timeout(None if timeout is None else seconds(timeout)):
                await asyncio.wrap_future(self._send(value, key))
        except TimeoutError:
            raise self._unconfirmed() from None

    def close(self) -> None:
        self._cluster.check()
        if not self._closed:
            self._outside.end(self.topic).result()
            self._closed = True

    def _send(self, value: Any, key: Any) -> Future[None]:
        self._cluster.check()
        if self._closed:
            raise GranulesError(f"the stream {self.topic!r} is closed")
        check_publishable(self.topic)
        return self._outside.publish(self.topic, [(value, portable(key))])

    def _unconfirmed(self) -> TimeoutError:
        return TimeoutError(
            f"the broker did not confirm a value for {self.topic!r} in time, and may yet store it"
        )
