"""The `mqtt` dataset: topics of an MQTT broker."""

import hashlib
import os
import reprlib
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from math import ceil
from typing import Any

from granules import DatasetError
from granules.plugin import Dataset, Feed, Partition, Sink
from granules_plugins.datasets.brokers.mqtt.options import (
    FOR_EVER,
    Server,
    Session,
    check_filter,
    has_wildcard,
)
from granules_plugins.datasets.brokers.payloads import MAX_BYTES, Payloads
from granules_plugins.datasets.options import flag, seconds, skips
from granules_plugins.datasets.records import converted, listed

UNKEPT_EXPIRY = 3600  # seconds, of the session of a job that cannot resume


class MqttDataset(Dataset):
    """Topics on an MQTT broker. It needs the extra `mqtt`.

    Each topic filter is a partition, with a session of its own on the broker.

    Args:
        topic: A topic, a filter with `+` and `#`, or a list of them.
        host: The name or IP address of the broker.
        port: Its port, by default 1883, or 8883 with TLS.
        format: `"json"` or `"bytes"`. Nothing is ever unpickled.
        topics: Makes each record a `(topic, value)` pair.
        source: A key under which each JSON object gets its topic.
        retained: Whether a new subscription starts with the messages that the broker has retained.
        retain: Whether the broker is to retain what is written.
        on_malformed: What becomes of a message that cannot be decoded. `"fail"` fails the job, and
            `"skip"` leaves it out. A dataset keeps it as a dead letter.
        max_bytes: The largest payload, by default 16 MiB. A larger one counts as malformed, and
            cannot be written.
        username: The name to log in with.
        password: Its password. Neither is in any error, log or checkpoint, and both may change
            before a resume.
        tls: Whether to use TLS. It is on by default with `ca_file`, `cert_file` or port 8883. The
            certificate and host name are always checked.
        ca_file: The certificates to trust, by default those of the system.
        cert_file: The certificate of this client.
        key_file: Its key, which must not be encrypted.
        client_id: Names the session, which the broker then keeps. By default it is made from the
            identity of the checkpoint folder, or is random if there is none.
        session_expiry: With MQTT 5, the seconds for which a session outlasts its connection.
        protocol: `"5"`, or `"3.1.1"` for a broker without MQTT 5.
        timeout: The seconds that the broker has to answer at first.
        follow: An MQTT input is always followed.
    """

    follow = pushed = True

    def __init__(
        self,
        topic: str | Sequence[str],
        *,
        host: str = "localhost",
        port: int | None = None,
        format: str = "json",
        topics: bool = False,
        source: str | None = None,
        retained: bool = True,
        retain: bool = False,
        on_malformed: str = "fail",
        max_bytes: int = MAX_BYTES,
        username: str | None = None,
        password: str | None = None,
        tls: bool | None = None,
        ca_file: str | None = None,
        cert_file: str | None = None,
        key_file: str | None = None,
        client_id: str | None = None,
        session_expiry: float | None = None,
        protocol: str = "5",
        timeout: float = 5,
        follow: bool = True,
    ) -> None:
        if find_spec("paho") is None:
            raise DatasetError('the mqtt dataset needs paho-mqtt: pip install "granules[mqtt]"')
        if not follow:
            raise DatasetError("dataset('mqtt'): a subscription is always followed")
        filters = topic if isinstance(topic, list | tuple) and topic else [topic]
        self.filters = list(dict.fromkeys(map(check_filter, filters)))
        tls = bool(ca_file or cert_file or port == 8883) if tls is None else tls
        self.server = Server(
            host=host,
            port=(8883 if tls else 1883) if port is None else port,
            username=username,
            password=password,
            tls=tls,
            ca_file=ca_file,
            cert_file=cert_file,
            key_file=key_file,
            protocol=protocol,
            timeout=timeout,
        )
        self.payloads, self.lenient = Payloads(format, max_bytes), skips(on_malformed)
        self.pairs, self.source = flag("topics", topics), source
        self.retained, self.retain = flag("retained", retained), flag("retain", retain)
        if source is not None and (topics or format != "json" or not isinstance(source, str)):
            raise DatasetError(
                "source= names a key for the topic in JSON objects: for other values, pass "
                "topics=True in its place"
            )
        if client_id is not None and not (client_id and isinstance(client_id, str)):
            raise DatasetError(f"client_id must be a string, not {client_id!r}")
        self.client_id, self.expiry = client_id, None
        if session_expiry is not None:
            self.expiry = ceil(min(seconds("session_expiry", session_expiry), FOR_EVER))
        self.reached = False  # by a sink

    def partitions(self, instances: int) -> Sequence[Partition]:
        return [Partition(topic) for topic in self.filters]

    def open(self, partition: Partition, cursor: Any, notify: Callable[[], None]) -> Feed:
        from granules_plugins.datasets.brokers.mqtt.feed import MqttFeed
        from granules_plugins.datasets.brokers.mqtt.subscriber import Subscriber

        topic, session = partition.name, self._session(partition.name)
        subscriber = Subscriber(self.server, session, topic, self.retained, cursor, notify)
        feed = MqttFeed(subscriber, self.payloads, self.lenient, self.pairs, self.source)
        feed.untried = cursor is None
        return feed

    def sink(self, index: int, instances: int, writer: str | None = None) -> Sink:
        from granules_plugins.datasets.brokers.mqtt.sink import MqttSink

        return MqttSink(
            self.server,
            self._messages,
            self.retain,
            self.reached,
            self._note_reached,
            self.is_cancelled,
        )

    def rehearsal(self, index: int, instances: int) -> Sink:
        from granules_plugins.datasets.brokers.mqtt.sink import Rehearsal

        return Rehearsal(self._messages)

    def _note_reached(self) -> None:
        self.reached = True

    def _session(self, topic: str) -> Session:
        name = self.reader_name
        kept = bool(self.client_id or name)
        owner = self.client_id or name or os.urandom(16).hex()
        digest = hashlib.sha256(f"{owner}\0{topic}".encode()).hexdigest()
        if self.client_id is None:
            client_id = f"granules{digest[:15]}"  # every broker takes 23 letters and digits
        else:
            client_id = self.client_id + f"-{digest[:8]}" * (len(self.filters) > 1)
        usual = FOR_EVER if kept else UNKEPT_EXPIRY
        return Session(client_id, usual if self.expiry is None else self.expiry, kept)

    def _messages(self, records: Any) -> list[tuple[str, bytes]]:
        place = f"the MQTT topic {self.filters[0]!r}"
        values = listed(place, records)
        if self.pairs or self.source is not None:
            pairs = converted(place, values, self._addressed)
            topics, values = [topic for topic, _ in pairs], [value for _, value in pairs]
        elif len(self.filters) > 1 or has_wildcard(self.filters[0]):
            raise DatasetError(
                f"{place} is not a single topic: name one, or pass topics=True and write "
                "(topic, value) pairs"
            )
        else:
            topics = self.filters * len(values)
        return list(zip(topics, self.payloads.encode(place, values), strict=True))

    def _addressed(self, record: Any) -> tuple[str, Any]:
        from paho.mqtt.client import topic_matches_sub

        if self.source is None:
            if not isinstance(record, tuple | list) or len(record) != 2:
                raise ValueError("with topics=True, a record is a (topic, value) pair")
            topic, value = record
        elif isinstance(record, Mapping) and self.source in record:
            value = dict(record)
            topic = value.pop(self.source)
        else:
            raise ValueError(f"a record must be a dict with its topic under {self.source!r}")
        if not (
            isinstance(topic, str)
            and 0 < len(topic.encode()) < 1 << 16
            and topic.isprintable()
            and not has_wildcard(topic)
            and any(topic_matches_sub(one, topic) for one in self.filters)
        ):
            raise ValueError(f"{reprlib.repr(topic)} is not a single topic that the dataset covers")
        return topic, value
