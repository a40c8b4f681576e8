"""How a group's members lie on islands, and the steps that take values across all of them.

An island is the members that can share a board. Within it they trade directly. Between islands,
values go to the leader, from there to the other leaders, and on to their members.
"""

from __future__ import annotations

from contextlib import suppress
from functools import reduce
from operator import itemgetter
from typing import Any, Final

from granules.node.gang.board import Board
from granules.node.gang.island import NOTHING, Island
from granules.node.gang.leaders import Leaders
from granules.node.gang.mail import Mail, Outbox, unwrap, wrap
from granules.node.gang.members import Gang, Seat
from granules.node.gang.records import NUMPY, form_of
from granules.node.gang.reduce import Fold, block_ranges, fold_blocks, pair_up
from granules.wire.codec import decode, detach, encode

_CHUNK: Final = 8 << 20  # of an array that is reduced across islands, which bounds the memory
_first: Final[Any] = itemgetter(0)


class Team:
    """What a node's members of one group have in common. `members` are the gang's indices."""

    def __init__(self, gang: Gang, members: list[int]) -> None:
        plan, ranks = gang.job.plan, [gang.plan.ranks[member] for member in members]
        numbers: dict[int, int] = {}
        self.members, self.ranks = members, ranks
        self.island_of = [numbers.setdefault(plan.islands[rank], len(numbers)) for rank in ranks]
        self.islands: list[list[int]] = [[] for _ in numbers]
        for index, island in enumerate(self.island_of):
            self.islands[island].append(index)
        self.home = numbers[plan.islands[gang.links.rank]]
        self.locals = self.islands[self.home]
        self.places = {index: place for place, index in enumerate(self.locals)}
        machines = [plan.machines[ranks[island[0]]] for island in self.islands]
        self.near = [n for n, machine in enumerate(machines) if machine == machines[self.home]]
        self.users = ranks.count(gang.links.rank)
        self.board: Board | None = None

    def adopt(self, board: Board) -> Board:
        """The first that a member of this node has made."""
        with board.pool.lock:
            self.board = board = self.board or board
        return board


