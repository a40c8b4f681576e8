"""Finding a graph's cycles, and finding by counting that one has gone quiet."""

from collections.abc import Collection, Iterable


def cycles(edges: Iterable[tuple[int, int]]) -> list[frozenset[int]]:
    """The largest sets of stages in which each can reach every other, and itself."""
    after: dict[int, set[int]] = {}
    before: dict[int, set[int]] = {}
    for source, target in edges:
        after.setdefault(source, set()).add(target)
        before.setdefault(target, set()).add(source)
    found: list[frozenset[int]] = []
    for stage in after:
        if not any(stage in cycle for cycle in found):
            ahead = _reach(stage, after)
            if stage in ahead:
                found.append(frozenset(ahead & _reach(stage, before)))
    return found


def _reach(start: int, neighbours: dict[int, set[int]]) -> set[int]:
    seen: set[int] = set()
    todo = [start]
    while todo:
        new = neighbours.get(todo.pop(), set()) - seen
        seen |= new
        todo += new
    return seen


class Census:
    """Waves of counts, each taken from every node at a moment when it had nothing to do.

    One wave with as many messages received as sent proves nothing: nodes answer at different times,
    so a message counted at one end only can cancel another. If the next wave finds the same counts,
    then no node moved in between, and at that time nothing was on its way.
    """

    def __init__(self, nodes: Collection[int], waves: int = 2) -> None:
        self.nodes, self.waves = nodes, waves
        self.answers: dict[int, tuple[int, int] | None] = {}
        self.previous: dict[int, tuple[int, int] | None] = {}
        self.equal = 0  # balanced waves in a row that found the same counts

    def answer(self, node: int, counts: tuple[int, int] | None) -> bool:
        """Takes a node's sent and received counts, or None if it is busy. True ends the wave."""
        self.answers[node] = counts
        if len(self.answers) < len(self.nodes):
            return False
        wave, self.answers = self.answers, {}
        idle = [counts for counts in wave.values() if counts is not None]
        on_their_way = sum(sent - received for sent, received in idle)
        if len(idle) < len(wave) or on_their_way:
            self.equal = 0
        else:
            self.equal = self.equal + 1 if wave == self.previous else 1
        self.previous = wave
        return True

    @property
    def quiet(self) -> bool:
        return self.equal >= self.waves
