"""The part of `ctx` that only a gang's members can use."""

from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any

from granules.kernel.ballot import Ballot
from granules.kernel.state import ACTIVATED
from granules.model.errors import GraphError, unknown
from granules.node.gang.members import LOCAL, Seat
from granules.node.gang.reduce import ALONE, OPS, combine, pair_up
from granules.node.instance import Instance
from granules.wire.codec import decode, encode, view_like

_ALLREDUCE = {name: f"allreduce(op={name!r})" for name in OPS}


class Collectives:
    """Every member must make the same calls in the same order, or the job fails."""

    __slots__ = ("index", "instance", "lock", "seat", "size")

    def __init__(self, instance: Instance) -> None:
        self.instance, self.lock = instance, instance.links.lock
        self.index: int = instance.index
        self.size: int = instance.size
        self.seat: Seat | None = None

    @property
    def ballot(self) -> Ballot | None:
        return self.seat.gang.ballot if self.seat else None

    def send(self, index: int, value: Any) -> None:
        seat = self._seat("send")
        seat.outbox.append(seat.letter(self._member(index), value))

    def sync(self, senders: bool = False, local: bool = False) -> list[Any]:
        seat = self.seat
        if seat is None or self.instance.life.state is not ACTIVATED:
            seat = self._seat("sync")
        if seat.outbox:
            seat.letters, seat.outbox = seat.outbox, []
            if local and seat.gang.spans:
                near = seat.gang.neighbours
                seat.outbox = [letter for letter in seat.letters if letter[0] not in near]
                seat.letters = [letter for letter in seat.letters if letter[0] in near]
        with self.lock:
            seat.gang.meet(seat, "sync(local=True)" if local else "sync()")
        if not seat.got:
            return []
        got, seat.got = seat.got, []
        if senders:
            return [(sender, decode(value)) for sender, value in got]
        return [decode(value) for _, value in got]

    def allreduce(self, value: Any, op: str | Callable[[Any, Any], Any] = "sum") -> Any:
        seat = self.seat
        if seat is None or self.instance.life.state is not ACTIVATED:
            seat = self._seat("allreduce")
        if callable(op):
            commons = self._pool(seat, "allreduce(op=a function)", value)
            return reduce(op, (decode(theirs) for _, theirs in commons))
        if op not in OPS:
            raise GraphError(unknown("op", op, OPS))
        gang, fold = seat.gang, OPS[op]
        if gang.gathers:
            commons = self._pool_by_machine(seat, _ALLREDUCE[op], fold, value)
        else:
            commons = self._pool(seat, _ALLREDUCE[op], value)
        if len(commons) == 2:
            # Two small arrays are the common case, and their sum needs a copy of neither.
            theirs = commons[commons[0][0] == self.index][1]
            if op == "sum" and not gang.gathers and (other := view_like(theirs, value)) is not None:
                return value + other
            return combine(fold, decode(commons[0][1]), decode(commons[1][1]))
        crowded = len(gang.seats) > 2  # then one member folds for all
        if crowded and (folded := gang.folded) and folded[0] == gang.barrier.step:
            return decode(folded[1])
        blocks = ((key if gang.gathers else (key, 1), decode(theirs)) for key, theirs in commons)
        total = reduce(partial(combine, fold), (part for _, part in pair_up(fold, blocks)))
        if len(commons) == 1 and op in ALONE:
            return combine(ALONE[op], total, total)
        if crowded and not (encoded := encode(total))[2]:
            gang.folded = gang.barrier.step, encoded[0]
        return total

    def broadcast(self, value: Any = None, root: int = 0) -> Any:
        seat, root = self._seat("broadcast"), self._member(root)
        call = f"broadcast(root={root})"
        if root == self.index:
            self._pool(seat, call, value)
            return value
        with self.lock:
            seat.gang.meet(seat, call)
        return decode(seat.gang.commons[0][1])

    def allgather(self, value: Any) -> list[Any]:
        commons = self._pool(self._seat("allgather"), "allgather()", value)
        return [decode(theirs) for _, theirs in commons]

    def gather(self, value: Any, root: int = 0) -> list[Any] | None:
        seat, root = self._seat("gather"), self._member(root)
        values = self._exchange(seat, f"gather(root={root})", [(root, value)])
        return values if root == self.index else None

    def scatter(self, values: Iterable[Any] | None = None, root: int = 0) -> Any:
        seat, root = self._seat("scatter"), self._member(root)
        letters = self._one_each("scatter", values) if root == self.index else []
        return self._exchange(seat, f"scatter(root={root})", letters)[0]

    def alltoall(self, values: Iterable[Any]) -> list[Any]:
        seat = self._seat("alltoall")
        return self._exchange(seat, "alltoall()", self._one_each("alltoall", values))

    def _seat(self, call: str) -> Seat:
        instance = self.instance
        if self.seat is None:
            raise GraphError(f"ctx.{call} needs a gang: add {instance.plan.name!r} with gang=True")
        if instance.life.state is not ACTIVATED:
            raise GraphError(f"ctx.{call} works inside a round, and not in setup or teardown")
        return self.seat

    def _member(self, index: int) -> int:
        size = self.size
        if not hasattr(index, "__index__") or not 0 <= index < size:
            raise GraphError(f"{index!r} is no member of this gang: they are 0 to {size - 1}")
        return int(index)

    def _one_each(self, call: str, values: Iterable[Any] | None) -> list[tuple[int, Any]]:
        letters = [] if values is None else list(enumerate(values))
        if len(letters) != self.size:
            raise GraphError(
                f"{call} needs a value for each of {self.size} members, "
                f"and was given {len(letters)}"
            )
        return letters

    def _pool(self, seat: Seat, call: str, value: Any) -> list[tuple[Any, Any]]:
        encoded, gang = encode(value), seat.gang
        with self.lock:
            if encoded[2]:
                self.instance.check_live()
            mine = gang.stow(encoded, None) if encoded[2] else encoded[0]
            seat.common, seat.shared = [(self.index, mine)], encoded[1]
            gang.meet(seat, call)
        return gang.commons

    def _pool_by_machine(
        self, seat: Seat, call: str, fold: Callable[[Any, Any], Any], value: Any
    ) -> list[tuple[Any, Any]]:
        """Folds each machine's values at home, so that fewer cross the network."""
        gang = seat.gang
        members = sorted(gang.neighbours)
        values = self._exchange(seat, f"{call[:-1]}, {LOCAL}", [(members[0], value)])
        blocks = pair_up(fold, (((i, 1), v) for i, v in zip(members, values, strict=False)))
        parts = [(key, encode(part)) for key, part in blocks]
        with self.lock:
            self.instance.check_live()
            seat.common = [(key, gang.stow(e, None) if e[2] else e[0]) for key, e in parts]
            seat.shared = sum(encoded[1] for _, encoded in parts)
            gang.meet(seat, call)
        return gang.commons

    def _exchange(self, seat: Seat, call: str, letters: list[tuple[int, Any]]) -> list[Any]:
        seat.letters = [seat.letter(to, value) for to, value in letters]
        with self.lock:
            seat.gang.meet(seat, call)
        got, seat.got = seat.got, []
        return [decode(value) for _, value in got]
