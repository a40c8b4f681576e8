"""A node's switchboard: every frame that comes in or goes out passes here, under the lock."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

from granules.kernel.credit import Inlet, Outlet
from granules.kernel.mailbox import Mailbox
from granules.kernel.state import TERMINATE
from granules.model.errors import GranulesError
from granules.node.control import Control
from granules.node.edges.relay import Relay
from granules.node.gang.members import Crew
from granules.node.job import Deployment
from granules.node.pool import Pool
from granules.node.services.calls import Calls
from granules.node.services.console import Chatter
from granules.node.streams import Streams
from granules.node.virtual import VirtualClock
from granules.plugin.transport import Arrival, Transport
from granules.wire.codec import attach, copy
from granules.wire.failure import describe
from granules.wire.frames import (
    BULK,
    CREDIT,
    DATA,
    ENDED,
    FORMAT,
    REFUSED,
    STEP,
    Frame,
    dumps,
    pack,
    unpack,
)
from granules.wire.plan import Settings


class Node:
    def __init__(self, settings: Settings, transport: Transport) -> None:
        self.settings, self.transport = settings, transport
        self.transmit: Callable[[int, bytes, Sequence[Any]], None] = transport.send
        self.number, self.rank = settings.number, settings.rank
        self.pool = Pool(
            transport,
            self.dispatch,
            self.flush,
            settings.threads,
            settings.capped,
            not settings.in_host,
            not settings.spin,
        )
        self.lock, self.ready = self.pool.lock, self.pool.ready
        self.dirty: deque[Outlet] = deque()  # outlets with messages that wait for their batch
        self.jobs: dict[int, Deployment] = {}
        self.inlets: dict[int, Inlet] = {}
        self.outlets: dict[int, Outlet] = {}
        self.relays: dict[int, Relay] = {}
        self.crews: dict[int, Crew] = {}
        self.clock: Callable[[], float] = monotonic  # that schedules follow
        self.at: Callable[[float, Callable[[], None], object], None] = self.pool.at
        self.virtual = VirtualClock(self)
        if settings.virtual:
            self.clock, self.at = self.virtual.read, self.virtual.timers.add
        self.chatter, self.calls, self.streams = Chatter(self), Calls(self), Streams(self)
        self.control = Control(self)
        self.handlers: dict[int, Callable[[Frame, Sequence[Any]], None]] = {
            DATA: self._on_data,
            CREDIT: self._on_credit,
            ENDED: self._on_ended,
            REFUSED: self._on_refused,
            BULK: self._on_bulk,
            **self.control.handlers,
            **self.calls.handlers,
            **self.streams.handlers,
        }

    def add(self, job: Deployment) -> None:
        self.jobs[job.id] = job
        self.inlets.update(job.inlets)
        self.outlets.update(job.outlets)
        self.relays.update(job.relays)
        self.crews.update(job.crews)
        for feed in job.streams:
            self.streams.add(feed)

    def remove(self, job: Deployment) -> None:
        """Forgets a job. Frames that are still on their way to it will find no one."""
        del self.jobs[job.id]
        for channel in job.inlets:
            del self.inlets[channel]
        for channel in job.outlets:
            del self.outlets[channel]
        for channel in job.relays:
            del self.relays[channel]
        for gang in job.crews:
            del self.crews[gang]
        for feed in job.streams:
            self.streams.remove(feed)
        self.pool.timers.forget(job.id)
        self.virtual.timers.forget(job.id)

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

    def dispatch(self, arrivals: Sequence[Arrival]) -> None:
        for rank, data, buffers in arrivals:
            if data is None:
                self.control.lost(rank)
            else:
                frame = unpack(data)
                if frame[0] != STEP:
                    self.handlers[frame[0]](frame, buffers)
                elif (crew := self.crews.get(frame[1])) is not None:
                    crew.receive(frame[2])

    def flush(self) -> bool:
        """Sends all pending messages, and says whether there were any."""
        dirty = self.dirty
        if not dirty:
            return False
        while dirty:
            self.flush_outlet(dirty.popleft())
        return True

    def flush_outlet(self, outlet: Outlet, buffers: Sequence[Any] = ()) -> None:
        was_full = outlet.full
        values, size = outlet.cut()
        if values:
            if outlet.full != was_full:
                outlet.port.changed(outlet.full - was_full)
            if outlet.rank == self.rank:
                self.send(outlet.rank, (DATA, outlet.id, values, size), buffers)
            else:
                self.transmit(outlet.rank, dumps((DATA, outlet.id, values, size), FORMAT), buffers)

    def repay(self, box: Mailbox) -> None:
        while box.owed:
            inlet = box.owed.pop()
            self.send(inlet.rank, (CREDIT, inlet.id, inlet.returned))

    def _on_data(self, frame: Frame, buffers: Sequence[Any]) -> None:
        _, channel, values, size = frame
        if (inlet := self.inlets.get(channel)) is None and channel in self.relays:
            self.relays[channel].forward(values, size, buffers)
            return
        if buffers:
            values[-1] = attach(values[-1], buffers)
        if inlet is None:
            if type(channel) is tuple:
                self.streams.on_data(channel, values, size)
            return
        if inlet.refused:
            inlet.count += len(values)
            return
        instance = inlet.owner
        if not instance.life.box.put(inlet, values, size):
            self._overflow(inlet)
        elif instance.work is None:
            instance.on_data()

    def _overflow(self, inlet: Inlet) -> None:
        instance = inlet.owner
        error = GranulesError(
            f"more than {inlet.limit:,} bytes wait on edge {inlet.edge!r} from sender "
            f"{inlet.sender}. Neither a feedback edge, nor an on_data='all' task that lacks a "
            "message, can hold senders back: emit less, or raise the edge's capacity="
        )
        instance.job.fail(describe(error, str(instance), instance.plan.name, instance.index))

    def _on_ended(self, frame: Frame, _: Sequence[Any]) -> None:
        if (inlet := self.inlets.get(frame[1])) is not None:
            instance = inlet.owner
            if inlet.ended or instance.life.state is TERMINATE:  # a checkpoint may have had it
                inlet.ended = True
            else:
                instance.life.box.end(inlet)
                instance.review()
        elif frame[1] in self.relays:
            self.relays[frame[1]].end()

    def _on_credit(self, frame: Frame, _: Sequence[Any]) -> None:
        if (outlet := self.outlets.get(frame[1])) is not None:
            was_full = outlet.full
            outlet.credit(frame[2])
            if type(outlet.port) is Relay:
                outlet.port.update()
            elif was_full and not outlet.full:
                self._freed(outlet, -1, 0)
        elif type(frame[1]) is tuple:
            self.streams.on_credit(frame[1], frame[2])

    def _on_refused(self, frame: Frame, _: Sequence[Any]) -> None:
        if (outlet := self.outlets.get(frame[1])) is not None:
            was_full = outlet.full
            outlet.close()
            if type(outlet.port) is Relay:
                outlet.port.update()
            else:
                self._freed(outlet, -was_full, 1)

    def _freed(self, outlet: Outlet, filled: int, closed: int) -> None:
        port = outlet.port
        port.changed(filled, closed)
        if port.instance.waits_for is port:
            self.pool.resume(port.instance.worker)
        port.instance.review()

    def _on_bulk(self, frame: Frame, buffers: Sequence[Any]) -> None:
        if (crew := self.crews.get(frame[1])) is not None:
            crew.receive_bulk(frame[2], frame[3], buffers)
