"""When an instance runs, and when it ends.

Data that waits keeps an instance's input open. If it takes none, and a sender is held or nothing
new can come, it is given more rounds for as long as its `patience` lasts. Then comes its last
round, and what is left after that is an error. A keyed timer that is still to fire keeps its input
open too, and so does work that the task is `holding`. Such a task may leave its input waiting for
as long as it likes, since it will be woken.
"""

from collections.abc import Callable
from math import inf
from typing import Any, Final

import attrs

from granules.kernel.credit import Outlet
from granules.kernel.mailbox import Mailbox
from granules.kernel.schedule import Schedule
from granules.kernel.state import DORMANT, DUE, END, INITIALIZE, NEXT, RAN, SET_UP
from granules.kernel.ticks import Calendar, Grid
from granules.kernel.votes import (
    ASKED,
    DATA,
    DONE,
    HELD,
    LACKS,
    OPEN,
    READY,
    RUN,
    SERVE,
    SPENT,
    STAYS,
    STOP,
    TIMER,
    VERDICT,
    WAIT,
)
from granules.kernel.watermark import Watermark

ONCE: Final = Schedule(count=1)
ON_DATA: Final = Schedule(on_data=True)

PATIENCE: Final = 200  # idle rounds: the first half at once, if all inputs have ended
RETRY: Final = 0.01  # seconds between the others
LINGER: Final = 1.0  # seconds for which a timer may still send feedback, or else one tick
LONGEST_TICK: Final = 60.0  # that a cycle waits for


