"""The members of a gang that live on one node.

They meet here, in memory, and the last to arrive enters the barrier for all.
"""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter
from typing import Any, Final, TypeAlias

from granules.kernel.ballot import RETURNED, Ballot
from granules.kernel.barrier import Barrier, Note, barrier
from granules.kernel.life import LACKS, WAIT
from granules.kernel.tiers import Tiered
from granules.node.gang.call_sites import site
from granules.node.instance import Instance
from granules.node.meter import Steps
from granules.wire.codec import ATTACHED, ELSEWHERE, Encoded, decode, detach, encode
from granules.wire.frames import BULK, DISAGREED, FORMAT, HOST, STEP, dumps

LOCAL: Final = "local=True)"
"""How a call ends that the members of one machine make among themselves."""
_first = itemgetter(0)

Letter: TypeAlias = tuple[int, int, Any]
"""The receiver, the size and the encoded value."""


class Seat:
    """What one member brings to a step, and what it takes away."""

    __slots__ = ("call", "common", "gang", "got", "large", "letters", "member", "outbox", "shared")

    def __init__(self, gang: Gang, member: Instance) -> None:
        self.gang, self.member = gang, member
        self.call = RETURNED
        self.common: list[tuple[Any, Any]] | None = None
        self.shared = 0  # the bytes of `common`
        self.letters: Sequence[Letter] | None = None
        self.outbox: list[Letter] = []  # for the next `sync`
        self.got: list[tuple[int, Any]] = []  # by sender
        self.large: dict[Any, Any] = {}  # with checkpoints, the outbox's values that went ahead

    def letter(self, to: int, value: Any) -> Letter:
        """It is called without the node's lock."""
        encoded = encode(value)
        if not encoded[2]:
            return to, encoded[1], encoded[0]
        with self.member.links.lock:
            self.member.check_live()
            stand_in = self.gang.stow(encoded, to)
        if self.member.job.plan.checkpointed:  # its `sync` may be in a later round
            self.large = self.large if self.outbox else {}
            self.large[stand_in[2]] = detach(encoded)
        return to, encoded[1], stand_in

    def unsent(self) -> list[tuple[int, Any]]:
        """The outbox's values, for a checkpoint."""
        return [(to, decode(self.large[v[2]] if _is_bulk(v) else v)) for to, _, v in self.outbox]


def _is_bulk(value: Any) -> bool:
    return type(value) is tuple and value[0] == ELSEWHERE


