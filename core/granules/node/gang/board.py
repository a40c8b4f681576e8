"""A board: shared memory in which the members of a group meet, with no frames.

    a line for each node    a word and a form for odd steps and for even, and a flag while it sleeps
    two results             for the pieces of a reduction, used in turn
    for each member         two slots for collectives, two for its letters, four for its neighbours

To arrive, a node stores `min(form, 2) << 28 | call | step % 16` in its word, and reads the others'
until they have the same call and step. None can be two steps ahead, so what a member wrote for one
step stays until all have arrived at the next. Another call never matches, and so ends as a
standstill. Another form only says that members must read each other's values the long way.

A node that is about to sleep raises its flag and looks again, and the last to arrive looks at the
flags. Each has a fence between its store and its load, so at least one sees the other. x86 keeps
other accesses in order. Elsewhere a fence also goes before a word is stored, so that the data is
there first, and after one is read, so that the data is read later and not overwritten sooner.
Python has no fence, but taking a lock and letting it go is one, or twice that away from x86.

Only `publish` stores a word that others wait for, and only `_meet` and `await_word` take one in.
Every other store is to a slot, a letter or a form, and a later word publishes it. Nothing is freed
by a store of its own: a reader's next word says that it is done, and has its fence before it.
"""

from __future__ import annotations

import threading
from typing import Any, Final

from granules.node.gang.members import Seat
from granules.node.gang.records import Records
from granules.plugin import system
from granules.wire.protocol.frames import BELL

ORDERED: Final = system.ORDERED

KEY: Final = (1 << 28) - 1
MIXED: Final = 2
"""What `meet` gives when forms differ, unless all are 0 or 1: then it gives 1."""

_LINE: Final = 16  # words, since processors fetch lines in pairs
_ASLEEP: Final = 2
_FORM: Final = 4
_SPINS: Final = 150  # a few microseconds, before the node's other work is looked at
SLOT: Final = 256 << 10
"""Small enough that the pieces of a large array stay in the processors' caches."""
_SHIFT: Final = 64
"""No slot starts a page. A large array starts 16 bytes into one, and AMD's Zen 3 copies ten times
more slowly to a place that is just past its source's, counted within a page."""


class Board:
    """One node's view. `ranks` has the node of each member."""

    def __init__(self, seat: Seat, key: Any, ranks: list[int]) -> None:
        self.gang, self.pool, self.size = seat.gang, seat.links.pool, len(ranks)
        self.nodes = sorted(set(ranks))
        self.slot = max(min(SLOT, (8 << 20) // self.size), 32 * self.size + 4096) // 4096 * 4096
        self.results = (len(self.nodes) * _LINE * 8 + 4095) // 4096 * 4096 + _SHIFT
        self.first = self.results + 2 * self.slot
        self.stride = 8 * self.slot + 10 * _SHIFT  # so members' slots fall in different cache sets
        memory = seat.segment(key, self.first + self.size * self.stride, self.nodes)
        self.records = Records(memory)
        self.words: Any = self.records.words
        lines = {rank: number * _LINE for number, rank in enumerate(self.nodes)}
        self.line = lines[seat.links.rank]
        self.lines = [lines[rank] for rank in ranks]
        self.others = [line for line in lines.values() if line != self.line]
        self.crowd = ranks.count(seat.links.rank)
        self.spins = _SPINS if self.pool.spins and not self.pool.crowded and self.crowd == 1 else 1
        fence = threading.RLock()
        self.lock, self.unlock = fence.acquire, fence.release
        self.step = self.sleepers = 0
        self.arrived = self.left = self.call = self.form = self.seen = 0  # among the crowd
        self.agreed = True

    def place(self, member: int, slot: int) -> int:
        return self.first + member * self.stride + slot * self.slot

    def fence(self) -> None:
        self.lock()
        self.unlock()
        if not ORDERED:
            self.lock()
            self.unlock()

    def meet(self, seat: Seat, call: int, form: int) -> int:
        """Returns once all members have made this call, with their form if they had but one."""
        if self.crowd > 1:
            return self._meet_in_crowd(seat, call, form)
        return self._meet(seat, call, form)

    def publish(self, at: int, word: int) -> None:
        if not ORDERED:
            self.fence()
        self.words[at] = word
        self.fence()

    def await_word(self, seat: Seat, at: int, key: int) -> int:
        """Waits for a word whose low bits are `key`. Whoever stores it must then `ring`."""
        if not self._spin(at, key):
            self._await_slowly(seat, [at], key)
        word: int = self.words[at]
        if not ORDERED:
            self.fence()
        return word

    def ring(self, line: int) -> None:
        if self.words[line + _ASLEEP]:
            with self.pool.lock:
                self.gang.send(self.nodes[line // _LINE], BELL, None)
                self.pool.fill()

    def _meet(self, seat: Seat, call: int, form: int) -> int:
        step, words = self.step, self.words
        self.step = step + 1
        parity, key = step & 1, call | step & 15
        seen, last = form, True
        if form > 1:
            words[self.line + _FORM + parity] = form
        self.publish(self.line + parity, (form if form < 2 else 2) << 28 | key)
        for line in self.others:
            theirs: int = words[line + parity]
            if theirs & KEY != key:
                last = False
                if not self._spin(line + parity, key):  # only the last rings, so wait for all
                    self._await_slowly(seat, [other + parity for other in self.others], key)
                theirs = words[line + parity]
            if (theirs := theirs >> 28) > 1:
                if not ORDERED:
                    self.fence()
                theirs = words[line + _FORM + parity]
            if theirs != form:
                seen = 1 if seen | theirs == 1 else MIXED
        if not ORDERED:
            self.fence()
        if last:
            for line in self.others:
                self.ring(line)
        return seen

    def _meet_in_crowd(self, seat: Seat, call: int, form: int) -> int:
        """The members of a node meet in its memory, and the last of them goes on for all."""
        with self.pool.lock:
            if not self.arrived:
                self.call, self.form = call, form
            elif form != self.form:
                self.form = 1 if form | self.form == 1 else MIXED
            self.agreed = self.agreed and call == self.call
            self.arrived += 1
            left, leads = self.left, self.agreed and self.arrived == self.crowd
        if not leads:
            seat.wait(lambda: self.left != left)
            return self.seen
        seen = self._meet(seat, call, self.form)
        with self.pool.lock:
            self.seen, self.arrived, self.left = seen, 0, left + 1
            self.gang.ring()
            self.pool.fill()
        return seen

    def _spin(self, at: int, key: int) -> bool:
        words = self.words
        for _ in range(self.spins):
            word: int = words[at]
            if word & KEY == key:
                return True
        return False

    def _await_slowly(self, seat: Seat, places: list[int], key: int) -> None:
        def have_come() -> bool:
            while places and self.words[places[-1]] & KEY == key:
                places.pop()
            return not places

        seat.wait(have_come, self._doze)

    def _doze(self, change: int) -> None:
        self.sleepers += change
        self.words[self.line + _ASLEEP] = self.sleepers
        self.fence()
