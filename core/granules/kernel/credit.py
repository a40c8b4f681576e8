"""Backpressure: the two ends of a channel, which joins one sender to one receiver.

Both ends count bytes from the start, and the receiver returns credit as a total, so that a credit
can be late or merged with the next one. A sender may emit while less than its capacity waits. That
admits a message of any size to an empty edge, and overshoots by at most one message.

A batch is a flat list. A channel's `width` is the number of entries that a message takes in it:
two where every message has a key, which comes first, and else one. Pairs would each cost an object.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Final

UNBOUNDED: Final = 1 << 60
BATCH: Final = 48 << 10
"""Bytes that a sender gathers for one frame. One frame per message is ten times slower."""


class Sender:
    """What owns outlets, and hears of their room."""

    __slots__ = ()

    def changed(self, filled: int, closed: int) -> None:
        """An outlet has become full (1), stopped being so (-1), closed, or been given credit."""


class Listener(Sender):
    """Passes that on to plain Python, whose classes cannot extend a compiled one."""

    __slots__ = ("call",)

    def __init__(self, call: Callable[[int, int], None]) -> None:
        self.call = call

    def changed(self, filled: int, closed: int) -> None:
        self.call(filled, closed)


class Outlet:
    """The sender's end. It joins `unsent` when it has messages that wait for their batch."""

    __slots__ = (
        "capacity", "closed", "count", "dropped", "emitted", "ended", "flushed", "full", "id",
        "listed", "mark", "marks", "pending", "rank", "returned", "sender", "unsent", "width",
    )  # fmt: skip

    def __init__(
        self,
        id: Any,
        rank: int,
        capacity: int,
        sender: Sender,
        unsent: deque[Outlet],
        width: int = 1,
    ) -> None:
        self.id, self.rank, self.capacity, self.width = id, rank, capacity, width
        self.sender, self.unsent = sender, unsent
        self.pending: list[Any] = []
        self.emitted = self.flushed = self.returned = 0
        self.count = self.dropped = self.marks = 0
        self.mark = min(capacity, BATCH)  # below this, a push needs neither a flush nor room
        self.listed = self.full = False
        self.ended = False  # the sender has no more
        self.closed = False  # the receiver wants no more

    def push(self, value: Any, size: int, anyway: bool = False, key: Any = None) -> bool:
        """Adds a message. False means that a flush, and perhaps room, must come first.

        It needs no lock, though another thread may `cut` a batch off meanwhile. So it adds to
        `emitted` first: the bytes may go with an earlier batch, but never stay behind.
        """
        if self.emitted >= self.mark and not anyway:
            return False
        self.emitted += size
        if self.width == 1:
            self.pending.append(value)
        else:
            self.pending.extend((key, value))
        if not self.listed:
            self.listed = True
            self.unsent.append(self)
        return True

    def push_all(self, values: Iterable[Any], size: int) -> None:
        """Adds messages that have no keys, whatever the room. The caller cuts a batch next."""
        self.emitted += size
        self.pending += values

    def shortcut(
        self, plain: frozenset[type], most: int, emit: Callable[..., None]
    ) -> Callable[..., None]:
        """An `emit` that pushes small `plain` values here itself, and passes on all else.

        It repeats `push`, as calling that would cost a stream of such values a fifth of its rate.
        """
        append, enlist = self.pending.append, self.unsent.append

        def quick(
            value: Any, key: Any = None, to: Any = None, final: Any = False, id: Any = None
        ) -> None:
            if (
                type(value) in plain
                and key is to is id is None
                and not final
                and self.emitted < self.mark
                and (size := value.__sizeof__()) < most
            ):
                self.emitted += size
                append(value)
                if not self.listed:
                    self.listed = True
                    enlist(self)
            else:
                emit(value, key, to, final, id)

        return quick

    def cut(self) -> tuple[list[Any], int]:
        """Takes the pending messages as a batch, with its size."""
        self.listed = False
        pending = self.pending
        values = pending[:]
        if not values:
            return values, 0
        del pending[: len(values)]
        emitted = self.emitted
        size, self.flushed = emitted - self.flushed, emitted
        if self.ended or self.closed:
            self.dropped += len(values) // self.width
            return [], 0
        self.count += len(values) // self.width
        ceiling = self.returned + self.capacity
        self.mark = emitted + BATCH if emitted + BATCH < ceiling else ceiling
        if emitted >= ceiling and not self.full:
            self.full = True
            self.sender.changed(1, 0)
        return values, size

    def forward(self, count: int) -> None:
        """Counts a batch that a relay passes on whole."""
        self.count += count

    def count_mark(self) -> bool:
        """A watermark is due. Says whether it is to be sent."""
        is_open = not (self.ended or self.closed)
        self.marks += is_open
        return is_open

    def credit(self, returned: int) -> None:
        self.returned = returned
        if not (self.ended or self.closed):
            was_full, self.full = self.full, self.flushed >= returned + self.capacity
            self.mark = min(self.flushed + BATCH, returned + self.capacity)
            self.sender.changed(self.full - was_full, 0)

    def end(self) -> None:
        was_full, self.ended, self.full, self.mark = self.full, True, False, 0
        self.sender.changed(-was_full, 0)

    def close(self) -> None:
        if not self.closed:
            was_full, self.closed, self.full, self.mark = self.full, True, False, 0
            self.sender.changed(-was_full, 1)


