"""A gang's vote between rounds, as one of its nodes takes part in it.

A round ends with a step of the gang's barrier, which unites the members' votes. So every node
reaches the same verdict on the next round. If that is to wait, any node whose votes change opens
the next ballot. The bits above the votes carry the members' watermarks.
"""

from collections.abc import Sequence
from typing import Final

from granules.kernel.barrier import Barrier
from granules.kernel.life import Life
from granules.kernel.votes import HELD, RUN, VERDICT, WAIT
from granules.kernel.watermark import Standing, standing_bits, standing_of

_BITS: Final = (len(VERDICT) - 1).bit_length()


class Ballot:
    def __init__(self, lives: Sequence[Life], barrier: Barrier) -> None:
        self.lives, self.barrier = lives, barrier
        self.between = self.started = False  # between rounds; past the first ballot
        self.cast = self.votes = 0  # this node's last votes, and the gang's
        self.ran = False  # whether the last verdict brought a round

    def is_resting(self) -> bool:
        """Whether the gang is between rounds, and this node is in no ballot."""
        return self.between and not self.barrier.inside

    def is_settled(self, now: float) -> bool:
        """Whether it rests, and `votes` still holds as far as this node knows."""
        return self.is_resting() and self._count(now) == self.cast

    def is_held(self) -> bool:
        """Whether it rests, and cannot run before this node votes again."""
        return self.started and self.is_resting() and bool(self.cast & HELD)

    def is_due(self, now: float) -> bool:
        """Of a gang that rests: whether this node must open a ballot, or join another's."""
        return self._count(now) != self.cast or self.barrier.awaited()

    def vote(self, now: float) -> int | None:
        """Casts the members' votes. Returns the gang's, if that completes the ballot."""
        self.between, self.cast = True, self._count(now)
        return self.barrier.enter(self.cast)

    def standing(self, votes: int) -> Standing | None:
        """The gang's event time in a completed ballot, if any member has a watermark."""
        return standing_of(votes >> _BITS, self.barrier.size) if votes >= len(VERDICT) else None

    def decide(self, votes: int, now: float) -> int:
        """Gives the verdict, to the members too."""
        votes &= len(VERDICT) - 1
        verdict = VERDICT[votes]
        self.votes, self.ran = votes, verdict == RUN
        if verdict != WAIT:
            self.between = False
            for life in self.lives:
                life.order(votes)
        elif not self.started:  # all are set up, so their grids start together
            self.started = True
            for life in self.lives:
                life.start(now)
        return verdict

    def _count(self, now: float) -> int:
        votes, timed = 0, False
        for life in self.lives:
            votes |= life.votes(now)
            timed |= life.watermark is not None
        if timed:
            votes |= standing_bits([one.watermark for one in self.lives], self.barrier.me) << _BITS
        return votes
