"""Writing records to a topic. A flush returns when the brokers have all of them."""

import reprlib
from collections.abc import Callable, Iterable, Mapping
from operator import itemgetter
from time import monotonic
from typing import Any, Final, TypeAlias

import attrs
from confluent_kafka import KafkaError, KafkaException, Producer

from granules import DatasetError, epoch_seconds
from granules.plugin import Sink
from granules_plugins.datasets.brokers.kafka.cluster import Cluster
from granules_plugins.datasets.brokers.kafka.shared import Shared
from granules_plugins.datasets.brokers.payloads import Payloads

Field: TypeAlias = str | int | Callable[[Any], Any] | None
Outgoing: TypeAlias = tuple[bytes | None, bytes | None, int]
"""A value, a key, and a timestamp in milliseconds, where 0 is now."""

MOST_BYTES: Final = 1_000_000  # librdkafka's default for message.max.bytes
FRAMING: Final = 36  # the most bytes that it counts for a message beside the key and the value
SLICE: Final = 0.1  # seconds that it waits in the client, where a cancel is not seen
SILENCE: Final = 5.0  # seconds of waiting, after which the brokers are said to be away


@attrs.frozen
class Encoding:
    cluster: Cluster
    payloads: Payloads
    key: Field
    value: Field
    timestamp: Field

    def messages(self, records: Any) -> list[Outgoing]:
        """All of them, or an error."""
        if isinstance(records, str | bytes | Mapping):
            raise DatasetError(f"ctx.write takes a list of records, not a {type(records).__name__}")
        if hasattr(records, "to_pylist"):
            records = records.to_pylist()
        if isinstance(records, list | tuple):
            return self._encode(list(records))
        # An iterator may give one object again and again, changed.
        return [message for record in records for message in self._encode([record])]

    def _encode(self, records: list[Any]) -> list[Outgoing]:
        keys = self._column("key", records, _key) or [None] * len(records)
        times = self._column("timestamp", records, _milliseconds) or [0] * len(records)
        values = self._column("value", records, lambda value: value) or records
        live = [v is not None or k is None for k, v in zip(keys, values, strict=True)]
        kept = [value for value, is_live in zip(values, live, strict=True) if is_live]
        encoded = iter(self.payloads.encode(self.cluster.place, kept))
        payloads = [next(encoded) if is_live else None for is_live in live]
        most = int(self.cluster.config.get("message.max.bytes", MOST_BYTES))
        for record, payload, key in zip(records, payloads, keys, strict=True):
            if (size := len(payload or b"") + len(key or b"") + FRAMING) > most:
                raise self._refusal(
                    record,
                    f"it takes {size:,} bytes, and message.max.bytes is {most:,}. Raise that in "
                    "config=, and the topic's max.message.bytes",
                )
        return list(zip(payloads, keys, times, strict=True))

    def _column(self, name: str, records: Iterable[Any], convert: Callable[[Any], Any]) -> Any:
        if (field := getattr(self, name)) is None:
            return None
        get, found = field if callable(field) else itemgetter(field), []
        for record in records:
            try:
                found.append(convert(get(record)))
            except (LookupError, TypeError, ValueError, OverflowError) as error:
                cause = f"it has no {error}" if isinstance(error, KeyError) else error
                raise self._refusal(record, f"for {name}=, {cause}") from error
        return found

    def _refusal(self, record: Any, cause: str) -> DatasetError:
        return DatasetError(f"{self.cluster.place}: cannot write {reprlib.repr(record)}: {cause}")


def _key(key: object) -> bytes | None:
    if key is None or isinstance(key, bytes):
        return key
    if isinstance(key, str) or hasattr(key, "__index__"):
        return str(key).encode()
    raise TypeError(f"a key is text, bytes or a whole number, not a {type(key).__name__}")


def _milliseconds(time: Any) -> int:
    if time is None:
        return 0
    if not 0 <= (found := round(epoch_seconds(time) * 1000)) < 1 << 63:
        raise ValueError(f"Kafka has no timestamp for {time!r}")
    return found or 1  # the client takes 0 for the present


def connect(cluster: Cluster) -> Producer:
    producer = cluster.producer()
    cluster.insist(producer, lambda wait: cluster.count(producer, wait))
    return producer


class Rehearsal(Sink):
    """It lasts as long as its instance, and so keeps one producer for every checkpoint's sink."""

    def __init__(self, encoding: Encoding, shared: Shared[Producer]) -> None:
        self.encoding, self.shared, self.producer = encoding, shared, shared.acquire()
        self.closed = False

    def write(self, records: Any) -> None:
        self.encoding.messages(records)

    def flush(self) -> None:
        pass

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            del self.producer  # the client closes when it is freed
            self.shared.release()


class KafkaSink(Rehearsal):
    def __init__(self, encoding: Encoding, shared: Shared[Producer]) -> None:
        super().__init__(encoding, shared)
        self.cluster, self.abandoned = encoding.cluster, False
        self.failures: list[str] = []

    def write(self, records: Any) -> None:
        topic, report = self.cluster.topic, self._delivered
        for value, key, time in self.encoding.messages(records):
            while True:
                try:
                    self.producer.produce(topic, value, key, on_delivery=report, timestamp=time)
                    break
                except BufferError:
                    if not len(self.producer):
                        raise self.cluster.error(
                            "a message is larger than queue.buffering.max.kbytes in config="
                        ) from None
                    self.flush()
                except KafkaException as error:
                    raise self.cluster.error(error.args[0].str()) from None

    def flush(self) -> None:
        since, self.abandoned = monotonic(), True  # unless it returns
        while self.producer.flush(SLICE) and not self.failures:
            self.cluster.check()
            if monotonic() > since + SILENCE:
                self.cluster.away(self.cluster.trouble or "messages are not acknowledged")
        if self.failures:
            raise self.cluster.error(f"a message was not delivered: {self.failures[0]}")
        self.abandoned = False
        self.cluster.back()

    def close(self) -> None:
        try:
            if not (self.closed or self.abandoned):
                self.flush()
        finally:
            if self.abandoned and not self.closed:
                self.producer.purge(blocking=False)
            super().close()

    def _delivered(self, error: KafkaError | None, message: object) -> None:
        if error is not None and not self.failures:
            self.failures.append(error.str())
