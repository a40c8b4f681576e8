"""Making clients for a topic, asking its brokers, and saying when they are away."""

import logging
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from time import monotonic, sleep
from typing import Any, Final, TypeAlias, TypeVar

from granules import DatasetError

try:
    from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition
except ImportError:
    raise DatasetError(
        'the kafka dataset needs confluent-kafka: pip install "granules[kafka]"'
    ) from None

T = TypeVar("T")
Offsets: TypeAlias = dict[int, int]
"""By the number of a Kafka partition, the offset of its next message."""

EARLIEST: Final = -2  # the times that stand for a partition's ends in the protocol
LATEST: Final = -1
ASK: Final = 1.0  # seconds that a question waits at first, before a refusal is looked for

CONSUMING: Final = {
    "queued.max.messages.kbytes": 8192,
    "fetch.max.bytes": 8 << 20,
    "fetch.queue.backoff.ms": 10,  # by default, a full queue stops fetching for a second
    "reconnect.backoff.ms": 20,  # a first connection may wait half of this
    "session.timeout.ms": 2000,  # no group is joined, so this only bounds a commit's wait
}
PRODUCING: Final = {
    "enable.idempotence": True,
    "partitioner": "murmur2_random",  # a key goes where Java's clients put it
    "queue.buffering.max.kbytes": 32768,
}
FIXED: Final = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "error",
}
_INSTEAD: Final = {
    **dict.fromkeys(FIXED, "the dataset keeps its own offsets"),
    **dict.fromkeys(("bootstrap.servers", "metadata.broker.list"), "pass servers="),
    **dict.fromkeys(("logger", "error_cb"), "the client logs to 'granules.kafka'"),
    "auto.offset.reset": "pass start=",
    "group.id": "pass group=",
    "transactional.id": "the dataset writes without transactions",
}
_SECRET: Final = re.compile(r"password|passphrase|secret|key\.pem|oauthbearer\.config|jaas")
_LOGIN: Final = "sasl.username", "sasl.oauthbearer.client.id", "sasl.kerberos.principal"
_DROPPED: Final = re.compile(r"(?i)transport failure|timed out|disconnected")

log = logging.getLogger("granules.kafka")


