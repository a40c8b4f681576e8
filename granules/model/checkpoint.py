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
    """A folder of the host, to save the job in `every` so often.

    A lost node sends the job back to its last checkpoint, at most `restarts` times with no progress
    between them, and a host that submits the same graph with the same folder resumes from it. With
    `replay`, the folder keeps the reports that have been taken too, and a job that resumes gives
    them all from the first.

    With `upgrade`, it resumes under a changed graph too. `drop` names the stages whose state may go
    in that upgrade. It may also name an edge, or a dataset as `"stage.dataset"`.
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
