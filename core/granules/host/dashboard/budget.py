"""How often the dashboard may ask, given what asking has cost."""

from math import inf
from time import monotonic
from typing import Final

SHARE: Final = 0.006
"""Of one core, for each of three budgets: samples, large jobs' counters, and jobs that ended."""

UNSEEN: Final = 2.0
"""A sample's whole cost, over the part that is measured. The rest is encoding and carrying it."""


class Budget:
    """The first cost is earned within `first` seconds, however high it is."""

    def __init__(self, first: float = inf) -> None:
        self._paid, self._longest = -inf, first

    def spend(self, cost: float) -> float:
        """Takes processor time, and returns the seconds that it takes to earn that."""
        pause, self._longest = min(cost * UNSEEN / SHARE, self._longest), inf
        self._paid = max(self._paid, monotonic()) + pause
        return pause

    def debt(self) -> float:
        """The seconds until all that was spent has been earned."""
        return max(self._paid - monotonic(), 0.0)
