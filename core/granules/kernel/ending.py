"""Termination detection: finding a graph's cycles, and finding by counting that one is quiescent.

The same counts show that a job has come to rest for a checkpoint, or is stuck.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence

from granules.kernel.ballot import Ballot
from granules.kernel.credit import Inlet, Outlet
from granules.kernel.life import Life
from granules.kernel.routing import Port
from granules.kernel.state import TERMINATE
from granules.kernel.votes import HELD, STAYS, TIMER, VERDICT, WAIT


def cycles(edges: Iterable[tuple[int, int]]) -> list[frozenset[int]]:
    """The largest sets of stages in which each can reach every other, and itself."""
    after: dict[int, set[int]] = {}
    before: dict[int, set[int]] = {}
    for source, target in edges:
        after.setdefault(source, set()).add(target)
        before.setdefault(target, set()).add(source)
    # Kosaraju's algorithm: going backwards from the stage that a search left last stays in its set.
    seen: set[int] = set()
    left = [stage for start in after for stage in _search(start, after, seen)]
    seen.clear()
    sets = [frozenset(_search(start, before, seen)) for start in reversed(left)]
    found = {stage: one for one in sets for stage in one if one & after.get(stage, set())}
    return list(dict.fromkeys(found[stage] for stage in after if stage in found))


def _search(start: int, neighbours: dict[int, set[int]], seen: set[int]) -> Iterator[int]:
    """The unseen stages that `start` reaches, each as a depth-first search leaves it."""
    path = [] if start in seen else [(start, iter(neighbours.get(start, ())))]
    seen.add(start)
    while path:
        stage = next((one for one in path[-1][1] if one not in seen), None)
        if stage is None:
            yield path.pop()[0]
        else:
            seen.add(stage)
            path.append((stage, iter(neighbours.get(stage, ()))))


def traffic(outlets: Iterable[Outlet], inlets: Iterable[Inlet]) -> tuple[int, int]:
    """The messages sent and received. A watermark counts as one, as does a channel's end."""
    sent = sum(outlet.count + outlet.marks + outlet.ended for outlet in outlets)
    return sent, sum(inlet.count - inlet.earlier + inlet.marks + inlet.ended for inlet in inlets)


def is_passive(life: Life, ballot: Ballot | None, unfed: bool, now: float) -> bool:
    """Whether nothing but a message from inside its cycle will make an instance emit.

    A timer counts for good in an `unfed` cycle, whose source it is, and elsewhere until it has
    ticked for a while to no effect. A task whose rounds outlast its period never rests, so a round
    that only a tick brought is passive too, until something arrives or is taken.
    """
    if life.state is TERMINATE:
        return True
    resting = life.is_resting() and (not ballot or ballot.is_settled(now))
    if life.box.live or life.box.outer or (unfed and life.grid) or life.may_act_later():
        return False
    if not resting and (not life.grid or life.box.fresh):
        return False
    votes = life.votes(now) | (ballot.votes if ballot else 0 if resting else life.cause)
    return not votes & STAYS and VERDICT[votes & ~(HELD | TIMER)] == WAIT


def is_paused(life: Life, ballot: Ballot | None) -> bool:
    """Whether an instance that was told to pause has done so."""
    return life.state is TERMINATE or (life.is_resting() and (not ballot or ballot.is_held()))


def expects_more(life: Life, ballot: Ballot | None) -> bool:
    """Whether time, or something outside its job, may yet bring an instance a round."""
    return (not ballot or ballot.between) and life.may_wake()


class Cycle:
    """The members of a cycle that live on one node, and their channels to its other members."""

    def __init__(self, unfed: bool) -> None:
        self.unfed = unfed
        self.members: list[tuple[Life, Ballot | None]] = []
        self.inlets: list[Inlet] = []
        self.outlets: list[Outlet] = []
        self.feedback: list[Outlet] = []  # those that end when it is quiescent
        self.busy = 0  # who was busy last time, and most likely still is

    def join(self, life: Life, ballot: Ballot | None) -> None:
        self.members.append((life, ballot))

    def link(self, outlets: Sequence[Outlet], inlets: Sequence[Inlet], feedback: bool) -> None:
        self.outlets += outlets
        self.inlets += inlets
        for outlet in outlets:
            if isinstance(outlet.sender, Port):
                outlet.sender.life.join_loop(outlet)
        self.feedback += outlets if feedback else []

    def counts(self, now: float) -> tuple[int, int] | None:
        """Its `traffic`, or None while a member may send more."""
        for step in range(len(self.members)):
            at = (self.busy + step) % len(self.members)
            if not is_passive(*self.members[at], self.unfed, now):
                self.busy = at
                return None
        return traffic(self.outlets, self.inlets)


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
