"""A clock that moves only when it is told to, for tests of schedules."""

import time
from math import inf

from granules.kernel.timers import Timers
from granules.node.pool import Pool


class VirtualClock:
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.timers = Timers()
        self.now = self.lead = 0.0

    def read(self) -> float:
        return self.now

    def wall(self) -> float:
        return self.now + self.lead

    def read_lead(self) -> float:
        return self.lead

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
        while (pool.running or pool.ready) and not pool.closing:
            pool.lock.release()
            time.sleep(0)
            pool.lock.acquire()
