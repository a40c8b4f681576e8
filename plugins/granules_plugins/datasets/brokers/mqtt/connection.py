"""One connection to the broker, which its owner's thread drives, and waiting for the next."""

import logging
import selectors
import socket
import ssl
from collections.abc import Callable, Iterable
from contextlib import suppress
from time import monotonic
from typing import Any

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from granules import DatasetError
from granules_plugins.datasets.brokers.mqtt.options import Server, Session
from granules_plugins.tls import client_context

KEEPALIVE = 15  # seconds; a silent broker counts as gone after twice this
BURST = 500  # messages that are read before their owner sees them
BURST_BYTES = 1 << 20
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 1.0  # seconds between tries to connect
REMINDER = 60  # seconds between warnings that the broker is still away

_PASSING = ("Server unavailable", "Server busy", "Connection rate exceeded", "Quota exceeded")
_CURES = {
    "Unsupported protocol version": "pass protocol='3.1.1'",
    "Client identifier not valid": "pass a client_id= that it allows",
}

log = logging.getLogger("granules.datasets")


def refusal(message: str) -> DatasetError:
    return DatasetError(message, outage=True)


class Connection:
    """Its methods raise `OSError` if another connection may fare better, or else `DatasetError`."""

    def __init__(self, server: Server, session: Session | None, bell: socket.socket | None) -> None:
        """Data on the `bell` ends a wait in `exchange`."""
        self.server, self.session, self.bell = server, session, bell
        self.is_v5 = server.protocol == "5"
        self.messages: list[MQTTMessage] = []
        self.answers: dict[int, Any] = {}  # the reason code for each request, by its packet id
        self.greeting: tuple[Any, Any, Any] | None = None
        self.farewell = "the connection was closed"
        self.selector = selectors.DefaultSelector()
        self.events = 0
        self.client = client = Client(
            CallbackAPIVersion.VERSION2,
            session.client_id if session else "",
            clean_session=None if self.is_v5 else not (session and session.kept),
            protocol=MQTTProtocolVersion.MQTTv5 if self.is_v5 else MQTTProtocolVersion.MQTTv311,
            reconnect_on_failure=False,
            manual_ack=True,
        )
        client.connect_timeout = server.timeout
        client.max_inflight_messages_set(0)  # a sink keeps to the broker's own limit
        if server.username is not None:
            client.username_pw_set(server.username, server.password)
        messages, answers = self.messages, self.answers
        client.on_message = lambda _, __, message: messages.append(message)
        client.on_subscribe = lambda _, __, id, codes, ___: answers.update({id: codes[0]})
        client.on_unsubscribe = lambda _, __, id, *___: answers.update({id: None})
        client.on_publish = lambda _, __, id, code, ___: answers.update({id: code})
        client.on_connect, client.on_disconnect = self._greeted, self._dismissed

    def open(self, window: int = 0) -> tuple[bool, Any]:
        """Gives whether the broker had the session, and its limits.

        `window` is the number of unacknowledged messages that the broker may send.
        """
        server, deadline = self.server, monotonic() + self.server.timeout
        if server.tls:
            self.client.tls_set_context(_tls_context(server))
        asked: dict[str, Any] = {}
        if self.is_v5 and self.session:
            limits = _properties(
                PacketTypes.CONNECT,
                SessionExpiryInterval=self.session.expiry,
                ReceiveMaximum=window,
            )
            asked = {"clean_start": False, "properties": limits}
        try:
            self.client.connect(server.host, server.port, KEEPALIVE, **asked)
        except ssl.SSLCertVerificationError as error:
            raise refusal(
                f"the certificate of {server} is not trusted: {error.verify_message}. "
                "Check host= and ca_file="
            ) from None
        except UnicodeError:
            raise refusal(f"{server.host!r} is not a host's name") from None
        self.socket: Any = self.client.socket()
        if self.socket is None:
            raise ConnectionError(self.farewell)
        self._delay(False)
        if self.bell:
            self.selector.register(self.bell, selectors.EVENT_READ)
        try:
            while self.greeting is None:
                if (left := deadline - monotonic()) <= 0:
                    raise TimeoutError("it did not answer")
                self.exchange(left)
        except ConnectionError:
            if self.greeting is None or not self.greeting[1].is_failure:
                raise
        flags, code, limits = self.greeting
        if str(code) in _PASSING:
            raise ConnectionError(str(code))
        if code.is_failure:
            cure = _CURES.get(str(code), "check username= and password=")
            raise refusal(f"{server} refused the connection ({code}): {cure}")
        return flags.session_present, limits

    def exchange(self, timeout: float, reading: bool = True) -> None:
        """Waits for traffic, then writes what it can and fills `messages` and `answers`."""
        client = self.client
        self._check(0)
        self._watch(selectors.EVENT_READ * reading | selectors.EVENT_WRITE * client.want_write())
        decrypted = reading and self.server.tls and self.socket.pending()
        for key, _ in self.selector.select(0 if decrypted else timeout):
            if self.bell and key.fileobj is self.bell:
                self.bell.recv(4096)
        if client.want_write():
            self._check(client.loop_write())
        if reading:  # or else the answer to a ping could not be seen
            self._read()
            self._check(client.loop_misc())

    def send_each(self, send: Callable[[Any], object], items: Iterable[Any]) -> None:
        """Lets the system join the small packets that `send` makes."""
        self._delay(True)
        for item in items:
            send(item)
        self._check(0)
        self._delay(False)

    def close(self) -> None:
        """Frees the socket, and leaves the session as it is."""
        self.client.on_connect = self.client.on_disconnect = None
        self.selector.close()
        if opened := self.client.socket():
            opened.close()

    def take_leave(self, patience: float) -> None:
        """Ends a session that is not kept. The broker hangs up once it has read all before that."""
        ending = self.is_v5 and self.session and not self.session.kept
        expiry = _properties(PacketTypes.DISCONNECT, SessionExpiryInterval=0) if ending else None
        deadline = monotonic() + patience
        # Closing a socket with unread data resets it, which may drop the last acknowledgements.
        with suppress(OSError), socket.socket(fileno=socket.dup(self.socket.fileno())) as twin:
            self.client.disconnect(properties=expiry)
            while self.client.socket() and monotonic() < deadline:
                self.exchange(0.05, reading=False)
            twin.settimeout(patience)
            while twin.recv(1 << 16) and monotonic() < deadline:
                pass

    def _read(self) -> None:
        messages, read, size = self.messages, self.client.loop_read, 0
        for count in range(len(messages), BURST):
            if code := read():
                self._check(code)
            if len(messages) == count or (size := size + len(messages[-1].payload)) > BURST_BYTES:
                break

    def _watch(self, events: int) -> None:
        if events != self.events:
            if self.events:
                self.selector.unregister(self.socket)
            if events:
                self.selector.register(self.socket, events)
            self.events = events

    def _delay(self, on: bool) -> None:
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, not on)

    def _check(self, code: int) -> None:
        if code or self.client.socket() is None:
            raise ConnectionError(self.farewell)

    def _greeted(self, _: Client, __: Any, flags: Any, code: Any, limits: Any) -> None:
        self.greeting = flags, code, limits

    def _dismissed(self, _: Client, __: Any, flags: Any, code: Any, ___: Any) -> None:
        if flags.is_disconnect_packet_from_server or str(code) == "Keep alive timeout":
            self.farewell = str(code)


