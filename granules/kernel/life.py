"""When an instance runs, and when it ends.

An instance states its position as votes, a set of bits, and `VERDICT` turns votes into what happens
next. A gang is judged by the union of its members' votes, and that is its whole rule: one member
that is due makes all run, and one that lacks a message or has input left holds all back.
"""

from math import inf
from typing import Final

from granules.kernel.mailbox import Mailbox
from granules.kernel.schedule import Grid, Schedule, Trigger
from granules.kernel.state import DUE, END, INITIALIZE, NEXT, RAN, SET_UP

TIMER: Final = 1  # a tick is due
DATA: Final = 2  # data waits, and the schedule runs on it
READY: Final = 4  # due without either: at the start, back to back, or woken
LACKS: Final = 8  # it wants a message from each sender, and one has sent none
OPEN: Final = 16  # its inputs have not ended
STAYS: Final = 32  # it does not end with its inputs
HELD: Final = 64  # an output is full, or its delay has not passed
DONE: Final = 128  # it has finished, or used up its count

WAIT: Final = 0
RUN: Final = 1
STOP: Final = 2


def _judge(votes: int) -> int:
    if votes & DONE:
        return STOP
    if votes & HELD:
        return WAIT
    last = not votes & (OPEN | STAYS)
    on_data = votes & DATA and not votes & LACKS
    return RUN if last or on_data or votes & (TIMER | READY) else WAIT


VERDICT: Final = tuple(_judge(votes) for votes in range(256))
TRIGGER: Final = tuple(
    Trigger(timer=bool(votes & TIMER), data=votes & (DATA | LACKS) == DATA) for votes in range(256)
)


class Life:
    """One instance's state, schedule and mailbox. Every time is passed in."""

    __slots__ = (
        "alarm", "box", "earliest", "fixed", "grid", "held", "last", "left", "next_schedule",
        "on_data", "passing", "resumed", "round", "schedule", "state", "stopped",
    )  # fmt: skip

    def __init__(self, schedule: Schedule, box: Mailbox) -> None:
        self.state: str = INITIALIZE
        self.schedule, self.box = schedule, box
        self.next_schedule: Schedule | None = schedule
        self.round = 0
        self.fixed = HELD  # the votes that hold until the schedule changes
        self.passing = 0  # the votes that hold until the next round starts
        self.on_data = 0
        self.left = inf
        self.grid: Grid | None = None
        self.earliest = -inf
        self.alarm = inf  # when time alone changes the votes
        self.held = 0  # outputs that are full
        self.last = self.stopped = False
        self.resumed: tuple[float, bool, float, float] | None = None

    def set_up(self) -> None:
        self.state = NEXT[self.state][SET_UP]

    def start(self, now: float) -> None:
        """Puts the waiting schedule in force. Its delay and its grid count from `now`."""
        schedule, self.next_schedule = self.next_schedule or self.schedule, None
        self.schedule = schedule
        self.left = inf if schedule.count is None else schedule.count
        self.on_data = DATA if schedule.on_data else 0
        self.box.set_whole(schedule.on_data == "all")
        self.grid = Grid(schedule, now) if schedule.every else None
        self.earliest = now + schedule.delay if schedule.delay else -inf
        self.alarm = self.earliest if schedule.delay else self.grid.due if self.grid else inf
        self.fixed &= DONE
        if not schedule.on_data:
            self.fixed |= STAYS if schedule.every else STAYS | READY
        if not self.left:
            self.fixed |= DONE
        if schedule.at_start:
            self.passing |= READY | OPEN  # so the round at the start is never also the last
        if self.resumed is not None:
            (self.left, ready, tick, delay), self.resumed = self.resumed, None
            self.passing = READY | OPEN if ready else 0
            self.earliest = now + delay if delay else -inf
            if self.grid:
                self.grid.first = self.grid.due = now + tick
            self.alarm = self.earliest if delay else self.grid.due if self.grid else inf
        if self.stopped:
            self.stop()

    def resume(
        self, schedule: Schedule, left: float, ready: bool, tick: float, delay: float
    ) -> None:
        """Has `start` go on from a checkpoint, with that long until the next tick and the delay."""
        self.next_schedule, self.resumed = schedule, (left, ready, tick, delay)

    def votes(self, now: float) -> int:
        votes = self.fixed | self.passing
        box = self.box
        if box.active:
            if box.fresh or box.whole or not self.on_data:
                votes |= self.on_data | OPEN
        elif box.stocked and (box.fresh or not self.on_data):
            votes |= self.on_data | OPEN
        if box.open or box.live:
            votes |= OPEN
            if box.whole and box.lacking:
                votes |= LACKS
        if self.held or now < self.earliest:
            votes |= HELD
        if now >= self.alarm:
            self.earliest = -inf
            self.alarm = self.grid.due if self.grid else inf
            if now >= self.alarm:
                votes |= TIMER
        return votes

    def activate(self) -> None:
        self.state = NEXT[self.state][DUE]

    def begin(self, votes: int, now: float) -> None:
        """A round starts, on the strength of `votes`: in a gang, those of all members."""
        self.passing = 0
        self.last = not votes & (OPEN | STAYS)
        box = self.box
        if votes & DATA or not (box.active or box.stocked):  # else it came after the gang's ballot
            box.fresh = False
        if box.whole and not votes & LACKS:
            box.deal()
        # Members' clocks differ a little: a tick that is nearly due is the one the gang runs for.
        if votes & TIMER and (grid := self.grid) and grid.due - now < grid.every / 2:
            grid.take(now)
            self.alarm = grid.due

    def end(self, now: float) -> None:
        """The round has ended."""
        self.state = NEXT[self.state][RAN]
        self.round += 1
        self.left -= 1
        if self.next_schedule is not None:
            if self.last and (self.next_schedule.on_data or self.stopped):
                self.fixed |= DONE
            self.start(now)
        elif self.last or not self.left:
            self.fixed |= DONE
        elif (grid := self.grid) and grid.missed == "skip":
            grid.pass_over(now)
            self.alarm = grid.due

    def withdraw(self) -> None:
        """The round that was due will not run after all."""
        self.state = NEXT[self.state][RAN]

    def wake(self) -> None:
        self.passing |= READY | OPEN

    def finish(self) -> None:
        self.fixed |= DONE

    def stop(self) -> None:
        """Ends the timer. An instance that has inputs drains them, and any other one ends."""
        self.stopped = True
        if self.fixed & HELD:  # not started: `start` comes back here
            return
        self.grid, self.earliest, self.alarm = None, -inf, inf
        self.fixed &= DONE
        if self.on_data or self.box.inlets or self.box.live or self.box.stocked:
            self.on_data = DATA
            self.box.fresh = True
        else:
            self.fixed |= DONE

    def terminate(self) -> None:
        self.state = NEXT[self.state][END]
