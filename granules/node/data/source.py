"""One instance's use of one dataset."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import mul
from typing import TYPE_CHECKING, Any

from granules.kernel.state import DORMANT
from granules.model.errors import DatasetError
from granules.plugin.dataset import Dataset, Partition, Reader, Sink
from granules.wire.failure import Failure, revive

if TYPE_CHECKING:
    from granules.node.instance import Instance
    from granules.node.node import Node


@contextmanager
def located(node: Node) -> Iterator[None]:
    """Says on which machine a dataset is missing."""
    try:
        yield
    except DatasetError as error:
        if not node.settings.remote:
            raise
        raise DatasetError(f"on {node.settings.name}: {error}") from error


class Input(ABC):
    """What `ctx.read`, `ctx.load` and `ctx.write` reach. It keeps the mailbox's counts of itself.

    It counts as an input until the task writes to it. Those three methods, and `close`, are called
    without the node's lock.
    """

    def __init__(self, instance: Instance, name: str) -> None:
        self.instance, self.name = instance, name
        self.was_read = self.is_output = self.cut = False
        self.stocked = self.live = self.opened = False
        self.records = self.skipped = 0

    @abstractmethod
    def read(self, limit: int | None) -> Any: ...

    @abstractmethod
    def load(self) -> Any: ...

    @abstractmethod
    def write(self, records: Any) -> None: ...

    @abstractmethod
    def after_round(self) -> None: ...

    @abstractmethod
    def end(self) -> None:
        """The job has been stopped."""

    @abstractmethod
    def retire(self) -> None:
        """The instance has terminated."""

    def close(self) -> None:  # noqa: B027 (most hold nothing)
        """Frees what is open."""

    def progress(self) -> tuple[float, float] | None:
        """The weight that has been read, and the whole. None for input that has no end."""
        return None

    def traffic(self) -> tuple[int, int]:
        """Of a stream, the bytes that have been read and the values that wait."""
        return 0, 0

    def is_absent(self) -> bool:
        """Whether there is nothing that it could ever be read for."""
        return self.is_output

    def one_way(self) -> str:
        return f"dataset {self.name!r} cannot be both read and written: bind it under two names"

    def count(self, stocked: bool, live: bool) -> None:
        box = self.instance.life.box
        box.stocked += stocked - self.stocked
        box.live += live - self.live
        if stocked and not self.stocked and self.opened:
            self.instance.tell("dataset has data", self.name)
        self.stocked, self.live = stocked, live

    def announce(self) -> None:
        self.opened = True
        self.instance.tell("dataset opened", self.name)
        if self.has_data():
            self.instance.tell("dataset has data", self.name)

    def has_data(self) -> bool:
        return False


class _Part:
    __slots__ = ("cursor", "news", "partition", "queued", "reader", "share")

    def __init__(self, partition: Partition) -> None:
        self.partition = partition
        self.reader: Reader | None = None
        self.cursor: Any = None
        self.queued = True
        self.share = 0.0
        self.news = False  # notified since its last read began


class Feed(Input):
    """Reads an instance's partitions of a plugin's dataset, or writes to its sink.

    One that could not be listed may be an output that does not exist yet, so that error waits for
    the first read.
    """

    def __init__(
        self,
        instance: Instance,
        name: str,
        dataset: Dataset,
        partitions: Sequence[Partition],
        failure: Failure | None,
    ) -> None:
        super().__init__(instance, name)
        self.dataset, self.failure = dataset, failure
        self.parts = [_Part(partition) for partition in partitions]
        self.todo = deque(self.parts)  # those that may have records
        self.sink: Sink | None = None
        self.held: Sink | None = None  # stands in for it, in a job with checkpoints
        self.untried = failure is not None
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
                raise DatasetError(self.one_way())
            self.sink = self.held or self.dataset.sink(self.instance.index, self.instance.size)
            with self.instance.node.lock:
                self.is_output = True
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

    def retire(self) -> None:
        self.end()

    def cursors(self) -> dict[str, tuple[Any, bool]]:
        """By partition, where it has got to and whether that is its end."""
        follow = self.dataset.follow
        return {p.partition.name: (p.cursor, not p.queued and not follow) for p in self.parts}

    def seek(self, cursors: dict[str, tuple[Any, bool]]) -> None:
        for part in self.parts:
            if part.reader is not None:
                part.reader.close()
                part.reader = None
        with self.instance.node.lock:
            for part in self.parts:
                part.cursor, ended = cursors[part.partition.name]
                part.queued = not ended
            self.todo = deque(part for part in self.parts if part.queued)
            self._count()

    def is_absent(self) -> bool:
        return self.is_output or (self.failure is not None and not self.dataset.follow)

    def has_data(self) -> bool:
        return bool(self.todo)

    def progress(self) -> tuple[float, float] | None:
        if self.dataset.follow or self.is_output or self.failure is not None:
            return None
        shares = [min(float(part.share), 1) if part.queued else 1 for part in self.parts]
        weights = [float(part.partition.weight) for part in self.parts]
        return float(sum(map(mul, shares, weights))), sum(weights)

    def _check_readable(self) -> None:
        if self.sink is not None:
            raise DatasetError(self.one_way())
        self.was_read = True
        if self.failure is not None:
            error = revive(self.failure)
            raise error.__cause__ or DatasetError(str(error))

    def _next(self, limit: int | None) -> Any:
        if self.instance.job.cancelled and self.instance.life.state is not DORMANT:
            self.instance.check_live()  # a reader may have nothing for long, and yet say `more`
        part = self.todo[0]
        part.news = False
        if part.reader is None:
            notify = partial(self._news, part)
            with located(self.instance.node):
                part.reader = self.dataset.open(part.partition, part.cursor, notify)
        skipped = part.reader.skipped
        records, part.cursor, more = part.reader.read(limit)
        self.records += len(records)
        part.share = part.reader.progress
        self.skipped += part.reader.skipped - skipped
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
                instance.node.flush()
                instance.node.pool.fill()

    def _count(self) -> None:
        stocked = (bool(self.todo) or self.untried) and not self.cut
        self.count(stocked, self.dataset.follow and not self.cut)
