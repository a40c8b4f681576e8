"""The part of `ctx` that only a gang's members can use."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

from granules.kernel.state import ACTIVATED
from granules.model.errors import GraphError, unknown
from granules.node.gang.members import LOCAL
from granules.node.gang.reduce import ALONE, OPS, combine, pair_up
from granules.wire.codec import decode, encode, view_like

if TYPE_CHECKING:
    from granules.node.gang.members import Letter, Seat
    from granules.node.instance import Instance

_ALLREDUCE = {name: f"allreduce(op={name!r})" for name in OPS}


class Collectives:
    """Every member must make the same calls in the same order, or the job fails."""

    __slots__ = ("_instance", "_lock")

    _instance: Instance
    _lock: Any

    def send(self, index: int, value: Any) -> None:
        """Sends a value, as it is now, to a member. The next `sync` delivers it."""
        seat = self._seat("send")
        seat.outbox.append(self._letter(seat, self._member(index), value))

    def sync(self, senders: bool = False, local: bool = False) -> list[Any]:
        """Ends the superstep. Returns what was sent here, by sender and then in order of sending.

        With `senders`, as `(index, value)` pairs. With `local`, only the members on this machine
        meet, and only what they sent each other is delivered.
        """
        seat = self._instance.seat
        if seat is None or self._instance.life.state is not ACTIVATED:
            seat = self._seat("sync")
        if seat.outbox:
            seat.letters, seat.outbox = seat.outbox, []
            if local and seat.crew.spans:
                near = seat.crew.neighbours
                seat.outbox = [letter for letter in seat.letters if letter[0] not in near]
                seat.letters = [letter for letter in seat.letters if letter[0] in near]
        with self._lock:
            seat.crew.meet(seat, "sync(local=True)" if local else "sync()")
        if not seat.got:
            return []
        got, seat.got = seat.got, []
        if senders:
            return [(sender, decode(value)) for sender, value in got]
        return [decode(value) for _, value in got]

    def allreduce(self, value: Any, op: str | Callable[[Any, Any], Any] = "sum") -> Any:
        """All members' values, folded in a fixed order, so that every member gets the same bits.

        A named `op` (sum, prod, min, max, any, all) works on arrays, tuples and lists element by
        element, and pairs neighbours. A function of two values is given them whole, left to right.
        """
        seat = self._instance.seat
        if seat is None or self._instance.life.state is not ACTIVATED:
            seat = self._seat("allreduce")
        if callable(op):
            commons = self._pool(seat, "allreduce(op=a function)", value)
            return reduce(op, (decode(theirs) for _, theirs in commons))
        if op not in OPS:
            raise GraphError(unknown("op", op, OPS))
        crew, fold = seat.crew, OPS[op]
        if crew.gathers:
            commons = self._pool_by_machine(seat, _ALLREDUCE[op], fold, value)
        else:
            commons = self._pool(seat, _ALLREDUCE[op], value)
        if len(commons) == 2:
            # Two small arrays are the common case, and their sum needs a copy of neither.
            theirs = commons[commons[0][0] == self._instance.index][1]
            if op == "sum" and not crew.gathers and (other := view_like(theirs, value)) is not None:
                return value + other
            return combine(fold, decode(commons[0][1]), decode(commons[1][1]))
        crowded = len(crew.seats) > 2  # then one member folds for all
        if crowded and (folded := crew.folded) and folded[0] == crew.barrier.step:
            return decode(folded[1])
        blocks = ((key if crew.gathers else (key, 1), decode(theirs)) for key, theirs in commons)
        total = reduce(partial(combine, fold), (part for _, part in pair_up(fold, blocks)))
        if len(commons) == 1 and op in ALONE:
            return combine(ALONE[op], total, total)
        if crowded and not (encoded := encode(total))[2]:
            crew.folded = crew.barrier.step, encoded[0]
        return total

    def broadcast(self, value: Any = None, root: int = 0) -> Any:
        """The root's value."""
        seat, root = self._seat("broadcast"), self._member(root)
        call = f"broadcast(root={root})"
        if root == self._instance.index:
            self._pool(seat, call, value)
            return value
        with self._lock:
            seat.crew.meet(seat, call)
        return decode(seat.crew.commons[0][1])

    def allgather(self, value: Any) -> list[Any]:
        """All members' values, in index order."""
        commons = self._pool(self._seat("allgather"), "allgather()", value)
        return [decode(theirs) for _, theirs in commons]

    def gather(self, value: Any, root: int = 0) -> list[Any] | None:
        """At the root, all members' values in index order. Elsewhere None."""
        seat, root = self._seat("gather"), self._member(root)
        values = self._exchange(seat, f"gather(root={root})", [(root, value)])
        return values if root == self._instance.index else None

    def scatter(self, values: Iterable[Any] | None = None, root: int = 0) -> Any:
        """This member's item of the root's `values`."""
        seat, root = self._seat("scatter"), self._member(root)
        letters = self._one_each("scatter", values) if root == self._instance.index else []
        return self._exchange(seat, f"scatter(root={root})", letters)[0]

    def alltoall(self, values: Iterable[Any]) -> list[Any]:
        """Sends item i to member i, and returns one item from each, in index order."""
        seat = self._seat("alltoall")
        return self._exchange(seat, "alltoall()", self._one_each("alltoall", values))

    def _seat(self, call: str) -> Seat:
        instance = self._instance
        if instance.seat is None:
            raise GraphError(f"ctx.{call} needs a gang: add {instance.plan.name!r} with gang=True")
        if instance.life.state is not ACTIVATED:
            raise GraphError(f"ctx.{call} works inside a round, and not in setup or teardown")
        return instance.seat

    def _member(self, index: int) -> int:
        size = self._instance.size
        if not hasattr(index, "__index__") or not 0 <= index < size:
            raise GraphError(f"{index!r} is no member of this gang: they are 0 to {size - 1}")
        return int(index)

    def _one_each(self, call: str, values: Iterable[Any] | None) -> list[tuple[int, Any]]:
        letters = [] if values is None else list(enumerate(values))
        if len(letters) != self._instance.size:
            raise GraphError(
                f"{call} needs a value for each of {self._instance.size} members, "
                f"and was given {len(letters)}"
            )
        return letters

    def _letter(self, seat: Seat, to: int, value: Any) -> Letter:
        encoded = encode(value)
        if not encoded[2]:
            return to, encoded[1], encoded[0]
        with self._lock:
            self._instance.check_live()
            stand_in = seat.crew.stow(encoded, to)
        if snapshot := self._instance.snapshot:
            snapshot.keep(stand_in, encoded[2])
        return to, encoded[1], stand_in

    def _pool(self, seat: Seat, call: str, value: Any) -> list[tuple[Any, Any]]:
        encoded, crew = encode(value), seat.crew
        with self._lock:
            if encoded[2]:
                self._instance.check_live()
            mine = crew.stow(encoded, None) if encoded[2] else encoded[0]
            seat.common, seat.shared = [(self._instance.index, mine)], encoded[1]
            crew.meet(seat, call)
        return crew.commons

    def _pool_by_machine(
        self, seat: Seat, call: str, fold: Callable[[Any, Any], Any], value: Any
    ) -> list[tuple[Any, Any]]:
        """Folds each machine's values at home, so that fewer cross the network."""
        crew = seat.crew
        members = sorted(crew.neighbours)
        values = self._exchange(seat, f"{call[:-1]}, {LOCAL}", [(members[0], value)])
        blocks = pair_up(fold, (((i, 1), v) for i, v in zip(members, values, strict=False)))
        parts = [(key, encode(part)) for key, part in blocks]
        with self._lock:
            self._instance.check_live()
            seat.common = [(key, crew.stow(e, None) if e[2] else e[0]) for key, e in parts]
            seat.shared = sum(encoded[1] for _, encoded in parts)
            crew.meet(seat, call)
        return crew.commons

    def _exchange(self, seat: Seat, call: str, letters: list[tuple[int, Any]]) -> list[Any]:
        seat.letters = [self._letter(seat, to, value) for to, value in letters]
        with self._lock:
            seat.crew.meet(seat, call)
        got, seat.got = seat.got, []
        return [decode(value) for _, value in got]
