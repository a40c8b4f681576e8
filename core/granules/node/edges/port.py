"""Sending along one edge from one instance, and waiting for room."""

from collections.abc import Sequence
from math import inf
from typing import Any, Final

from granules.kernel.credit import BATCH, Outlet
from granules.kernel.routing import Chooser, Port
from granules.model.keys import index_of
from granules.node.instance import Instance

TURN: Final = 384 << 10
"""Bytes after which a sender lets its node's receivers run, while its records are in the cache."""


class EdgePort(Port):
    __slots__ = ("full_for", "full_since", "instance", "since_turn")

    def __init__(self, instance: Instance, name: str, route: str | Chooser) -> None:
        super().__init__(instance.life, name, route, index_of, instance.index)
        self.instance, self.since_turn = instance, 0
        self.full_for, self.full_since = 0.0, inf

    def connect(self, channel: int, rank: int, capacity: int, width: int = 1) -> Outlet:
        return self.add(Outlet(channel, rank, capacity, self, self.instance.links.unsent, width))

    def changed(self, filled: int, closed: int) -> None:
        if not filled and not closed:
            return
        instance, was_held = self.instance, self.held
        super().changed(filled, closed)
        if self.held != was_held:
            meter, now = instance.meter, instance.links.clock()
            self.full_for += max(now - self.full_since, 0)
            self.full_since = now if self.held else inf
            if not self.life.full:
                meter.end_hold(now)
        if filled <= 0:
            if instance.waits_for is self:
                instance.links.pool.resume(instance.worker)
            instance.review()

    def put(
        self,
        outlet: Outlet | None,
        encoded: Any,
        size: int,
        buffers: Sequence[Any],
        key: Any = None,
    ) -> None:
        """Sends to one outlet, or with None to the best. It is called without the node's lock."""
        if not buffers and (outlet or self.least()).push(encoded, size, False, key):
            return
        instance, links = self.instance, self.instance.links
        with links.lock:
            instance.check_live()
            links.flush()
            while (chosen := outlet or self.least()).full:
                instance.wait_for(self)
            chosen.push(encoded, size, True, key)
            if buffers:
                links.flush_outlet(chosen, buffers)
            links.pool.fill()
            self.since_turn += BATCH
            if self.since_turn >= TURN:
                self.since_turn = 0
                instance.give_way()
