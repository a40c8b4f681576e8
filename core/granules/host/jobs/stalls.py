"""Finding that a gang's members disagree: all wait or have returned, and nothing is on its way."""

from collections.abc import Callable, Collection

from granules.kernel.ending import Census

Sites = dict[str, tuple[bool, str]]
"""By what members wait in: whether that is a call, and where the first of them stands."""


class Stall:
    """One gang's census, which goes on only for as long as every node stands still."""

    def __init__(self, ranks: Collection[int], probe: Callable[[int], None]) -> None:
        self.census, self.probe = Census(set(ranks)), probe
        self.asking = False
        self.sites: Sites = {}

    def suspect(self) -> None:
        if not self.asking:
            self.asking, self.sites = True, {}
            for rank in self.census.nodes:
                self.probe(rank)

    def hear(self, rank: int, counts: tuple[int, int] | None, sites: Sites) -> str | None:
        """Gives the places at which they disagree, once that is certain."""
        self.sites = sites | self.sites
        if not self.census.answer(rank, counts):
            return None
        self.asking = False
        if not self.census.equal or not any(waits for waits, _ in self.sites.values()):
            return None
        if not self.census.quiet:
            self.suspect()
            return None
        return ", but ".join(sorted(site for _, site in self.sites.values())[:4])
