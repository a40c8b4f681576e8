"""The `nats` broker: all topics are subjects of one JetStream stream."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Final

from granules import DatasetError
from granules.plugin import Broker, Selection, Subscription
from granules_plugins.streams.nats.messages import END, encode, size_of, subject_of
from granules_plugins.streams.nats.options import parse

if TYPE_CHECKING:
    from concurrent.futures import Future

NOT_CLUSTERED: Final = 10074


class NatsBroker(Broker):
    """A position is a stream sequence, with the time at which that stream was made."""

    def __init__(self, **options: Any) -> None:
        self.options = parse(options)
        if find_spec("nats") is None:
            raise DatasetError(
                'the nats broker needs nats-py: run pip install ".[nats]" in a clone of Granules'
            )
        from granules_plugins.streams.nats.link import Link
        from granules_plugins.streams.nats.subscription import Consumer

        self.link = Link(self.options)
        self._consumer = partial(Consumer, self.link)

    def open(self) -> None:
        self.link.run(self._open).result()

    def position(self) -> tuple[int, str]:
        info = self.link.run(partial(self.link.persist, "subscribing", self.link.info)).result()
        return info["state"]["last_seq"], info["created"]

    def subscribe(
        self, selection: Selection, position: Any, notify: Callable[[], None]
    ) -> Subscription:
        return self._consumer(selection, position, notify)

    def publish(self, topic: str, values: Sequence[tuple[Any, str | int | None]]) -> Future[None]:
        messages = [encode(topic, value, key) for value, key in values]
        return self.link.run(partial(self._store, subject_of(self.options.prefix, topic), messages))

    def end(self, topic: str) -> Future[None]:
        subject = f"{self.options.prefix}.{END}"
        return self.link.run(partial(self._store, subject, [(topic.encode(), {})]))

    def close(self) -> None:
        self.link.close()

    async def _open(self) -> None:
        from granules_plugins.streams.nats.link import Trouble

        link, options = self.link, self.options
        try:
            await link.client()
        except Trouble as trouble:
            raise DatasetError(f"cannot connect to {link.name}: {trouble}") from None
        doing = f"opening the stream {options.stream}"
        config = (await link.persist(doing, self._find_or_make))["config"]
        if f"{options.prefix}.>" not in config.get("subjects", ()):
            fault = f"does not have the subjects {options.prefix}.>"
        elif config["retention"] != "limits" or config.get("no_ack"):
            fault = "must have the retention 'limits' and acknowledge, so that it can be read again"
        elif config.get("duplicate_window", 0) < options.timeout * 1e9:
            fault = f"has a duplicate window under the timeout, {options.timeout:g} s"
        else:
            await link.persist(doing, link.info)
            return
        raise DatasetError(f"the stream {options.stream} on {link.name} {fault}")

    async def _find_or_make(self) -> dict[str, Any]:
        from granules_plugins.streams.nats.link import NO_STREAM, Refusal

        options = self.options
        try:
            return await self.link.api("STREAM.INFO")
        except Refusal as refusal:
            if refusal.code != NO_STREAM:
                raise
        subjects = [f"{options.prefix}.>"]
        make = partial(self.link.api, "STREAM.CREATE", name=options.stream, subjects=subjects)
        try:
            return await make(storage="file", num_replicas=options.replicas or 3)
        except Refusal as refusal:
            if refusal.code != NOT_CLUSTERED or options.replicas:
                raise
        return await make(storage="file", num_replicas=1)

    async def _store(self, subject: str, messages: list[tuple[bytes, dict[str, str]]]) -> None:
        link, doing = self.link, f"publishing to {subject}"
        limit = (await link.persist(doing, link.client)).max_payload
        for data, headers in messages:
            headers["Nats-Msg-Id"] = os.urandom(12).hex()  # so that a retry is stored once
            if (size := size_of(data, headers)) > limit:
                raise DatasetError(
                    f"a message for {subject} has {size:,} bytes with its headers, and {link.name} "
                    f"takes {limit:,}: nothing was published. Split it, or raise max_payload"
                )
        for data, headers in messages:  # one at a time, or a retry could come after its successor
            await link.persist(doing, partial(link.request, subject, data, headers))