class Life:
    """One instance's state, schedule and mailbox. Every time is passed in.

    With no schedule, it runs on data if it has `inputs`, and otherwise once. With a schedule on
    data and no inputs, it stays for the host until the job is stopped.
    """

    __slots__ = (
        "alarm", "awaited", "bell", "box", "calendar", "calls_closed", "calls_waited", "cause",
        "drained", "earliest", "finished", "fixed", "full", "given", "grid", "holding", "in_gang",
        "last", "left", "lingers", "looped", "loops", "next_schedule", "on_data", "orders",
        "passing", "patience", "paused", "quit", "resumed", "retry", "round", "saved_time",
        "schedule", "state", "stopped", "stopped_early", "timed", "unfinished", "wall", "watermark",
        "working",
    )  # fmt: skip

    def __init__(
        self,
        schedule: Schedule | None,
        inputs: bool,
        in_gang: bool = False,
        wall: tuple[Callable[[], float], float] = (float, inf),
    ) -> None:
        """`wall` gives the wall clock's lead over `now`, and has how often that must be asked."""
        self.state: str = INITIALIZE
        self.schedule = self.given = schedule or (ON_DATA if inputs else ONCE)
        self.next_schedule: Schedule | None = self.given
        self.box = Mailbox()
        self.awaited, self.in_gang = not inputs, in_gang
        self.box.input_changed(live=self.awaited)
        self.round = 0
        self.fixed = HELD  # the votes that hold until the schedule changes
        self.passing = 0  # the votes that hold until the next round starts
        self.cause = OPEN  # the votes that the last round began on
        self.orders: int | None = None  # its gang's votes, once they call for a round or the end
        self.on_data = 0
        self.left = inf
        self.grid: Grid | None = None
        self.wall = wall
        self.calendar: Calendar | None = None  # its grid, if that is one; it outlasts a stop
        self.saved_time: float | None = None  # of its next tick
        self.earliest = -inf
        self.alarm = inf  # when time alone changes the votes
        self.timed = False  # whether a keyed timer keeps it from ending
        self.bell = inf  # when the first of those brings a round
        self.holding = False  # whether work that goes on between its rounds does
        self.watermark: Watermark | None = None
        self.full = 0  # outputs that hold it back
        self.patience, self.retry = PATIENCE, inf
        self.loops: list[Outlet] = []  # its outlets inside a cycle
        self.looped = -1  # the bytes emitted along them
        self.lingers = inf  # until a tick after this time, it may send along them unprompted
        self.working = False  # between rounds: on calls, or on its teardown
        self.last = self.stopped = self.paused = self.calls_waited = self.calls_closed = False
        self.stopped_early = False  # the stop came before it was done
        self.quit = False  # it finished of its own accord, and not for a stop or its inputs' end
        self.drained = False  # nothing more can come from outside its cycle
        self.finished = False  # at its own wish
        self.resumed: tuple[float, bool, float, float] | None = None
        self.unfinished = -1  # the cause of a round that a checkpoint was taken in, to run again

    def set_up(self) -> None:
        self.state = NEXT[self.state][SET_UP]

    def start(self, now: float) -> None:
        """Puts the waiting schedule in force. Its delay and its grid count from `now`."""
        schedule, self.next_schedule = self.next_schedule or self.schedule, None
        self.schedule = schedule
        self.left = inf if schedule.count is None else schedule.count
        self.on_data = DATA if schedule.on_data else 0
        self.box.set_whole(schedule.on_data == "all")
        time, self.saved_time, self.calendar = self.saved_time, None, None
        if schedule.is_calendar:
            self.calendar = Calendar(schedule, now, self.wall[0], self.wall[1], time)
        self.grid = Grid(schedule, now) if schedule.every else self.calendar
        self.earliest = now + schedule.delay if schedule.delay else -inf
        self.alarm = self.earliest if schedule.delay else self.grid.due if self.grid else inf
        self.fixed &= DONE
        self.patience, self.looped, self.lingers = PATIENCE, -1, inf
        self.retry = now if self.retry != inf else inf
        if not schedule.on_data:
            self.fixed |= STAYS if self.grid else STAYS | READY
        if schedule is ONCE and self.round:  # only its timers are left
            self.fixed &= ~READY
        if not self.left:
            self.fixed |= DONE
        if schedule.at_start and self.resumed is None:
            self.passing |= READY | OPEN  # so the round at the start is never also the last
        if self.resumed is not None:
            (self.left, ready, tick, delay), self.resumed = self.resumed, None
            self.passing |= READY | OPEN if ready else 0
            self.earliest = now + delay if delay else -inf
            if self.grid and not self.calendar:
                self.grid.first = self.grid.due = now + tick
            self.alarm = self.earliest if delay else self.grid.due if self.grid else inf
        self._retire_calendar()
        if self.stopped:
            self.stop()

    def _retire_calendar(self) -> None:
        """Past its last time, only data can bring a round."""
        if self.calendar is not None and self.grid is not None and self.grid.due == inf:
            self.grid = None
            self.fixed |= 0 if self.on_data or self.passing & READY or self.timed else DONE
            self.left = min(self.left, 1.0) if not self.on_data else self.left

    def votes(self, now: float) -> int:
        if self.unfinished >= 0:  # once it has started, nothing comes before that round
            return READY | OPEN | self.fixed & HELD
        votes = self.fixed | self.passing
        box = self.box
        if box.active or box.stocked:
            if box.fresh or not self.on_data or now >= self.retry or (box.whole and box.active):
                votes |= self.on_data | OPEN
            elif self.patience > 0 and (self.grid or self.retry != inf):
                votes |= OPEN
        if box.open or box.live:
            votes |= OPEN
            if box.whole and (box.lacking or (box.dry and not box.inlets)):
                votes |= LACKS
        if self.timed:
            votes |= READY | OPEN if now >= self.bell else OPEN
        if self.full or self.paused or now < self.earliest:
            votes |= HELD
        if now >= self.alarm:
            self.earliest = -inf
            if self.calendar is not None and self.grid is not None:
                self.calendar.look(now)
                self._retire_calendar()
                votes |= self.fixed
            self.alarm = self.grid.due if self.grid else inf
            if now >= self.alarm:
                votes |= TIMER
        return votes

    def next(self, now: float, calls: bool = False, cancelled: bool = False) -> int:
        """What an instance that rests must do now. Unless that is to `WAIT`, it rests no longer.

        With `calls` waiting, one round that is due goes first, so that a call sees the data that
        was sent before it.
        """
        if cancelled:
            verdict = STOP
        elif self.orders is not None:
            verdict = VERDICT[self.orders]
        else:
            verdict = WAIT if self.in_gang else VERDICT[self.votes(now)]
        if calls and not (self.paused or cancelled or self.calls_closed):
            self.calls_closed = verdict == STOP  # or a steady flow would keep it from ending
            self.calls_waited = verdict == RUN and not self.calls_waited
            verdict = RUN if self.calls_waited else SERVE
        if verdict == RUN:
            self.state = NEXT[self.state][DUE]
        elif verdict:
            self.working = True
        return verdict

    def takes_data(self) -> bool:
        """A quick `next` for a message's arrival, in the usual case. `begin` will judge in full."""
        held = self.full or self.paused or self.box.whole or self.in_gang
        if self.on_data and self.state is DORMANT and not held:
            self.state = NEXT[DORMANT][DUE]
            return True
        return False

    def begin(self, now: float, cancelled: bool = False) -> bool:
        """Starts the round that was due, unless things have changed while it was queued."""
        votes = self.votes(now) if self.orders is None else self.orders
        self.orders = None
        if cancelled or VERDICT[votes] != RUN:
            self.state = NEXT[self.state][RAN]
            return False
        if self.unfinished >= 0:
            self.cause, self.unfinished = self.unfinished, -1
            self.last = not self.cause & (OPEN | STAYS)
            return True
        self.cause, self.passing = votes, 0
        self.last = not votes & (OPEN | STAYS)
        box = self.box
        box.took = False
        if votes & DATA or not (box.active or box.stocked):  # else it came after the gang's ballot
            box.fresh = False
        if box.whole and not votes & LACKS:
            box.deal()
        if votes & TIMER and (grid := self.grid) and grid.is_near(now):
            grid.take(now)
            self.alarm = grid.due
        return True

    def end(self, now: float) -> None:
        """The round has ended."""
        self.state = NEXT[self.state][RAN]
        self.round += 1
        self.left -= 1
        box = self.box
        if box.hand:
            box.clear_hand()
        if self.holding:
            self.patience, self.retry, self.last = PATIENCE, inf, self.last and self.in_gang
        elif box.took:
            self.patience, self.retry = PATIENCE, inf
        elif self.on_data and (box.active or box.stocked):
            self._idle(now)
        if self.loops and self.grid:
            self._linger(self.grid.every, now)
        if self.next_schedule is not None:
            if self.last and (self.next_schedule.on_data or self.stopped):
                self.fixed |= DONE
            self.start(now)
        elif self.schedule is ONCE and self.timed and not self.in_gang:
            self.left, self.fixed = 1.0, self.fixed & ~READY
        elif self.last or not self.left:
            self.fixed |= DONE
        elif (grid := self.grid) and grid.missed == "skip":
            grid.pass_over(now)
            self.alarm = grid.due
        if self.calendar is not None:
            self._retire_calendar()

    def _idle(self, now: float) -> None:
        """A round has taken none of the data that waits."""
        self.retry, drained = inf, not (self.box.live or self.box.outer)
        if drained and not self.drained:
            self.drained, self.patience = True, PATIENCE
        if not drained and not self.box.holds_sender():
            return
        if self.grid:  # its ticks bring the rounds: 4 s of them, but from 10 to 200
            cost = min(max(round(min(self.grid.every, 1.0) * 50), 1), 20)
            self.patience -= cost if self.cause & TIMER else 0
            return
        self.patience -= 1 if self.schedule.on_data else PATIENCE  # or else a stop woke it
        if self.patience > PATIENCE // 2 and not self.box.open:
            self.retry = now
        elif self.patience > 0:
            self.retry = self.alarm = now + RETRY

    def _linger(self, every: float, now: float) -> None:
        looped = sum(outlet.emitted for outlet in self.loops)
        if self.box.took or looped != self.looped:
            self.looped, self.lingers = looped, now + (max(3 * every, LINGER) if every <= 1 else 0)
        elif self.cause & TIMER and now >= self.lingers:
            self.lingers = -inf

    def may_act_later(self) -> bool:
        """Whether a later round may yet take what waits, or a tick send what it has kept back."""
        box = self.box
        if (
            self.bell != inf
            or self.holding
            or (
                self.patience > 0
                and (self.grid or self.retry != inf)
                and (box.stocked or (box.active and not box.whole))
            )
        ):
            return True
        grid = self.grid
        return bool(grid and grid.every <= LONGEST_TICK and self.lingers != -inf)

    def join_loop(self, outlet: Outlet) -> None:
        self.loops.append(outlet)

    def has_ended(self) -> bool:
        """Tells the task whether its inputs had ended, when its round began."""
        self.passing |= ASKED
        return not self.cause & OPEN

    def spend(self) -> None:
        """Its round has loaded a dataset and given a result. With no schedule, that may be all."""
        if self.schedule is ON_DATA and not self.next_schedule and not self.box.inlets:
            self.passing |= SPENT

    def takes_singly(self) -> bool:
        """Whether it loses nothing but time by getting its records one to a round."""
        return bool(self.on_data and not (self.grid or self.last) and self.left == inf)

    def is_at_fault(self) -> bool:
        """Of one that ends: whether it was meant to take all its input."""
        return self.last and not (self.stopped or self.finished) and self.left > 0

    def served(self, now: float) -> None:
        """The calls that `next` made way for have been answered. They may have rescheduled it."""
        self.working = False
        if self.next_schedule is not None and not self.fixed & HELD:
            self.start(now)

    def is_resting(self) -> bool:
        return self.state is DORMANT and not self.working

    def is_held_back(self, now: float) -> bool:
        """Whether only a full output keeps a round from starting."""
        return self.full > 0 and VERDICT[self.votes(now) & ~HELD] == RUN

    def may_wake(self) -> bool:
        return self.alarm != inf or self.bell != inf or self.box.live > 0 or self.holding

    def stays(self, now: float) -> bool:
        """Whether its next round would not be its last."""
        return bool(self.votes(now) & (OPEN | STAYS))

    def keep_time(self, watermark: Watermark) -> None:
        self.watermark = watermark

    def ring_at(self, bell: float, awaits: bool) -> None:
        """Takes when its first keyed timer is due, and whether another `awaits` its gang's end."""
        self.bell, self.timed = bell, awaits or bell != inf or self.holding
        if self.schedule is ONCE and self.round and not (self.timed or self.next_schedule):
            self.fixed |= DONE

    def hold_open(self, holding: bool) -> None:
        """It counts from the next `ring_at`."""
        self.holding = holding

    def clock_stepped(self, now: float) -> None:
        if self.calendar is not None and self.grid is not None and self.earliest <= now:
            self.alarm = min(self.alarm, now)

    def defer(self, until: float) -> None:
        """Starts no round before then. Minus infinity lifts that."""
        if self.grid is None and not self.stopped:
            self.earliest, self.alarm = until, until if until != -inf else self.retry

    def order(self, votes: int) -> None:
        self.orders = votes

    def hold(self, held: bool) -> None:
        """An output has begun, or ceased, to hold it back."""
        self.full += 1 if held else -1

    def pause(self, paused: bool) -> None:
        """While it is paused for a checkpoint, it starts no round and serves no call."""
        self.paused = paused

    def wake(self) -> None:
        self.passing |= READY | OPEN

    def reschedule(self, schedule: Schedule) -> None:
        self.next_schedule = schedule

    def finish(self) -> None:
        self.quit |= not (self.stopped or self.last)
        self.fixed |= DONE
        self.finished = True

    def stop(self) -> None:
        """Ends the timer. An instance that has inputs drains them, and any other one ends."""
        self.box.input_changed(live=-self.awaited)
        self.stopped, self.awaited = True, False
        self.stopped_early |= not self.fixed & DONE
        if self.fixed & HELD:  # not started: `start` comes back here
            return
        self.grid, self.earliest, self.alarm = None, -inf, inf
        self.fixed &= DONE
        if self.holding:  # so that it may cut its work short
            self.wake()
        if self.on_data or self.box.inlets or self.box.live or self.box.stocked or self.holding:
            self.on_data = DATA
            self.box.fresh = True
        else:
            self.fixed |= DONE

    def terminate(self) -> None:
        self.state = NEXT[self.state][END]

    def save(self, now: float) -> dict[str, Any]:
        """Its part of a checkpoint. The keys belong to the stored format."""
        return {
            "round": self.round,
            "schedule": None if self.schedule is self.given else _fields(self.schedule),
            "fresh": self.box.fresh or self.retry != inf,
            "left": self.left,
            "ready": bool(self.passing & READY),
            "spent": bool(self.passing & SPENT),
            "asked": bool(self.passing & ASKED),
            "finished": bool(self.fixed & DONE),
            "next tick": self.grid.due - now if self.grid else None,
            "next time": self.calendar.time if self.calendar else None,
            "delay": max(self.earliest - now, 0),
        }

    def save_round(self) -> dict[str, Any]:
        """What a checkpoint needs besides, if it is taken inside a round."""
        schedule = _fields(self.next_schedule) if self.next_schedule else None
        return {"cause": self.cause, "took": self.box.took, "next schedule": schedule}

    def repeat_round(self, saved: dict[str, Any]) -> None:
        self.unfinished = saved["cause"]

    def restore_round(self, saved: dict[str, Any]) -> None:
        """The round that runs again has come to the saved point."""
        self.box.took, schedule = saved["took"], saved["next schedule"]
        self.next_schedule = Schedule(**schedule) if schedule else None

    def restore_early(self, saved: dict[str, Any]) -> None:
        """Before the job starts: what `setup` may ask for, and what arrivals will change."""
        self.round, self.box.fresh = saved["round"], saved["fresh"]

    def restore(self, saved: dict[str, Any]) -> None:
        """After `setup`: has `start` go on from the checkpoint."""
        self.next_schedule = Schedule(**saved["schedule"]) if saved["schedule"] else self.given
        self.saved_time = saved.get("next time")
        tick = inf if saved["next tick"] is None else saved["next tick"]
        self.resumed = saved["left"], saved["ready"], tick, saved["delay"]
        self.passing |= (SPENT if saved.get("spent") else 0) | (ASKED if saved.get("asked") else 0)
        if saved["finished"]:
            self.finish()


def _fields(schedule: Schedule) -> dict[str, Any]:
    return attrs.asdict(schedule, recurse=False)
