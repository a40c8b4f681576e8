"""One instance's subscription, as a JetStream pull consumer that may be thrown away at any time.

The position is kept here and in checkpoints, so nothing is acknowledged. When anything goes wrong,
a new consumer starts at the position. Deliveries are numbered, which shows one that was lost on the
way. What the stream has dropped shows only in its state, so that is asked for after messages arrive
and before they are handed on. So are the marks that close topics, which a filter would hide.
"""

import asyncio
import logging
import threading
from base64 import b64decode
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from math import inf
from time import monotonic
from typing import Any

from nats.aio.msg import Msg

from granules import DatasetError
from granules.plugin import Selection, Subscription
from granules_plugins.streams.nats.connection import ANSWER, TRANSIENT
from granules_plugins.streams.nats.consumer import BATCH, IDLE, ROOM, Consumer
from granules_plugins.streams.nats.errors import Refusal, Transient
from granules_plugins.streams.nats.history import History
from granules_plugins.streams.nats.log import Log
from granules_plugins.streams.nats.messages import END, WRITER, decode, key_of, subject_of, topic_of


class NatsSubscription(Subscription):
    """Its coroutines run in the connection's loop. A lock guards what the node's threads see."""

    def __init__(
        self, log: Log, selection: Selection, position: Any, notify: Callable[[], None]
    ) -> None:
        self.log, self.connection, self.selection, self.notify = (
            log,
            log.connection,
            selection,
            notify,
        )
        self.prefix = prefix = log.options.prefix
        self.marks, self.writers = f"{prefix}.{END}", f"{prefix}.{WRITER}."
        self.subject = subject_of(prefix, selection.topic)
        self.at, created, *seen = position  # all up to `at` waits, has been taken, or is not ours
        self.history = History(created, *(seen or [self.at]))
        self.behind_since = inf  # when a replicated stream was first found to have gone back
        self.searched = self.at  # for marks
        self.last: float = inf
        self.consumer: Consumer | None = None
        self.woken, self.lock = asyncio.Event(), threading.Lock()
        self.waiting: deque[tuple[list[int], list[Any], int]] = deque()  # sequences, records, bytes
        self.count = self.bytes = self.bytes_taken = 0
        self.stopped = self.ended = self.closed = False
        self.failure: Exception | None = None
        self.goals: list[list[float]] = []  # of `catch_up`, each until the stream's end is known
        self.work = log.connection.run(self._follow)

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
                    self.bytes_taken += size
            self.count -= len(taken)
            if was_full and not self._is_full():
                self.connection.soon(self.woken.set)
        return taken

    def state(self) -> tuple[bool, bool]:
        with self.lock:
            return bool(self.waiting or self.failure), not self.ended

    def traffic(self) -> tuple[int, int]:
        return self.bytes_taken, self.count

    def position(self) -> tuple[Any, ...]:
        with self.lock:
            return self.waiting[0][0][0] - 1 if self.waiting else self.at, *self.history

    def catch_up(self) -> Callable[[], bool]:
        self.goals.append(goal := [inf])
        self.connection.soon(self.woken.set)
        return lambda: self.position()[0] >= goal[0] or self.ended or self.failure is not None

    def stop(self) -> None:
        self.stopped = True
        self.connection.soon(self.woken.set)

    def close(self) -> None:
        self.closed = True
        self.work.cancel()

    def _is_full(self) -> bool:
        return self.count >= BATCH or self.bytes >= ROOM

    async def _follow(self) -> None:
        self.connection.on_lost.add(wake := self.woken.set)
        try:
            while not self.ended and not self.closed:
                await self.connection.retry(f"reading {self.subject}", self._step)
                left = min(self.consumer.due - monotonic(), IDLE + ANSWER) if self.consumer else 0
                with suppress(TimeoutError):
                    async with asyncio.timeout(0 if self.ended else left):
                        await self.woken.wait()
        except Exception as error:
            self.failure = DatasetError(str(error)) if isinstance(error, Refusal) else error
            self.notify()
        finally:
            self.connection.on_lost.discard(wake)
            if self.consumer is not None:
                await self.consumer.close()

    async def _step(self) -> None:
        """Hands on what has arrived, and asks for more."""
        self.woken.clear()
        try:
            if self.consumer is None:
                await self.connection.info()
                self.consumer = Consumer(await self.connection.client(), self.woken.set)
                await self.consumer.open(self.connection, self.subject, self.at)
            self.consumer.check()
            arrived, self.consumer.arrived = self.consumer.arrived, []
            if not self._is_full():
                await self.consumer.pull()
            await self._settle([pair for pair in arrived if pair[0] > self.at])
        except TRANSIENT:
            if (consumer := self.consumer) is not None:
                self.consumer = None
                await consumer.close()
            raise

    async def _settle(self, arrived: list[tuple[int, Msg]]) -> None:
        stopped, reached = self.stopped, arrived[-1][0] if arrived else self.at
        asked = len(self.goals)
        info = await self.connection.info()
        tail = info["state"]["last_seq"]
        for _ in range(asked):
            self.goals.pop(0)[0] = tail
        await self._check_history(info)
        if tail < reached:
            raise Transient(f"the stream ends at sequence {tail}, but had reached {reached}")
        await self._find_end(tail)
        if stopped:
            self.last = min(self.last, tail)
        # A quiet subject's position moves on too, or the stream's limits would overtake it. The
        # leader is asked, as the consumer may be on a replica that lags.
        if reached < (goal := int(min(tail, self.last))) and (not arrived or self.last <= tail):
            following = await self._next(self.subject, reached)
            reached = goal if following is None else min(following["seq"] - 1, goal)
            info = await self.connection.info()
        reached = int(min(reached, self.last))
        gap = await self._find_gap(info["state"], arrived, reached)
        if gap is not None:
            self._hand_on(arrived, gap - 1)
            self._lose(f"dropped sequence {gap} before it was read. Raise its limits")
        self._hand_on([pair for pair in arrived if pair[0] > self.at], reached)

    async def _check_history(self, info: dict[str, Any]) -> None:
        """Makes sure that sequences still mean what they did, or goes back to where they do."""
        now, fault = History.of(info), await self.history.broken(self.log, info)
        if fault is None:
            with self.lock:
                self.history, self.behind_since = now, inf
            return
        if now.sequence < self.history.sequence and info["config"]["num_replicas"] > 1:
            self.behind_since = min(self.behind_since, monotonic())
            if monotonic() < self.behind_since + self.log.options.timeout / 2:
                raise Transient(f"the stream {fault}")  # a new leader may still be catching up
        at = min(self.at, await self.history.shared_until(self.log, info))
        self._lose(f"{fault}, so what followed sequence {self.at} is lost")
        with self.lock:
            for sequences, _, _ in self.waiting:
                sequences[:] = [min(sequence, at + 1) for sequence in sequences]
            for reached in self.selection.earlier:
                reached[:] = [min(sequence, at) for sequence in reached]
            self.at = self.searched = at
            self.history, self.last = now, inf
        raise Transient(f"the stream {fault}")  # for a new consumer

    def _lose(self, how: str) -> None:
        loss = f"messages for {self.subject} may be lost: {self.connection.stream_name} {how}"
        if self.log.options.on_lost == "fail":
            raise DatasetError(f'{loss}. To go on without them, give streams on_lost = "skip"')
        logging.getLogger("granules.nats").warning("%s", loss)
        self.skipped += 1
        self.notify()

    async def _find_end(self, tail: int) -> None:
        while self.searched < min(tail, self.last):
            mark = await self._next(self.marks, self.searched)
            self.searched = tail if mark is None else mark["seq"]
            if mark and self.selection.ends_with(
                b64decode(mark.get("data", "")).decode(errors="replace")
            ):
                self.last = min(self.last, mark["seq"])

    async def _next(self, subject: str, after: int) -> Any:
        return await self.log.get(seq=after + 1, next_by_subj=subject)

    async def _find_gap(
        self, state: dict[str, Any], arrived: list[tuple[int, Msg]], reached: int
    ) -> int | None:
        """The first sequence up to `reached` that has neither arrived nor stayed in the stream."""
        dropped = range(self.at + 1, min(state["first_seq"], reached + 1))
        deleted: list[int] = []
        if state.get("num_deleted") and reached > self.at:
            state = (await self.connection.info(deleted_details=True))["state"]
            deleted = state.get("deleted") or []
        seen = {sequence for sequence, _ in arrived} if dropped or deleted else ()
        gone = chain(dropped, sorted(n for n in deleted if self.at < n <= reached))
        return next((sequence for sequence in gone if sequence not in seen), None)

    def _hand_on(self, arrived: list[tuple[int, Msg]], reached: int) -> None:
        takes, topics = self.selection.takes, self.selection.topics
        sequences, records, size, skipped, failure = [], [], 0, self.skipped, None
        for sequence, message in arrived:
            if sequence > reached:
                break
            if message.subject == self.marks or message.subject.startswith(self.writers):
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
                if self.connection.options.on_malformed == "skip":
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
