"""Reading some of a topic's partitions: which goes next, and its messages as records."""

from collections.abc import Callable, Collection
from time import monotonic
from typing import Any, Final

import attrs

from granules import DatasetError
from granules.plugin import Batch, Reader
from granules_plugins.datasets.brokers.kafka.cluster import Offsets
from granules_plugins.datasets.brokers.kafka.fetcher import TAKE, Fetcher, Run
from granules_plugins.datasets.brokers.payloads import Payloads, malformed

PATIENCE: Final = 2.0  # seconds that a followed read goes on expecting what the broker has
GRACE: Final = 0.02  # seconds that one read gives it to arrive, which spares its caller a sleep
UNLISTED: Final = -1  # stands for the partitions that a reader has yet to hear of


@attrs.frozen
class Decoding:
    payloads: Payloads
    metadata: bool
    text_keys: bool
    lenient: bool

    def records(self, run: Run) -> tuple[list[Any], dict[int, str]]:
        """As `Payloads.decode`. A tombstone's value is None."""
        if not all(run.payloads):
            stand_in = b"0" if self.payloads.is_json else b""
            values, faults = self.payloads.decode(
                [stand_in if p is None else p for p in run.payloads]
            )
            good = (p for at, p in enumerate(run.payloads) if at not in faults)
            values = [None if p is None else value for p, value in zip(good, values, strict=True)]
        else:
            values, faults = self.payloads.decode(run.payloads)
        return (self._described(run, values, faults) if self.metadata else values), faults

    def _described(self, run: Run, values: list[Any], faults: dict[int, str]) -> list[Any]:
        records, good = [], [at for at in range(len(run.messages)) if at not in faults]
        for at, value in zip(good, values, strict=True):
            message = run.messages[at]
            key, (kind, milliseconds) = message.key(), message.timestamp()
            try:
                record = {
                    "key": key.decode() if self.text_keys and key is not None else key,
                    "value": value,
                    "timestamp": milliseconds / 1000 if kind and milliseconds >= 0 else None,
                    "partition": message.partition(),
                    "offset": message.offset(),
                }
            except UnicodeDecodeError:
                faults[at] = f"its key {key[:40]!r} is not UTF-8; key_format='bytes' reads any key"
            else:
                records.append(record)
        return records


class KafkaReader(Reader):
    """Its cursor is the `Offsets` of its partitions."""

    def __init__(
        self, fetcher: Fetcher, starts: Offsets, decoding: Decoding, release: Callable[[], None]
    ) -> None:
        self.fetcher, self.decoding, self.release = fetcher, decoding, release
        self.offsets, self.starts, self.acknowledged = starts, starts, Offsets()
        self.latest: Callable[[str], float] | None = None
        self.turn = -1
        self.unsaved_start = False  # whether a new run would start later, and so miss messages
        self.awaited: dict[int, float] = {}  # since when, by partition
        self.failure: DatasetError | None = None

    def read(self, limit: int | None) -> Batch:
        if self.failure is not None:
            raise self.failure
        fetcher, records = self.fetcher, []
        with fetcher.changed:
            if (number := self._next()) is None and self._has_more() and not fetcher.failure:
                fetcher.changed.wait(GRACE)
                number = self._next()
            run = None if number is None else fetcher.take(number, limit or TAKE)
            if number is not None:
                self.awaited.pop(number, None)
            if run is None and fetcher.failure is not None:
                raise fetcher.failure
            if run is None:
                self.offsets = self.offsets | {
                    n: at for n, at in fetcher.fetched.items() if not fetcher.queues[n]
                }
            more = self._has_more()
        if number is not None and run is not None:
            self.origin, self.turn = str(number), number
            records = self._records(number, run)
        if ends := fetcher.ends:
            self.offsets = {n: min(at, ends[n]) for n, at in self.offsets.items()}
            first = sum(self.starts.values())
            self.progress = (sum(self.offsets.values()) - first) / (sum(ends.values()) - first or 1)
        return Batch(records, self.offsets, more or self.failure is not None)

    def origins(self) -> Collection[str] | None:
        if self.fetcher.ends is not None:
            return None
        with self.fetcher.changed:
            unlisted = not self.fetcher.started or self.fetcher.handover is not None
            return [*map(str, self.fetcher.queues), *[str(UNLISTED)] * unlisted]

    def order_by(self, latest: Callable[[str], float]) -> None:
        self.latest, self.fetcher.timed = latest, True

    def committed(self, cursor: Offsets) -> None:
        self.unsaved_start = False
        if cursor != self.acknowledged:
            self.acknowledged = cursor
            self.fetcher.monitor.commit(cursor)

    def wants_commit(self) -> bool:
        return self.unsaved_start

    def close(self) -> None:
        release, self.release = self.release, lambda: None
        self.fetcher.close()
        release()

    def _awaits(self, number: int) -> bool:
        """Whether messages that the broker is known to have are still worth waiting for."""
        if self.fetcher.ends is not None:
            return True
        return monotonic() < self.awaited.setdefault(number, monotonic()) + PATIENCE

    def _has_more(self) -> bool:
        fetcher = self.fetcher
        if fetcher.failure is not None or any(fetcher.queues.values()):
            return True
        return any(list(map(self._awaits, fetcher.behind if fetcher.started else [UNLISTED])))

    def _next(self) -> int | None:
        """The partitions take turns. With event time, the one that is furthest behind goes."""
        fetcher, latest = self.fetcher, self.latest
        ready = [number for number, queue in fetcher.queues.items() if queue]
        if latest is None or fetcher.failure is not None:
            return min(ready, key=lambda number: (number <= self.turn, number), default=None)
        fetcher.wanted = None
        for number in sorted([*ready, *fetcher.behind], key=lambda n: latest(str(n))):
            if fetcher.queues[number]:
                return number
            if self._awaits(number):
                fetcher.wanted = number
                fetcher.changed.notify_all()
                break
        return None

    def _records(self, number: int, run: Run) -> list[Any]:
        """It moves the cursor past them."""
        records, faults = self.decoding.records(run)
        reached = run.messages[-1].offset() + 1
        for at, fault in sorted(faults.items()):
            offset = run.messages[at].offset()
            place = f"{self.fetcher.cluster.place}, partition {number}, offset {offset}"
            if not self.decoding.lenient:
                records, reached, self.failure = records[:at], offset, malformed(place, fault)
                break
            self.reject(place, run.payloads[at] or b"", fault)
        self.offsets = self.offsets | {number: reached}
        return records
