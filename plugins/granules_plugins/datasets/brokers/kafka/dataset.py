"""The `"kafka"` dataset: its options, and how a topic's partitions are shared out.

A finite read has a partition for each of Kafka's. A followed one has a share for each instance,
made of the Kafka partitions whose numbers leave its index as their remainder, so that a new one
has an owner at once. No consumer group is joined: the group only stores offsets.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from datetime import timedelta
from functools import partial
from typing import Any

from granules import DatasetError
from granules.plugin import Dataset, Partition, Position, Reader, Sink
from granules_plugins.datasets.brokers.kafka.cluster import (
    EARLIEST,
    LATEST,
    Cluster,
    Offsets,
    offsets_of,
)
from granules_plugins.datasets.brokers.kafka.fetcher import Fetcher
from granules_plugins.datasets.brokers.kafka.monitor import Monitor
from granules_plugins.datasets.brokers.kafka.reader import Decoding, KafkaReader
from granules_plugins.datasets.brokers.kafka.shared import Shared
from granules_plugins.datasets.brokers.kafka.sink import (
    Encoding,
    Field,
    KafkaSink,
    Rehearsal,
    connect,
)
from granules_plugins.datasets.brokers.payloads import MAX_BYTES, Payloads
from granules_plugins.datasets.options import flag, seconds, skips


class KafkaDataset(Dataset):
    """A Kafka topic. It is an input, or with `mode="append"` an output. It needs the extra `kafka`.

    Args:
        topic: The name of the topic.
        servers: `"host:port"`, or a list of those.
        config: Client settings, such as those of TLS and SASL, by their names in librdkafka.
        format: `"json"` or `"bytes"`. Nothing is ever unpickled.
        follow: Reads until the job is stopped. With False, it reads to the end that it found at
            `submit`.
        start: `"beginning"`, `"end"` for what comes after `submit`, or `"committed"` for the
            offsets of the group. The offsets in a checkpoint overrule all three.
        group: The consumer group that offsets are committed to, by default `"granules"`. Give each
            job its own.
        metadata: Makes each record a dict of `key`, `value`, `timestamp` (in seconds), `partition`
            and `offset`.
        key_format: `"text"`, or `"bytes"` for keys that are not UTF-8.
        on_malformed: What becomes of a message that cannot be decoded. `"fail"` fails the job, and
            `"skip"` leaves it out. A dataset keeps it as a dead letter.
        max_bytes: The largest value, by default 16 MiB. A larger one counts as malformed.
        key: For writing, a column or a function of the record that gives the key: text, bytes, or a
            whole number, which is written as text. A key goes to the partition that a Java client
            would choose. By default there is none.
        value: Likewise gives what is written, by default the whole record. With a key, None is a
            tombstone.
        timestamp: Likewise gives the time, in seconds or as a `datetime`. The default is the
            present.
        timeout: The seconds to wait for the first answer from the cluster.
    """

    def __init__(
        self,
        topic: str,
        *,
        servers: str | Sequence[str],
        config: Mapping[str, Any] | None = None,
        format: str = "json",
        follow: bool = True,
        start: str = "beginning",
        group: str | None = None,
        metadata: bool = False,
        key_format: str = "text",
        on_malformed: str = "fail",
        max_bytes: int = MAX_BYTES,
        key: Field = None,
        value: Field = None,
        timestamp: Field = None,
        timeout: float | timedelta = 10,
    ) -> None:
        if not (isinstance(topic, str) and re.fullmatch(r"[A-Za-z0-9._-]{1,249}", topic)):
            raise DatasetError(
                f"{topic!r} is no Kafka topic: a name has letters, digits, '.', '_' and '-'"
            )
        if not (group is None or (isinstance(group, str) and group)):
            raise DatasetError(f"group must be a name, not {group!r}")
        if start not in ("beginning", "end", "committed"):
            raise DatasetError(f"start must be 'beginning', 'end' or 'committed', not {start!r}")
        if start == "committed" and group is None:
            raise DatasetError("start='committed' needs group=, whose offsets it starts from")
        if start == "end" and not follow:
            raise DatasetError("start='end' needs follow=True, or there would be nothing to read")
        if key_format not in ("text", "bytes"):
            raise DatasetError(f"key_format must be 'text' or 'bytes', not {key_format!r}")
        for name, field in ("key", key), ("value", value), ("timestamp", timestamp):
            if isinstance(field, bool) or not (
                callable(field) or isinstance(field, str | int | None)
            ):
                raise DatasetError(
                    f"{name} must be a column or a function of the record, not {field!r}. It is "
                    "for writing: metadata=True reads keys and timestamps"
                )
        self.follow, self.start, self.group = flag("follow", follow), start, group or "granules"
        self.cluster = cluster = Cluster(topic, servers, config, seconds("timeout", timeout))
        payloads, lenient = Payloads(format, max_bytes), skips(on_malformed)
        self.decoding = Decoding(
            payloads, flag("metadata", metadata), key_format == "text", lenient
        )
        self.encoding = Encoding(cluster, payloads, key, value, timestamp)
        self.monitor = Shared(partial(Monitor, cluster, self.group), Monitor.close)
        self.producers: dict[int, Shared[Any]] = {}

    def partitions(self, instances: int) -> Sequence[Partition]:
        starts, ends = self._bounds()
        if self.follow:
            return _shares(starts, instances)
        return [
            Partition(str(number), max(ends[number] - at, 0), (at, ends[number]))
            for number, at in sorted(starts.items())
        ]

    def rescale(self, positions: Sequence[Position], instances: int) -> Sequence[Position]:
        if not self.follow:
            return positions
        offsets: Offsets = {}
        for partition, cursor, _ in positions:
            offsets |= partition.detail[2] if cursor is None else cursor
        return [Position(share, share.detail[2], False) for share in _shares(offsets, instances)]

    def open(self, partition: Partition, cursor: Any, notify: Callable[[], None]) -> Reader:
        if self.follow:
            (index, size, starts), ends = partition.detail, None
        else:
            index, size = int(partition.name), 0
            starts, ends = {index: partition.detail[0]}, {index: partition.detail[1]}
        starts = starts if cursor is None else cursor
        self.cluster.reached = True  # when it was listed
        fetcher = Fetcher(
            self.cluster, self.monitor.acquire(), starts, ends, lambda n: n % size == index, notify
        )
        reader = KafkaReader(fetcher, starts, self.decoding, self.monitor.release)
        reader.unsaved_start = cursor is None and self.start == "end"
        return reader

    def exists(self, instances: int) -> bool:
        """A topic that is missing is an input's error, since an output has `mode=`."""
        return True

    def sink(self, index: int, instances: int, writer: str | None = None) -> Sink:
        return KafkaSink(self.encoding, self._producer(index))

    def rehearsal(self, index: int, instances: int) -> Sink:
        return Rehearsal(self.encoding, self._producer(index))

    def _producer(self, index: int) -> Shared[Any]:
        return self.producers.setdefault(index, Shared(partial(connect, self.cluster)))

    def _bounds(self) -> tuple[Offsets, Offsets]:
        """Where each partition is to be read from, and where it now ends."""
        cluster = self.cluster

        def ask(wait: float) -> tuple[Offsets, Offsets]:
            numbers = range(cluster.count(client, wait))
            starts = ends = cluster.offsets(client, numbers, LATEST, wait)
            if self.start != "end":
                starts = cluster.offsets(client, numbers, EARLIEST, wait)
            if self.start == "committed":
                stored = offsets_of(client.committed(cluster.at(starts), wait))
                starts |= {number: at for number, at in stored.items() if at >= 0}
            return starts, ends

        with closing(cluster.consumer(self.group)) as client:
            return cluster.insist(client, ask)


def _shares(starts: Offsets, size: int) -> list[Partition]:
    return [
        Partition(
            f"{index} of {size}",
            detail=(index, size, {n: at for n, at in starts.items() if n % size == index}),
        )
        for index in range(size)
    ]
