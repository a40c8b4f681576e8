"""The thread that keeps a subscription: it fills the inbox, and acknowledges what is committed.

MQTT does not confirm an acknowledgement, or say that nothing more waits. But a broker answers
requests in order, so a *probe*, which unsubscribes from a topic that was never subscribed to, shows
both: its answer follows all that the earlier acknowledgements have set free.
"""

import os
import socket
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from math import inf
from time import monotonic
from typing import NamedTuple

from paho.mqtt.subscribeoptions import SubscribeOptions

from granules_plugins.datasets.brokers.mqtt.connection import (
    KEEPALIVE,
    Connection,
    Outage,
    log,
    refusal,
)
from granules_plugins.datasets.brokers.mqtt.inbox import WINDOW, Cursor, Inbox
from granules_plugins.datasets.brokers.mqtt.options import Server, Session

PROBE_EVERY = 1000  # acknowledgements
USUAL_CAP = 10  # few brokers allow fewer messages in flight
SILENCE, LONG_SILENCE = 0.1, 1.0  # seconds that suggest a cap: a usual one, and a lower one
DRAIN = 2.0  # seconds for which a stopped reader of a kept session goes on
BRIEF, MOST_BRIEF = 2.0, 3  # seconds of a connection, and such connections in a row
GOODBYE = 1.0  # seconds that closing waits for the broker


class Probe(NamedTuple):
    """Its packet id, and the inbox's counts when it was sent."""

    id: int
    acknowledged: int
    received: int
    after_stop: bool
    after_stall: bool


