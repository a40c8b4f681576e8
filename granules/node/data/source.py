"""One instance's reading of one dataset. It keeps the mailbox's counts of what may be read."""

from __future__ import annotations

import sys
import time
from bisect import insort
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from math import inf
from operator import mul
from typing import TYPE_CHECKING, Any, Final

from granules.kernel.state import DORMANT
from granules.kernel.watermark import UNKNOWN, Mark
from granules.model.errors import DatasetError
from granules.node.data.outages import outage
from granules.node.instance import Instance
from granules.plugin.dataset import Dataset, Feed, Partition, Reader
from granules.wire.datasets import event_time
from granules.wire.protocol.failure import Failure, revive
from granules.wire.protocol.plan import DatasetPlan, Settings

if TYPE_CHECKING:
    from granules.node.data.timeline import Timeline

MOST_OPEN: Final = 64  # partitions of a finite dataset that are read side by side


@contextmanager
def located(settings: Settings) -> Iterator[None]:
    """Says on which machine a dataset is missing."""
    try:
        yield
    except DatasetError as error:
        if not settings.remote:
            raise
        raise DatasetError(f"on {settings.name}: {error}") from error


def cause_of(failure: Failure) -> BaseException:
    error = revive(failure)
    return error.__cause__ or DatasetError(str(error))


class _Part:
    __slots__ = (
        "cursor",
        "ended",
        "news",
        "partition",
        "queued",
        "reader",
        "saved",
        "sealed",
        "share",
    )

    def __init__(self, partition: Partition) -> None:
        self.partition = partition
        self.reader: Reader | None = None
        self.cursor: Any = None
        self.saved: Any = None  # the cursor that the last snapshot has
        self.queued = self.ended = False
        self.sealed = False  # a feed to which no more can come, though records may wait
        self.share = 0.0
        self.news = False  # notified since its last read began


