"""The JetStream stream that holds every topic: finds or makes it, appends and looks up."""

import logging
import os
import re
from base64 import b64decode
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, Final

from granules import DatasetError
from granules_plugins.streams.nats.errors import NO_STREAM, Refusal, Transient
from granules_plugins.streams.nats.messages import ID, Message, size_of

if TYPE_CHECKING:  # it needs nats-py, without which the plugin must still load
    from granules_plugins.streams.nats.connection import Connection

NO_MESSAGE: Final = 10037
NOT_CLUSTERED: Final = 10074

_ANY_ID: Final = {ID: "x" * 24}


class Log:
    """Its coroutines run in the connection's loop."""

    def __init__(self, connection: "Connection") -> None:
        self.connection, self.options = connection, connection.options
        self.largest = 0  # the bytes of a message that fit, when that was last asked
        self._limits_of: object = None  # the client that it was asked through
        self._acknowledged = 0

    async def open(self) -> None:
        connection, options = self.connection, self.options
        try:
            await connection.client()
        except Transient as error:
            raise DatasetError(
                f"cannot connect to {connection.name}: {error}", outage=True
            ) from None
        doing = f"opening the stream {options.stream}"
        config = (await connection.retry(doing, self._find_or_make))["config"]
        if f"{options.prefix}.>" not in config.get("subjects", ()):
            fault = f"does not have the subjects {options.prefix}.>"
        elif config["retention"] != "limits" or config.get("no_ack"):
            fault = "must have the retention 'limits' and acknowledge, so that it can be read again"
        elif config.get("duplicate_window", 0) < options.timeout * 1e9:
            fault = f"has a duplicate window under the timeout, {options.timeout:g} s"
        else:
            await connection.retry(doing, connection.info)
            return
        raise DatasetError(f"{connection.stream_name} {fault}", outage=True)

    async def _find_or_make(self) -> dict[str, Any]:
        options = self.options
        try:
            return await self.connection.api("STREAM.INFO")
        except Refusal as refusal:
            if refusal.code != NO_STREAM:
                raise
        subjects = [f"{options.prefix}.>"]
        make = partial(self.connection.api, "STREAM.CREATE", name=options.stream, subjects=subjects)
        try:
            return await make(storage="file", num_replicas=options.replicas or 3)
        except Refusal as refusal:
            if refusal.code != NOT_CLUSTERED or options.replicas:
                raise
        return await make(storage="file", num_replicas=1)

    async def store(self, subject: str, messages: Sequence[Message]) -> None:
        await self.check(subject, messages)
        for data, headers in messages:  # one at a time, or a retry could come after its successor
            await self.append(subject, data, headers)

    async def check(self, subject: str, messages: Sequence[Message]) -> None:
        """Refuses all the messages if one is too large."""
        size = largest(messages)
        await self.connection.retry(f"publishing to {subject}", partial(self._ask_limits, size))
        if size > self.largest:
            raise DatasetError(
                f"a message for {subject} has {size:,} bytes with its headers, and "
                f"{self.connection.name} takes {self.largest:,}: nothing was published. "
                "Split it, or raise the server's max_payload and the stream's max_msg_size"
            )

    async def append(self, subject: str, data: bytes, headers: dict[str, str]) -> str:
        """Stores one message. Returns its id, by which the server knows a retry."""
        headers = {ID: os.urandom(12).hex()} | headers
        send = partial(self._send, subject, data, headers)
        await self.connection.retry(f"publishing to {subject}", send)
        return headers[ID]

    async def get(self, **which: Any) -> Any:
        """A stored message, as the stream's leader has it, or None."""
        try:
            return (await self.connection.api("STREAM.MSG.GET", **which))["message"]
        except Refusal as refusal:
            if refusal.code == NO_STREAM:  # as a server that is starting may say too
                raise Transient(f"there is no stream {self.options.stream}") from None
            if refusal.code != NO_MESSAGE:
                raise
            return None

    async def _ask_limits(self, size: int) -> None:
        if (client := await self.connection.client()) is not self._limits_of or size > self.largest:
            most = (await self.connection.info())["config"].get("max_msg_size", -1)
            self.largest = most if 0 < most < client.max_payload else client.max_payload
            self._limits_of = client

    async def _send(self, subject: str, data: bytes, headers: dict[str, str]) -> None:
        before = self._acknowledged
        answer = await self.connection.request(subject, data, headers)
        # While the first try has no quorum, version 2.10 calls a retry a duplicate of sequence 0.
        if answer.get("stream") != self.options.stream or not (sequence := answer.get("seq")):
            raise Transient("the stream has not confirmed the message")
        if answer.get("duplicate"):
            await self._confirm(sequence, headers[ID])
        elif sequence <= before:
            self._acknowledged = sequence
            logging.getLogger("granules.nats").error(
                "%s has lost messages that it had acknowledged, up to sequence %d at least",
                self.connection.stream_name,
                before,
            )
        else:
            self._acknowledged = max(self._acknowledged, sequence)

    async def _confirm(self, sequence: int, id: str) -> None:
        """A server may remember the id of a message that it then failed to store."""
        if (message := await self.get(seq=sequence)) is not None:
            stored = id_of(message) == id
        else:  # the stream's limits may have dropped it since
            stored = sequence <= (await self.connection.info())["state"]["last_seq"]
        if not stored:
            raise Transient("the stream takes the message for a duplicate, but does not have it")


def largest(messages: Sequence[Message]) -> int:
    """The size of the largest, once it has an id."""
    return max((size_of(data, headers | _ANY_ID) for data, headers in messages), default=0)


def id_of(message: dict[str, Any]) -> str:
    """Of a message that `Log.get` gave, as is `time_of`."""
    headers = b64decode(message.get("hdrs", "")).decode(errors="replace")
    return found[1] if (found := re.search(rf"\n{ID}: *(\S+)", headers)) else ""


def time_of(message: dict[str, Any]) -> float:
    return datetime.fromisoformat(message["time"]).timestamp()
