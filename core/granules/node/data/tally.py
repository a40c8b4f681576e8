"""Whether an instance has done its work, which decides if its job may replace an output."""

from typing import Any

import attrs


@attrs.define
class Tally:
    """Its fields belong to the stored format of checkpoints."""

    fed: int = 0  # rounds that took input, counted under `on_error="continue"`
    spoiled: int = 0  # those of them that failed
    batched: bool = False  # one failed with several records, and may have passed some
    gave: bool = False  # it has emitted, reported, published or written
    last_fed: int = -1
    first_error: str = ""
    cut: bool = False  # a stop left finite work undone

    def save(self) -> dict[str, Any]:
        return attrs.asdict(self)

    def feed(self, round: int) -> None:
        self.fed += round != self.last_fed
        self.last_fed = round

    def has_worked(self) -> bool:
        return self.fed > self.spoiled or (self.batched and self.gave)

    def doubt(self) -> None:
        """Its records fail in later rounds than take them, so only a result shows success."""
        self.spoiled, self.batched = self.fed, True

    def fail(self, round: int, records: int, summary: str) -> None:
        self.batched |= records > 1
        self.spoiled += round == self.last_fed
        self.first_error = self.first_error or summary
