"""The JetStream stream that holds every topic: finds or makes it, and appends messages to it."""

import os
from functools import partial
from typing import Any, Final

from granules import DatasetError
from granules_plugins.streams.nats.connection import NO_STREAM, Connection, Refusal, Transient
from granules_plugins.streams.nats.messages import size_of

NOT_CLUSTERED: Final = 10074


class Log:
    """Its coroutines run in the connection's loop."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    async def open(self) -> None:
        connection, options = self.connection, self.connection.options
        try:
            await connection.client()
        except Transient as error:
            raise DatasetError(f"cannot connect to {connection.name}: {error}") from None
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
        raise DatasetError(f"{connection.stream_name} {fault}")

    async def _find_or_make(self) -> dict[str, Any]:
        options = self.connection.options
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

    async def store(self, subject: str, messages: list[tuple[bytes, dict[str, str]]]) -> None:
        connection, doing = self.connection, f"publishing to {subject}"
        limit = (await connection.retry(doing, connection.client)).max_payload
        for data, headers in messages:
            headers["Nats-Msg-Id"] = os.urandom(12).hex()  # so that a retry is stored once
            if (size := size_of(data, headers)) > limit:
                raise DatasetError(
                    f"a message for {subject} has {size:,} bytes with its headers, and "
                    f"{connection.name} takes {limit:,}: nothing was published. "
                    "Split it, or raise max_payload"
                )
        for data, headers in messages:  # one at a time, or a retry could come after its successor
            await connection.retry(doing, partial(connection.request, subject, data, headers))
