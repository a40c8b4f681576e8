"""One instance's side of one edge: which receiver a message goes to, and waiting for room."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import inf
from typing import TYPE_CHECKING, Any, Final

from granules.kernel.credit import UNBOUNDED, Outlet
from granules.model.errors import GraphError
from granules.wire.keys import index_of

if TYPE_CHECKING:
    from granules.node.instance import Instance

_CANDIDATES: Final = 32  # a spread compares this many receivers, so its cost stays flat


class Port:
    __slots__ = (
        "full",
        "full_for",
        "full_since",
        "held",
        "instance",
        "name",
        "open",
        "outlets",
        "route",
        "turn",
    )

    def __init__(
        self, instance: Instance, name: str, route: str | Callable[[Any, int], int]
    ) -> None:
        self.instance, self.name, self.route = instance, name, route
        self.outlets: list[Outlet] = []
        self.open = self.full = 0  # counts of outlets
        self.held = False
        self.full_for, self.full_since = 0.0, inf
        self.turn = instance.index

    def add(self, channel: int, rank: int, capacity: int) -> Outlet:
        outlet = Outlet(channel, rank, capacity, self)
        self.outlets.append(outlet)
        self.open += 1
        return outlet

    def changed(self, filled: int, closed: int = 0) -> None:
        """Outlets have become full, or stopped being so, or have closed."""
        self.full += filled
        self.open -= closed
        held = self.full > 0 and (self.route != "spread" or self.full == self.open)
        if held != self.held:
            self.held = held
            life, meter, now = self.instance.life, self.instance.meter, self.instance.node.clock()
            life.held += 1 if held else -1
            self.full_for += max(now - self.full_since, 0)
            self.full_since = now if held else inf
            if life.held == self.instance.paused:
                meter.held += max(now - meter.held_since, 0)
                meter.held_since = inf

    def choose(self, key: Any, id: Any) -> Sequence[Outlet] | None:
        """The outlets for a message, or None for whichever has least waiting."""
        route, outlets = self.route, self.outlets
        if route == "spread":
            if key is not None:
                raise GraphError(
                    f"edge {self.name!r} spreads its messages and would ignore the key: "
                    "connect it with route='key', or pick another edge with to="
                )
            # Copies of a message must meet at one receiver to be recognised.
            return None if id is None else (outlets[index_of(id, len(outlets))],)
        if route == "key":
            if key is None:
                raise GraphError(f"edge {self.name!r} routes by key: pass key= to emit")
            return (outlets[index_of(key, len(outlets))],)
        if isinstance(route, str):
            return outlets
        index = route(key, len(outlets))
        if not hasattr(index, "__index__") or not 0 <= index < len(outlets):
            raise GraphError(
                f"the route of edge {self.name!r} gave {index!r}, "
                f"which is no index from 0 to {len(outlets) - 1}"
            )
        return (outlets[index],)

    def put(self, outlet: Outlet | None, encoded: Any, size: int, buffers: Sequence[Any]) -> None:
        """Sends to one outlet, or with None to the best. It is called without the node's lock."""
        instance = self.instance
        node = instance.node
        chosen = outlet or self._least()
        if chosen.emitted < chosen.mark and not buffers:
            chosen.emitted += size
            chosen.pending.append(encoded)
            if not chosen.dirty:
                chosen.dirty = True
                node.dirty.append(chosen)
            return
        with node.lock:
            node.flush()
            instance.check_live()
            while (chosen := outlet or self._least()).full:
                instance.wait_for(self)
            chosen.emitted += size
            chosen.pending.append(encoded)
            if buffers:
                node.flush_outlet(chosen, buffers)
            elif not chosen.dirty:
                chosen.dirty = True
                node.dirty.append(chosen)
            node.pool.fill()

    def _least(self) -> Outlet:
        outlets = self.outlets
        turn = self.turn = (self.turn + 1) % len(outlets)
        best, least = outlets[turn], UNBOUNDED
        for step in range(len(outlets)):
            outlet = outlets[turn - step]
            waiting = outlet.emitted - outlet.returned
            if waiting < least and not outlet.closed:
                best, least = outlet, waiting
            if not least or (step >= _CANDIDATES and least < outlet.capacity):
                break
        return best
