"""What the host holds for a subscribing stage, from its job's start to its end."""

import time
from collections.abc import Callable

from granules.plugin import Claim, Lease
from granules_plugins.streams.direct.endpoint import HOST
from granules_plugins.streams.direct.host import HostEndpoint
from granules_plugins.streams.direct.journal import Journal
from granules_plugins.streams.direct.table import Subscriber


class DirectLease(Lease):
    """Values go straight to the instances."""

    def __init__(self, host: HostEndpoint, claim: Claim) -> None:
        self.host, self.claim = host, claim

    def start(self) -> None:
        claim = self.claim
        subscriber = Subscriber(claim.id, claim.topic, list(claim.ranks), (claim.topics, False))
        self.host.announce(subscriber, [])

    def stop(self) -> None:
        self.host.end([(self.claim.id, None)])

    def release(self) -> None:
        self.host.end([(self.claim.id, None)], seal=False)


class JournalLease(Lease):
    """Values go through a journal. In an update two leases share it, so publishers see no gap."""

    def __init__(self, host: HostEndpoint, claim: Claim) -> None:
        assert claim.journal
        self.host, self.claim, size = host, claim, len(claim.ranks)
        if (journal := host.journal_at(claim.journal)) is None:
            journal = Journal(host.channels, claim.journal, claim.topic, size)
            journal.sync()
        with host.channels.lock:
            known = host.subscriber_at(claim.journal)
            self.id, self.journal = claim.id if known < 0 else known, journal
            for line in map(journal.line, range(size)):
                line.sealed = False
            host.journals[self.id] = journal
            host.receivers[self.id] = dict(journal.lines)
            self.claims = host.claims.setdefault(self.id, [])
            self.claims.append(claim)
        self.removed: list[int] = []  # the instances that `narrow` has ended

    @property
    def backlog(self) -> int:  # type: ignore[override]
        return self.journal.backlog

    def start(self) -> None:
        host, journal, claim = self.host, self.journal, self.claims[-1]
        for line in () if self.id in host.table.targets else journal.lines.values():
            line.credits.clear()  # as every publisher will open new channels
        journal.topic, size = claim.topic, len(claim.ranks)
        closed = list(filter(journal.is_closed, range(size)))
        host.announce(Subscriber(self.id, claim.topic, [HOST] * size, (claim.topics, True)), closed)
        for index in closed:
            journal.line(index).seal()

    def stop(self) -> None:
        if self.claims and self.claims[-1] is self.claim:
            self.host.end([(self.id, None)])

    def sync(self, last: bool) -> None:
        if last:  # what is on its way from other jobs' tasks belongs in it too
            self._settle(self.stop)
        self.journal.sync()

    def narrow(self) -> None:
        host = self.host
        with host.channels.lock:
            target = host.table.targets.get(self.id)
            if target is None or "{index}" not in self.claim.topic:
                return
            beyond = range(len(self.claim.ranks), len(target.subscriber.ranks))
            self.removed = [index for index in beyond if index not in target.ended]
        self._settle(lambda: host.end((self.id, index) for index in self.removed))

    def _settle(self, end: Callable[[], None]) -> None:
        """Ends subscriptions, and waits until every publisher's last value for them is here."""
        host = self.host
        while True:
            with host.channels.lock:
                end()
                if host.closed or not any(claim == self.id for claim, _ in host.expected):
                    return
            time.sleep(0.002)

    def release(self) -> None:
        host, before = self.host, self.claims[:]
        self.claims[:] = [claim for claim in before if claim is not self.claim]
        if self.claims and before[-1] is self.claim:  # the update was refused
            for index in self.removed:
                self.journal.line(index).sealed = False
            self.start()
        elif before and not self.claims:
            host.end([(self.id, None)], seal=False)
            del host.journals[self.id], host.claims[self.id]
            host.forget(self.id)
            self.journal.close()
