"""Stores a writer's numbered values once each, however long after a crash they are repeated.

JetStream recognises a repeated message only within its duplicate window. So before it stores a
value, a writer leaves a mark in the stream, unless its last is under `PERIOD` old. The mark holds
the number that it has reached. Its successor reads the last mark, and then the topic's messages of
the next few seconds, which is where any further values of that writer must be.
"""

import asyncio
from base64 import b64decode, urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from hashlib import blake2b
from math import inf
from time import monotonic
from typing import Any, Final

from granules import DatasetError
from granules_plugins.streams.nats.log import Log, id_of, time_of
from granules_plugins.streams.nats.messages import ID, WRITER, Message
from granules_plugins.streams.nats.options import LONGEST_TIMEOUT

PERIOD: Final = 5
"""Seconds."""


class Writer:
    """One writer's values for one subject, whose numbers rise. It runs in the connection's loop."""

    def __init__(self, log: Log, name: str, subject: str) -> None:
        self.log, self.subject, self.tag = log, subject, _digest(name)
        self.marks = f"{log.options.prefix}.{WRITER}.{_digest(f'{subject} {name}').hex()}"
        self.lock = asyncio.Lock()
        self.reached = 0  # all with a lower number are stored
        self.failed = -1  # the number of the last that may not be
        self.mark, self.renew_at = "", -inf  # the id of its own last mark

    async def store(self, messages: Sequence[Message], first: int) -> None:
        async with self.lock:
            await self.log.check(self.subject, messages)
            for number, (data, headers) in enumerate(messages, first):
                try:
                    if monotonic() > self.renew_at:
                        await self._renew()
                    if self.reached <= self.failed < number:  # its repeat would pass for stored
                        raise DatasetError(f"an earlier value for {self.subject} was not stored")
                    if number >= self.reached:
                        id = urlsafe_b64encode(self.tag + number.to_bytes(8)).decode()
                        await self.log.append(self.subject, data, headers | {ID: id})
                        self.reached = number + 1
                except BaseException:
                    self.failed = (
                        min(self.failed, number) if self.failed >= self.reached else number
                    )
                    self.mark, self.renew_at = "", -inf
                    raise

    async def _renew(self) -> None:
        mark = await self._get(last_by_subj=self.marks)
        if mark is not None and id_of(mark) != self.mark:
            self.reached = await self._catch_up(mark)
        renew_at = monotonic() + PERIOD
        self.mark = await self.log.append(self.marks, b"%d" % self.reached, {})
        self.renew_at = renew_at

    async def _catch_up(self, mark: dict[str, Any]) -> int:
        """The number that the writer of a mark went on to reach."""
        try:
            reached = int(b64decode(mark.get("data", "")))
        except ValueError:
            raise DatasetError(f"another program has published to {self.marks}") from None
        message = mark
        while message := await self._get(seq=message["seq"] + 1, next_by_subj=self.subject):
            if time_of(message) > time_of(mark) + PERIOD + LONGEST_TIMEOUT:
                break
            with suppress(ValueError):  # an outside program's id
                if (id := urlsafe_b64decode(id_of(message)))[:-8] == self.tag:
                    reached = max(reached, int.from_bytes(id[-8:]) + 1)
        return reached

    async def _get(self, **which: Any) -> Any:
        get = partial(self.log.get, **which)
        return await self.log.connection.retry(f"publishing to {self.subject}", get)


def _digest(text: str) -> bytes:
    """With a number's 8 bytes, it makes an id as long as any other."""
    return blake2b(text.encode(errors="surrogatepass"), digest_size=10).digest()
