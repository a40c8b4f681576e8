"""Ending a stopped job's subscriptions one stage at a time, so that its own publishes arrive.

Which stage publishes to which is known only once it has happened. So a stage goes first if no
other is known to feed it, and then if it has had values, which must have come from outside.

Before that, the values that wait must show where they lead. In a wave, stages deal with what
they have been sent. The next wave is for the stages that those send to.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from math import inf
from time import monotonic
from typing import Final

from granules.kernel.ending import cycles
from granules.plugin.topics import is_pattern, matcher
from granules.wire.protocol.plan import JobPlan

LINGER: Final = 1.0  # seconds for which values may go round a cycle of stages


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

    def declared(self, plan: JobPlan) -> Iterator[tuple[int, int]]:
        """Each stage that has a stream as an output, with each that gets its topic."""
        for number, stage in enumerate(plan.stages):
            for listing in (data.listing for data in stage.datasets.values()):
                if listing.topic and listing.mode != "read":
                    for index in range(len(stage.ranks)):
                        topic = listing.topic[0].replace("{index}", str(index))
                        yield from ((number, target) for target in self.of(topic))


class Drain:
    def __init__(
        self,
        plan: JobPlan,
        ranks: Collection[int],
        subscribers: Subscribers,
        ask: Callable[[set[int]], None],
        end: Callable[[int], None],
    ) -> None:
        """`ask` starts a wave over some stages, and `end` ends one's subscriptions."""
        self.size, self.ask, self.end = len(plan.stages), ask, end
        self.edges = {(edge.source, edge.target) for edge in plan.edges}
        self.declared = set(subscribers.declared(plan))
        # One member's input brings the others' rounds.
        self.gangs = {(number, number) for number, stage in enumerate(plan.stages) if stage.gang}
        self.open = [number for number, stage in enumerate(plan.stages) if stage.subscribes]
        self.living: dict[int, Collection[int] | None] = dict.fromkeys(ranks)  # stages, by rank
        self.supplied: set[int] = set()
        self.moved: set[int] | None = None  # since the last wave, if there has been one
        self.unanswered: set[int] = set()  # ranks
        self.deadline = inf
        self.spent: set[tuple[int, int]] = set()  # links that no wave follows again

    def hear(
        self, rank: int, living: Collection[int], supplied: set[int], moved: set[int] | None
    ) -> None:
        """`moved` answers a wave: those of its stages that have had rounds since their last."""
        self.living[rank] = living
        self.supplied |= supplied
        if moved is not None:
            self.unanswered.discard(rank)
            self.moved = moved | (self.moved or set())

    def begin(self, feeds: set[tuple[int, int]]) -> None:
        """A job's only stage need not wait for its turn, unless it feeds itself."""
        if self.size == 1 and not (feeds or self.declared):
            self.open.clear()
            self.end(0)

    def advance(self, feeds: set[tuple[int, int]]) -> None:
        """Ends each stage whose turn has come: all that can end without the open ones has."""
        while self.open and not self.unanswered and None not in self.living.values():
            living = {stage for stages in self.living.values() for stage in stages or ()}
            if living - feeders(self.open, self.edges, 1).keys():
                return
            topics = feeds | self.declared
            links = self.edges | topics
            may_lose = len(self.open) > 1 or any(
                source in living and target in self.open for source, target in topics
            )
            if may_lose and (stages := self._stirred(links)):
                self.moved, self.unanswered = set(), set(self.living)
                self.ask(stages)
            else:
                supplied = self.supplied | {target for _, target in feeds}
                first = min(self._foremost(links), key=lambda stage: stage not in supplied)
                self.open.remove(first)
                self.moved = {first}
                self.end(first)

    def _foremost(self, links: set[tuple[int, int]]) -> list[int]:
        """The open stages that the fewest of them are known to feed."""
        fed = feeders(self.open, links, 2)  # itself, and another if there is any
        if all(len(fed[stage]) > 1 for stage in self.open):  # they publish in a circle
            fed = feeders(self.open, links, len(self.open))
        fewest = min(len(fed[stage]) for stage in self.open)
        return [stage for stage in self.open if len(fed[stage]) == fewest]

    def _stirred(self, links: set[tuple[int, int]]) -> set[int]:
        """The stages for the next wave. Once time is up, a cycle's links are followed only once."""
        if self.moved is None:
            self.deadline = monotonic() + LINGER
            return set(range(self.size))
        links = links | self.gangs
        used = {link for link in links if link[0] in self.moved} - self.spent
        if used and monotonic() > self.deadline:
            places = {stage: n for n, cycle in enumerate(cycles(links)) for stage in cycle}
            self.spent |= {(a, b) for a, b in used if places.get(a, -1) == places.get(b)}
        return {target for _, target in used}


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
