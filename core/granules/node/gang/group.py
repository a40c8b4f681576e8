"""The collectives of a gang, or of a group of its members, as `model.context` documents them."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from operator import itemgetter
from typing import Any, Final
from zlib import crc32

from granules.kernel.state import ACTIVATED
from granules.model.errors import GranulesError, GraphError, unknown
from granules.node.gang.folding import FEW, alone, divide, fold, fold_floats, for_mean
from granules.node.gang.island import NOTHING
from granules.node.gang.mail import Outbox, wrap
from granules.node.gang.members import Seat
from granules.node.gang.records import NUMPY, fill, float_form, form_of
from granules.node.gang.reduce import OPS, is_whole_reduction
from granules.node.gang.rows import fill_rows, lay, take, trade_rows
from granules.node.gang.team import Player, Team, own
from granules.node.instance import Instance
from granules.plugin import system
from granules.plugin.transport import Segment
from granules.wire.arrays import GangMemory
from granules.wire.codec import decode, encode


class Call:
    """What members must agree on: its words for an error, and its bits in a board's word."""

    def __init__(self, text: str) -> None:
        self.text, self.code = text, (crc32(text.encode()) >> 8 | 1) << 4


_calls: Final[dict[Any, Call]] = {}


def _call(name: str, **details: Any) -> Call:
    key = name, *details.values()
    if (call := _calls.get(key)) is None:
        listed = ", ".join([f"{key}={value!r}" for key, value in details.items()])
        call = _calls[key] = Call(f"{name}({listed})")
    return call


_SYNC: Final = _call("sync")
_LOCAL: Final = _call("sync", local=True)
_ALLGATHER: Final = _call("allgather")
_ALLTOALL: Final = _call("alltoall")
_ALLREDUCE: Final = {name: _call("allreduce", op=name) for name in OPS}
_BROADCAST: Final[dict[int, Call]] = {}


def _map(segment: Segment) -> GangMemory:
    """Compiled code frees a local after its last use, which would close the descriptor too soon."""
    memory: GangMemory = system.map_memory(GangMemory, segment.fd, len(segment))
    return memory


def _find(location: Any, size: int) -> Segment:
    try:
        return Segment(system.find_memory(location), size)
    except OSError as error:
        raise GranulesError(
            f"ctx.shared cannot reach another node's memory ({error}): use transport='shm'"
        ) from None


