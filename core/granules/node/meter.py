"""The always-on counters of an instance and of a gang's node. Times are in seconds."""

from math import inf
from typing import Final

FINE: Final = 200e-6
"""Reading a thread's processor time costs a tenth of a small round. So a round shorter than this
counts as all computing, and a thread's reading is reused for this long."""

MOST_STEPS: Final = 20_000
MOST_SPANS: Final = 500_000


class Meter:
    """`busy` is the time in rounds. Of that, `off_cpu` was spent not computing, `blocked` waiting
    for room and `synced` in a gang's calls. `held` is the time due, but not begun for want of room.
    """

    __slots__ = (
        "blocked", "busy", "call", "called", "dropped", "ended", "held", "held_since", "off_cpu",
        "published", "published_bytes", "queued", "set_up", "setup", "since", "synced",
        "torn_down",
    )  # fmt: skip

    def __init__(self) -> None:
        self.dropped: dict[tuple[str, str], int] | None = None  # messages, before a recovery
        self.queued = self.busy = self.off_cpu = self.blocked = self.synced = self.held = 0.0
        self.setup = self.since = 0.0  # since it was queued, or its round began
        self.set_up = self.torn_down = self.ended = self.held_since = inf  # when each began
        self.call: str | None = None  # the method that it runs for the host
        self.called = inf
        self.published = self.published_bytes = 0

    def end_hold(self, now: float) -> None:
        self.held += max(now - self.held_since, 0)
        self.held_since = inf


class Totals:
    __slots__ = ("h", "wait", "work")

    def __init__(self) -> None:
        self.work = self.wait = 0.0
        self.h = 0


class Steps:
    """A gang's supersteps on one node, each as when it began, its work `w`, the wait that ended it,
    and `h`: the most bytes that one member sent or received. Past `MOST_STEPS`, only totals grow.
    """

    __slots__ = (
        "began",
        "count",
        "entered",
        "inside",
        "kept",
        "members",
        "moved",
        "recent",
        "rest",
        "room",
    )

    def __init__(self, members: int) -> None:
        self.kept: list[tuple[float, float, float, int]] = []
        self.count = 0  # of those not kept
        self.recent: list[tuple[float, float, float, int]] = []  # for the dashboard
        self.room = 0  # how many more of those it wants
        self.rest = Totals()
        self.began = self.entered = 0.0
        self.moved = 0.0  # time spent on exchanges inside the step, which is no work
        self.members, self.inside = members, 0

    def begin(self, now: float) -> None:
        self.began, self.moved, self.inside = now, 0.0, 0

    def enter(self, now: float) -> None:
        self.entered = now
        self.inside += 1

    def move(self, seconds: float) -> None:
        self.moved += seconds / self.members

    def leave(self, now: float, h: int) -> None:
        """The first of the node's members to leave ends the step."""
        if self.inside < self.members:
            return
        work = max(self.entered - self.began - self.moved, 0.0)
        wait = now - self.began - work
        if self.room:
            self.room -= 1
            self.recent.append((self.began, work, wait, h))
        if len(self.kept) < MOST_STEPS:
            self.kept.append((self.began, work, wait, h))
        else:
            self.count += 1
            rest = self.rest
            rest.work += work
            rest.wait += wait
            rest.h += h
        self.began, self.moved, self.inside = now, 0.0, 0
