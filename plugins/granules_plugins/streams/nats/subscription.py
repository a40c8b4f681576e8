"""One instance's subscription, as a JetStream pull consumer that may be thrown away at any time.

The position is kept here and in checkpoints, so nothing is acknowledged. When anything goes wrong,
a new consumer starts at the position. Deliveries are numbered, which shows one that was lost on the
way. What the stream has dropped shows only in its state, so that is asked for after messages arrive
and before they are handed on. So are the marks that close topics, which a filter would hide.
"""

from __future__ import annotations

import asyncio
import json
import threading
from base64 import b64decode
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from itertools import chain
from math import inf
from time import monotonic
from typing import Any, Final

from nats.aio.client import Client
from nats.aio.msg import Msg

from granules import DatasetError
from granules.plugin import Selection, Subscription
from granules_plugins.streams.nats.link import ANSWER, PASSING, Link, Refusal, Trouble
from granules_plugins.streams.nats.messages import (
    END,
    decode,
    key_of,
    size_of,
    subject_of,
    topic_of,
)

BATCH: Final = 4096
ROOM: Final = 4 << 20
"""Messages and bytes in one pull. No pull starts while as many wait for the task."""

IDLE: Final = 3
"""Seconds after which a pull ends, which shows that its consumer is alive."""

FORGOTTEN: Final = 60
"""Seconds after which the server removes a consumer that nobody pulls from."""

NO_MESSAGE: Final = 10037


class Pulls:
    """One consumer on the server, and what it has delivered."""

    def __init__(self, client: Client, wake: Callable[[], None]) -> None:
        self.client, self.wake, self.inbox = client, wake, client.new_inbox()
        self.path = self.reply = self.fault = ""
        self.arrived: list[tuple[int, Msg]] = []
        self.delivered = self.pulls = self.messages = self.bytes = 0
        self.due = inf
        self.listeners: list[Any] = []

    async def open(self, link: Link, subject: str, after: int) -> None:
        self.listeners += [await self.client.subscribe(f"{self.inbox}.*", cb=self._on_message)]
        marks = f"{link.options.prefix}.{END}"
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
        made = await link.api("CONSUMER.CREATE", stream_name=link.options.stream, config=config)
        self.path = f"{link.options.stream}.{made['name']}"

    def check(self) -> None:
        if self.fault or not self.client.is_connected or monotonic() >= self.due:
            raise Trouble(self.fault or "the consumer fell silent")

    async def pull(self) -> None:
        if self.due == inf:
            self.pulls += 1
            self.reply, self.due = f"{self.inbox}.{self.pulls}", monotonic() + IDLE + ANSWER
            self.messages, self.bytes = BATCH, max(ROOM, 2 * self.client.max_payload)
            ask = {"batch": self.messages, "max_bytes": self.bytes, "expires": IDLE * 10**9}
            subject = f"$JS.API.CONSUMER.MSG.NEXT.{self.path}"
            await self.client.publish(subject, json.dumps(ask).encode(), self.reply)

    async def close(self) -> None:
        with suppress(*PASSING):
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


