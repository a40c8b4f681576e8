"""Keeping a job's readers of finite input near each other in event time.

What one reads ahead of the slowest waits in open windows, so memory would grow with the input. Each
tells the others its watermark after a round. One whose watermark of `LEAD` records ago is still
ahead starts no round until they catch up. That only ever costs time: if they make no progress for
`PATIENCE`, it goes on.
"""

from collections import deque
from math import inf
from typing import Final

from granules.node.instance import Instance, Scope
from granules.wire.protocol.frames import PACE
from granules.wire.protocol.plan import StagePlan

LEAD: Final = 100_000
PATIENCE: Final = 1.0


def is_paced(stage: StagePlan) -> bool:
    """Whether it reads finite input with event time, and as fast as it can."""
    schedule = stage.schedule
    slow = schedule is not None and (schedule.every or schedule.delay or schedule.is_calendar)
    finite = any(data.listing.timed and not data.listing.followed for data in stage.inputs)
    return finite and not (stage.gang or slow)


class Pace:
    """One job's on one node. Its methods are called with the node's lock held."""

    def __init__(self, job: Scope) -> None:
        self.job, self.links = job, job.links
        paced = {n: stage.ranks for n, stage in enumerate(job.plan.stages) if is_paced(stage)}
        self.times = {(n, index): -inf for n, ranks in paced.items() for index in range(len(ranks))}
        self.ranks = {rank for ranks in paced.values() for rank in ranks}
        self.pasts: dict[Instance, deque[tuple[int, float]]] = {}  # records read, and watermarks
        self.held: dict[Instance, float] = {}  # until the slowest has come so far
        self.least = -inf
        self.stuck_at: float | None = None

    def note(self, reader: Instance, records: int, time: float) -> None:
        """A round of its has ended, with so many records read in all."""
        key = reader.number, reader.index
        if key not in self.times:
            return
        if self.held.pop(reader, None) is not None:
            self.stuck_at = self.least
        if time > self.times[key]:
            for rank in self.ranks:
                self.links.send(rank, (PACE, self.job.id, key, time))
        past = self.pasts.setdefault(reader, deque())
        if not past or records > past[-1][0] + LEAD // 64:
            past.append((records, time))
        while len(past) > 1 and past[1][0] <= records - LEAD:
            past.popleft()
        far = past[0][0] <= records - LEAD and past[0][1] > self.least
        if far and time != inf and self.least != self.stuck_at:
            self.held[reader] = past[0][1]
            reader.life.defer(self.links.clock() + PATIENCE)

    def hear(self, key: tuple[int, int], time: float) -> None:
        was, self.times[key] = self.times[key], time
        if was == self.least:
            self.least = min(self.times.values())
            for reader in [one for one, until in self.held.items() if until <= self.least]:
                del self.held[reader]
                reader.life.defer(-inf)
                reader.review()
