"""A node's threads: who runs rounds, and who listens for frames.

Handing a message from a listening thread to a working one costs ten times the message, so there is
no listening thread. A worker with nothing to do polls for a moment, then sleeps in the transport,
and runs whatever it finds itself. Other idle workers park on a lock.

That leaves nobody listening during a long round, so the thread that owns the pool stands by. While
any round runs, it looks in every few milliseconds to poll, to flush what has been emitted, and to
judge whether more rounds should run. It sleeps for good when the node does.

One lock guards the whole node. Every method here is called with it held, and it is released only to
run the user's code or to sleep. `running` counts the slots in use; a round gives up its slot while
it waits in `emit` or `sync`, and queues for one again.
"""

from __future__ import annotations

import threading
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice
from math import inf
from time import process_time
from typing import Any, Final

from granules.kernel.timers import Timers
from granules.plugin import system
from granules.plugin.system import monotonic
from granules.plugin.transport import Arrival, Transport
from granules.wire import script
from granules.wire.protocol.plan import Settings
from granules.wire.threads import start_afresh

SPIN: Final = 100e-6  # above the time that a sleeping peer takes to wake and answer
GANG_SPIN: Final = 500e-6  # in a collective, where each sleep delays all members
YIELD_AFTER: Final = 20e-6  # by then the peer may be waiting for this very core
LONGEST_SLEEP: Final = 86_400.0  # Windows refuses a timeout of over 49 days
HOGGED: Final = 0.001  # a yield that takes this long went to a process that computes
SHY: Final = 0.05  # for this long after that, sleeping gets the core back sooner
TICK: Final = 0.001
LONGEST_TICK: Final = 0.004
WINDOW: Final = 0.004  # over which the use of the processor is judged
LONG_ROUND: Final = 0.02
MOST_SLOTS: Final = 256
SPARE_WORKERS: Final = 32


class Worker:
    """A thread. It stands in the queue itself when its round is ready to go on."""

    __slots__ = (
        "away", "began", "blocked", "cpu", "cpu_at", "gate", "go", "item", "parked", "pinned",
        "resting", "thread",
    )  # fmt: skip

    def __init__(self) -> None:
        self.gate = threading.Lock()
        self.gate.acquire()
        self.item: Any = None  # has `work()`, `worker`, `home` and `stage`
        self.thread: threading.Thread | None = None
        self.began = 0.0
        self.cpu, self.cpu_at = 0.0, -inf  # its processor time, and when that was read
        self.go = self.parked = False
        self.pinned = False  # it serves one instance, which is run by no other
        self.resting = False  # between items
        self.blocked = False  # its round waits for `resume`
        self.away = False  # its round holds no slot


def _can_start(entry: Any) -> bool:
    """A pinned worker that has yet to rest will come to its instance by itself."""
    return type(entry) is Worker or entry.home is None or entry.home.resting


