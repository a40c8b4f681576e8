"""Putting the stacks of running rounds in order, and into words."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from granules.model.stats import RoundStack


class Stacks(list["RoundStack"]):
    """What `job.stacks()` returns: a list, the oldest first, that prints each stack."""

    def __repr__(self) -> str:
        return "\n\n".join(map(str, self)) or "No round is running."


def culprits_first(stacks: Iterable[RoundStack]) -> list[RoundStack]:
    """A round that waits for other instances is only a symptom."""
    return sorted(stacks, key=lambda stack: (stack.waits is not None, -stack.age))


def summary(stacks: Iterable[RoundStack], most: int = 3) -> str:
    """The likeliest causes of a wait, in one line. An instance's calls at one line come once."""
    found, places = culprits_first(stacks), dict[object, str]()
    for stack in found:
        if len(places) < most:
            places.setdefault((stack.stage, stack.index, stack.node, stack.line), stack.summary)
    more = [f"and {len(found) - len(places):,} more"] if len(found) > len(places) else []
    return "; ".join([*places.values(), *more])