class Player:
    """One member of a team, for one epoch."""

    def __init__(self, seat: Seat, team: Team, lane: Any, index: int, outbox: Outbox) -> None:
        self.seat, self.team, self.lane, self.index, self.outbox = seat, team, lane, index, outbox
        self.place, self.spans = team.places[index], len(team.islands) > 1
        self.island: Island | None = None
        self.mail: Mail | None = None
        if len(team.locals) > 1:
            ranks = [team.ranks[local] for local in team.locals]
            board = team.board or team.adopt(Board(seat, (lane, 0), ranks))
            self.island = Island(seat, board, self.place)
            self.mail = Mail(outbox, board, self.place, team.locals)
        self.size = len(team.members)
        self.sole = None if self.spans else self.island  # if that is the whole team
        self.far: Leaders | None = None
        self.near: Leaders | None = None
        if self.place == 0:
            heads = {n: team.members[island[0]] for n, island in enumerate(team.islands)}
            self.far = Leaders(seat, lane, heads)
            self.near = Leaders(seat, (lane, "near"), {n: heads[n] for n in team.near})

    def deliver(
        self, call: int, letters: dict[int, list[Any]], local: bool
    ) -> list[tuple[int, Any]]:
        """Takes wrapped letters to their receivers, and gives those that came, by sender."""
        team, island = self.team, self.island
        mine = [(to, self.index, items) for to, items in letters.items()] if letters else None
        arrived: Any = None
        brought = self.to_leader(call, mine)
        if (leaders := self.near if local else self.far) is not None:
            sent = [letter for one in brought if one for letter in one]
            parcels = [(leaders.place[team.island_of[one[0]]], one) for one in sent]
            arrived = [None] * len(team.locals)
            for to, sender, items in leaders.trade(call, [], parcels)[1]:
                arrived[team.places[to]] = [*(arrived[team.places[to]] or ()), (sender, items)]
        if island is not None:
            handed = island.trade(call, arrived or [], [0], True)
            arrived = arrived or handed
        if not arrived[0]:
            return []
        return [
            (sender, unwrap(self.seat, self.lane, item))
            for sender, items in sorted(arrived[0], key=_first)
            for item in items
        ]

    def pool(self, call: int, value: Any, gives: bool, local: bool = False) -> list[Any]:
        """The values of the members that give one, in their order."""
        pooled: Any = None
        brought = self.to_leader(call, (value,) if gives else None)
        if (leaders := self.near if local else self.far) is not None:
            pairs = zip(self.team.locals, brought, strict=True)
            mine = [
                (index, own(one[0]) if index == self.index else one[0])
                for index, one in pairs
                if one
            ]
            pooled = [value for _, value in sorted(self._spread(call, leaders, mine), key=_first)]
        found: list[Any] = self.from_leader(call, pooled)
        return found

    def fold(self, call: int, value: Any, op: Fold, named: bool) -> tuple[bool, Any]:
        """Whether all values could be folded, and the result or the error."""
        brought: Any = [NOTHING]
        if self.island is not None:
            senders = self.island.everyone if self.place == 0 else []
            brought = self.island.trade(call, [value] if self.place else [], senders, False)
        outcome: Any = None
        if self.far is not None:
            brought[0] = own(value)
            blocks = [
                ((index, 1), one) for index, one in zip(self.team.locals, brought, strict=True)
            ]
            with suppress(Exception):  # it will be raised again below, on every island
                blocks = pair_up(op, blocks) if named else blocks
            blocks = sorted(self._spread(call, self.far, blocks), key=_first)
            try:
                values = [one for _, one in blocks]
                outcome = True, fold_blocks(op, blocks) if named else reduce(op, values)
            except Exception as error:
                outcome = False, error
        result: tuple[bool, Any] = self.from_leader(call, outcome)
        return result

    def reduce(self, call: int, value: Any, ufunc: Any, out: Any, low: int) -> None:
        """Of plain arrays known to have one form. The flat `out` takes the part from `low`."""
        island, flat = self.island, value.reshape(-1)
        if island is not None and not self.spans:
            island.reduce(call, flat, 0, ufunc, out, low, 0, island.size)
            return
        length = _CHUNK // flat.itemsize
        for start in range(0, len(flat), length):
            chunk, blocks = flat[start : start + length], []
            for key, first, end in block_ranges(self.team.locals):
                if island is None or end == 1:
                    blocks.append((key, chunk))
                    continue
                block = island.records.fresh((0 if self.place else len(chunk),), chunk.dtype)
                island.reduce(call, chunk, 0, ufunc, block, 0, first, end)
                blocks.append((key, block))
            a, b = max(low, start), min(low + len(out), start + len(chunk))
            whole = b - a == len(chunk)
            total = out[a - low : b - low] if whole else chunk.copy()
            if self.far is not None:
                self.far.allreduce(call, ufunc, blocks, total)
            if island is not None:
                island.trade(call, [] if self.place else [total], [0], False, [total])
            if a < b and not whole:
                out[a - low : b - low] = total[a - start : b - start]

    def fresh(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return (
            self.island.records.fresh(shape, dtype)
            if self.island
            else NUMPY.module.empty(shape, dtype)
        )

    def to_leader(self, call: int, value: Any) -> list[Any]:
        """At the leader, the values of its island, of which its own is no copy."""
        if (island := self.island) is None:
            return [value]
        if self.place:
            island.trade(call, [value], [], False)
            return []
        return [value, *island.trade(call, [], island.everyone[1:], False)]

    def from_leader(self, call: int, value: Any) -> Any:
        if self.island is None:
            return value
        found: Any = self.island.trade(call, [] if self.place else [value], [0], False)
        return found[0] if self.place else value

    def _spread(self, call: int, leaders: Leaders, mine: list[Any]) -> list[Any]:
        """Every island's tagged values."""
        if not leaders.others:
            return mine
        seat, lane = self.seat, self.lane
        wrapped = [(tag, wrap(seat, lane, encode(value), leaders.others)) for tag, value in mine]
        theirs = leaders.trade(call, wrapped, [])[0]
        return mine + [(tag, unwrap(seat, lane, value)) for tag, value in theirs]


def own(value: Any) -> Any:
    """A copy, as another member would have got."""
    return value.copy() if form_of(value) else decode(detach(encode(value)))