class Cluster:
    """A topic's address and settings. Any thread may use it."""

    def __init__(self, topic: str, servers: object, config: object, timeout: float) -> None:
        self.topic, self.timeout = topic, timeout
        self.servers, self.config = _servers(servers), _config(config)
        self.place = f"Kafka topic {topic!r} at {self.servers}"
        self.secrets = [str(v) for name, v in self.config.items() if v and _SECRET.search(name)]
        self.logins = [str(self.config[name]) for name in _LOGIN if self.config.get(name)]
        self.trouble = ""  # the last failure of a connection
        self.refusal = ""  # the same, if waiting will not mend it
        self.reached = self.is_away = False

    def consumer(self, group: str) -> Consumer:
        return self._client(Consumer, CONSUMING | self.config | FIXED | {"group.id": group})

    def producer(self) -> Producer:
        return self._client(Producer, PRODUCING | self.config)

    def error(self, cause: object) -> DatasetError:
        return DatasetError(f"{self.place}: {self._public(cause)}", outage=True)

    def check(self) -> None:
        if self.refusal:
            raise self.error(self.refusal)

    def insist(self, client: Consumer | Producer, ask: Callable[[float], T]) -> T:
        """Asks until there is an answer or a refusal, or `timeout` has passed."""
        deadline, wait, cause = monotonic() + self.timeout, ASK, ""
        while True:
            try:
                return ask(max(min(wait, deadline - monotonic()), 0.01))
            except KafkaException as error:
                # The deadline cuts the last question short, which must not hide an earlier answer.
                if not cause or error.args[0].code() != KafkaError._TIMED_OUT:
                    cause = self.trouble or error.args[0].str()
            wait *= 2
            client.poll(0)  # which calls `_on_error`
            self.check()
            if monotonic() >= deadline:
                raise self.error(
                    f"no answer within {self.timeout:g} s ({self.trouble or cause}). Check "
                    "servers= and the security settings in config=, or raise timeout="
                )
            sleep(0.05)

    def count(self, client: Consumer | Producer, wait: float) -> int:
        """The topic's partitions. A failure that may pass raises `KafkaException`."""
        found = client.list_topics(self.topic, wait).topics[self.topic]
        self.reached, code = True, found.error and found.error.code()
        if code == KafkaError.UNKNOWN_TOPIC_OR_PART:
            cause = "there is no such topic. Create it, or check its name"
            if isinstance(client, Producer):  # the broker may be creating it
                raise KafkaException(KafkaError(code, cause))
            raise self.error(cause)
        if code in (KafkaError.TOPIC_AUTHORIZATION_FAILED, KafkaError.TOPIC_EXCEPTION):
            raise self.error(found.error.str())
        if code:
            raise KafkaException(found.error)
        return len(found.partitions)

    def offsets(self, client: Consumer, numbers: Iterable[int], end: int, wait: float) -> Offsets:
        """`end` is `EARLIEST` or `LATEST`."""
        asked = self.at(dict.fromkeys(numbers, end))
        return offsets_of(client.offsets_for_times(asked, wait)) if asked else {}

    def at(self, offsets: Offsets) -> list[TopicPartition]:
        return [TopicPartition(self.topic, *pair) for pair in offsets.items()]

    def away(self, cause: object) -> None:
        if self.reached and not self.is_away:
            self.is_away = True
            log.warning(
                "%s is out of reach, and is waited for: %s", self.place, self._public(cause)
            )

    def back(self) -> None:
        self.trouble = ""
        if self.is_away:
            self.is_away = False
            log.warning("%s is back", self.place)

    def log(self, level: int, form: str, *parts: object) -> None:
        """Takes librdkafka's own lines, which would go to stderr."""
        if log.isEnabledFor(logging.DEBUG):
            log.debug("%s", self._public(form % parts))

    def _client(self, kind: Callable[[dict[str, Any]], T], settings: Mapping[str, Any]) -> T:
        own = {"bootstrap.servers": self.servers, "logger": self, "error_cb": self._on_error}
        try:
            return kind({"client.id": "granules", **settings, **own})
        except KafkaException as error:
            cause = error.args[0].str()
        except (TypeError, ValueError) as error:
            cause = str(error)
        raise self.error(f"in config=, {cause}")

    def _on_error(self, error: KafkaError) -> None:
        code, text = error.code(), error.str()
        if error.fatal():
            self.refusal = text
        elif code == KafkaError._AUTHENTICATION and not _DROPPED.search(text):
            self.refusal = f"the login failed ({text}). Check the sasl settings in config="
        elif code == KafkaError._ALL_BROKERS_DOWN:
            self.away(self.trouble or text)
        else:
            self.trouble = text

    def _public(self, cause: object) -> str:
        text = str(cause)
        for secret in self.secrets:
            text = text.replace(secret, "***")
        for login in self.logins:  # which may be short enough to be a part of other words
            text = re.sub(rf"(?<!\w){re.escape(login)}(?!\w)", "***", text)
        return " ".join(text.split())


def offsets_of(answers: Collection[TopicPartition]) -> Offsets:
    for answer in answers:
        if answer.error:
            raise KafkaException(answer.error)
    return {answer.partition: answer.offset for answer in answers}


def _servers(given: object) -> str:
    names = given.split(",") if isinstance(given, str) else given
    names = names if isinstance(names, list | tuple) else ()
    if names and all(isinstance(name, str) and name.strip() and "@" not in name for name in names):
        return ",".join(name.strip() for name in names)
    raise DatasetError("servers must be 'host:port' or a list of those. Credentials go in config=")


def _config(given: object) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise DatasetError(f"config must be a dict of settings, not a {type(given).__name__}")
    config: dict[str, Any] = {}
    for name, value in (given or {}).items():
        if isinstance(value, Mapping):  # as TOML reads a name with dots and no quotes
            config |= _config({f"{name}.{inner}": one for inner, one in value.items()})
        elif name in _INSTEAD:
            raise DatasetError(f"config cannot set {name!r}: {_INSTEAD[name]}")
        elif str(name).endswith(".location") and value and value != "probe":
            config[name] = os.path.abspath(os.path.expanduser(str(value)))
        else:
            config[str(name)] = value
    return config
