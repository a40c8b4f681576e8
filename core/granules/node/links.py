"""A node's links to the other ranks. Every frame passes here, under the node's lock."""

from collections import deque
from collections.abc import Callable, Sequence
from math import inf
from time import time
from typing import Any, TypeAlias

from granules.kernel.credit import Inlet, Outlet
from granules.kernel.mailbox import Mailbox
from granules.kernel.ticks import LOOK
from granules.kernel.watermark import Mark
from granules.node.clock import VirtualClock
from granules.node.pool import Pool
from granules.plugin.system import monotonic
from granules.plugin.transport import Transport
from granules.wire.codec import copy
from granules.wire.protocol.frames import (
    CREDIT,
    DATA,
    ENDED,
    FORMAT,
    GANG,
    HOST,
    MARK,
    QUIT,
    REFUSED,
    SUSPECT,
    Frame,
    dumps,
    pack,
    unpack,
)
from granules.wire.protocol.plan import Settings

Handler: TypeAlias = Callable[[Frame, Sequence[Any]], None]


def _lead() -> float:
    """The wall clock's lead. A wait between the two readings lessens it, so it is taken twice."""
    return max(time() - monotonic(), time() - monotonic())


class Links:
    """An inlet's `owner` has `deliver`, `marked` and `ended`, as an `Instance` does."""

    def __init__(self, settings: Settings, transport: Transport) -> None:
        self.settings, self.transport = settings, transport
        self.transmit: Callable[[int, bytes, Sequence[Any]], None] = transport.send
        self.number, self.rank = settings.number, settings.rank
        self.pool = Pool(transport, self.dispatch, self.flush, settings)
        self.lock, self.ready = self.pool.lock, self.pool.ready
        self.unsent: deque[Outlet] = deque()  # outlets with messages that wait for their batch
        self.inlets: dict[int, Inlet] = {}
        self.outlets: dict[int, Outlet] = {}
        self.gangs: dict[int, Callable[[int, Any, Sequence[Any]], None]] = {}
        self.clock: Callable[[], float] = monotonic  # that schedules follow
        self.wall: Callable[[], float] = time
        self.wall_clock: tuple[Callable[[], float], float] = _lead, LOOK  # as a `Life` takes it
        self.at: Callable[[float, Callable[[], None], object], None] = self.pool.at
        self.virtual = VirtualClock(self.pool)
        if settings.virtual:
            self.clock, self.at = self.virtual.read, self.virtual.timers.add
            self.wall, self.wall_clock = self.virtual.wall, (self.virtual.read_lead, inf)
        self.handlers: dict[int, Handler] = {
            DATA: self._on_data,
            GANG: self._on_gang,
            CREDIT: self._on_credit,
            ENDED: self._on_ended,
            REFUSED: self._on_refused,
            MARK: self._on_mark,
        }
        self.on_named: Handler = lambda frame, buffers: None  # DATA and CREDIT of the broker

    def lead(self) -> float:
        """How far `wall` is ahead of `clock`."""
        return self.wall_clock[0]()

    def on(self, kind: int, handler: Handler) -> None:
        self.handlers[kind] = handler

    def silence(self) -> None:
        """The transport is closing, and an abandoned round may still end after that."""
        self.transmit = lambda rank, frame, buffers: None

    def post(self, rank: int, frame: Frame, buffers: Sequence[Any] = ()) -> None:
        """Sends a frame to another rank."""
        self.transmit(rank, pack(frame), buffers)

    def send(self, rank: int, frame: Frame, buffers: Sequence[Any] = ()) -> None:
        """Sends a frame to any rank. One for this node is handled at once."""
        if rank == self.rank:
            self.handlers[frame[0]](frame, buffers and [copy(buffer) for buffer in buffers])
        else:
            self.transmit(rank, pack(frame), buffers)

    def dispatch(self, arrivals: Sequence[Any]) -> None:
        for rank, data, buffers in arrivals:
            if data is not None:
                frame = unpack(data)
                self.handlers[frame[0]](frame, buffers)
            elif rank == HOST:
                self.send(self.rank, (QUIT,))
            else:
                self.post(HOST, (SUSPECT, rank))

    def flush(self) -> bool:
        """Sends all pending messages, and says whether there were any."""
        unsent = self.unsent
        if not unsent:
            return False
        while unsent:
            self.flush_outlet(unsent.popleft())
        return True

    def flush_outlet(self, outlet: Outlet, buffers: Sequence[Any] = ()) -> None:
        values, size = outlet.cut()
        if not values:
            return
        if outlet.rank == self.rank or len(values) > 1:
            self.send(outlet.rank, (DATA, outlet.id, values, size), buffers)
        else:  # two calls fewer, of the few that a round trip takes
            self.transmit(outlet.rank, dumps((DATA, outlet.id, values, size), FORMAT), buffers)

    def end_outlet(self, outlet: Outlet) -> None:
        if not outlet.ended:
            outlet.end()
            self.send(outlet.rank, (ENDED, outlet.id))

    def mark(self, outlet: Outlet, mark: Mark) -> None:
        """Sends a watermark. What it covers must have been flushed."""
        if outlet.count_mark():
            self.send(outlet.rank, (MARK, outlet.id, mark))

    def refuse(self, inlet: Inlet) -> None:
        if inlet.refuse():
            self.send(inlet.rank, (REFUSED, inlet.id))

    def repay(self, box: Mailbox) -> None:
        while box.owed:
            inlet = box.owed.pop()
            self.send(inlet.rank, (CREDIT, inlet.id, inlet.returned))

    def _on_data(self, frame: Frame, buffers: Sequence[Any]) -> None:
        _, channel, values, size = frame
        if (inlet := self.inlets.get(channel)) is not None:
            inlet.owner.deliver(inlet, values, size, buffers)
        elif type(channel) is not int:
            self.on_named(frame, buffers)

    def _on_gang(self, frame: Frame, buffers: Sequence[Any]) -> None:
        if (receive := self.gangs.get(frame[1])) is not None:
            receive(frame[2], frame[3], buffers)

    def _on_credit(self, frame: Frame, buffers: Sequence[Any]) -> None:
        if (outlet := self.outlets.get(frame[1])) is not None:
            outlet.credit(frame[2])
        elif type(frame[1]) is not int:
            self.on_named(frame, buffers)

    def _on_ended(self, frame: Frame, _: Sequence[Any]) -> None:
        if (inlet := self.inlets.get(frame[1])) is not None:
            inlet.owner.ended(inlet)

    def _on_mark(self, frame: Frame, _: Sequence[Any]) -> None:
        if (inlet := self.inlets.get(frame[1])) is not None:
            inlet.count_mark()
            inlet.owner.marked(inlet, frame[2])

    def _on_refused(self, frame: Frame, _: Sequence[Any]) -> None:
        if (outlet := self.outlets.get(frame[1])) is not None:
            outlet.close()
