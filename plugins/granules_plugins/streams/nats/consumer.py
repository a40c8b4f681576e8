"""A JetStream pull consumer, which fetches one subject's messages from a sequence on."""

import json
from collections.abc import Callable
from contextlib import suppress
from math import inf
from time import monotonic
from typing import Any, Final

from nats.aio.client import Client
from nats.aio.msg import Msg

from granules_plugins.streams.nats.connection import ANSWER, TRANSIENT, Connection
from granules_plugins.streams.nats.errors import Transient
from granules_plugins.streams.nats.messages import (
    END,
    size_of,
)

BATCH: Final = 4096
ROOM: Final = 4 << 20
"""Messages and bytes in one pull. No pull starts while as many wait for the task."""

IDLE: Final = 3
"""Seconds after which a pull ends, which shows that its consumer is alive."""

FORGOTTEN: Final = 60
"""Seconds after which the server removes a consumer that nobody pulls from."""


class Consumer:
    """One consumer on the server, and what it has delivered."""

    def __init__(self, client: Client, wake: Callable[[], None]) -> None:
        self.client, self.wake, self.inbox = client, wake, client.new_inbox()
        self.path = self.reply = self.fault = ""
        self.arrived: list[tuple[int, Msg]] = []
        self.delivered = self.pulls = self.messages = self.bytes = 0
        self.due = inf
        self.listeners: list[Any] = []

    async def open(self, connection: Connection, subject: str, after: int) -> None:
        self.listeners += [await self.client.subscribe(f"{self.inbox}.*", cb=self._on_message)]
        marks = f"{connection.options.prefix}.{END}"
        self.listeners += [await self.client.subscribe(marks, cb=self._on_mark)]
        config = {
            "filter_subject": subject,
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": after + 1,
            "ack_policy": "none",
            "inactive_threshold": FORGOTTEN * 10**9,
            "mem_storage": True,
            "num_replicas": 1,
        }
        made = await connection.api(
            "CONSUMER.CREATE", stream_name=connection.options.stream, config=config
        )
        self.path = f"{connection.options.stream}.{made['name']}"

    def check(self) -> None:
        if self.fault or not self.client.is_connected or monotonic() >= self.due:
            raise Transient(self.fault or "the consumer fell silent")

    async def pull(self) -> None:
        if self.due == inf:
            self.pulls += 1
            self.reply, self.due = f"{self.inbox}.{self.pulls}", monotonic() + IDLE + ANSWER
            self.messages, self.bytes = BATCH, max(ROOM, 2 * self.client.max_payload)
            ask = {"batch": self.messages, "max_bytes": self.bytes, "expires": IDLE * 10**9}
            subject = f"$JS.API.CONSUMER.MSG.NEXT.{self.path}"
            await self.client.publish(subject, json.dumps(ask).encode(), self.reply)

    async def close(self) -> None:
        with suppress(*TRANSIENT):
            for listener in self.listeners:
                await listener.unsubscribe()
            if self.path:
                await self.client.publish(f"$JS.API.CONSUMER.DELETE.{self.path}", b"", self.inbox)

    async def _on_message(self, message: Msg) -> None:
        if reply := message.reply:
            tokens = reply.split(".")  # newer servers put a domain and an account first
            at = 5 if len(tokens) == 9 else 7
            self.delivered += 1
            if int(tokens[at + 1]) != self.delivered:
                self.fault = "a delivery was lost on the way"
            elif not self.fault:
                self.arrived.append((int(tokens[at]), message))
            self.messages -= 1
            self.bytes -= len(message.subject) + len(reply) + size_of(message.data, message.headers)
            if self.messages <= 0 or self.bytes <= 0:
                self.due = inf
        elif message.subject == self.reply:
            status = message.headers or {}
            said = status.get("Description", "the consumer is gone")
            if status.get("Status") == "408" or "Exceeds MaxBytes" in said or "Completed" in said:
                self.due = inf
            else:
                self.fault = said
        self.wake()

    async def _on_mark(self, _: Msg) -> None:
        self.wake()
