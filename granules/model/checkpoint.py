"""How a job is checkpointed."""

import os
from datetime import timedelta
from pathlib import Path

import attrs

from granules.kernel.schedule import seconds
from granules.model.graph import whole_number


def _absolute(path: str | os.PathLike[str]) -> Path:
    return Path(path).absolute()


def _restarts(count: int) -> int:
    return whole_number("restarts", count, least=0)


def _pause(time: float | timedelta) -> float:
    return seconds(time)


@attrs.frozen
class Checkpoint:
    """A folder of the host, to save the job in `every` so often.

    A lost node sends the job back to its last checkpoint, at most `restarts` times with no progress
    between them, and a host that submits the same graph with the same folder resumes from it. With
    `replay`, the folder keeps the reports that have been taken too, and a job that resumes gives
    them all from the first.
    """

    path: Path = attrs.field(converter=_absolute)
    every: float = attrs.field(default=10, converter=_pause)
    restarts: int = attrs.field(default=3, converter=_restarts)
    replay: bool = attrs.field(default=False, kw_only=True)
