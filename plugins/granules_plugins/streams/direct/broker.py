"""The `direct` broker, as the runtime sees it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from granules import GranulesError
from granules.plugin import (
    Broker,
    Channels,
    Claim,
    Claimant,
    Keyed,
    Lease,
    Packed,
    Selection,
    Subscription,
)
from granules.plugin.topics import StreamCursor
from granules_plugins.streams.direct.endpoint import HOST, Endpoint
from granules_plugins.streams.direct.host import HostEndpoint
from granules_plugins.streams.direct.journal import Journal
from granules_plugins.streams.direct.leases import DirectLease, JournalLease
from granules_plugins.streams.direct.node import Inbox, NodeEndpoint

if TYPE_CHECKING:
    from concurrent.futures import Future


class DirectBroker(Broker):
    withdraws = numbered = True

    def attach(self, channels: Channels) -> None:
        self.host, self.node = HostEndpoint(channels), NodeEndpoint(channels)
        self.own: Endpoint = self.host if channels.rank == HOST else self.node
        channels.listener = self.own

    def open(self) -> None:
        pass

    def position(self) -> None:
        return None

    def lease(self, claim: Claim) -> Lease:
        return (JournalLease if claim.journal else DirectLease)(self.host, claim)

    def check_rescale(self, claim: Claim, cursors: Sequence[Any], start: Any) -> None:
        if claim.journal:
            host, size = self.host, len(claim.ranks)
            journal = host.journal_at(claim.journal)
            journal = journal or Journal(host.channels, claim.journal, claim.topic, size)
            with host.channels.lock:
                if refusal := journal.refusal(size, StreamCursor.of(cursors[0]).earlier):
                    raise refusal

    def subscribe(
        self, selection: Selection, position: Any, notify: Callable[[], None]
    ) -> Subscription:
        raise GranulesError("the direct broker carries only what a stage has claimed")

    def subscribe_as(
        self, claimant: Claimant, selection: Selection, position: Any, notify: Callable[[], None]
    ) -> Subscription:
        return Inbox(self.node, claimant, position, selection.earlier, notify)

    def publish(self, topic: str, values: Keyed) -> Future[None] | None:
        return self.own.publish(topic, values)

    def room(self, topic: str) -> tuple[int, int]:
        return self.host.room(topic)

    def send(self, values: Iterable[tuple[str, str | int | None, Packed]]) -> None:
        self.host.send(values)

    def check(self, topic: str, values: Keyed) -> None:
        self.own.check(topic, values)

    def publish_once(
        self, topic: str, values: Keyed, writer: str, first: int
    ) -> Future[None] | None:
        return self.host.publish_once(topic, values, writer, first)

    def awaits(self, publishing: Future[None]) -> int | None:
        delayed = self.own.delayed.get(publishing)
        return delayed.full[0] if delayed else None

    def end(self, topic: str) -> None:
        with self.host.channels.lock:
            self.host.close_topic(topic)

    def close(self) -> None:
        if hasattr(self, "own"):
            self.own.close()
