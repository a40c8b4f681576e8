"""One instance's reading of one dataset. It keeps the mailbox's counts of what may be read."""

from __future__ import annotations

import sys
import time
from bisect import insort
from collections import deque
from collections.abc import Callable
from functools import partial
from math import inf
from operator import mul
from threading import Thread
from typing import TYPE_CHECKING, Any

from granules.kernel.state import DORMANT
from granules.kernel.watermark import UNKNOWN, Mark
from granules.node.data.ordering import ByTime
from granules.node.data.outages import cause_of, located, outage
from granules.node.data.parts import Part, close_all, has_committed
from granules.node.instance import Instance
from granules.plugin.broker import TopicDataset
from granules.plugin.dataset import Dataset, Feed, Reader
from granules.wire.datasets import event_time
from granules.wire.protocol.frames import HOST, HURRY
from granules.wire.protocol.plan import DatasetPlan

if TYPE_CHECKING:
    from granules.node.data.timeline import Timeline


class Source:
    """`read`, `load`, `close` and those for checkpoints are called without the node's lock."""

    def __init__(
        self,
        instance: Instance,
        name: str,
        dataset: Dataset,
        plan: DatasetPlan,
        unacknowledged: dict[Source, None],
        set_aside: Callable[[Any], None] | None,
    ) -> None:
        """It joins `unacknowledged` when a round owes it that. `set_aside` writes dead letters."""
        self.unacknowledged, self.set_aside = unacknowledged, set_aside
        self.closed = self.hurried = False
        # A stream's lease in the host keeps its records, from the job's start to its end.
        self.leased = isinstance(dataset, TopicDataset)
        self.instance, self.name, self.dataset = instance, name, dataset
        if instance.job.plan.checkpointed:
            dataset.reader_name = f"{instance.job.plan.name}-{plan.layout.label}-{name}"
        self.failure = plan.listing.failure  # it is raised by a read, which the task may catch
        self.parts = [Part(partition) for partition in plan.shares.get(instance.index, ())]
        self.todo: deque[Part] = deque()  # those that may have records
        self.pending: list[Any] = []  # records that are past the cursors, and not yet taken
        self.was_read = self.cut = self.stopped = self.stocked = self.live = False
        self.announced = self.dry = False
        self.records = self.skipped = self.bytes = 0  # the last two, of closed readers
        self.timeline: Timeline | None = None
        self.by_time: ByTime | None = None  # once `todo` is in the order of its watermarks
        if (timing := event_time(dataset)) is not None:
            from granules.node.data.timeline import Timeline

            lenient = instance.plan.on_error == "continue"
            names = [part.partition.name for part in self.parts]
            self.timeline = Timeline(name, timing, names, instance.links.clock(), lenient)

    def open(self) -> None:
        """Its job is now on the node."""
        if not (self.dataset.pushed and self.instance.restoring):  # or else `restore` will
            self._open_parts()

    def feeds(self) -> list[Feed]:
        return [p.reader for p in self.parts if isinstance(p.reader, Feed) and not self.leased]

    def announce(self) -> None:
        self.announced = True
        if self.todo:
            self.instance.tell("dataset has data", self.name)

    def read(self, limit: int | None) -> Any:
        self._check_readable()
        if self.pending:
            return self._take_pending(limit)
        if self.timeline and not (self.by_time or self.dataset.follow or self.cut):
            by_time = ByTime(self.dataset, self.timeline, self.todo)
            with self.instance.links.lock:
                self.todo, self.by_time = deque(sorted(self.todo, key=by_time.latest)), by_time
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
            latest = self.by_time.latest(self.todo[0]) if self.by_time else -inf
            return (timeline.behind(latest), False), inf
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
            return self.stocked or self.counts()[3] > 0  # a feed need not count its backlog
        return self.stocked and self._peek()

    def is_cut(self) -> bool:
        """Of an instance that is ending: whether a stop has left records of a finite input."""
        if self.dataset.follow or not self.cut:
            return False
        return bool(self.pending) or self._peek()

    def _peek(self) -> bool:
        places = [(part.cursor, part.ended, part.share) for part in self.parts]
        records, was_read, cut, self.cut = self.records, self.was_read, self.cut, False
        letters: list[Any] = []
        set_aside, self.set_aside = self.set_aside, letters.extend if self.set_aside else None
        try:
            found = len(self.read(1)) > 0
        except Exception:
            found = True
        self.records, self.was_read, self.cut, self.set_aside = records, was_read, cut, set_aside
        for part, (cursor, ended, share) in zip(self.parts, places, strict=True):
            part.cursor = part.cursor if letters and not found else cursor
            part.ended, part.share = ended, share
        if set_aside and letters and not found:  # all that was left is malformed
            set_aside(letters)
        return found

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
            self.cut = self.closed = True
            self._count()
            job = self.instance.job
            waits = job.plan.checkpointed and not job.cancelled  # for the checkpoint of its end
            readers = self._take_readers([p for p in self.parts if not (waits and p.acknowledges)])
        close_all(readers)

    def cancel(self) -> None:
        """No checkpoint will come for the readers that wait. Closing them may need the lock."""
        if self.closed and (readers := self._take_readers(self.parts)):
            Thread(target=close_all, args=(readers,), name="granules-close", daemon=True).start()

    def counts(self) -> tuple[int, int, int, int]:
        """The records that were read and skipped, and of feeds the bytes read and the backlog."""
        skipped, size, backlog = self.skipped, self.bytes, len(self.pending)
        for reader in filter(None, (part.reader for part in self.parts if not self.closed)):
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
        self._note_cursors()
        final = not (self.dataset.pushed and self.stopped)
        return {p.partition.name: (p.cursor, p.ended and final) for p in self.parts}

    def restore(self, cursors: dict[str, tuple[Any, bool]] | None, pending: list[Any]) -> None:
        """Follows `setup`. With no cursors, it had not been read."""
        if cursors is None and not self.dataset.pushed:
            return
        close_all(self._take_readers(self.parts))
        with self.instance.links.lock:
            self.todo.clear()
            self.by_time = None
            self.pending, self.was_read = pending, cursors is not None
            for part in self.parts:
                part.cursor, part.ended = cursors[part.partition.name] if cursors else (None, False)
                part.queued = False
            self._open_parts()

    def commit(self) -> None:
        """Tells the readers that the saved cursors are safe, and closes those that have ended."""
        for part in self.parts:
            part.commit()
        if spent := [part for part in self.parts if part.spent and part.reader is not None]:
            with self.instance.links.lock:
                readers = self._take_readers(spent)
                self.skipped += 0 if self.closed else sum(reader.skipped for reader in readers)
            close_all(readers)

    def acknowledge(self) -> None:
        """Without checkpoints, after a round. Records that were put back are before the cursors."""
        if not self.pending:
            del self.unacknowledged[self]
            self._note_cursors()
            self.commit()

    def _note_cursors(self) -> None:
        self.hurried = False
        for part in self.parts:
            part.saved = part.cursor
            part.spent = self.closed or (part.ended and not self.dataset.follow)

    def _hurry(self, part: Part) -> None:
        """Asks for a checkpoint, if the part's source waits for one. The lock is held."""
        if not self.hurried and part.cursor != part.saved:
            self.hurried = True
            self.instance.links.post(HOST, (HURRY, self.instance.job.id))

    def _open_parts(self) -> None:
        for part in self.parts:
            if self.dataset.pushed and not self.instance.job.cancelled:
                feed = self._reader(part)
                assert isinstance(feed, Feed)
                if self.stopped or part.ended:
                    feed.stop()
            self._settle(part, not part.ended)
        self._count(self.dataset.follow and bool(self.todo or self.pending))

    def _take_readers(self, parts: list[Part]) -> list[Reader]:
        readers = [part.reader for part in parts if part.reader is not None]
        for part in parts:
            part.reader = None
        return readers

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

    def _reader(self, part: Part) -> Reader:
        if part.reader is None:
            with located(self.instance.links.settings):
                part.reader = self.dataset.open(
                    part.partition, part.cursor, partial(self._news, part)
                )
            if self.set_aside:
                part.reader.dead_letters = []
            part.acknowledges = not self.leased and has_committed(part.reader)
            if self.timeline and self.dataset.follow:
                part.reader.order_by(partial(self.timeline.latest, part.partition.name))
        return part.reader

    def _close_reader(self, part: Part, reader: Reader) -> None:
        if not part.acknowledges:  # or else `commit` will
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
            if self.set_aside and (letters := reader.dead_letters):
                reader.dead_letters = []
                self.set_aside(letters)
            checkpointed = instance.job.plan.checkpointed
            waits = part.acknowledges and checkpointed and reader.wants_commit()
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
        if part.acknowledges and not checkpointed:
            self.unacknowledged[self] = None
        ended = not more and not self.dataset.follow
        if (self.by_time and not self.by_time.may_stay_open(part, ended)) or ended:
            self._close_reader(part, reader)
        with instance.links.lock:
            self.todo.popleft().queued = False
            follow = self.dataset.follow  # then a busy partition must not hide the others
            self._settle(part, more or (part.news and follow), first=not follow)
            self._count(took=True)
            if waits:
                self._hurry(part)
        if more and not len(records) and part.cursor == before:  # as on a database that is locked
            time.sleep(0.005)
        return records

    def _settle(self, part: Part, stocked: bool, first: bool = False) -> None:
        """Queues a part that may have records, or notes its end."""
        live = self.dataset.follow
        if isinstance(part.reader, Feed):
            stocked, live = part.reader.state()
            part.sealed = not live
        if part.ended or part.queued:
            return
        if stocked and self.by_time:
            part.queued = True
            insort(self.todo, part, key=self.by_time.latest)
        elif stocked:
            part.queued = True
            self.todo.insert(0 if first else len(self.todo), part)
        elif not live:
            part.ended = True

    def _news(self, part: Part) -> None:
        with self.instance.links.lock:
            part.news = True
            feed, checkpointed = part.reader, self.instance.job.plan.checkpointed
            if checkpointed and isinstance(feed, Feed) and feed.wants_commit():
                self._hurry(part)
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
