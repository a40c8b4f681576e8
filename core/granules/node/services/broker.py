"""The deployment's broker on a node, and a task's publishing to it."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from granules.model.errors import Cancelled
from granules.node.instance import Instance
from granules.node.links import Links
from granules.node.meter import Meter
from granules.plugin.broker import Broker
from granules.plugin.channels import Packed
from granules.wire.codec import encode
from granules.wire.protocol.channels import Ends
from granules.wire.protocol.frames import NOTE, Frame

if TYPE_CHECKING:
    from concurrent.futures import Future


class _Tally(threading.local):
    meter = Meter()  # of the instance that this thread publishes for


class NodeBroker(Ends):
    """It builds the broker at its first use, by a task or by a frame."""

    def __init__(self, links: Links) -> None:
        super().__init__(links.rank, links.lock, links.unsent)
        self.links, self.building = links, threading.Lock()
        self.built: Broker | None = None
        self.waiting: dict[Instance, Future[None]] = {}
        self.tally = _Tally()
        links.on_named = self._on_frame
        links.on(NOTE, self._on_frame)

    def broker(self) -> Broker:
        if self.built is None:
            with self.building:
                if self.links.pool.closing:
                    raise Cancelled("the node is closing")
                if self.built is None:
                    broker = self.links.settings.broker()
                    broker.attach(self)
                    self.built = broker
        return self.built

    def nodes(self) -> list[int]:
        return []

    def pack(self, value: Any) -> Packed:
        packed = encode(value)
        self.tally.meter.published_bytes += packed[1]
        return packed

    def send(self, rank: int, frame: Frame, buffers: Sequence[Any] = ()) -> None:
        self.links.send(rank, frame, buffers)
        if rank == self.rank and not self.links.pool.dispatching:
            self.links.pool.fill()

    def wait(self, instance: Instance, topic: str, publishing: Future[None]) -> None:
        """Holds a round, without its slot, until the broker has the values."""
        pool = self.links.pool

        def resume(_: object) -> None:
            with self.lock:
                if self.waiting.get(instance) is publishing and not pool.closing:
                    pool.resume(instance.worker)
                    pool.attend()

        publishing.add_done_callback(resume)
        try:
            with self.lock:
                self.waiting[instance] = publishing
                instance.check_live()
                while not publishing.done():
                    instance.wait_for(f"publishing to {topic!r}")
            publishing.result()
        finally:
            self.waiting.pop(instance, None)
            publishing.cancel()

    def waits_for_others(self, instance: Instance) -> bool:
        """Whether it waits in a publish for anything but its own job."""
        publishing = self.waiting.get(instance)
        return bool(publishing and self.broker().awaits(publishing) not in instance.job.claims)

    def close(self) -> None:
        with self.building:
            if self.built is not None:
                self.built.close()

    def _on_frame(self, frame: Frame, buffers: Sequence[Any]) -> None:
        if not self.links.pool.closing:
            self.broker()
            pool = self.links.pool
            was, pool.dispatching = pool.dispatching, True  # its caller starts what this queues
            try:
                self.handlers[frame[0]](frame, buffers)
            finally:
                pool.dispatching = was
