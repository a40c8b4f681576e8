"""Reading the partitions of a finite dataset side by side, the earliest in event time first."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import closing, suppress
from math import inf
from typing import TYPE_CHECKING, Final

from granules.node.data.parts import Part
from granules.plugin.dataset import Dataset

if TYPE_CHECKING:
    from granules.node.data.timeline import Timeline

MOST_OPEN: Final = 64


class ByTime:
    """A look at its first record gives each partition a watermark before it is read."""

    def __init__(self, dataset: Dataset, timeline: Timeline, parts: Collection[Part]) -> None:
        self.timeline = timeline
        self.opened: set[Part] = set()
        for part in parts if len(parts) > 1 else ():
            if self.latest(part) == -inf:
                with (
                    suppress(Exception),  # it comes again when the partition is read
                    closing(dataset.open(part.partition, part.cursor, lambda: None)) as reader,
                ):
                    if len(records := reader.read(1).records):
                        timeline.foresee(part.partition.name, timeline.latest_in(records))

    def latest(self, part: Part) -> float:
        return self.timeline.latest(part.partition.name)

    def may_stay_open(self, part: Part, ended: bool) -> bool:
        """Of a partition that has just been read."""
        self.opened.discard(part)
        if not ended and len(self.opened) < MOST_OPEN:
            self.opened.add(part)
        return part in self.opened
