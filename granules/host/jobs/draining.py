"""Ending a stopped job's subscriptions one stage at a time, so that its own publishes arrive.

Which stage publishes to which is known only once it has happened. So a stage goes first if no
other is known to feed it, and then if it has had values, which must have come from outside.
"""

from collections.abc import Collection, Iterable, Iterator

from granules.plugin.topics import is_pattern, matcher
from granules.wire.protocol.plan import JobPlan


class Subscribers:
    """The stages of a job that subscribe, by topic."""

    def __init__(self, plan: JobPlan) -> None:
        self.stages: dict[str, list[int]] = {}
        for number, stage in enumerate(plan.stages):
            for data in stage.inputs:
                if data.listing.topic:
                    self.stages.setdefault(data.listing.topic[0], []).append(number)
        self.patterns = {topic: matcher(topic) for topic in self.stages if is_pattern(topic)}

    def of(self, topic: str) -> Iterator[int]:
        """Those that get a topic. `*` stands for any."""
        fitting = [pattern for pattern, one in self.patterns.items() if one.fullmatch(topic)]
        for own in self.stages if topic == "*" else [topic, *fitting]:
            yield from self.stages.get(own, ())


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
        if living - feeders(self.open, self.edges, 1).keys():
            return None
        links = self.edges | feeds
        fed = feeders(self.open, links, 2)  # itself, and another if there is any
        if all(len(fed[stage]) > 1 for stage in self.open):  # they publish in a circle
            fed = feeders(self.open, links, len(self.open))
        supplied = self.supplied | {target for _, target in feeds}
        first = min(self.open, key=lambda stage: (len(fed[stage]), stage not in supplied))
        self.open.remove(first)
        return first


def feeders(
    starts: Collection[int], links: Iterable[tuple[int, int]], most: int
) -> dict[int, set[int]]:
    """For each stage that `starts` are or lead to, up to `most` of those that do."""
    after: dict[int, list[int]] = {}
    for source, target in links:
        after.setdefault(source, []).append(target)
    found = {start: {start} for start in starts}
    todo = [(start, start) for start in starts]
    while todo:
        stage, start = todo.pop()
        for target in after.get(stage, ()):
            if start not in (known := found.setdefault(target, set())) and len(known) < most:
                known.add(start)
                todo.append((target, start))
    return found
