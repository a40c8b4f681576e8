"""Publishing records with QoS 1."""

from collections import deque
from collections.abc import Callable
from time import monotonic, sleep
from typing import Any, TypeAlias

from granules.plugin import Sink
from granules_plugins.datasets.brokers.mqtt.connection import (
    KEEPALIVE,
    Connection,
    Outage,
    refusal,
)
from granules_plugins.datasets.brokers.mqtt.options import Server

IN_FLIGHT = 100  # messages, unless the broker allows fewer
MOST_UNSENT, MOST_UNSENT_BYTES = 10_000, 8 << 20
LONGEST_OUTAGE = 600  # seconds
MOST_HANG_UPS = 5  # in a row, on connections that took no message
HEADERS = 10  # the bytes of a packet beside its topic and payload, at most

Message: TypeAlias = tuple[str, bytes]


class Rehearsal(Sink):
    def __init__(self, messages: Callable[[Any], list[Message]]) -> None:
        self.messages = messages

    def write(self, records: Any) -> None:
        self.messages(records)

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass


class MqttSink(Sink):
    """A flush returns once the broker has acknowledged every message."""

    def __init__(
        self,
        server: Server,
        messages: Callable[[Any], list[Message]],
        retain: bool,
        reached: bool,
        on_reached: Callable[[], None],
        is_cancelled: Callable[[], bool],
    ) -> None:
        self.server, self.messages, self.retain = server, messages, retain
        self.outage, self.on_reached = Outage(server, reached), on_reached
        self.is_cancelled = is_cancelled
        self.unsent: deque[Message] = deque()
        self.sent: dict[int, Message] = {}  # by packet id
        self.size = self.hang_ups = 0
        self.connection: Connection | None = None
        self.window, self.largest, self.used = IN_FLIGHT, 0, 0.0

    def write(self, records: Any) -> None:
        messages = self.messages(records)
        self.unsent += messages
        self.size += sum(len(payload) for _, payload in messages)
        if len(self.unsent) >= MOST_UNSENT or self.size >= MOST_UNSENT_BYTES:
            self.flush()

    def flush(self) -> None:
        if monotonic() - self.used > KEEPALIVE:  # nothing has pinged the broker meanwhile
            self._hang_up()
        self.outage.since = monotonic()
        try:
            while self.unsent or self.sent:
                try:
                    self._send(self.connection or self._connect())
                except OSError as error:
                    self._wait(error)
                if (self.unsent or self.sent) and self.is_cancelled():
                    raise refusal(f"the job ended before {self.server} had all its records")
        except BaseException:
            self._hang_up()
            self.unsent.clear()
            raise
        finally:
            self.size = 0

    def close(self) -> None:
        try:
            self.flush()
        finally:
            self._hang_up()

    def _connect(self) -> Connection:
        connection = Connection(self.server, None, None)
        try:
            _, limits = connection.open()
        except BaseException:
            connection.close()
            raise
        self.connection, self.hang_ups = connection, self.hang_ups + 1
        self.window = min(getattr(limits, "ReceiveMaximum", IN_FLIGHT), IN_FLIGHT)
        self.largest = getattr(limits, "MaximumPacketSize", 1 << 28)
        self.outage.end()
        self.on_reached()
        return connection

    def _send(self, connection: Connection) -> None:
        def publish(_: int) -> None:
            topic, payload = self.unsent[0]
            if len(payload) + len(topic.encode()) + HEADERS > self.largest:
                raise refusal(
                    f"{self.server} takes packets of at most {self.largest:,} bytes, and a "
                    f"message for {topic!r} has {len(payload):,}"
                )
            id = connection.client.publish(topic, payload, 1, self.retain).mid
            self.sent[id] = self.unsent.popleft()

        connection.send_each(publish, range(min(self.window - len(self.sent), len(self.unsent))))
        try:
            connection.exchange(0.1)
        finally:
            for id, code in connection.answers.items():
                (topic, payload), self.hang_ups = self.sent.pop(id), 0
                if code.is_failure:
                    raise refusal(
                        f"{self.server} refused a message of {len(payload):,} bytes for "
                        f"{topic!r} ({code}): check its access rules and its limit on size"
                    )
            connection.answers.clear()
            self.used = monotonic()

    def _wait(self, error: OSError) -> None:
        self._hang_up()
        if self.hang_ups >= MOST_HANG_UPS and self.unsent:
            topic, payload = self.unsent[0]
            raise refusal(
                f"{self.server} hangs up on a message of {len(payload):,} bytes for {topic!r}: "
                "check its access rules and its limit on size"
            )
        pause = self.outage.failed(error)
        if monotonic() - self.outage.since > LONGEST_OUTAGE:
            raise refusal(f"{self.server} has been away for {LONGEST_OUTAGE} s")
        sleep(pause)

    def _hang_up(self) -> None:
        if connection := self.connection:
            self.connection = None
            connection.client.disconnect()
            connection.close()
        self.unsent.extendleft(reversed(self.sent.values()))
        self.sent.clear()
