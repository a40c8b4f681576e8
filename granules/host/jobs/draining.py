"""Ending a stopped job's subscriptions one stage at a time, so that its own publishes arrive.

Which stage publishes to which is known only once it has happened. So a stage goes first if no
other is known to feed it, and then if it has had values, which must have come from outside.
"""

from collections.abc import Collection

from granules.wire.plan import JobPlan


class Drain:
    def __init__(self, plan: JobPlan, ranks: Collection[int]) -> None:
        self.edges = {(edge.source, edge.target) for edge in plan.edges}
        self.open = [number for number, stage in enumerate(plan.stages) if stage.subscribes]
        self.living: dict[int, Collection[int] | None] = dict.fromkeys(ranks)  # stages, by rank
        self.supplied: set[int] = set()

    def hear(self, rank: int, living: Collection[int], supplied: Collection[int]) -> None:
        self.living[rank] = living
        self.supplied.update(supplied)

    def next(self, feeds: set[tuple[int, int]]) -> int | None:
        """The stage whose turn has come: all that can end without the open ones has."""
        if not self.open or None in self.living.values():
            return None
        living = {stage for stages in self.living.values() for stage in stages or ()}
        if living - _after(self.open, self.edges) - set(self.open):
            return None
        fed = {stage: _after([stage], self.edges | feeds) - {stage} for stage in self.open}
        supplied = self.supplied | {target for _, target in feeds}
        first = min(self.open, key=lambda s: (sum(s in f for f in fed.values()), s not in supplied))
        self.open.remove(first)
        return first


def _after(stages: Collection[int], links: set[tuple[int, int]]) -> set[int]:
    found: set[int] = set()
    while new := {b for a, b in links if (a in found or a in stages) and b not in found}:
        found |= new
    return found
