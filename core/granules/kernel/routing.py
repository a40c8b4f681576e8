"""Which receiver a message goes to, and when an edge holds its sender back."""

from collections.abc import Callable, Sequence
from typing import Any, Final, TypeAlias

from granules.kernel.credit import UNBOUNDED, Outlet, Sender
from granules.kernel.life import Life

Chooser: TypeAlias = Callable[[Any, int], int]
"""Gives the index, below a size, for a key."""

_CANDIDATES: Final = 32  # a spread compares this many receivers, so its cost stays flat


class Misrouted(ValueError):
    """A message does not fit its edge's route."""


class Port(Sender):
    """One instance's outlets along one edge.

    A full outlet holds the instance back. Where messages are spread, only all of them do.
    """

    __slots__ = ("full", "held", "index_of", "life", "name", "open", "outlets", "route", "turn")

    def __init__(
        self, life: Life, name: str, route: str | Chooser, index_of: Chooser, turn: int = 0
    ) -> None:
        self.life, self.name, self.route, self.index_of = life, name, route, index_of
        self.outlets: list[Outlet] = []
        self.open = self.full = 0  # counts of outlets
        self.held = False
        self.turn = turn

    def add(self, outlet: Outlet) -> Outlet:
        self.outlets.append(outlet)
        self.open += 1
        return outlet

    def changed(self, filled: int, closed: int) -> None:
        self.full += filled
        self.open -= closed
        held = self.full > 0 and (self.route != "spread" or self.full == self.open)
        if held != self.held:
            self.held = held
            self.life.hold(held)

    def is_shut(self) -> bool:
        """Whether its cycle has been found quiescent, though a receiver may still be running."""
        return self.outlets[0].ended and self.open > 0

    def only(self) -> Outlet | None:
        """Where every message without a key goes, if there is one such place."""
        plain = self.route in ("spread", "broadcast", "same")
        return self.outlets[0] if plain and len(self.outlets) == 1 else None

    def choose(self, key: Any, id: Any) -> Sequence[Outlet] | None:
        """The outlets for a message, or None for whichever is `least` when it is sent."""
        route, outlets = self.route, self.outlets
        if route == "spread":
            if key is not None:
                raise Misrouted(
                    f"edge {self.name!r} spreads its messages and would ignore the key: "
                    "connect it with route='key', or pick another edge with to="
                )
            # Copies of a message must meet at one receiver to be recognised.
            return None if id is None else (outlets[self.index_of(id, len(outlets))],)
        if route == "key":
            if key is None:
                raise Misrouted(f"edge {self.name!r} routes by key: pass key= to emit")
            return (outlets[self.index_of(key, len(outlets))],)
        if isinstance(route, str):
            return outlets
        index: Any = route(key, len(outlets))
        if not hasattr(index, "__index__") or not 0 <= index < len(outlets):
            raise Misrouted(
                f"the route of edge {self.name!r} gave {index!r}, "
                f"which is no index from 0 to {len(outlets) - 1}"
            )
        return (outlets[index],)

    def least(self) -> Outlet:
        """The outlet with least waiting. Equals take turns."""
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

    def step_back(self) -> None:
        """The last `least` was not used, and must cost nobody a turn."""
        self.turn -= 1
