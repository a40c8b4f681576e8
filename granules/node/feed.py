"""One instance's use of one dataset."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from granules.model.errors import DatasetError
from granules.plugin.dataset import Dataset, Partition, Reader, Sink
from granules.wire.failure import Failure, revive

if TYPE_CHECKING:
    from granules.node.instance import Instance


class _Part:
    __slots__ = ("cursor", "news", "partition", "queued", "reader")

    def __init__(self, partition: Partition) -> None:
        self.partition = partition
        self.reader: Reader | None = None
        self.cursor: Any = None
        self.queued = True
        self.news = False  # notified since its last read began


class Feed:
    """Reads an instance's partitions, and keeps its mailbox's counts of them.

    A dataset counts as an input until the task writes to it. One that could not be listed may be an
    output that does not exist yet, so that error waits for the first read.
    """

    def __init__(
        self,
        instance: Instance,
        name: str,
        dataset: Dataset,
        partitions: Sequence[Partition],
        failure: Failure | None,
    ) -> None:
        self.instance, self.name, self.dataset, self.failure = instance, name, dataset, failure
        self.parts = [_Part(partition) for partition in partitions]
        self.todo = deque(self.parts)  # those that may have records
        self.sink: Sink | None = None
        self.was_read = self.cut = False
        self.untried = failure is not None
        self.stocked = self.live = False
        self._count()

    def read(self, limit: int | None) -> Any:
        self._check_readable()
        while self.todo and not self.cut:
            if len(records := self._next(limit)):
                return records
        return self.dataset.join([])

    def load(self) -> Any:
        self._check_readable()
        batches = []
        while self.todo:  # even after a stop: a part of resident data would give wrong results
            if len(records := self._next(sys.maxsize)):
                batches.append(records)
        return self.dataset.join(batches)

    def write(self, records: Any) -> None:
        if self.sink is None:
            if self.was_read:
                raise DatasetError(self._one_way())
            self.sink = self.dataset.sink(self.instance.index, self.instance.size)
            with self.instance.node.lock:
                self.end()
        self.instance.written.add(self.sink)
        self.sink.write(records)

    def end(self) -> None:
        """Counts as an input no longer."""
        self.cut = True
        self._count()

    def after_round(self) -> None:
        if self.untried:
            self.untried = False
            self._count()

    def close(self) -> None:
        with ExitStack() as stack:
            if self.sink is not None:
                stack.callback(self.sink.close)
            for part in self.parts:
                if part.reader is not None:
                    stack.callback(part.reader.close)

    def _one_way(self) -> str:
        return f"dataset {self.name!r} cannot be both read and written: bind it under two names"

    def _check_readable(self) -> None:
        if self.sink is not None:
            raise DatasetError(self._one_way())
        self.was_read = True
        if self.failure is not None:
            error = revive(self.failure)
            raise error.__cause__ or DatasetError(str(error))

    def _next(self, limit: int | None) -> Any:
        part = self.todo[0]
        part.news = False
        if part.reader is None:
            part.reader = self.dataset.open(part.partition, part.cursor, partial(self._news, part))
        records, part.cursor, more = part.reader.read(limit)
        if not more and not self.dataset.follow:
            reader, part.reader = part.reader, None
            reader.close()
        with self.instance.node.lock:
            if not more and not (part.news and self.dataset.follow):
                self.todo.popleft().queued = False
            elif self.dataset.follow:  # a busy partition must not hide the others
                self.todo.rotate(-1)
            self.instance.life.box.fresh = True
            self._count()
        return records

    def _news(self, part: _Part) -> None:
        instance = self.instance
        with instance.node.lock:
            part.news = True
            if not self.cut and self.dataset.follow:
                if not part.queued:
                    part.queued = True
                    self.todo.append(part)
                instance.life.box.fresh = True
                self._count()
                instance.review()
                instance.node.pool.fill()

    def _count(self) -> None:
        stocked = (bool(self.todo) or self.untried) and not self.cut
        live = self.dataset.follow and not self.cut
        box = self.instance.life.box
        box.stocked += stocked - self.stocked
        box.live += live - self.live
        self.stocked, self.live = stocked, live
