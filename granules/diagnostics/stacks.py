"""The records of running rounds, from what their nodes have sent."""

import linecache
from collections.abc import Iterable, Sequence

from granules.model.stats import RoundStack, StackFrame
from granules.wire.protocol.stacks import Running


class Stacks(list[RoundStack]):
    """What `job.stacks()` returns: a list, the oldest first, that prints each stack."""

    def __repr__(self) -> str:
        return "\n\n".join(map(str, self)) or "No round is running."


def round_stack(row: Running, stages: Sequence[str]) -> RoundStack:
    stage, index, node, what, age, waits, (places, own) = row
    frames = tuple(StackFrame(*at, linecache.getline(at[0], at[1]).strip()) for at in places)
    name, line = None if stage is None else stages[stage], None if own is None else frames[own]
    return RoundStack(name, index, node, what, age, frames, line, waits)


def culprits_first(stacks: Iterable[RoundStack]) -> list[RoundStack]:
    """A round that waits for other instances is only a symptom."""
    return sorted(stacks, key=lambda stack: (stack.waits is not None, -stack.age))


def summary(stacks: Iterable[RoundStack], most: int = 3) -> str:
    """The likeliest causes of a wait, in one line."""
    found = culprits_first(stacks)
    more = [f"and {len(found) - most:,} more"] if len(found) > most else []
    return "; ".join([stack.summary for stack in found[:most]] + more)