class Outage:
    """Paces the tries to reach a broker, and logs that it is waited for."""

    def __init__(self, server: Server, reached: bool) -> None:
        """A broker that was never `reached` is given up after the server's `timeout`."""
        self.server, self.reached = server, reached
        self.since = monotonic()
        self.warned: float | None = None
        self.pause = 0.0

    def failed(self, error: OSError) -> float:
        """Gives the seconds to wait before the next try."""
        server, now, cause = self.server, monotonic(), error.strerror or error
        if self.reached and not self.pause:
            self.since = now
        self.pause = min(2 * self.pause or FIRST_PAUSE, LONGEST_PAUSE)
        if not self.reached:
            if now + self.pause - self.since >= server.timeout:
                raise refusal(f"cannot reach {server}: {cause}. Check host=, port= and tls=")
        elif self.warned is None or now - self.warned >= REMINDER:
            self.warned = now
            log.warning("%s is away (%s), and is waited for", server, cause)
        return self.pause

    def end(self) -> None:
        if self.warned is not None:
            log.warning("%s is back after %.1f s", self.server, monotonic() - self.since)
        self.reached, self.warned, self.pause = True, None, 0.0


def _properties(packet: int, **values: int) -> Properties:
    properties = Properties(packet)  # type: ignore[no-untyped-call]
    for name, value in values.items():
        setattr(properties, name, value)
    return properties


def _tls_context(server: Server) -> ssl.SSLContext:
    try:
        return client_context(server.ca_file, server.cert_file, server.key_file)
    except ValueError as error:
        raise refusal(f"cannot load {error}") from None