class Pool:
    def __init__(
        self,
        transport: Transport,
        dispatch: Callable[[Sequence[Arrival]], None],
        flush: Callable[[], bool],
        settings: Settings,
    ) -> None:
        self.lock = threading.RLock()  # a plugin that is handed a frame may call back in
        self.transport, self.dispatch, self.flush = transport, dispatch, flush
        self.timers = Timers()
        self.ready: deque[Any] = deque()
        self.threads = self.limit = settings.threads
        self.capped, self.spins = settings.capped, not settings.in_host
        self.crowded = not settings.spin  # then each empty poll gives the core away
        self.hogged_until = 0.0
        self.running = 0
        self.closing = self.dispatching = False
        self.workers: set[Worker] = set()
        self.idle: list[Worker] = []
        self.sleeper: Worker | None = None  # the one in `transport.wait`
        self.standby = Worker()
        self.dozing = False
        self.polled = False  # since the standby last looked
        self.misses = self.skips = 0
        self.window: tuple[float, float] | None = None

    def at(self, when: float, call: Callable[[], None], owner: object) -> None:
        if when < self.timers.next and self.sleeper is not None:
            self.transport.wake()
        self.timers.add(when, call, owner)

    def fill(self, me: Worker | None = None) -> None:
        """Starts what is queued, while there are slots. `me` is the caller, if it is resting."""
        ready = self.ready
        while ready and self.running < self.limit and _can_start(ready[0]):
            self._start(ready.popleft(), me)

    def has_room(self) -> bool:
        """Whether an item that is queued now will start without waiting for any round."""
        busy = [worker for worker in self.workers if worker.item is not None and not worker.away]
        return not self.ready and len(busy) < self.limit

    def attend(self) -> None:
        """Follows a change that may have come from outside the pool, which then does not know."""
        if not self.dispatching:
            self.flush()
            self.fill()

    def wait(self, me: Worker) -> None:
        """Returns once `resume(me)` has been called, which may be while `me.blocked` was set."""
        if me.blocked and self.running == 1 and not self.ready:
            self._spin(me)
        if me.blocked:
            self.sleep(me)
        elif self.ready:
            self.fill()

    def spin(self, me: Worker, holds: Callable[[], bool], on_board: bool) -> bool:
        """The first half of a `wait`, which also ends if `holds`. Says whether it has ended."""
        me.blocked = True
        if self.running == 1 and not self.ready:
            self._spin(me, holds if on_board else None, GANG_SPIN)
        return not me.blocked

    def sleep(self, me: Worker) -> None:
        """The second half, in which it has no slot."""
        me.away = True
        self.running -= 1
        self._rest(me)

    def give_way(self, me: Worker) -> None:
        """A round that need not wait sends what is pending, and lets what is queued have a turn."""
        self.flush()
        self.poll()
        self.fill()
        if self.ready:
            self.ready.append(me)
            self.sleep(me)

    def resume(self, worker: Worker) -> None:
        if worker.blocked:
            worker.blocked = False
            if worker.away:
                self.ready.append(worker)

    def abandon(self, worker: Worker) -> None:
        """Frees the slot of a round that may never end."""
        if not worker.away:
            worker.away = True
            self.running -= 1

    def poll(self) -> None:
        self.polled = True
        if arrivals := self.transport.poll():
            self.dispatch(arrivals)
        if self.timers.next != inf:
            self.timers.fire(monotonic())

    def close(self) -> None:
        """A round that is queued to go on is let go at once, as its thread could never end."""
        self.closing = True
        for entry in self.ready:
            if type(entry) is Worker:
                self._start(entry, None)
        self.ready.clear()
        for worker in (*(one for one in self.workers if one.resting), self.standby):
            self._rouse(worker)
        self.transport.wake()

    def stand_by(self) -> None:
        """Is the standby thread, until the pool closes."""
        me, tick, quiet = self.standby, TICK, 0
        while not self.closing:
            self.dozing = quiet >= 2 and not self.running
            if self.dozing:
                self.limit = self.threads
            timeout = inf if self.dozing else tick
            unattended = self.dozing or (not self.polled and self.running < self.limit)
            self.polled = False
            if unattended and self.sleeper is None:
                self._sleep(me, timeout)
            else:
                self._park(me, timeout)
            me.go = self.dozing = False
            if self._is_closing():
                break
            attended = self.polled
            if not attended:
                self.poll()
                self.polled = False
            needed = self.flush() or (bool(self.ready) and not attended)
            self.fill()
            if self.ready and not self.capped:
                self._grow()
            else:
                self.window = None
            quiet = 0 if self.running or attended else quiet + 1
            tick = TICK if needed or not self.running else min(2 * tick, LONGEST_TICK)
        while self.sleeper is not None:  # the transport is about to be closed
            self._park(me, TICK)

    def _is_closing(self) -> bool:
        """For a second look after a wait, which the compiler would take to be needless."""
        return self.closing

    def _grow(self) -> None:
        now, used = monotonic(), process_time()
        if self.window is None:
            self.window = now, used
        elif (span := now - self.window[0]) >= WINDOW:
            if used - self.window[1] < 0.25 * span:  # the rounds wait rather than compute
                self.limit = min(self.limit + max(1, self.limit // 2), MOST_SLOTS + self.threads)
            elif used - self.window[1] > 0.75 * span:
                self.limit = max(self.threads, self.limit * 3 // 4)
            self.window = now, used
            self.fill()
        # Long computations do not get to starve other stages and jobs: one of those may overtake.
        busy = [w for w in self.workers if w.item is not None and not w.away]
        if sum(now - worker.began < LONG_ROUND for worker in busy) < self.threads:
            stages = {worker.item.stage for worker in busy}
            for entry in islice(self.ready, 10_000):
                if (
                    entry.item if type(entry) is Worker else entry
                ).stage not in stages and _can_start(entry):
                    self.ready.remove(entry)
                    self._start(entry, None)
                    break

    def _start(self, entry: Any, me: Worker | None) -> None:
        self.running += 1
        if type(entry) is Worker:
            worker = entry
            worker.away = False
        else:
            if entry.home is not None:
                worker = entry.home
            elif me is not None and me.item is None and not me.pinned:
                worker = me
                self.idle.remove(me)
            else:
                worker = self.idle.pop() if self.idle else self._hire()
            worker.item, worker.resting = entry, False
        worker.began = monotonic()
        self._rouse(worker)
        if self.dozing:
            self.dozing = False
            self._rouse(self.standby)

    def _hire(self) -> Worker:
        worker = Worker()
        worker.thread = threading.Thread(
            target=self._serve, args=(worker,), name="granules-worker", daemon=True
        )
        start_afresh(worker.thread)
        self.workers.add(worker)
        return worker

    def _rouse(self, worker: Worker) -> None:
        worker.go = True
        if worker.parked:
            worker.parked = False
            worker.gate.release()
        elif worker is self.sleeper:
            self.transport.wake()

    def _serve(self, me: Worker) -> None:
        script.running.worker = me
        with self.lock:
            try:
                me.go = False
                while not self.closing:
                    self._work(me)
                    self.running -= 1
                    if not me.pinned:
                        if len(self.idle) >= SPARE_WORKERS + self.limit:
                            self.fill()
                            break
                        self.idle.append(me)
                    me.resting = True
                    self._rest(me)
            except BaseException:  # a fault of the node itself: better lost than hanging
                traceback.print_exc()
                self.close()
            self.workers.discard(me)

    def _work(self, me: Worker) -> None:
        """Runs its item, and then others for as long as there are some."""
        ready = self.ready
        while not self.closing:
            me.item.worker = me
            me.item.work()
            me.item = None
            if me.away:
                me.away = False
                self.running += 1
            if self._is_closing():
                break
            if ready or self.running > 1:  # spinning would keep the GIL from the others
                self.poll()
            else:
                me.blocked = True
                self._spin(me)
                me.blocked = False
            if not ready or self.running > self.limit or type(ready[0]) is Worker:
                break
            if ready[0].home is not (me if me.pinned else None):
                break
            me.item = ready.popleft()
            me.began = monotonic()
            if ready and self.running < self.limit:
                self.fill()

    def _spin(
        self, me: Worker, holds: Callable[[], bool] | None = None, limit: float = SPIN
    ) -> None:
        """Polls for a moment, until `me` is resumed or something is queued."""
        now = start = monotonic()
        if self.skips or not self.spins or now < self.hogged_until:
            self.skips = max(self.skips - 1, 0)
            self.poll()
            return
        self.polled = True
        poll, ready, timers = self.transport.poll, self.ready, self.timers
        while True:
            if now >= timers.next:
                timers.fire(now)
            elif arrivals := poll():
                self.dispatch(arrivals)
            if holds is not None and holds():
                me.blocked = False
            if ready or not me.blocked or self.closing:
                self.misses = 0
                return
            now = monotonic()
            if self.crowded or now - start > YIELD_AFTER:
                if now - start > (HOGGED if self.crowded else limit):
                    break
                system.yield_core()
                if monotonic() - now > HOGGED:
                    self.hogged_until = now + SHY
        # Where waits are long, or the cores are busy, spinning only takes time from others.
        self.misses = min(self.misses + 1, 6)
        self.skips = 2**self.misses // 8

    def _rest(self, me: Worker) -> None:
        """Waits, without a slot, to be given one."""
        self.flush()
        self.fill(me)
        while not me.go and not (self.closing and me.item is None):
            if self.sleeper is None and not self.closing:
                self._sleep(me, inf)
                if not self._is_closing():
                    self.poll()
                    self.flush()
                    self.fill(me)
            else:
                self._park(me, inf)
        me.go = False

    def _sleep(self, me: Worker, timeout: float) -> None:
        self.sleeper = me
        timeout = min(timeout, self.timers.next - monotonic())
        self.lock.release()
        try:
            self.transport.wait(None if timeout == inf else min(max(timeout, 0), LONGEST_SLEEP))
        finally:
            self.lock.acquire()
            self.sleeper = None

    def _park(self, me: Worker, timeout: float) -> None:
        me.parked = True
        self.lock.release()
        opened = me.gate.acquire(timeout=-1 if timeout == inf else timeout)
        self.lock.acquire()
        if not opened and not me.parked:  # roused just as the time ran out
            me.gate.acquire()
        me.parked = False
