"""Flow control: the two ends of the way from one sender to one receiver.

Both ends count bytes from the start, and the receiver returns credit as a total, so that a credit
can be late or merged with the next one. A sender may emit while less than its capacity waits. That
admits a message of any size to an empty edge, and overshoots by at most one message.
"""

from collections import deque
from typing import Any, Final

UNBOUNDED: Final = 1 << 62
BATCH: Final = 48 << 10
"""Bytes that a sender gathers for one frame. One frame per message is ten times slower."""


class Outlet:
    """The sender's end.

    The sender appends to `pending` without a lock, while another thread may `cut` a batch off. So
    it adds to `emitted` first: the bytes may go with an earlier batch, but never stay behind.
    """

    __slots__ = (
        "capacity", "closed", "count", "dirty", "dropped", "emitted", "ended", "flushed", "full",
        "id", "mark", "pending", "port", "rank", "returned",
    )  # fmt: skip

    def __init__(self, id: Any, rank: int, capacity: int, port: Any = None) -> None:
        self.id, self.rank, self.capacity, self.port = id, rank, capacity, port
        self.pending: list[Any] = []
        self.emitted = self.flushed = self.returned = 0
        self.count = self.dropped = 0
        self.mark = min(capacity, BATCH)  # below this, an emit needs neither a flush nor room
        self.dirty = self.full = False
        self.ended = False  # the sender has no more
        self.closed = False  # the receiver wants no more

    def cut(self) -> tuple[list[Any], int]:
        """Takes the pending messages as a batch, with its size."""
        self.dirty = False
        pending = self.pending
        values = pending[:]
        if not values:
            return values, 0
        del pending[: len(values)]
        emitted = self.emitted
        size, self.flushed = emitted - self.flushed, emitted
        if self.ended or self.closed:
            self.dropped += len(values)
            return [], 0
        self.count += len(values)
        ceiling = self.returned + self.capacity
        self.full = emitted >= ceiling
        emitted += BATCH
        self.mark = emitted if emitted < ceiling else ceiling
        return values, size

    def credit(self, returned: int) -> None:
        self.returned = returned
        if not (self.ended or self.closed):
            self.full = self.flushed >= returned + self.capacity
            self.mark = min(self.flushed + BATCH, returned + self.capacity)

    def end(self) -> None:
        self.ended, self.full, self.mark = True, False, 0

    def close(self) -> None:
        self.closed, self.full, self.mark = True, False, 0


class Inlet:
    """The receiver's end.

    Credit goes back once a quarter of the capacity is owed, so most messages cost no frame in
    return. A `prompt` inlet also settles after every round, as its sender picks whoever has least
    waiting. `limit` caps the backlog where the sender is not held back.
    """

    __slots__ = (
        "arrived", "batches", "count", "duplicates", "earlier", "edge", "ended", "finals", "id",
        "limit", "owner", "prompt", "rank", "refused", "returned", "sender", "sequence", "taken",
        "threshold", "unread",
    )  # fmt: skip

    def __init__(
        self, id: Any, rank: int, edge: str, sender: int, capacity: int, limit: int, prompt: bool
    ) -> None:
        self.id, self.rank, self.edge, self.sender = id, rank, edge, sender
        self.threshold = max(1, capacity // 4)
        self.limit, self.prompt = limit, prompt
        self.owner: Any = None
        self.batches: deque[tuple[list[Any], int]] = deque()
        self.arrived = self.taken = self.returned = 0  # bytes
        self.count = self.sequence = 0  # messages that arrived, and that were taken
        self.earlier = 0  # of those that arrived, how many did so before a recovery
        self.finals = self.duplicates = self.unread = 0  # of those taken
        self.ended = False
        self.refused = False  # the sender has been told that the receiver has finished

    def take(self, most: int) -> list[Any]:
        """The oldest messages."""
        batches = self.batches
        taken: list[Any] = []
        while batches and most:
            values, size = batches.popleft()
            if len(values) > most:
                share = size * most // len(values)
                batches.appendleft((values[most:], size - share))
                values, size = values[:most], share
            taken += values
            most -= len(values)
            self.taken += size
        self.sequence += len(taken)
        return taken