class Consumer(Subscription):
    """Its coroutines run in the link's loop. A lock guards what the node's threads see."""

    def __init__(
        self, link: Link, selection: Selection, position: Any, notify: Callable[[], None]
    ) -> None:
        self.link, self.selection, self.notify = link, selection, notify
        self.prefix, self.marks = link.options.prefix, f"{link.options.prefix}.{END}"
        self.subject = subject_of(self.prefix, selection.topic)
        self.at, self.created = position  # all up to here waits, has been taken, or is not ours
        self.searched = self.at  # for marks
        self.last: float = inf
        self.pulls: Pulls | None = None
        self.woken, self.lock = asyncio.Event(), threading.Lock()
        self.waiting: deque[tuple[list[int], list[Any], int]] = deque()  # sequences, records, bytes
        self.count = self.bytes = 0
        self.stopped = self.ended = self.closed = False
        self.failure: Exception | None = None
        self.work = link.run(self._follow)

    def take(self, limit: int | None) -> list[Any]:
        taken: list[Any] = []
        with self.lock:
            if self.failure is not None and not self.waiting:
                raise self.failure.with_traceback(None)
            was_full = self._is_full()
            while self.waiting and (limit is None or len(taken) < limit):
                sequences, records, size = self.waiting[0]
                count = len(records) if limit is None else limit - len(taken)
                taken += records[:count]
                del sequences[:count], records[:count]
                if not records:
                    self.waiting.popleft()
                    self.bytes -= size
            self.count -= len(taken)
            if was_full and not self._is_full():
                self.link.soon(self.woken.set)
        return taken

    def state(self) -> tuple[bool, bool]:
        with self.lock:
            return bool(self.waiting or self.failure), not self.ended

    def position(self) -> tuple[int, str]:
        with self.lock:
            return self.waiting[0][0][0] - 1 if self.waiting else self.at, self.created

    def stop(self) -> None:
        self.stopped = True
        self.link.soon(self.woken.set)

    def close(self) -> None:
        self.closed = True
        self.work.cancel()

    def _is_full(self) -> bool:
        return self.count >= BATCH or self.bytes >= ROOM

    async def _follow(self) -> None:
        self.link.on_lost.add(wake := self.woken.set)
        try:
            while not self.ended and not self.closed:
                await self.link.persist(f"reading {self.subject}", self._step)
                left = min(self.pulls.due - monotonic(), IDLE + ANSWER) if self.pulls else 0
                with suppress(TimeoutError):
                    async with asyncio.timeout(0 if self.ended else left):
                        await self.woken.wait()
        except Exception as error:
            self.failure = DatasetError(str(error)) if isinstance(error, Refusal) else error
            self.notify()
        finally:
            self.link.on_lost.discard(wake)
            if self.pulls is not None:
                await self.pulls.close()

    async def _step(self) -> None:
        """Hands on what has arrived, and asks for more."""
        self.woken.clear()
        try:
            if self.pulls is None:
                await self.link.info()
                self.pulls = Pulls(await self.link.client(), self.woken.set)
                await self.pulls.open(self.link, self.subject, self.at)
            self.pulls.check()
            arrived, self.pulls.arrived = self.pulls.arrived, []
            if not self._is_full():
                await self.pulls.pull()
            await self._settle([pair for pair in arrived if pair[0] > self.at])
        except PASSING:
            if (pulls := self.pulls) is not None:
                self.pulls = None
                await pulls.close()
            raise

    async def _settle(self, arrived: list[tuple[int, Msg]]) -> None:
        stopped, reached = self.stopped, arrived[-1][0] if arrived else self.at
        info = await self.link.info()
        tail = info["state"]["last_seq"]
        self._check_stream(info)
        if tail < reached:
            raise Trouble(f"the stream ends at sequence {tail}, but had reached {reached}")
        await self._find_end(tail)
        if stopped:
            self.last = min(self.last, tail)
        # A quiet subject's position moves on too, or the stream's limits would overtake it. The
        # leader is asked, as the consumer may be on a replica that lags.
        if reached < (goal := int(min(tail, self.last))) and (not arrived or self.last <= tail):
            following = await self._next(self.subject, reached)
            reached = goal if following is None else min(following["seq"] - 1, goal)
            info = await self.link.info()
        reached = int(min(reached, self.last))
        gap = await self._find_gap(info["state"], arrived, reached)
        self._hand_on(arrived, reached if gap is None else gap - 1)
        if gap is not None:
            raise DatasetError(
                f"messages for {self.subject} may be lost: the stream {self.link.options.stream} "
                f"on {self.link.name} dropped sequence {gap} before it was read. Raise its limits"
            )

    def _check_stream(self, info: dict[str, Any]) -> None:
        if info["created"] != self.created:
            # A restart can change the time that a server gives, but then older messages remain.
            made, first = map(datetime.fromisoformat, (info["created"], info["state"]["first_ts"]))
            if first >= made or not info["state"]["last_seq"]:
                raise DatasetError(
                    f"the stream {self.link.options.stream} on {self.link.name} has been made "
                    f"anew, so what followed sequence {self.at} is lost"
                )

    async def _find_end(self, tail: int) -> None:
        while self.searched < min(tail, self.last):
            mark = await self._next(self.marks, self.searched)
            self.searched = tail if mark is None else mark["seq"]
            if mark and self.selection.ends_with(
                b64decode(mark.get("data", "")).decode(errors="replace")
            ):
                self.last = min(self.last, mark["seq"])

    async def _next(self, subject: str, after: int) -> Any:
        try:
            found = await self.link.api("STREAM.MSG.GET", seq=after + 1, next_by_subj=subject)
        except Refusal as refusal:
            if refusal.code != NO_MESSAGE:
                raise
            return None
        return found["message"]

    async def _find_gap(
        self, state: dict[str, Any], arrived: list[tuple[int, Msg]], reached: int
    ) -> int | None:
        """The first sequence up to `reached` that has neither arrived nor stayed in the stream."""
        dropped = range(self.at + 1, min(state["first_seq"], reached + 1))
        deleted: list[int] = []
        if state.get("num_deleted") and reached > self.at:
            deleted = (await self.link.info(deleted_details=True))["state"].get("deleted") or []
        seen = {sequence for sequence, _ in arrived} if dropped or deleted else ()
        gone = chain(dropped, sorted(n for n in deleted if self.at < n <= reached))
        return next((sequence for sequence in gone if sequence not in seen), None)

    def _hand_on(self, arrived: list[tuple[int, Msg]], reached: int) -> None:
        _, takes, _, topics = self.selection
        sequences, records, size, skipped, failure = [], [], 0, self.skipped, None
        for sequence, message in arrived:
            if sequence > reached:
                break
            if message.subject == self.marks:
                continue
            topic, headers, keyed = topic_of(self.prefix, message.subject), message.headers, False
            try:
                key, keyed = key_of(headers) if headers else None, True
                if not takes(topic, key, sequence):
                    continue
                value = decode(message.data, headers)
            except ValueError as error:
                if not keyed and not takes(topic, None, sequence):
                    continue
                if self.link.options.on_malformed == "skip":
                    self.skipped += 1
                    continue
                reached = sequence - 1
                failure = DatasetError(
                    f"the message on {message.subject!r} at sequence {sequence} is malformed: "
                    f'{error}. To pass over such messages, give streams on_malformed = "skip"'
                )
                break
            sequences.append(sequence)
            records.append((topic, value) if topics else value)
            size += len(message.data)
        with self.lock:
            if sequences:
                self.waiting.append((sequences, records, size))
                self.count += len(records)
                self.bytes += size
            self.at, self.ended = reached, reached >= self.last
        if sequences or self.ended or self.skipped != skipped:
            self.notify()
        if failure is not None:
            raise failure
