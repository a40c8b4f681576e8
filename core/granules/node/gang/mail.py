"""One member's letters in one group: what `send` leaves for `sync`, and swaps with neighbours.

A letter for the island lies in the sender's slot, behind a table that has the first for each
member. Each starts with its code and the place of the next. One that does not fit, or is for
another island, waits here, encoded. If it is large, its buffers go ahead in a frame.
"""

from __future__ import annotations

from typing import Any, Final

from granules.node.gang.board import KEY, Board
from granules.node.gang.members import Seat
from granules.node.gang.records import aligned, as_encoded, prepare
from granules.wire.codec import ELSEWHERE, Encoded, decode, detach, encode, is_tagged

_HEAD: Final = 64
_BY_POST: Final = 1  # in the place of a letter: it, and all after it, come in a frame


def wrap(seat: Seat, lane: Any, encoded: Encoded, receivers: list[int]) -> Any:
    """A value that needs no buffers, since those have gone ahead to its receivers."""
    seat.sent += encoded[1]
    if not encoded[2]:
        return encoded[0]
    seat.serial += 1
    for to in receivers:
        seat.post((lane, seat.serial), to, encoded[0], encoded[2])
    return [ELSEWHERE, seat.index, seat.serial, encoded[1]]


def unwrap(seat: Seat, lane: Any, value: Any) -> Any:
    if is_tagged(value, ELSEWHERE):
        seat.received += value[3]
        value = seat.take((lane, value[2]), value[1])
    return decode(value)


class Outbox:
    """The letters that wait encoded. `members` has each one's index in the gang."""

    def __init__(self, seat: Seat, lane: Any, members: list[int]) -> None:
        self.seat, self.lane, self.members = seat, lane, members
        self.letters: dict[int, list[Any]] = {}
        self.copies: dict[int, Any] = {}  # with checkpoints, of those that have gone ahead

    def add(self, to: int, encoded: Encoded) -> None:
        entered = self.seat.links.clock() if encoded[2] else 0.0
        letter = wrap(self.seat, self.lane, encoded, [self.members[to]])
        if encoded[2]:
            self.seat.gang.steps.move(self.seat.links.clock() - entered)
        if encoded[2] and self.seat.member.job.plan.checkpointed:  # `sync` may be in a later round
            self.copies = self.copies if self.letters else {}
            self.copies[letter[2]] = detach(encoded)
        self.letters.setdefault(to, []).append(letter)

    def unsent(self) -> list[tuple[int, Any]]:
        return [
            (to, decode(self.copies[x[2]] if is_tagged(x, ELSEWHERE) else x))
            for to, letters in self.letters.items()
            for x in letters
        ]


