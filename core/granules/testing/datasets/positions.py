"""For the suite of datasets: reading through changes of size, and in the order of event time."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple

from granules.plugin import Batch, Dataset, Partition, Position, Reader
from granules.testing.checks import require

Batches = Callable[[Reader, int | None], Iterable[Batch]]
"""Reads with a limit, for as long as there is more."""


def read_on(
    dataset: Dataset, position: Position, batches: Batches, reads: int | None
) -> tuple[Position, list[Batch]]:
    """Makes so many small reads, or with None reads all there is."""
    if position.ended or reads == 0:
        return position, []
    with closing(dataset.open(position.partition, position.cursor, lambda: None)) as reader:
        found = list(islice(batches(reader, reads and 2), reads))
    ended = not (found[-1].more or dataset.follow)
    return Position(position.partition, found[-1].cursor, ended), found


class _Step(NamedTuple):
    origin: str
    counts: dict[str, int]  # of each origin's records, before it
    announced: set[str] | None  # the origins that the reader had named before it


def read_by_origin(
    dataset: Dataset, partitions: Sequence[Partition], batches: Batches, limit: int | None
) -> dict[str, list[Any]]:
    """Each origin's batches. A record's time is taken to be its number in its origin."""
    found: dict[str, list[Any]] = defaultdict(list)
    for partition in partitions:
        with closing(dataset.open(partition, None, lambda: None)) as reader:
            _check_order(_steps(reader, batches(reader, limit), found))
    return dict(found)


def _steps(reader: Reader, batches: Iterable[Batch], found: dict[str, list[Any]]) -> list[_Step]:
    counts: dict[str, int] = {}
    steps, announced = [], None
    reader.order_by(lambda origin: counts.get(origin, float("-inf")))
    for batch in batches:
        if (origins := reader.origins()) is None:
            return []
        if len(batch.records):
            require(isinstance(origin := reader.origin, str), f"a batch's origin is {origin!r}")
            steps.append(_Step(str(origin), dict(counts), announced))
            found[str(origin)].append(batch.records)
            counts[str(origin)] = counts.get(str(origin), 0) + len(batch.records)
        announced = set(origins)
    return steps


def _check_order(steps: list[_Step]) -> None:
    for at, (origin, counts, announced) in enumerate(steps):
        for later in {step.origin for step in steps[at:]}:
            require(
                announced is None or later in announced,
                f"{later!r} had records waiting, but was not among the origins",
            )
            require(
                counts.get(origin, 0) <= counts.get(later, 0),
                f"{origin!r} was read first, though {later!r} was further behind",
            )
