"""Finding instances that wait only for each other, in a job whose other instances move on.

Each instance that cannot move unaided states which ends of channels it has frozen, and which must
be frozen for it to stay so. Those whose needs are all met by the others will never move.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Final, TypeAlias

from granules.kernel.ending import traffic
from granules.kernel.life import Life
from granules.kernel.routing import Port
from granules.kernel.votes import HELD, VERDICT, WAIT

WAVES: Final = 6  # more than it takes to find that a whole job is stuck
MOST_ENDS: Final = 10_000  # that a node lists in one wave, so that a large job pays little
FULL: Final = -1

End: TypeAlias = tuple[int, int, int]
"""A channel's receiving node and id, and the messages that it has carried, or `FULL`."""

Blocked: TypeAlias = tuple[str, int, list[End], list[End]]
"""What an instance waits for in words, its round, the ends that it freezes, and those it needs."""


def held_sender(name: str, life: Life, port: Port, ports: Iterable[Port]) -> Blocked:
    """`port` is the one of its `ports` that has no room."""
    silent = [(o.rank, o.id, traffic([o], [])[0]) for one in ports for o in one.outlets]
    full = [(outlet.rank, outlet.id, FULL) for outlet in port.outlets if outlet.full]
    return f"{name} waits for room on edge {port.name!r}", life.round, silent, full


def idle_receiver(name: str, life: Life, rank: int, now: float) -> Blocked | None:
    """One that leaves a full edge alone, and that only a message can bring another round."""
    box = life.box
    if not (life.is_resting() and box.holds_sender()) or box.whole or life.timed or life.may_wake():
        return None
    if VERDICT[life.votes(now) & ~HELD] != WAIT or life.may_act_later():
        return None
    full = [(rank, i.id, FULL) for i in box.active if i.is_full()]
    silent = [(rank, i.id, traffic([], [i])[1]) for i in box.inlets if not i.ended]
    return (f"{name} takes nothing", life.round, full, silent) if silent else None


def deadlocked(blocked: list[Blocked]) -> list[Blocked]:
    while True:
        frozen = {end for _, _, freezes, _ in blocked for end in freezes}
        still = [
            (words, round, freezes, needs)
            for words, round, freezes, needs in blocked
            if needs and frozen.issuperset(needs)
        ]
        if len(still) == len(blocked):
            return still
        blocked = still


class Deadlock:
    """Nodes answer at different times, so it counts only once `WAVES` have found it unchanged."""

    def __init__(self, nodes: Collection[int]) -> None:
        self.nodes = nodes
        self.answers: dict[int, Sequence[Blocked]] = {}
        self.found: list[Blocked] = []
        self.equal = 0

    def answer(self, node: int, blocked: Sequence[Blocked]) -> list[str]:
        """Takes a node's blocked instances. Gives what those in a deadlock wait for, if any are."""
        self.answers[node] = blocked
        if len(self.answers) < len(self.nodes):
            return []
        wave, self.answers = self.answers, {}
        found = deadlocked([one for rank in sorted(wave) for one in wave[rank]])
        self.equal, self.found = self.equal + 1 if found == self.found else 1, found
        return [words for words, *_ in found] if self.equal >= WAVES else []
