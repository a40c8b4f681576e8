"""Watermarks: how far event time has come for an instance, and when it may say so downstream.

A watermark of T says that no record before T is still to come. It travels as a *mark*, behind the
messages that it covers, and counts once those have been taken. An *idle* input holds nothing back.
When all are idle or have ended, the watermark goes to the furthest that any of them had reached.

Infinity is not passed on as it is, since a task may emit until it ends. The end of its channels
says the same. One that stays on after its inputs is idle.

A gang's members can hand each other records, so they have one watermark, the least of theirs.
"""

import struct
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from math import inf
from typing import Final, TypeAlias

from granules.kernel.credit import Inlet
from granules.kernel.mailbox import Mailbox

Mark: TypeAlias = tuple[float, bool]
"""A time, and whether its source is idle."""

Standing: TypeAlias = tuple[float, bool, float, bool]
"""Of some members: their mark, their first watermark timer, and whether any has event time."""

UNKNOWN: Final[Mark] = -inf, False
_STANDING: Final = struct.Struct("<?d?d?")  # whether it is there, and then a `Standing`


def least(marks: Iterable[Mark]) -> Mark:
    """The mark of several inputs together. Infinity stands for one that has ended."""
    holding, furthest, ended = inf, -inf, True
    for time, idle in marks:
        if time != inf:
            ended, furthest = False, max(furthest, time)
            holding = holding if idle else min(holding, time)
    return (holding, False) if ended or holding != inf else (furthest, True)


class Watermark:
    """One instance's. It is brought up to date only between rounds, so a round sees one value."""

    __slots__ = (
        "alarm", "box", "feedback", "former", "furthest", "held", "idle", "in_gang", "own",
        "passed", "promised", "reached", "sent", "time", "timed", "united_alarm", "waiting",
    )  # fmt: skip

    def __init__(self, box: Mailbox, feedback: Collection[str], timed: bool, in_gang: bool) -> None:
        """The edges named in `feedback` hold nothing back."""
        self.box, self.feedback, self.in_gang = box, feedback, in_gang
        self.timed = timed  # whether it has event time at all, and so sends marks
        self.waiting: dict[Inlet, deque[tuple[int, Mark]]] = {}  # each behind so many messages
        self.passed: dict[Inlet, Mark] = {}
        self.own = self.sent = UNKNOWN
        self.time, self.idle = UNKNOWN
        self.reached = -inf  # the last finite time, from which a stopped job goes on
        self.furthest = -inf  # of any input
        self.former: list[tuple[float, ...]] = []  # by index, before each upgrade that went back
        self.promised = -inf  # by the task itself
        self.held = inf  # the furthest that the task lets it go downstream
        self.alarm = self.united_alarm = inf  # its first timer, and its gang's

    def arrive(self, inlet: Inlet, mark: Mark) -> None:
        self.timed = True
        marks = self.waiting.setdefault(inlet, deque())
        if marks and marks[-1][0] == inlet.count:
            marks.pop()
        marks.append((inlet.count, mark))

    def promise(self, time: float) -> None:
        self.timed, self.promised = True, max(self.promised, time)

    def hold(self, time: float) -> None:
        self.held = time

    def restore(
        self, reached: float, promised: float, former: Iterable[tuple[float, ...]] = ()
    ) -> None:
        self.time = self.reached = reached
        self.promised, self.former = promised, list(former)
        self.timed |= promised != -inf

    def former_ahead(self) -> list[tuple[float, ...]]:
        """The watermarks from before each upgrade, until it has caught up with them."""
        if self.former:
            self.former = [times for times in self.former if max(times) > self.reached]
        return self.former

    def update(self, datasets: Sequence[tuple[Mark, bool]], alarm: float) -> None:
        """Takes each dataset's mark and whether it has ended, and the first of its timers."""
        marks: list[Mark] = []
        for mark, ended in datasets:
            self._add(marks, mark, ended)
        for inlet in self.box.inlets:
            if inlet.edge not in self.feedback:
                self._add(marks, self._passed(inlet), inlet.ended and not inlet.batches)
        box = self.box
        if marks:
            time, idle = least(marks)
        else:
            time, idle = inf if box.inlets and not (box.open or box.active) else -inf, False
        if self.promised != -inf:
            time, idle = max(time, self.promised), False
        self.own, self.alarm = (max(time, self.furthest) if idle else time, idle), alarm
        if not self.in_gang:
            self.settle((*self.own, alarm, self.timed))

    def settle(self, standing: Standing) -> None:
        """Takes where it stands, alone or with its gang."""
        time, self.idle, self.united_alarm, timed = standing
        self.time = max(self.time, time)
        self.timed |= timed
        if self.time != inf:
            self.reached = self.time

    def to_send(self, seen: float, stays: bool) -> Mark | None:
        """The mark that is due downstream. `seen` is what its last round saw.

        A timer that is due holds the mark back, so that it follows what that timer brings.
        """
        mark = self.time, self.idle
        if self.promised == inf:
            mark = inf, False
        elif self.united_alarm <= self.time and self.united_alarm != inf:
            mark = (seen, False) if self.sent[0] < seen < inf else self.sent
        elif self.time == inf:
            mark = (max(self.reached, self.furthest), True) if stays else self.sent
        if self.held != inf:
            mark = min(mark[0], self.held), False
        if not self.timed or mark == self.sent:
            return None
        self.sent = mark
        return mark

    def _add(self, marks: list[Mark], mark: Mark, ended: bool) -> None:
        if mark[0] != inf:
            self.furthest = max(self.furthest, mark[0])
        marks.append((inf, False) if ended else mark)

    def _passed(self, inlet: Inlet) -> Mark:
        marks = self.waiting.get(inlet)
        while marks and marks[0][0] <= inlet.sequence:
            self.passed[inlet] = marks.popleft()[1]
        return self.passed.get(inlet, UNKNOWN)


def standing_bits(members: Sequence[Watermark | None], party: int) -> int:
    """A node's standing as bits in a field of its own, so that a union of bits has every node's."""
    known = [(*w.own, w.alarm, w.timed) if w else (*UNKNOWN, inf, False) for w in members]
    field = _STANDING.pack(True, *_unite(known))
    return int.from_bytes(field, "little") << 8 * _STANDING.size * party


def standing_of(bits: int, parties: int) -> Standing:
    """A gang's, from the union of its nodes' bits."""
    fields = _STANDING.iter_unpack(bits.to_bytes(_STANDING.size * parties, "little"))
    return _unite([field[1:] if field[0] else (*UNKNOWN, inf, False) for field in fields])


def _unite(standings: Sequence[Standing]) -> Standing:
    time, idle = least([(one[0], one[1]) for one in standings])
    return time, idle, min([one[2] for one in standings]), any([one[3] for one in standings])  # noqa: C419