class Mail:
    """`locals` has the group's index of each member of the island."""

    def __init__(self, outbox: Outbox, board: Board, me: int, locals: list[int]) -> None:
        self.outbox, self.seat, self.board = outbox, outbox.seat, board
        self.me, self.locals, self.records = me, locals, board.records
        self.syncs = 0
        self.used = 0  # of this turn's slot
        self.last: dict[int, int] = {}  # by receiver, the word that will lead to its next letter
        self.swaps: dict[int, int] = {}  # by neighbour, how many there have been
        self.rooms: dict[int, tuple[int, int]] = {}  # by neighbour, where two lie, and their size
        self.free = board.place(me, 4) + aligned(16 * board.size)

    def send(self, place: int, value: Any) -> None:
        to = self.locals[place]
        if self.outbox.letters and to in self.outbox.letters:
            self.outbox.add(to, encode(value))
            return
        code, size, payload = prepare(value)
        base, words = self.board.place(self.me, 2 + (self.syncs & 1)), self.records.words
        at = self.used or aligned(8 * self.board.size)
        if at + _HEAD + size > self.board.slot:
            self.outbox.add(to, as_encoded(code, payload))
            return
        self.records.write(code, payload, base + at + _HEAD, size)
        words[base + at >> 3] = code
        self._link(base, place, at)
        self.last[place], self.used = (base + at >> 3) + 1, aligned(at + _HEAD + size)
        self.seat.sent += size

    def seal(self) -> int:
        """Before the barrier of a `sync`. Gives 1 if there is anything to deliver."""
        base = self.board.place(self.me, 2 + (self.syncs & 1))
        waiting = self.outbox.letters
        for place in range(len(self.locals) if waiting else 0):
            if (to := self.locals[place]) in waiting:
                self.seat.post(self.outbox.lane, self.outbox.members[to], waiting.pop(to))
                self._link(base, place, _BY_POST)
                self.last[place] = 0
        if not self.last:
            return 0
        for end in self.last.values():
            if end:
                self.records.words[end] = 0
        self.last, self.used = {}, 0
        return 1

    def collect(self, senders: bool) -> list[Any]:
        """After that barrier, if any member had letters. A table's entry names its turn."""
        board, records, words, turn = self.board, self.records, self.records.words, self.syncs
        self.syncs = turn + 1
        found: list[Any] = []
        for place in range(board.size):
            base = board.place(place, 2 + (turn & 1))
            entry: int = words[(base >> 3) + self.me]
            at, sender = entry & KEY if entry >> 28 == turn + 1 else 0, self.locals[place]
            while at > _BY_POST:
                code: int = words[base + at >> 3]
                value = records.read(code, base + at + _HEAD)
                self.seat.received += value.nbytes if code > 0 else -code >> 1
                found.append((sender, value) if senders else value)
                at = words[(base + at >> 3) + 1]
            if at:
                for letter in self.seat.take(self.outbox.lane, self.outbox.members[sender]):
                    value = unwrap(self.seat, self.outbox.lane, letter)
                    found.append((sender, value) if senders else value)
        return found

    def unsent(self) -> list[tuple[int, Any]]:
        base, words = self.board.place(self.me, 2 + (self.syncs & 1)), self.records.words
        found = []
        for place, end in self.last.items():
            link, at = 0, words[(base >> 3) + place] & KEY
            while link != end:
                link = (base + at >> 3) + 1
                found.append(
                    (self.locals[place], self.records.read(words[link - 1], base + at + _HEAD))
                )
                at = words[link]
        return found

    def offer(self, place: int, value: Any) -> None:
        """Half of a swap. Its room was last used two swaps ago, which both have finished."""
        board, count = self.board, self.swaps.get(place, 0)
        code, size, payload = prepare(value)
        at, room = self.rooms.get(place, (0, 0))
        if _HEAD + size > room:
            wanted = max(aligned(_HEAD + size), 2 * room)
            if self.free + 2 * wanted <= board.place(self.me, 8):
                at, room = self.rooms[place] = self.free, wanted
                self.free += 2 * wanted
        if _HEAD + size <= room:
            at += room * (count & 1)
            self.records.write(code, payload, at + _HEAD, size)
            self.records.words[at >> 3] = code
            at -= board.place(self.me, 0)
        else:
            encoded, at = as_encoded(code, payload), 0
            to = self.outbox.members[self.locals[place]]
            self.seat.post((self.outbox.lane, "swap"), to, encoded[0], encoded[2])
        self.seat.sent += size
        word = (board.place(self.me, 4) >> 3) + 2 * place + (count & 1)
        board.publish(word, at << 28 | count + 1 & KEY)
        board.ring(board.lines[place])

    def accept(self, place: int) -> Any:
        board, count = self.board, self.swaps.get(place, 0)
        self.swaps[place] = count + 1
        word = (board.place(place, 4) >> 3) + 2 * self.me + (count & 1)
        if not (at := board.await_word(self.seat, word, count + 1 & KEY) >> 28):
            sender = self.outbox.members[self.locals[place]]
            return decode(self.seat.take((self.outbox.lane, "swap"), sender))
        at += board.place(place, 0)
        return self.records.read(self.records.words[at >> 3], at + _HEAD)

    def _link(self, base: int, place: int, at: int) -> None:
        if link := self.last.get(place):
            self.records.words[link] = at
        else:
            self.records.words[(base >> 3) + place] = self.syncs + 1 << 28 | at
