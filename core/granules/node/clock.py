"""A clock that moves only when it is told to, for tests of schedules."""

import time
from math import inf
from typing import Final

from granules.kernel.timers import Timers
from granules.node.pool import Pool

LONGEST_WAIT: Final = 2.0  # real seconds for which it stands still for a task's own threads


class VirtualClock:
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.timers = Timers()
        self.now = self.lead = 0.0
        self.busy: dict[int, float] = {}  # by the id of an instance, until when to wait for it

    def read(self) -> float:
        return self.now

    def wall(self) -> float:
        return self.now + self.lead

    def read_lead(self) -> float:
        return self.lead

    def wait_for(self, instance: object, busy: bool) -> None:
        """Work outside an instance's rounds stops the clock as a round does, unless it hangs."""
        if busy:
            self.busy.setdefault(id(instance), time.monotonic() + LONGEST_WAIT)
        else:
            self.busy.pop(id(instance), None)

    def advance(self, until: float, one_tick: bool) -> float:
        """Runs all that is due up to a time, or to the next tick before it. Returns the time."""
        timers = self.timers
        with self.pool.lock:
            self._settle()
            until = min(until, timers.next) if one_tick else until
            until = self.now if until == inf else max(until, self.now)
            while timers.next <= until:
                self.now = max(self.now, timers.next)
                timers.fire(self.now)
                self._settle()
            self.now = until
            self.pool.flush()
        return until

    def _settle(self) -> None:
        pool = self.pool
        pool.fill()
        while (pool.running or pool.ready or self._is_busy()) and not pool.closing:
            pause = 0 if pool.running or pool.ready else 0.0005
            pool.lock.release()
            time.sleep(pause)
            pool.lock.acquire()

    def _is_busy(self) -> bool:
        return bool(self.busy) and max(self.busy.values()) > time.monotonic()