class Gang:
    def __init__(self, members: Sequence[Instance]) -> None:
        job = self.job = members[0].job
        self.links, self.plan = job.links, members[0].plan
        self.id = self.plan.first
        self.ranks = sorted(set(self.plan.ranks))
        party = {rank: number for number, rank in enumerate(self.ranks)}
        self.party_of = [party[rank] for rank in self.plan.ranks]
        machines, me = job.plan.machines, party[self.links.rank]
        self.groups: dict[str, list[int]] = {}  # the ranks of each machine
        for rank in self.ranks:
            self.groups.setdefault(machines[rank], []).append(rank)
        self.home = machines[self.links.rank]
        self.neighbours = {i for i, r in enumerate(self.plan.ranks) if machines[r] == self.home}
        self.spans = len(self.groups) > 1
        self.gathers = self.spans and len(self.groups) < len(self.plan.ranks)
        if self.spans:
            groups = [[party[rank] for rank in group] for group in self.groups.values()]
            self.barrier: Barrier = Tiered(me, groups, self._send, lambda c: c.endswith(LOCAL))
        else:
            self.barrier = barrier(me, len(self.ranks), self._send)
        self.direct = type(self.barrier) is Barrier  # then buffers come before their note
        self.seats = [Seat(self, member) for member in members]
        self.seat_of = {seat.member.index: seat for seat in self.seats}
        self.ballot = Ballot([member.life for member in members], self.barrier)
        for member in members:
            member.review_gang = self.review
        self.alone = len(self.seats) == 1
        # Two members, in the order of their nodes.
        self.pair = self.direct and list(self.plan.ranks) == self.ranks and len(self.ranks) == 2
        self.arrived = 0
        self.call = RETURNED
        self.bulk: dict[tuple[int, int], Sequence[Any]] = {}
        self.serial = 0
        self.early: list[Note] | None = None  # a step that waits for buffers
        self.commons: list[tuple[Any, Any]] = []  # of the last step, by member
        self.folded: tuple[int, Any] | None = None  # a step, and its reduction
        self.sent = self.received = 0
        self.steps = Steps()

    def meet(self, seat: Seat, call: str) -> None:
        """Holds a member until all have made their call."""
        member, links, steps = seat.member, self.links, self.steps
        if self.job.cancelled:
            member.check_live()
        if links.unsent:
            links.flush()
        seat.call = member.waits_for = call
        member.waits_since = steps.entered = now = links.clock()
        worker = member.worker
        worker.blocked = True
        if self.alone and not seat.letters:  # nothing to gather, and every call counts here
            self.call, common, seat.common = call, seat.common, None
            if common:
                steps.h = seat.shared * (len(self.party_of) - 1)
            if notes := self.barrier.enter(call, common, None):
                self._leave(notes)
        else:
            self.arrived += 1
            if self.arrived == len(self.seats):
                self._enter(call)
        links.pool.wait(worker)
        member.waits_for = None
        member.meter.synced += steps.began - now
        if self.job.cancelled:
            member.meter.synced += self.links.clock() - self.steps.began
            member.check_live()

    def returned(self, seat: Seat) -> None:
        """A member's setup or round has ended."""
        seat.call = RETURNED
        self.arrived += 1
        if self.arrived == len(self.seats):
            self.steps.entered = self.links.clock()
            self._enter(RETURNED)

    def stow(self, value: Encoded, to: int | None) -> Any:
        """Sends a large value's buffers ahead, to one member or all. Returns its stand-in."""
        self.serial += 1
        key, start = (self.links.rank, self.serial), self.links.clock()
        if to is not None:
            self._send_bulk(self.plan.ranks[to], key, [], value[2])
        for machine, ranks in self.groups.items() if to is None else ():
            if machine == self.home:
                for rank in ranks:
                    self._send_bulk(rank, key, [], value[2])
            else:
                self._send_bulk(ranks[0], key, ranks[1:], value[2])
        self.steps.moved += self.links.clock() - start
        return ELSEWHERE, value[0], key

    def receive_bulk(self, key: tuple[int, int], onward: list[int], buffers: Sequence[Any]) -> None:
        if self.job.cancelled:
            return
        self.received += 1
        for rank in onward:
            self._send_bulk(rank, key, [], buffers)
        self.bulk[key] = buffers
        if notes := self.early:
            self.early = None
            self._leave(notes)

    def _send_bulk(
        self, rank: int, key: tuple[int, int], onward: list[int], buffers: Sequence[Any]
    ) -> None:
        self.sent += 1
        self.links.send(rank, (BULK, self.job.id, self.id, key, onward), buffers)

    def receive(self, note: Note) -> None:
        if self.job.cancelled:  # the members have left, and their threads may serve another job
            return
        self.received += 1
        if notes := self.barrier.receive(note):
            self._leave(notes)
        elif self.ballot.between:
            self.review()

    def review(self) -> None:
        """Between rounds, opens or joins a ballot if there is a reason to."""
        if not self.ballot.is_resting() or self.job.cancelled:
            return
        if self.ballot.is_due(now := self.links.clock()):
            if notes := self.ballot.vote(now):
                self._leave(notes)
            return
        for seat in self.seats:
            seat.member.rest(bool(self.ballot.votes & LACKS))
        if self.job.watchers:
            self.job.rested(self.seats[0].member.number)

    def _send(self, party: int, note: Note) -> None:
        self.sent += 1
        self.links.transmit(self.ranks[party], dumps((STEP, self.id, note), FORMAT), ())

    def _enter(self, call: str) -> None:
        self.arrived, self.call = 0, call
        common: list[tuple[int, Any]] | None = None
        parcels: dict[int, list[tuple[int, int, int, Any]]] | None = None
        for seat in self.seats:
            if seat.call != call:
                self._disagree()
                return
            if seat.common:
                common = seat.common if common is None else common + seat.common
                seat.common = None
                self.steps.h = max(self.steps.h, seat.shared * (len(self.party_of) - 1))
            if seat.letters:
                parcels = parcels or {}
                sender, sent = seat.member.index, 0
                for to, size, value in seat.letters:
                    parcels.setdefault(self.party_of[to], []).append((to, sender, size, value))
                    sent += size * (to != sender)
                self.steps.h = max(self.steps.h, sent)
                seat.letters = None
        if call == RETURNED:
            notes = self.ballot.vote(self.links.clock())
        else:
            notes = self.barrier.enter(call, common, parcels)
        if notes:
            self._leave(notes)

    def _leave(self, notes: list[Note]) -> None:
        call = self.call
        if call is RETURNED:
            self._decide(notes)
            return
        if self.pair and not self.bulk:  # the smallest gang's steps, which bring no letters
            (_, first, a, one, parcel), (_, _, b, other, more) = notes
            if a == b and not parcel and not more:
                one, other = (other, one) if first else (one, other)
                self.commons = one + other if one and other else one or other or []
                self.steps.end(self.links.clock())
                self.links.pool.resume(self.seats[0].member.worker)
                return
        if not self.direct and self._lacks_bulk(notes):
            self.early = notes
            return
        commons: list[tuple[Any, Any]] = []
        delivered: dict[int, int] | None = None  # bytes, by receiver
        for _, _, theirs, common, parcel in notes:
            if theirs != call:
                self._disagree()
                return
            if common:
                commons += common
            if parcel:
                delivered = delivered or {}
                for to, sender, size, value in parcel:
                    delivered[to] = delivered.get(to, 0) + size * (to != sender)
                    value = self._attach(value, False) if self.bulk else value
                    self.seat_of[to].got.append((sender, value))
        if commons:
            if self.bulk:
                commons = [(i, self._attach(value, len(self.seats) > 1)) for i, value in commons]
            commons.sort(key=_first)
        self.commons = commons
        if delivered:
            self.steps.h = max(self.steps.h, *delivered.values())
        self.steps.end(self.links.clock())
        for seat in self.seats:
            if delivered:
                seat.got.sort(key=_first)  # stable, so each sender's stay in order
            self.links.pool.resume(seat.member.worker)

    def _lacks_bulk(self, notes: list[Note]) -> bool:
        return all(note[2] == self.call for note in notes) and any(
            _is_bulk(item[-1]) and item[-1][2] not in self.bulk
            for note in notes
            for items in note[3:]
            for item in items or ()
        )

    def _attach(self, value: Any, others_read: bool) -> Any:
        if _is_bulk(value):
            return ATTACHED, value[1], self.bulk.pop(value[2]), others_read
        return value

    def _decide(self, notes: list[Note]) -> None:
        now, ran = self.links.clock(), self.ballot.ran
        if (verdict := self.ballot.decide(notes, now)) is None:
            self._disagree()
            return
        self.commons, self.folded = [], None
        if ran:
            self.steps.end(now)
        if verdict == WAIT:
            self.review()
            return
        self.steps.began = now
        for seat in self.seats:
            seat.member.review()

    def _disagree(self) -> None:
        """Tells the host where the members stand. It fails the job once it knows both sides."""
        sites = {
            seat.call: site(seat.member, None if seat.call == RETURNED else seat.call)
            for seat in reversed(self.seats)
        }
        self.links.post(HOST, (DISAGREED, self.job.id, self.plan.name, sites))
