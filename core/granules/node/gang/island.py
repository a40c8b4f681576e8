"""One member's collectives with those that share its board, its island.

A value that fits goes into the member's slot. A larger one passes through the two slots piece by
piece, so that it stays in cache: one is filled while the other is read.
"""

from __future__ import annotations

from typing import Any, Final

from granules.node.gang.board import Board
from granules.node.gang.members import Seat
from granules.node.gang.records import (
    FLOAT,
    INTEGER,
    NUMPY,
    aligned,
    fill,
    form_of,
    parts,
    prepare,
    revive,
    unpack_form,
)
from granules.node.gang.reduce import fold_rows

_FOLDED_BY_ALL: Final = 64 << 10  # bytes, of all members. Past that, each folds its share
NOTHING: Final[Any] = object()


class Stack:
    """All members' slots as arrays of one form."""

    def __init__(self, whole: Any, me: int) -> None:
        self.whole, self.shape, self.dtype = whole, whole.shape, whole.dtype
        self.rows: list[Any] = list(whole)
        self.size: int = self.rows[0].nbytes
        self.mine = whole[:, me] if self.shape[1] > me else None  # of an all-to-all


class Island:
    def __init__(self, seat: Seat, board: Board, me: int) -> None:
        self.seat, self.board, self.me, self.size = seat, board, me, board.size
        self.records = board.records
        self.everyone = list(range(board.size))
        self.stacks: dict[int, list[Stack]] = {}

    def trade(
        self, call: int, items: list[Any], senders: list[int], each: bool, out: Any = None
    ) -> list[Any]:
        """Offers one item to all or, with `each`, item i to member i. Gives the `senders`' items.

        With `out`, which is indexed as `senders` is, they go there. A slot starts with the end of
        what its member has to pass through later, and then the code and the place of each item,
        or in that place the item itself if it is a number.
        """
        board, records, me, seat = self.board, self.records, self.me, self.seat
        words, parity = records.words, board.step & 1
        base = board.place(me, parity)
        at, later = aligned(8 + 16 * len(items)), board.slot
        waiting: list[tuple[int, Any]] | None = None
        for step in range(len(items)):
            index = (me + step) % len(items)  # so that all have something to read from the start
            if each and index == me:
                continue
            entry = (base >> 3) + 1 + 2 * index
            if records.put_number(entry, items[index]):
                seat.sent += 8
                continue
            code, size, payload = prepare(items[index])
            seat.sent += size
            words[entry] = code
            if at + size <= board.slot:
                records.write(code, payload, base + at, size)
                words[entry + 1], at = at, aligned(at + size)
            else:
                waiting = (waiting or []) + [(later + n, part) for n, part in parts(code, payload)]
                words[entry + 1], later = later, aligned(later + size)
        words[base >> 3] = later
        seen = board.meet(seat, call, 0 if waiting is None else 1)
        if seen > 1:  # some member has laid an array, and will now trade too
            return self.trade(call, items, senders, each, out)
        found: list[Any] = []
        row: Any
        coming: list[tuple[int, int, int, int]] | None = None
        for sender in senders:
            if sender == me:
                found.append(NOTHING)
                continue
            if waiting is not None and out is not None:
                waiting = _clear_of(out[len(found)], waiting)
            base = board.place(sender, parity)
            entry = (base >> 3) + 1 + (2 * me if each else 0)
            code = words[entry]
            if code == FLOAT or code == INTEGER:  # noqa: SIM109
                value = (records.doubles if code == FLOAT else words)[entry + 1]
                seat.received += 8
                found.append(value if out is None else self._put(out, len(found), value))
            elif (at := words[entry + 1]) >= board.slot:
                coming = (coming or []) + [(len(found), sender, code, at)]
                found.append(None)
            elif out is not None and code > 0 and form_of(row := out[len(found)], False) == code:
                row[...] = records.view(code, base + at)
                seat.received += row.nbytes
                found.append(row)
            else:
                value = records.read(code, base + at)
                seat.received += value.nbytes if code > 0 else -code >> 1
                found.append(value if out is None else self._put(out, len(found), value))
        if seen:
            self._stream(call, parity, waiting or [], coming or [], found, out)
        return found

    def allreduce(self, call: int, value: Any, code: int, ufunc: Any, out: Any) -> Any:
        """Of plain arrays, into `out` if that is not None. Gives None unless all have one form."""
        board, size = self.board, value.nbytes
        if size > board.slot or (self.size > 2 and size * self.size > _FOLDED_BY_ALL):
            out = self.records.fresh(value.shape, value.dtype) if out is None else out
            done = self.reduce(call, value, code, ufunc, out.reshape(-1), 0, 0, self.size)
            return out if done else None
        if (laid := self.lay(call, value, code)) is None:
            return None
        self.seat.received += size * (self.size - 1)
        if self.size == 2:
            return ufunc(laid.rows[0], laid.rows[1], out=out)
        return fold_rows(ufunc, laid.whole, out)

    def floats(self, call: int, value: float, form: int) -> list[float] | None:
        """Every member's number, if all gave one of that `form`. Otherwise as `lay`."""
        board, doubles, parity = self.board, self.records.doubles, self.board.step & 1
        doubles[board.place(self.me, parity) >> 3] = value
        if board.meet(self.seat, call, form) != form:
            return None
        self.seat.received += 8 * (self.size - 1)
        return [doubles[board.place(member, parity) >> 3] for member in range(self.size)]

    def lay(self, call: int, value: Any, code: int) -> Stack | None:
        """Puts a plain array that fits, or None, in its slot. Gives all slots, if forms are alike.

        Otherwise all must `trade`, and those that did so in this step do it again.
        """
        stack = (self.stacks.get(code) or self._stack(code))[self.board.step & 1]
        if value is not None:
            stack.rows[self.me][...] = value
        return stack if self.board.meet(self.seat, call, code) == code else None

    def reduce(
        self, call: int, value: Any, code: int, ufunc: Any, out: Any, low: int, first: int, end: int
    ) -> bool:
        """Folds the arrays of members `first` to `end`. The flat `out` takes the part from `low`.

        Each member folds its share of a piece, and all copy the result a step later. Two members
        would gain nothing by that, so they fold straight into `out`.
        """
        board, me, flat = self.board, self.me, value.reshape(-1)
        length = board.slot // flat.itemsize
        piece = form_of(NUMPY.ndarray((length,), flat.dtype, self.records.memory))
        stacks, high = self.stacks.get(piece) or self._stack(piece), low + len(out)
        if NUMPY.module.may_share_memory(flat, out) and not is_same(flat[low:high], out):
            flat = flat.copy()
        folded: Any = None
        for start in range(0, len(flat) + (length if self.size > 2 else 0), length):
            parity, count = board.step & 1, min(length, len(flat) - start)
            stack, rows = stacks[parity].whole, stacks[parity].rows
            if first <= me < end and count > 0:
                rows[me][:count] = flat[start : start + count]
            if board.meet(self.seat, call, code) != code:
                return False
            if self.size <= 2:
                if (a := max(low, start)) < (b := min(high, start + count)):
                    fold_rows(
                        ufunc, stack[first:end, a - start : b - start], out[a - low : b - low]
                    )
                continue
            if (a := max(low, start - length)) < (b := min(high, start)):
                out[a - low : b - low] = folded[a - start + length : b - start + length]
            folded = self.records.view(piece, board.results + parity * board.slot)
            if (a := count * me // self.size) < (b := count * (me + 1) // self.size):
                fold_rows(ufunc, stack[first:end, a:b], folded[a:b])
        self.seat.sent += value.nbytes
        return True

    def _put(self, out: Any, index: int, value: Any) -> Any:
        return fill(out[index] if isinstance(out, list) else out[index, ...], value)

    def _stack(self, code: int) -> list[Stack]:
        """One for each parity."""
        if len(self.stacks) >= 64:
            self.stacks.clear()
        board, (shape, dtype) = self.board, unpack_form(code)
        strides = (board.stride, *NUMPY.ndarray(shape, dtype, self.records.memory).strides)
        stacks: list[Stack] = []
        for parity in range(2):
            at = board.place(0, parity)
            stack = NUMPY.ndarray((self.size, *shape), dtype, self.records.memory, at, strides)
            stacks.append(Stack(stack, self.me))
        self.stacks[code] = stacks
        return stacks

    def _stream(
        self,
        call: int,
        parity: int,
        waiting: list[tuple[int, Any]],
        coming: list[tuple[int, int, int, int]],
        found: list[Any],
        out: Any,
    ) -> None:
        """Places from one slot's size on are in the pieces that follow."""
        board, records, numpy = self.board, self.records, NUMPY.load()
        slot, memory = board.slot, numpy.frombuffer(records.memory, "B")
        end = max([records.words[board.place(one, parity) >> 3] for one in self.everyone])
        sources = [(at, numpy.frombuffer(part, "B")) for at, part in waiting]
        targets = []
        row: Any
        for index, sender, code, at in coming:
            row = None if out is None else out[index]
            if code < 0:
                row = records.fresh((-code >> 1,), memory.dtype)
            elif form_of(row) != code or not (row.flags.c_contiguous and row.flags.writeable):
                row = records.fresh(*unpack_form(code))
            found[index] = row
            targets.append((sender, at, row.reshape(-1).view("B")))
            self.seat.received += row.nbytes
        for start in range(slot, end, slot):
            parity = board.step & 1
            for at, part in sources:
                if (a := max(at, start)) < (b := min(at + len(part), start + slot)):
                    base = board.place(self.me, parity) - start
                    memory[base + a : base + b] = part[a - at : b - at]
            board.meet(self.seat, call, 0)
            for sender, at, part in targets:
                if (a := max(at, start)) < (b := min(at + len(part), start + slot)):
                    base = board.place(sender, parity) - start
                    part[a - at : b - at] = memory[base + a : base + b]
        for index, _, code, _ in coming:
            if code < 0:
                found[index] = revive(code, found[index].data)
            if out is not None and (code < 0 or not is_same(found[index], out[index])):
                self._put(out, index, found[index])


def _clear_of(row: Any, waiting: list[tuple[int, Any]]) -> list[tuple[int, Any]]:
    """What a member takes into `row` must not overwrite what it has yet to give."""
    numpy = NUMPY.load()
    sources = [(at, numpy.frombuffer(part, "B")) for at, part in waiting]
    return [(at, x.copy() if numpy.may_share_memory(row, x) else x) for at, x in sources]


def is_same(a: Any, b: Any) -> bool:
    return isinstance(b, NUMPY.ndarray) and bool(a.__array_interface__ == b.__array_interface__)