class Inlet:
    """The receiver's end.

    Credit goes back once a quarter of the capacity is owed, so most messages cost no frame in
    return. A `prompt` inlet also settles after every round, as its sender picks whoever has least
    waiting. `limit` caps the backlog where the sender is not held back. An `inner` one comes from
    inside its receiver's cycle.
    """

    __slots__ = (
        "arrived", "batches", "capacity", "count", "duplicates", "earlier", "edge", "ended",
        "finals", "id", "inner", "limit", "marks", "owner", "prompt", "rank", "refused", "returned",
        "sender", "sequence", "taken", "threshold", "unread", "width",
    )  # fmt: skip

    def __init__(
        self,
        id: int,
        rank: int,
        edge: str,
        sender: int,
        capacity: int,
        limit: int = UNBOUNDED,
        prompt: bool = False,
        inner: bool = False,
        owner: Any = None,
        width: int = 1,
    ) -> None:
        self.width = width
        self.id, self.rank, self.edge, self.sender = id, rank, edge, sender
        self.capacity, self.threshold = capacity, max(1, capacity // 4)
        self.limit, self.prompt, self.inner, self.owner = limit, prompt, inner, owner
        self.batches: deque[tuple[list[Any], int]] = deque()
        self.arrived = self.taken = self.returned = 0  # bytes
        self.count = self.sequence = 0  # messages that arrived, and that were taken
        self.marks = 0  # watermarks that arrived
        self.earlier = 0  # of those that arrived, how many did so before a recovery
        self.finals = self.duplicates = self.unread = 0  # of those taken
        self.ended = False
        self.refused = False  # the sender has been told that the receiver has finished

    def take(self, most: int) -> list[Any]:
        """The entries of the oldest messages."""
        batches, most = self.batches, most * self.width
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
        self.sequence += len(taken) // self.width
        return taken

    def is_full(self) -> bool:
        """Whether its sender has no room until what waits is taken."""
        return self.arrived - self.returned >= self.capacity

    def waiting(self) -> int:
        """The number of messages that are queued."""
        return sum([len(values) for values, _ in self.batches]) // self.width

    def note(self, final: int, duplicate: bool) -> None:
        """A message's envelope has been opened or, with a `final` of -1, put back."""
        self.finals += final
        self.duplicates += duplicate

    def count_mark(self) -> None:
        self.marks += 1

    def bypass(self, count: int, ended: bool = False) -> None:
        """Counts what arrives and is not queued here: a relay passes it on, or it is refused."""
        self.count += count
        self.ended |= ended

    def repay(self, total: int) -> bool:
        """Raises the credit to `total`, and says whether that is news for the sender."""
        news, self.returned = total > self.returned, max(total, self.returned)
        return news

    def refuse(self) -> bool:
        """The receiver has finished. Says whether the sender must be told."""
        self.batches.clear()
        news = not (self.ended or self.refused)
        self.refused |= news
        return news
