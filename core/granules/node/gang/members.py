"""A gang on one node: its members' waits, the letters between them, and its ballots.

Members that disagree wait for each other for ever. So a node whose member has waited a while says
so, and the host counts, as it does for a cycle, whether the whole gang has come to a standstill.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Final

from granules.kernel.ballot import Ballot
from granules.kernel.barrier import Barrier, Note
from granules.kernel.votes import LACKS, WAIT
from granules.model.errors import GranulesError
from granules.node.gang.call_sites import called, returned
from granules.node.instance import Instance
from granules.node.meter import Steps
from granules.plugin.system import monotonic
from granules.plugin.transport import Segment
from granules.wire.codec import attach, copy
from granules.wire.protocol.frames import (
    ABORT,
    BALLOT,
    GANG,
    HOST,
    LETTER,
    LOOK,
    REQUEST,
    SEGMENT,
    STALLED,
    STANDING,
    WANT,
)

HALTED: Final = -2
"""The epoch of a gang whose job is cancelled, or whose call has failed."""

ATTEND: Final = 200e-6  # how often a member that never waits serves the node's other work
FIRST_ALARM: Final = 0.02
LONGEST_ALARM: Final = 1.0


class Aborted(GranulesError):
    """Another member has failed in this call of a resident gang."""


class Seat:
    """One member. It is used by that member's thread, without the node's lock."""

    def __init__(self, gang: Gang, member: Instance) -> None:
        self.gang, self.member, self.links, self.index = gang, member, gang.links, member.index
        self.call = ""  # that it is in
        self.within: Any = None  # the group of that call
        self.partner = -1  # whose half of an exchange it awaits
        self.ready: Callable[[], bool] | None = None  # what it waits for
        self.frame: Any = None  # of the task's code, while it waits
        self.idle = False  # it has returned, from its round or from a resident gang's call
        self.sent = self.received = 0  # bytes, in this superstep
        self.serial = self.epoch = 0
        self.requests: deque[tuple[int, str, Any]] = deque()  # to a resident gang
        self.method: Any = None  # that the last of those ran
        self.attend_at = 0.0

    def enter(self, call: str, within: Any, whole: bool) -> float:
        """A call begins, which ends a superstep if the `whole` gang makes it."""
        links = self.links
        self.call, self.within = call, within
        now: float = links.clock()
        if now > self.attend_at or links.unsent:
            self.attend_at = now + ATTEND
            with links.lock:
                links.pool.give_way(self.member.worker)
        if whole:
            self.gang.steps.enter(now)
        return now

    def leave(self, entered: float, whole: bool) -> None:
        now: float = self.links.clock()
        self.member.meter.synced += now - entered
        if whole:
            self.gang.steps.leave(now, self.take_bytes())
        else:
            self.gang.steps.move(now - entered)

    def take_bytes(self) -> int:
        """Its `h` in the superstep that ends."""
        most = max(self.sent, self.received)
        self.sent = self.received = 0
        return most

    def check_live(self) -> None:
        self.member.check_live()
        if self.gang.epoch == HALTED and not self.idle:
            raise Aborted("another member has failed")

    def wait(self, ready: Callable[[], bool], doze: Callable[[int], None] | None = None) -> None:
        """Waits, without its slot if that is wanted, until `ready`.

        A frame or a neighbour resumes it, or else `doze(1)` asks a board for a bell.
        """
        member, gang, pool = self.member, self.gang, self.links.pool
        worker = member.worker
        with pool.lock:
            self.ready, self.frame = ready, sys._getframe()
            member.waits_for, member.waits_since = self.call, self.links.clock()
            gang.moves += 1
            try:
                while not ready():
                    self.check_live()
                    if not pool.spin(worker, ready, doze is not None):
                        self._sleep(ready, doze)
            finally:
                self.ready = self.frame = member.waits_for = None
                worker.blocked = False
            pool.fill()

    def post(self, lane: Any, to: int, value: Any, buffers: Sequence[Any] = ()) -> None:
        """Sends an encoded value to a member, on a lane that keeps their order."""
        with self.links.lock:
            self.check_live()
            self.gang.send(
                self.gang.plan.ranks[to],
                LETTER,
                ((self.epoch, lane, self.index, to), value),
                buffers,
            )
            self.links.pool.fill()

    def take(self, lane: Any, sender: int) -> Any:
        lanes, key = self.gang.lanes, (self.epoch, lane, sender, self.index)
        if key not in lanes:
            self.wait(lambda: key in lanes)
        with self.links.lock:
            value = lanes[key].popleft()
            if not lanes[key]:
                del lanes[key]
        return value

    def segment(self, key: Any, size: int, ranks: list[int]) -> Segment:
        """Zeroed memory that these ranks share. The first makes it, when any of them asks."""
        gang = self.gang
        with self.links.lock:
            if key not in gang.segments:
                gang.send(ranks[0], WANT, (key, size, ranks))
        self.wait(lambda: key in gang.segments)
        if not isinstance(segment := gang.segments[key], Segment):
            raise GranulesError(f"the gang cannot have its shared memory: {segment}")
        return segment

    def _sleep(self, ready: Callable[[], bool], doze: Callable[[int], None] | None) -> None:
        if doze is not None:
            doze(1)
        try:
            if not ready():
                if not self.idle:
                    self.gang.watch(FIRST_ALARM)
                self.links.pool.sleep(self.member.worker)
        finally:
            if doze is not None:
                doze(-1)


class Gang:
    """Its methods are called with the node's lock held."""

    def __init__(self, members: Sequence[Instance]) -> None:
        self.job, self.plan = members[0].job, members[0].plan
        self.links, self.id = self.job.links, self.plan.first
        self.ranks = sorted(set(self.plan.ranks))
        barrier = Barrier(self.ranks.index(self.links.rank), len(self.ranks), self._send_note)
        self.ballot = Ballot([member.life for member in members], barrier)
        self.seats = {member.index: Seat(self, member) for member in members}
        for member in members:
            member.review_gang = self.review
        self.steps = Steps(len(members))
        self.epoch = 0  # what members have in common starts afresh in each
        self.lanes: dict[Any, deque[Any]] = {}
        self.segments: dict[Any, Any] = {}  # or why not, by ((group, epoch), 0 or array's serial)
        self.teams: dict[Any, Any] = {}  # by the key of a group
        self.released: deque[Any] = deque()  # groups, each once for a member that has dropped it
        self.retired: deque[Any] = deque(maxlen=256)  # segments that are not wanted here again
        self.made: deque[Any] = deque(maxlen=256)  # and those that a late WANT must not make again
        self.idle = 0
        self.sent = self.received = self.moves = 0
        self.watching = False

    def send(self, rank: int, kind: int, body: Any, buffers: Sequence[Any] = ()) -> None:
        self.sent += 1
        self.links.send(rank, (GANG, self.id, kind, body), buffers)

    def receive(self, kind: int, body: Any, buffers: Sequence[Any]) -> None:
        self.received += kind < REQUEST
        if self.job.cancelled:  # the members have left, and their threads may serve another job
            return
        if kind == REQUEST:
            self._request(body[0], body[1], body[2], body[3], buffers)
        elif kind == ABORT:
            self.halt()
        elif kind == LOOK:
            sites = self.sites() if (counts := self.counts()) else {}
            self.links.post(HOST, (STANDING, self.job.id, self.id, counts, sites))
        elif kind == LETTER:
            lane, value = body
            self.lanes.setdefault(lane, deque()).append(attach(value, buffers))
            self.resume(self.seats[lane[-1]])
        elif kind == BALLOT:
            self._decide(self.ballot.barrier.receive(body))
        else:
            if kind == SEGMENT:
                self._keep(body[0], buffers[0] if buffers else body[1])
            elif kind == WANT and body[0] not in self.segments and body[0] not in self.made:
                self._make_segment(body[0], body[1], body[2])
            self.ring()

    def resume(self, seat: Seat) -> None:
        if seat.ready is not None:
            self.links.pool.resume(seat.member.worker)

    def ring(self) -> None:
        """Resumes the members here that have what they wait for."""
        for seat in self.seats.values():
            if seat.ready is not None and seat.ready():
                self.links.pool.resume(seat.member.worker)

    def halt(self) -> None:
        self.epoch = HALTED
        for seat in self.seats.values():
            self.resume(seat)

    def clear(self) -> None:
        self.lanes.clear()
        self.segments.clear()
        for team in self.teams.values():
            team.board = None

    def retire(self, key: Any) -> None:
        self.segments.pop(key, None)
        self.retired.append(key)

    def release_teams(self) -> None:
        while self.released:
            team = self.teams[key := self.released.popleft()]
            team.users -= 1
            if not team.users:
                del self.teams[key]
                self.retire(((key, self.epoch), 0))

    def returned(self, seat: Seat) -> None:
        """A member's setup or round has ended."""
        seat.idle = True
        self.idle += 1
        self.moves += 1
        now = self.links.clock()
        if self.ballot.ran:
            self.steps.enter(now)
        if self.idle == len(self.seats):
            self._decide(self.ballot.vote(now))

    def review(self) -> None:
        """Between rounds, opens or joins a ballot if there is a reason to."""
        if not self.ballot.is_resting() or self.job.cancelled:
            return
        if self.ballot.is_due(now := self.links.clock()):
            self._decide(self.ballot.vote(now))
            return
        for seat in self.seats.values():
            seat.member.rest(bool(self.ballot.votes & LACKS))
        if self.job.watchers:
            self.job.rested()

    def watch(self, patience: float) -> None:
        """Tells the host, less and less often, for as long as a member makes no move."""
        if self.watching:
            return
        self.watching, moves = True, self.moves

        def look() -> None:
            self.watching = False
            if any(seat.ready is not None and not seat.idle for seat in self.seats.values()):
                if self.moves == moves:
                    self.links.post(HOST, (STALLED, self.job.id, self.id))
                self.watch(min(2 * patience, LONGEST_ALARM) if self.moves == moves else FIRST_ALARM)

        self.links.pool.at(monotonic() + patience, look, self.job.id)

    def counts(self) -> tuple[int, int] | None:
        """Its frames sent and received, and its moves in both. None while a member can go on."""
        for seat in self.seats.values():
            if (seat.ready() or self.epoch == HALTED) if seat.ready is not None else not seat.idle:
                return None
        return self.sent + self.moves, self.received + self.moves

    def sites(self) -> dict[str, tuple[bool, str]]:
        """By what they wait in: whether that is a call, and where the first such member stands."""
        found = {}
        for seat in reversed(list(self.seats.values())):
            if seat.idle:
                found[""] = False, returned(seat.member, seat.method)
            else:
                group = self.teams[seat.within].members if seat.within else None
                partner = seat.partner if seat.call == "exchange()" else -1
                site = called(seat.member, seat.call, seat.frame, group, partner)
                found[f"{seat.call} {seat.within} {partner}"] = True, site
        return found

    def _request(
        self, epoch: int, tickets: list[Any], method: str, arguments: Any, buffers: Sequence[Any]
    ) -> None:
        if epoch != self.epoch:
            self.epoch = epoch
            for key in [key for key in self.lanes if key[0] < epoch]:
                del self.lanes[key]
            for key in [key for key in self.segments if key[0][1] < epoch]:
                self.retire(key)
            for team in self.teams.values():
                team.board = None
        self.steps.begin(self.links.clock())
        for index, ticket in tickets:
            own = [copy(buffer) for buffer in buffers] if len(tickets) > 1 else buffers
            self.seats[index].requests.append((ticket, method, attach(arguments, own)))
            self.resume(self.seats[index])

    def _send_note(self, party: int, note: Note) -> None:
        self.send(self.ranks[party], BALLOT, note)

    def _decide(self, votes: int | None) -> None:
        if votes is None:
            self.review()
            return
        now = self.links.clock()
        if self.ballot.ran:
            self.steps.leave(now, max([seat.take_bytes() for seat in self.seats.values()]))
        if (standing := self.ballot.standing(votes)) is not None:
            for seat in self.seats.values():
                seat.member.unite(standing)
        if self.ballot.decide(votes, now) == WAIT:
            self._pass_on(standing is not None)
            self.review()
            return
        self.idle = 0
        self.steps.begin(now)
        for seat in self.seats.values():
            seat.idle = False
        for seat in self.seats.values():
            seat.member.review()
        self._pass_on(standing is not None)

    def _pass_on(self, timed: bool) -> None:
        """Sends the members' watermarks downstream."""
        if timed:
            for seat in self.seats.values():
                seat.member.keyed.pass_on()

    def _make_segment(self, key: Any, size: int, ranks: list[int]) -> None:
        try:
            made: Any = self.links.transport.segment(size)
        except OSError as error:
            made = str(error)
        failed = isinstance(made, str)
        self.made.append(key)
        self._keep(key, made)
        for rank in ranks[1:]:
            self.send(rank, SEGMENT, (key, made if failed else ""), [] if failed else [made])

    def _keep(self, key: Any, segment: Any) -> None:
        if key not in self.retired:
            self.segments.setdefault(key, segment)
