"""What a node has recorded for the dashboard's timeline. Times are in seconds since the epoch."""

from collections.abc import Iterable, Sequence
from typing import Final, NamedTuple, TypeAlias

KINDS: Final = ("round", "setup", "teardown", "compute", "exchange")

Span: TypeAlias = tuple[int, int, str, float, float]
"""A stage, an index, one of `KINDS`, a start and an end."""


class Track(NamedTuple):
    """A node's rounds or, with a `gang`, that stage's supersteps. It is `cut` if it filled up."""

    node: int
    gang: int | None
    since: float
    until: float
    cut: bool
    spans: Sequence[Span]
    unfinished: Sequence[Span]


def step_spans(
    stage: int, steps: Iterable[tuple[float, float, float, int]], epoch: float
) -> list[Span]:
    """`epoch` is added to the node's times."""
    spans: list[Span] = []
    for began, work, wait, _ in steps:
        entered = began + work + epoch
        spans.append((stage, 0, "compute", began + epoch, entered))
        spans.append((stage, 0, "exchange", entered, entered + wait))
    return spans
