"""Who tells whom in a barrier over frames, and the barrier that unites a gang's votes.

Few parties each tell every other. Many use dissemination: in each of log p hops, a party tells one
other all that it knows. A party cannot leave a step until all have entered it, so no note is ever
more than one step ahead of its receiver.
"""

from collections.abc import Callable
from typing import Final, TypeAlias

Note: TypeAlias = tuple[int, int, int]
"""The step, the hop, and the union of the votes that its sender knows of."""

FEW: Final = 8


def hops(size: int) -> list[list[int]]:
    """For each hop, the distances to the parties that one tells. It hears from as far behind."""
    if size <= FEW:
        return [list(range(1, size))]
    return [[1 << hop] for hop in range((size - 1).bit_length())]


def goes_by(distance: int, stride: int, size: int) -> bool:
    """Whether a parcel for the party `distance` ahead goes to the one `stride` ahead."""
    return distance == stride if size <= FEW else bool(distance & stride)


class Barrier:
    def __init__(self, me: int, size: int, send: Callable[[int, Note], None]) -> None:
        self.me, self.size, self.send, self.hops = me, size, send, hops(size)
        self.step = self.hop = self.votes = 0
        self.inside = False
        self.heard: dict[tuple[int, int], list[int]] = {}  # votes, by step and hop

    def awaited(self) -> bool:
        """Whether another party has entered the step that this one has not."""
        return bool(self.heard)

    def enter(self, votes: int) -> int | None:
        """Arrives. Returns the union of all votes, if that completes the step."""
        self.inside, self.hop, self.votes = True, 0, votes
        self._tell()
        return self._advance()

    def receive(self, note: Note) -> int | None:
        """As `enter`, for another party's note."""
        self.heard.setdefault((note[0], note[1]), []).append(note[2])
        return self._advance() if self.inside else None

    def _tell(self) -> None:
        for stride in self.hops[self.hop]:
            self.send((self.me + stride) % self.size, (self.step, self.hop, self.votes))

    def _advance(self) -> int | None:
        while len(self.heard.get((self.step, self.hop), ())) == len(self.hops[self.hop]):
            for votes in self.heard.pop((self.step, self.hop), ()):
                self.votes |= votes
            self.hop += 1
            if self.hop == len(self.hops):
                self.step += 1
                self.inside = False
                return self.votes
            self._tell()
        return None