class Subscriber:
    """`lock` guards the inbox. `notify` is called without it."""

    def __init__(
        self,
        server: Server,
        session: Session,
        topic: str,
        retained: bool,
        cursor: Cursor | None,
        notify: Callable[[], None],
    ) -> None:
        self.server, self.session, self.topic, self.retained = server, session, topic, retained
        self.inbox, self.lock, self.notify = Inbox(cursor), threading.Lock(), notify
        self.unused_topic = f"granules/probe/{os.urandom(4).hex()}"
        self.subscribed = cursor is not None  # at any time, as far as is known
        self.outage = Outage(server, reached=self.subscribed)
        self.ready, self.closing = threading.Event(), threading.Event()
        self.failure: Exception | None = None
        self.stopped_at = inf
        self.sealed = False  # no more messages enter the inbox
        self.stalled = False  # the broker seems to wait for acknowledgements
        self.capped = False  # it did so the last time
        self.most_in_flight = self.brief_connections = 0
        self.heard = self.probed = monotonic()
        self.probe: Probe | None = None
        self.confirmed = 0  # acknowledgements that a probe has followed
        self.bell, self.button = socket.socketpair()
        self.button.setblocking(False)
        self.thread = threading.Thread(target=self._run, name="granules-mqtt", daemon=True)
        self.thread.start()

    def wake(self) -> None:
        with suppress(OSError):  # it has been woken already, or has ended
            self.button.send(b"!")

    def stop(self) -> None:
        self.stopped_at = min(self.stopped_at, monotonic())
        self.wake()

    def close(self) -> None:
        self.closing.set()
        self.wake()
        self.thread.join(2 * GOODBYE)  # a try to connect may take longer, and then ends it
        self.button.close()

    def wants_commit(self) -> bool:
        inbox = self.inbox
        owed = inbox.taken - inbox.committed
        return owed >= WINDOW // 2 or (owed > 0 and (self.stalled or self.stopped_at < inf))

    def _run(self) -> None:
        try:
            while not self.closing.is_set():
                try:
                    with closing(Connection(self.server, self.session, self.bell)) as connection:
                        self._serve(connection)
                except OSError as error:
                    pause = self.outage.failed(error)
                    if self.outage.reached:
                        self.ready.set()
                    if self.stopped_at < inf and not self.sealed:
                        log.warning("the job stops without what %s may hold for it", self.server)
                        self._seal()
                    self.closing.wait(pause)
        except Exception as error:
            self.failure = error
        finally:
            self.bell.close()
            self.ready.set()
            self._tell()

    def _serve(self, connection: Connection) -> None:
        inbox, request = self.inbox, self._subscribe(connection)
        began, stopping = monotonic(), False
        deadline = began + self.server.timeout
        try:
            while not self.closing.is_set():
                if self.stopped_at < inf and not stopping:
                    stopping = True
                    self._tell()  # that a commit is wanted
                    if not self.session.kept:
                        connection.client.unsubscribe(self.topic)
                self._acknowledge(connection, everything=stopping and not self.session.kept)
                full = inbox.is_full() and not self.sealed
                self._send_probe(connection, full, stopping and not self.sealed)
                wait = self._check_progress()
                connection.exchange(
                    min(wait, 0.1) if request or stopping else wait, reading=not full
                )
                self._receive(connection)
                if request in connection.answers:
                    self._check_granted(connection, request)
                    request = None
                elif full:  # of an earlier session's messages, which come before the answer
                    deadline = monotonic() + self.server.timeout
                    self.ready.set()
                elif request and max(deadline, self.heard + self.server.timeout) < monotonic():
                    raise TimeoutError("it did not answer the subscription")
                if self.probe and self.probe.id in connection.answers:
                    self._answered(self.probe)
                elif stopping and not full and self._is_probe_overdue():
                    raise TimeoutError("it does not answer")
                connection.answers.clear()
            self._acknowledge(connection, everything=False)
        finally:
            if connection.client.is_connected() and (self.closing.is_set() or request):
                connection.take_leave(GOODBYE)
            elif not self.closing.is_set():
                self._check_rivals(connection, monotonic() - began)

    def _check_rivals(self, connection: Connection, lasted: float) -> None:
        """Two clients with one id end each other's connections, and not every broker says so."""
        cure = f"the client id {self.session.client_id!r}: give each a client_id= of its own"
        if connection.farewell == "Session taken over":
            raise refusal(f"another client of {self.server} has {cure}")
        self.brief_connections = self.brief_connections + 1 if lasted < BRIEF else 0
        if self.brief_connections == MOST_BRIEF:
            log.warning("%s keeps hanging up. Another client may have %s", self.server, cure)

    def _subscribe(self, connection: Connection) -> int | None:
        """Gives the packet id of the request, if one is needed."""
        present, _ = connection.open(WINDOW)
        with self.lock:
            self.inbox.reconnect(present)
        self.probe, self.confirmed, self.most_in_flight = None, self.inbox.acknowledged, 0
        if self.subscribed and not present:
            log.warning(
                "%s has lost the session for %r, and with it the messages that it held or has had "
                "since. It needs persistence to keep sessions through a restart",
                self.server,
                self.topic,
            )
        if connection.is_v5:
            handling = SubscribeOptions.RETAIN_SEND_IF_NEW_SUB
            options = SubscribeOptions(
                qos=1,
                retainAsPublished=True,
                retainHandling=handling if self.retained else SubscribeOptions.RETAIN_DO_NOT_SEND,
            )
            return connection.client.subscribe(self.topic, options=options)[1]
        if not (present and self.subscribed):  # or the retained messages would come again
            return connection.client.subscribe(self.topic, 1)[1]
        self.outage.end()
        self.ready.set()
        return None

    def _check_granted(self, connection: Connection, request: int) -> None:
        code = connection.answers[request]
        if code.value != 1:
            raise refusal(
                f"{self.server} refused a subscription to {self.topic!r} with QoS 1 ({code}): "
                "check what it allows this user"
            )
        self.subscribed = True
        self.outage.end()
        self.ready.set()

    def _receive(self, connection: Connection) -> None:
        messages, inbox = connection.messages, self.inbox
        if messages and not self.sealed:
            # An empty retained message only deletes the one before it.
            old = not (self.retained or connection.is_v5)
            unwanted = [n for n, m in enumerate(messages) if m.retain and (old or not m.payload)]
            with self.lock:
                inbox.receive(messages, unwanted)
            self.heard, self.stalled = monotonic(), False
            self.most_in_flight = max(self.most_in_flight, inbox.received - inbox.acknowledged)
            self._tell()
        messages.clear()

    def _acknowledge(self, connection: Connection, everything: bool) -> None:
        """A session that is about to be removed has no use for unacknowledged messages."""
        with self.lock:
            ids = self.inbox.acknowledge(
                self.inbox.received if everything else self.inbox.committed
            )
        if ids:
            connection.send_each(partial(connection.client.ack, qos=1), ids)

    def _send_probe(self, connection: Connection, full: bool, stopping: bool) -> None:
        inbox, now = self.inbox, monotonic()
        unconfirmed, settled = inbox.acknowledged - self.confirmed, self._in_flight() == 0
        due = (
            unconfirmed >= PROBE_EVERY
            or (unconfirmed > 0 and (self.stalled or now - self.probed > LONG_SILENCE))
            or (stopping and settled)
        )
        if due and self.probe is None:
            id = connection.client.unsubscribe(self.unused_topic)[1]
            self.probe = Probe(id or 0, inbox.acknowledged, inbox.received, stopping, self.stalled)
            self.probed, self.stalled = now, False
        elif full and now - self.probed > KEEPALIVE / 2:  # in place of a ping
            connection.client.unsubscribe(self.unused_topic)
            self.probed = now

    def _is_probe_overdue(self) -> bool:
        silence = monotonic() - max(self.probed, self.heard)
        return self.probe is not None and silence > self.server.timeout

    def _answered(self, probe: Probe) -> None:
        self.probe, self.confirmed, inbox = None, probe.acknowledged, self.inbox
        with self.lock:
            inbox.forget(probe.acknowledged)
        if probe.after_stall:
            self.capped = inbox.received > probe.received
        if probe.after_stop and probe.acknowledged == inbox.received:
            self._seal()

    def _check_progress(self) -> float:
        """Notes a stall, or the end of a drain. Gives the seconds until either may be due."""
        now, wait, in_flight = monotonic(), KEEPALIVE / 4, self._in_flight()
        if self.session.kept and not self.sealed:
            wait = min(wait, self.stopped_at + DRAIN - now)
            if wait <= 0:
                self._seal()
        # A broker does not tell its cap, which is no less than the most that were in flight.
        if in_flight >= max(self.most_in_flight, 1) and not self.stalled:
            patience = SILENCE if in_flight >= USUAL_CAP else LONG_SILENCE
            if (left := self.heard + patience * (not self.capped) - now) > 0:
                wait = min(wait, left)
            else:
                self.stalled = True
                if self.wants_commit():
                    self._tell()
        return max(wait, 0)

    def _in_flight(self) -> int:
        return self.inbox.received - self.inbox.acknowledged

    def _seal(self) -> None:
        if not self.sealed:
            self.sealed = True
            self._tell()

    def _tell(self) -> None:
        if not self.closing.is_set():
            self.notify()
