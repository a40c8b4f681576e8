"""How a job is checkpointed."""

import os
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path

import attrs

from granules.kernel.schedule import seconds
from granules.model.errors import GraphError
from granules.model.graph import Stage, whole_number


def _absolute(path: str | os.PathLike[str]) -> Path:
    return Path(path).absolute()


def _restarts(count: int) -> int:
    return whole_number("restarts", count, least=0)


def _pause(time: float | timedelta) -> float:
    return seconds(time)


def names_to_drop(drop: str | Stage | Iterable[str | Stage]) -> tuple[str, ...]:
    given = drop if isinstance(drop, Iterable) and not isinstance(drop, str) else [drop]
    names = tuple(one.name if isinstance(one, Stage) else one for one in given)
    if not all(isinstance(name, str) for name in names):
        raise GraphError(f"drop takes the names of stages, not {drop!r}")
    return tuple(map(str.__str__, names))


@attrs.frozen
class Checkpoint:
    """Where and how often a job is saved, for `Runtime.submit(checkpoint=)`.

    A lost node sends the job back to its last checkpoint. A host that submits the same graph with
    the same folder resumes from it.

    Attributes:
        path: A folder on the host.
        every: The time between checkpoints, in seconds or as a `timedelta`.
        restarts: How often the job may go back, with no progress in between, before it fails.
        replay: Keeps the reports that have been taken too, so that a job that resumes gives them
            all from the first.
        upgrade: Lets the job resume under a changed graph.
        drop: The stages whose state may be discarded in that upgrade. It may also name an edge, or
            a dataset as `"stage.dataset"`.
    """

    path: Path = attrs.field(converter=_absolute)
    every: float = attrs.field(default=10, converter=_pause)
    restarts: int = attrs.field(default=3, converter=_restarts)
    replay: bool = attrs.field(default=False, kw_only=True)
    upgrade: bool = attrs.field(default=False, kw_only=True)
    drop: tuple[str, ...] = attrs.field(default=(), converter=names_to_drop, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if self.drop and not self.upgrade:
            raise GraphError("drop= is for an upgrade: pass upgrade=True too")
