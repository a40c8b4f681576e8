"""`JobStats`: a job's numbers as users get them, which print, explain themselves and give JSON."""

import json
from collections.abc import Mapping
from math import isfinite
from typing import Any

import attrs

from granules.diagnostics.explain import bottleneck, explain
from granules.diagnostics.tables import as_html, as_text
from granules.model.stats import (
    TOTALS,
    Bottleneck,
    InstanceStats,
    JobRecord,
    StackFrame,
    StageStats,
    Superstep,
)

_COMPUTED = {StageStats: TOTALS, InstanceStats: ["work"]}


@attrs.frozen(repr=False)
class JobStats(JobRecord):
    """What a job has done, as `job.stats()` returns it. It prints as a table.

    Attributes:
        id: The job's id.
        version: The version of Granules.
        state: As `job.state`.
        metadata: The dict that was passed to `submit`.
        submitted: When the job was submitted, in seconds since the epoch.
        started: When it started.
        ended: When it ended, or None while it runs.
        elapsed: The seconds for which it has run.
        stages: The counters of each stage and its instances, by the stage's name.
        edges: The counters of each edge.
        nodes: The counters of each node.
        cores: The number of rounds that can compute at once.
        oldest_round: The age of the oldest running round in seconds, or 0.
        checkpoints: The number of checkpoints that it has taken.
        checkpoint_age: The seconds since the last checkpoint, or since the start. It is None for a
            job that takes none.
        silent: What runs on nodes that do not answer. Their counters are the last that they gave.
    """

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self, explain(self))

    def explain(self) -> str:
        """A sentence that names the bottleneck, with its numbers and what to do."""
        return explain(self)

    @property
    def bottleneck(self) -> Bottleneck:
        """What `explain` says, with the stage and the edge that it blames."""
        return bottleneck(self)

    def to_dict(self) -> dict[str, Any]:
        """Every number, and each stage's totals, in the types that JSON has."""
        return dict(_plain(self))

    def to_json(self, indent: int | None = None) -> str:
        """`to_dict`, as text."""
        return json.dumps(self.to_dict(), indent=indent, allow_nan=False)


def _plain(value: Any) -> Any:
    """Metadata may hold anything. What JSON cannot becomes text."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if isfinite(value) else str(value)
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, Superstep | StackFrame):
        return value._asdict()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if (kind := type(value)).__module__ in (__name__, JobRecord.__module__):
        names = [*attrs.fields_dict(kind), *_COMPUTED.get(kind, ())]
        return {name: _plain(getattr(value, name)) for name in names}
    plain = value.tolist() if kind.__module__ == "numpy" else value
    return str(value) if type(plain) is kind else _plain(plain)