class Source:
    """`read`, `load`, `close` and those for checkpoints are called without the node's lock."""

    def __init__(self, instance: Instance, name: str, dataset: Dataset, plan: DatasetPlan) -> None:
        self.instance, self.name, self.dataset = instance, name, dataset
        self.failure = plan.listing.failure  # it is raised by a read, which the task may catch
        self.parts = [_Part(partition) for partition in plan.shares.get(instance.index, ())]
        self.todo: deque[_Part] = deque()  # those that may have records
        self.pending: list[Any] = []  # records that are past the cursors, and not yet taken
        self.was_read = self.cut = self.stopped = self.stocked = self.live = False
        self.announced = self.dry = False
        self.records = self.skipped = self.bytes = 0  # the last two, of closed readers
        self.timeline: Timeline | None = None
        self.by_time = False  # whether `todo` is in the order of its partitions' watermarks
        self.opened: dict[_Part, None] = {}  # then, those with readers
        if (timing := event_time(dataset)) is not None:
            from granules.node.data.timeline import Timeline

            lenient = instance.plan.on_error == "continue"
            names = [part.partition.name for part in self.parts]
            self.timeline = Timeline(name, timing, names, instance.links.clock(), lenient)

    def open(self) -> None:
        """Its job is now on the node."""
        if not (self.dataset.pushed and self.instance.restoring):  # or else `restore` will
            self._open_parts()

    def announce(self) -> None:
        self.announced = True
        if self.todo:
            self.instance.tell("dataset has data", self.name)

    def read(self, limit: int | None) -> Any:
        self._check_readable()
        if self.pending:
            return self._take_pending(limit)
        if self.timeline and not (self.by_time or self.dataset.follow or self.cut):
            self._order_by_time(self.timeline)
        while self.todo and not self.cut:
            if len(records := self._next(limit)):
                return records
        return self.dataset.join([])

    def load(self) -> Any:
        self._check_readable()
        batches = [self._take_pending(None)] if self.pending else []
        while self.todo:  # even after a stop: a part of resident data would give wrong results
            if len(records := self._next(sys.maxsize)):
                batches.append(records)
            if self.dataset.pushed:
                break
        try:
            return self.dataset.join(batches)
        except Exception as error:
            outage(error)
            raise

    def mark(self, now: float) -> tuple[Mark, float]:
        """Its watermark, and when time alone will change that."""
        timeline = self.timeline
        if timeline is None:  # followed, it may be a stream of settings that never ends
            return (-inf, self.dataset.follow), inf
        if self.pending:
            return UNKNOWN, inf
        if self.dataset.follow:
            parts = ((p.partition.name, p.queued) for p in self.parts if not p.ended)
            return timeline.followed(parts, now)
        if self.todo and not self.cut:
            return (
                timeline.behind(self._latest(self.todo[0])) if self.by_time else -inf,
                False,
            ), inf
        return (timeline.behind(timeline.furthest), False), inf

    def put_back(self, records: list[Any], count: int) -> None:
        """The last `count` of a batch are to be read again."""
        with self.instance.links.lock:
            self.pending[:0] = records[-count:]
            self.records -= count
            self._count(True)

    def has_unread(self) -> bool:
        """Of an instance that is ending. Only a read shows whether a partition has any left."""
        if self.dataset.pushed or self.pending or self.cut:
            return self.counts()[3] > 0
        return self.stocked and self._peek()

    def is_cut(self) -> bool:
        """Of an instance that is ending: whether a stop has left records of a finite input."""
        if self.dataset.follow or not self.cut:
            return False
        return bool(self.pending) or self._peek()

    def _peek(self) -> bool:
        places = [(part.cursor, part.ended, part.share) for part in self.parts]
        records, was_read, cut, self.cut = self.records, self.was_read, self.cut, False
        try:
            return len(self.read(1)) > 0
        except Exception:
            return True
        finally:
            self.records, self.was_read, self.cut = records, was_read, cut
            for part, place in zip(self.parts, places, strict=True):
                part.cursor, part.ended, part.share = place

    def stop(self) -> None:
        """What has been pushed to it drains. All else is an input no longer."""
        self.stopped, self.cut = True, self.cut or not self.dataset.pushed
        for part in self.parts:
            if isinstance(part.reader, Feed) and not part.ended:
                part.reader.stop()
        self._count()

    def close(self) -> None:
        with self.instance.links.lock:
            if not self.instance.job.cancelled:  # or else a recovery may want the rest
                self.stop()
            _, skipped, self.bytes, backlog = self.counts()
            self.skipped, self.pending = skipped + backlog, []
            self.cut = True
            self._count()
        self._close_readers()

    def counts(self) -> tuple[int, int, int, int]:
        """The records that were read and skipped, and of feeds the bytes read and the backlog."""
        skipped, size, backlog = self.skipped, self.bytes, len(self.pending)
        for reader in filter(None, (part.reader for part in self.parts)):
            taken, waiting = reader.traffic() if isinstance(reader, Feed) else (0, 0)
            skipped, size, backlog = skipped + reader.skipped, size + taken, backlog + waiting
        return self.records, skipped, size, backlog

    def progress(self) -> tuple[float, float] | None:
        """The weight that has been read, and the whole. None for input that has no end."""
        if self.dataset.follow or self.failure is not None:
            return None
        shares = [1 if part.ended else min(float(part.share), 1) for part in self.parts]
        weights = [float(part.partition.weight) for part in self.parts]
        return float(sum(map(mul, shares, weights))), sum(weights)

    def save(self) -> dict[str, tuple[Any, bool]]:
        """By partition, where it has got to and whether that is its end."""
        for part in self.parts:
            part.saved = part.cursor
        final = not (self.dataset.pushed and self.stopped)
        return {p.partition.name: (p.cursor, p.ended and final) for p in self.parts}

    def restore(self, cursors: dict[str, tuple[Any, bool]] | None, pending: list[Any]) -> None:
        """Follows `setup`. With no cursors, it had not been read."""
        if cursors is None and not self.dataset.pushed:
            return
        self._close_readers()
        with self.instance.links.lock:
            self.todo.clear()
            self.by_time, self.opened = False, {}
            self.pending, self.was_read = pending, cursors is not None
            for part in self.parts:
                part.cursor, part.ended = cursors[part.partition.name] if cursors else (None, False)
                part.queued = False
            self._open_parts()

    def commit(self) -> None:
        for part in self.parts:
            if (reader := part.reader) is not None and part.saved is not None:
                reader.committed(part.saved)

    def _open_parts(self) -> None:
        for part in self.parts:
            if self.dataset.pushed and not self.instance.job.cancelled:
                feed = self._reader(part)
                assert isinstance(feed, Feed)
                if self.stopped or part.ended:
                    feed.stop()
            self._settle(part, not part.ended)
        self._count(self.dataset.follow and bool(self.todo or self.pending))

    def _close_readers(self) -> None:
        with ExitStack() as stack:
            for part in self.parts:
                if part.reader is not None:
                    stack.callback(part.reader.close)
                    part.reader = None

    def _check_readable(self) -> None:
        self.was_read = True
        if self.failure is not None:
            with self.instance.links.lock:
                self._count()
            raise outage(cause_of(self.failure))

    def _take_pending(self, limit: int | None) -> list[Any]:
        records = self.pending[:limit]
        with self.instance.links.lock:
            del self.pending[:limit]
            self._count(took=True)
        self.records += len(records)
        return records

    def _reader(self, part: _Part) -> Reader:
        if part.reader is None:
            with located(self.instance.links.settings):
                part.reader = self.dataset.open(
                    part.partition, part.cursor, partial(self._news, part)
                )
            if self.timeline and self.dataset.follow:
                part.reader.order_by(partial(self.timeline.latest, part.partition.name))
        return part.reader

    def _latest(self, part: _Part) -> float:
        return self.timeline.latest(part.partition.name) if self.timeline else -inf

    def _order_by_time(self, timeline: Timeline) -> None:
        """A look at its first record gives each partition a watermark before it is read."""
        for part in self.todo if len(self.todo) > 1 else ():
            if self._latest(part) == -inf:
                with (
                    suppress(Exception),  # it comes again when the partition is read
                    closing(self.dataset.open(part.partition, part.cursor, lambda: None)) as reader,
                ):
                    if len(records := reader.read(1).records):
                        timeline.foresee(part.partition.name, timeline.latest_in(records))
        with self.instance.links.lock:
            self.todo, self.by_time = deque(sorted(self.todo, key=self._latest)), True

    def _limit_readers(self, part: _Part) -> None:
        self.opened.pop(part, None)
        if part.reader is not None and len(self.opened) < MOST_OPEN:
            self.opened[part] = None
        elif part.reader is not None:
            self._close_reader(part, part.reader)

    def _close_reader(self, part: _Part, reader: Reader) -> None:
        part.reader, self.skipped = None, self.skipped + reader.skipped
        reader.close()

    def _next(self, limit: int | None) -> Any:
        instance, part = self.instance, self.todo[0]
        if instance.job.cancelled and instance.life.state is not DORMANT:
            instance.check_live()  # a reader may have nothing for long, and yet say `more`
        part.news, before = False, part.cursor
        try:
            reader = self._reader(part)
            records, part.cursor, more = reader.read(limit)
            if timeline := self.timeline:
                latest = timeline.latest_in(records) if len(records) else None
                timeline.note(part.partition.name, latest, instance.links.clock(), reader)
        except Exception as error:
            outage(error)
            if self.dataset.pushed or part.cursor != before:  # no later round could go on
                with instance.links.lock:
                    instance.fail(error, f"reading {self.name!r} in")
            raise
        self.records += len(records)
        part.share = reader.progress
        if not more and not self.dataset.follow:
            self._close_reader(part, reader)
        if self.by_time:
            self._limit_readers(part)
        with instance.links.lock:
            self.todo.popleft().queued = False
            follow = self.dataset.follow  # then a busy partition must not hide the others
            self._settle(part, more or (part.news and follow), first=not follow)
            self._count(took=True)
        if more and not len(records) and part.cursor == before:  # as on a database that is locked
            time.sleep(0.005)
        return records

    def _settle(self, part: _Part, stocked: bool, first: bool = False) -> None:
        """Queues a part that may have records, or notes its end."""
        live = self.dataset.follow
        if isinstance(part.reader, Feed):
            stocked, live = part.reader.state()
            part.sealed = not live
        if part.ended or part.queued:
            return
        if stocked and self.by_time:
            part.queued = True
            insort(self.todo, part, key=self._latest)
        elif stocked:
            part.queued = True
            self.todo.insert(0 if first else len(self.todo), part)
        elif not live:
            part.ended = True

    def _news(self, part: _Part) -> None:
        with self.instance.links.lock:
            part.news = True
            if not self.cut and self.dataset.follow:
                self._settle(part, True)
                self._count(True)
                self.instance.changed_outside()

    def _count(self, news: bool = False, took: bool = False) -> None:
        untried = self.failure is not None and not self.was_read
        stocked = bool(self.todo or self.pending or untried) and not self.cut
        live = self.dataset.follow and not self.cut
        if live and self.dataset.pushed:
            live = not all(part.ended or part.sealed for part in self.parts)
        dry, box = live and not stocked, self.instance.life.box
        box.input_changed(stocked - self.stocked, live - self.live, dry - self.dry, news, took)
        if stocked and not self.stocked and self.announced:
            self.instance.tell("dataset has data", self.name)
        self.stocked, self.live, self.dry = stocked, live, dry
