"""The keywords that one call passes on to another, so that a type checker can check them.

Only type checkers import this file.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, Protocol, TypeAlias, TypedDict

from granules.kernel.schedule import Schedule
from granules.model.checkpoint import Checkpoint
from granules.model.graph import Bindings, OnError, Placement
from granules.model.task import DatasetSpec
from granules.plugin.launcher import Launcher
from granules.plugin.observer import Event


class _HasOnEvent(Protocol):
    def on_event(self, event: Event, /) -> object: ...


_Observer: TypeAlias = _HasOnEvent | Callable[[Event], object] | None
Observers: TypeAlias = _Observer | Sequence[_Observer]


class RuntimeOptions(TypedDict, total=False):
    """The options of `Runtime`."""

    nodes: int | Sequence[str] | None
    threads: int | None
    transport: str | None
    launcher: str | Launcher | None
    secret: str | os.PathLike[str] | None
    plugins: Iterable[object]
    node_timeout: float | timedelta
    datasets: Mapping[str, DatasetSpec] | None
    streams: Mapping[str, Any] | None


class _AnyStage(TypedDict, total=False):
    name: str | None
    datasets: Bindings | Sequence[str] | None
    placement: Placement


class StageOptions(_AnyStage, total=False):
    """The options of `Graph.add` that `Job.update` takes. Its `timeout` is its own."""

    instances: int
    schedule: Schedule | None
    gang: bool
    on_error: OnError


class TaskOptions(StageOptions, total=False):
    """The options of `Graph.add`."""

    timeout: float | timedelta | None


class _AnyJob(TypedDict, total=False):
    seed: int | None
    stop_after: float | timedelta | None
    observer: Observers
    metadata: Mapping[str, Any] | None
    trace: bool


class JobOptions(_AnyJob, total=False):
    """The options of `Runtime.submit` for a graph."""

    checkpoint: Checkpoint | str | os.PathLike[str] | None


class SubmitOptions(JobOptions, TaskOptions, total=False):
    """The options of `Runtime.submit` for a lone task."""


class _AnyGang(_AnyJob, _AnyStage, total=False):
    on_error: Literal["fail"]


class GangOptions(_AnyGang, total=False):
    """The options of `Runtime.gang`."""

    timeout: float | timedelta | None


class BspOptions(_AnyGang, JobOptions, total=False):
    """The options of `Runtime.bsp`."""