class Group:
    """Names that `model.context` does not have are for the engine.

    What a task passes in is typed `Any`, as compiled code would refuse numpy's integers.
    """

    __slots__ = (
        "_epoch", "_outbox", "_player", "_serial", "_token", "_whole", "index",
        "instance", "key", "seat", "size",
    )  # fmt: skip

    def __init__(self, instance: Instance, index: int, size: int, key: Any = ()) -> None:
        self.instance, self.index, self.size, self.key = instance, index, size, key
        self.seat: Seat | None = None
        self._whole = not key
        self._epoch = -1
        self._serial = 0  # of the groups and arrays that it has made in this epoch
        self._player: Player | None = None
        self._outbox: Outbox | None = None
        self._token: Any = None  # whose end tells the node that this member is done with it

    def __reduce__(self) -> Any:
        raise TypeError("ctx and its groups stay in their instance")

    def send(self, index: Any, value: Any) -> None:
        player = self._join("send")
        if type(index) is not int or not 0 <= index < self.size:
            index = self._member(index)
        place = player.team.places.get(index)
        if player.mail is not None and place is not None:
            player.mail.send(place, value)
        else:
            player.outbox.add(index, encode(value))

    def sync(self, senders: Any = False, local: Any = False) -> list[Any]:
        player, call = self._join("sync"), _LOCAL if local else _SYNC
        seat, mail, found = player.seat, player.mail, []
        entered = seat.enter(call.text, self.key, self._whole)
        if mail is not None and not player.spans:
            if mail.board.meet(seat, call.code, mail.seal()):
                found = mail.collect(bool(senders))
        else:
            found = self._sync_across(player, call, bool(local))
            found = found if senders else [value for _, value in found]
        seat.leave(entered, self._whole)
        return found

    def exchange(self, values: Any) -> dict[int, Any]:
        player = self._join("exchange")
        seat, mail, team, lane = player.seat, player.mail, player.team, (player.lane, "swap")
        if not isinstance(values, (dict, Mapping)):
            raise GraphError(f"exchange takes a dict of values by member, not {values!r:.60}")
        peers = [i if type(i) is int and 0 <= i < self.size else self._member(i) for i in values]
        entered, found = seat.enter("exchange()", self.key, False), {}
        for index in peers:
            if index == self.index:
                continue
            if mail is not None and (place := team.places.get(index)) is not None:
                mail.offer(place, values[index])
            else:
                encoded, size, buffers = encode(values[index])
                seat.sent += size
                seat.post(lane, team.members[index], encoded, buffers)
        for index in peers:
            seat.partner = team.members[index]
            if index == self.index:
                found[index] = own(values[index])
            elif mail is not None and (place := team.places.get(index)) is not None:
                found[index] = mail.accept(place)
            else:
                found[index] = decode(seat.take(lane, team.members[index]))
        seat.partner = -1
        seat.leave(entered, False)
        return found

    def allreduce(self, value: Any, op: Any = "sum", out: Any = None) -> Any:
        player = self._join("allreduce")
        call = (type(op) is str and _ALLREDUCE.get(op)) or self._reduction("allreduce", op)
        entered = player.seat.enter(call.text, self.key, self._whole)
        total, island = None, player.sole
        if island is None or type(op) is not str:
            pass
        elif (code := float_form(value)) and island.size <= FEW:
            if numbers := island.floats(call.code, value, code):
                total = fold_floats(numbers, type(value), op)
        elif code := form_of(value):
            operation = OPS[op]
            if op != "mean":
                if not operation.keeps(code):
                    code = form_of(value := operation.widen(value))
                fits = out is value or (out is not None and form_of(out) == code)
                direct = out if fits and out.flags.carray else None
                total = island.allreduce(call.code, value, code, operation.ufunc(), direct)
        if total is None:
            total = fold(player, call.code, value, op, out)
        player.seat.leave(entered, self._whole)
        return total if out is None or total is out else fill(out, total)

    def reduce(self, value: Any, op: Any = "sum", root: Any = 0) -> Any:
        player = self._join("reduce")
        call = self._reduction("reduce", op, root=(root := self._member(root)))
        entered = player.seat.enter(call.text, self.key, self._whole)
        total = fold(player, call.code, value, op, None, None if root == self.index else (0, 0))
        player.seat.leave(entered, self._whole)
        return total if root == self.index else None

    def reduce_scatter(self, array: Any, op: Any = "sum") -> Any:
        player, call = self._join("reduce_scatter"), self._reduction("reduce_scatter", op)
        if not (array := NUMPY.load().asanyarray(array)).ndim:
            raise GraphError("reduce_scatter takes an array that has an axis to split")
        entered = player.seat.enter(call.text, self.key, self._whole)
        least, more = divmod(len(array), self.size)
        start = self.index * least + min(self.index, more)
        rows = start, start + least + (self.index < more)
        total = fold(player, call.code, array, op, None, rows)
        player.seat.leave(entered, self._whole)
        return total[rows[0] : rows[1]].copy() if len(total) == len(array) else total

    def scan(self, value: Any, op: Any = "sum", exclusive: Any = False) -> Any:
        player = self._join("scan")
        call = self._reduction("scan", op, exclusive=bool(exclusive))
        seat, members, me = player.seat, player.team.members, self.index
        lane = player.lane, "scan"
        entered = seat.enter(call.text, self.key, self._whole)
        player.pool(call.code, None, False)
        value = for_mean(value) if op == "mean" else value
        if me:
            before = decode(seat.take(lane, members[me - 1]))
            total = (op if callable(op) else OPS[op].combine)(
                own(before) if exclusive else before, own(value)
            )
        else:
            before, total = None, alone(value, op)
        if me + 1 < self.size:
            encoded, _, buffers = encode(total)
            seat.post(lane, members[me + 1], encoded, buffers)
        seat.leave(entered, self._whole)
        count, total = (me, before) if exclusive else (me + 1, total)
        return divide(total, count) if op == "mean" and count else total

    def broadcast(self, value: Any = None, root: Any = 0, out: Any = None) -> Any:
        player = self._join("broadcast")
        if type(root) is not int or not 0 <= root < self.size:
            root = self._member(root)
        call = _BROADCAST.get(root) or _BROADCAST.setdefault(root, _call("broadcast", root=root))
        entered, gives = player.seat.enter(call.text, self.key, self._whole), root == self.index
        if (island := player.sole) is None:
            found = player.pool(call.code, value, gives)[0]
        elif out is not None and (laid := lay(island, call.code, value if gives else out, gives)):
            player.seat.received += laid.size
            found = value if gives else take(out, laid.rows[root], laid.shape[1:], laid.dtype)
        elif gives:
            island.trade(call.code, [value], [], False)
        else:
            traded: Any = island.trade(call.code, [], [root], False, None if out is None else [out])
            found = traded[0] if out is None else out
        player.seat.leave(entered, self._whole)
        found = value if gives else found
        return found if out is None or found is out else fill(out, found)

    def allgather(self, value: Any, out: Any = None) -> Any:
        player = self._join("allgather")
        entered = player.seat.enter(_ALLGATHER.text, self.key, self._whole)
        if (island := player.sole) is None:
            found = fill_rows(player.pool(_ALLGATHER.code, value, True), out)
        elif laid := lay(island, _ALLGATHER.code, value, True):
            player.seat.received += laid.size * (self.size - 1)
            if out is None:
                found = [row.copy() for row in laid.rows]
            else:
                found = take(out, laid.whole, laid.shape, laid.dtype)
        else:
            found = trade_rows(island, _ALLGATHER.code, [value], False, out)
        player.seat.leave(entered, self._whole)
        return found

    def alltoall(self, values: Any, out: Any = None) -> Any:
        player = self._join("alltoall")
        whole = out is not None and type(values) is NUMPY.ndarray and len(values) == self.size
        items = values if whole else self._one_each("alltoall", values)
        entered = player.seat.enter(_ALLTOALL.text, self.key, self._whole)
        if (island := player.sole) is None:
            found = fill_rows(self._deliver(player, _ALLTOALL, enumerate(items)), out)
        elif whole and (laid := lay(island, _ALLTOALL.code, values, True)):
            player.seat.received += laid.size - laid.size // self.size
            found = take(out, laid.mine, laid.shape[1:], laid.dtype)
        else:
            found = trade_rows(island, _ALLTOALL.code, list(items), True, out)
        player.seat.leave(entered, self._whole)
        return found

    def gather(self, value: Any, root: Any = 0) -> list[Any] | None:
        player, call = self._join("gather"), _call("gather", root=(root := self._member(root)))
        entered, takes = player.seat.enter(call.text, self.key, self._whole), root == self.index
        if (island := player.sole) is None:
            found: Any = self._deliver(player, call, [(root, value)])
        elif takes:
            found = island.trade(call.code, [], island.everyone, False)
            found[self.index] = own(value)
        else:
            found = island.trade(call.code, [value], [], False)
        player.seat.leave(entered, self._whole)
        return found if takes else None

    def scatter(self, values: Iterable[Any] | None = None, root: Any = 0) -> Any:
        player, call = self._join("scatter"), _call("scatter", root=(root := self._member(root)))
        items = self._one_each("scatter", values) if root == self.index else []
        entered = player.seat.enter(call.text, self.key, self._whole)
        if (island := player.sole) is None:
            found: Any = self._deliver(player, call, enumerate(items))
        else:
            found = island.trade(call.code, items, [root], True)
        player.seat.leave(entered, self._whole)
        return own(items[self.index]) if found[0] is NOTHING else found[0]

    def split(self, color: Any, key: Any = None) -> Any:  # a `Group`, unless `color` is None
        player, call = self._join("split"), _call("split")
        seat, self._serial = player.seat, self._serial + 1
        entered = seat.enter(call.text, self.key, self._whole)
        wishes = player.pool(call.code, (color, self.index if key is None else key), True)
        seat.leave(entered, self._whole)
        if color is None:
            return None
        mine = [(one[1], index) for index, one in enumerate(wishes) if one[0] == color]
        members = [player.team.members[index] for _, index in sorted(mine)]
        name = self.key, self._epoch, self._serial, members[0]
        group = Group(self.instance, members.index(seat.index), len(members), name)
        group.seat, group._token, gang = seat, set(), seat.gang
        with seat.links.lock:
            gang.release_teams()
            if name not in gang.teams:
                gang.teams[name] = Team(gang, members)
        finalizer: Any = weakref.finalize(group._token, gang.released.append, name)
        finalizer.atexit = False
        return group

    def shared(self, shape: Any, dtype: Any = "float64") -> Any:
        player, numpy = self._join("shared"), NUMPY.load()
        like = numpy.broadcast_to(numpy.zeros((), dtype), shape)
        if like.dtype.hasobject:
            raise GraphError("a shared array holds numbers or other items of a fixed size")
        call = Call(f"shared({like.shape}, {str(like.dtype)!r})")
        seat, team, self._serial = player.seat, player.team, self._serial + 1
        entered = seat.enter(call.text, self.key, False)
        key, ranks = (player.lane, self._serial), sorted({team.ranks[n] for n in team.locals})
        player.pool(call.code, None, False, local=True)
        first = team.home == team.near[0]
        segment = seat.segment(key, max(like.nbytes, 1), ranks) if first else None
        # Where the transport passes no memory between a machine's nodes, the system does.
        path = system.locate_memory(segment.fd) if segment else None
        (path,) = player.pool(call.code, path, first and player.place == 0, local=True)
        segment = segment or _find(path, max(like.nbytes, 1))
        player.pool(call.code, None, False, local=True)
        with seat.links.lock:
            seat.gang.retire(key)
        seat.leave(entered, False)
        return numpy.frombuffer(_map(segment), like.dtype, like.size).reshape(like.shape)

    def is_vetoed(self, name: str, veto: bool) -> bool:
        """Whether any member says so. Unlike `sync`, it leaves letters where they are."""
        player, call = self._join(name), _call(name)
        entered = player.seat.enter(call.text, self.key, self._whole)
        if (island := player.sole) is None:
            veto = bool(player.pool(call.code, None, veto))
        else:
            veto = bool(island.board.meet(player.seat, call.code, int(veto)))
        player.seat.leave(entered, self._whole)
        return veto

    def unsent(self) -> list[tuple[int, Any]]:
        """What has been sent and awaits its `sync`, for a checkpoint."""
        player, outbox = self._player, self._outbox
        in_slot = player.mail.unsent() if player and player.mail else []
        return in_slot + (outbox.unsent() if outbox else [])

    def resend(self, letters: list[tuple[int, Any]]) -> None:
        if letters and (seat := self.seat) is not None:
            self._outbox = Outbox(seat, (self.key, seat.gang.epoch), list(range(self.size)))
            for to, value in letters:
                self._outbox.add(to, encode(value))

    def leave_gang(self) -> None:
        """Lets go of its board."""
        self._player, self._outbox, self._epoch = None, None, -1

    def _join(self, name: str) -> Player:
        player = self._player
        if (
            player is not None
            and self._epoch == player.seat.gang.epoch
            and self.instance.life.state == ACTIVATED
        ):
            return player
        instance, seat = self.instance, self.seat
        if seat is None:
            raise GraphError(f"ctx.{name} needs a gang: add {instance.plan.name!r} with gang=True")
        if instance.life.state != ACTIVATED:
            raise GraphError(f"ctx.{name} works inside a round, and not in setup or teardown")
        with seat.links.lock:
            seat.check_live()
            gang, epoch = seat.gang, seat.gang.epoch
            if self.key not in gang.teams:
                gang.teams[self.key] = Team(gang, list(range(self.size)))
        seat.epoch = epoch
        team, lane, seat.call = gang.teams[self.key], (self.key, epoch), f"{name}()"
        seat.within, seat.partner = self.key, -1
        if self._outbox is None or self._outbox.lane != lane:
            self._outbox = Outbox(seat, lane, team.members)
        player = self._player = Player(seat, team, lane, self.index, self._outbox)
        self._epoch, self._serial = epoch, 0
        return player

    def _member(self, index: Any) -> int:
        if not hasattr(index, "__index__") or not 0 <= index < self.size:
            what = "gang" if self._whole else "group"
            raise GraphError(
                f"{index!r} is no member of this {what}: they are 0 to {self.size - 1}"
            )
        return int(index)

    def _reduction(self, name: str, op: Any, **details: Any) -> Call:
        if not callable(op) and (not isinstance(op, str) or op not in OPS):
            raise GraphError(unknown("op", op, OPS))
        if callable(op) and is_whole_reduction(op):
            raise GraphError(f"op= takes a function of two values, or a name: pass {op.__name__!r}")
        return _call(name, op="a function" if callable(op) else str(op), **details)

    def _one_each(self, name: str, values: Iterable[Any] | None) -> list[Any]:
        items = [] if values is None else list(values)
        if len(items) != self.size:
            raise GraphError(
                f"{name} needs a value for each of {self.size} members, and was given {len(items)}"
            )
        return items

    def _deliver(self, player: Player, call: Call, items: Iterable[tuple[int, Any]]) -> list[Any]:
        seat, lane, members = player.seat, player.lane, player.team.members
        letters = {to: [wrap(seat, lane, encode(value), [members[to]])] for to, value in items}
        return [value for _, value in player.deliver(call.code, letters, False)]

    def _sync_across(self, player: Player, call: Call, local: bool) -> list[Any]:
        mail, team, letters = player.mail, player.team, player.outbox.letters
        if mail is not None:
            mail.seal()
        going = {
            to: letters.pop(to)
            for to in list(letters)
            if not local or team.island_of[to] in team.near
        }
        found = player.deliver(call.code, going, local)
        return sorted(found + mail.collect(True), key=itemgetter(0)) if mail else found
