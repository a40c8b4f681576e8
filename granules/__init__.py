"""Stateful tasks, streaming graphs and BSP gangs on all your cores."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from granules.kernel.schedule import Schedule, Trigger
from granules.model.context import Context, Group, Message, Upstream
from granules.model.errors import (
    Cancelled,
    CheckpointError,
    DatasetError,
    GranulesError,
    GraphError,
    NodeLost,
    NoSubscriber,
    TaskError,
)
from granules.model.graph import Edge, Graph, Stage
from granules.model.task import DatasetSpec, Task, dataset
from granules.model.version import VERSION

if TYPE_CHECKING:
    from granules.costmodel.calibration import Calibration
    from granules.costmodel.forecast import Loading, Prediction
    from granules.costmodel.formulas import Step
    from granules.diagnostics.view import JobStats
    from granules.host.cluster.cores import usable_cores
    from granules.host.job import Job, write_trace
    from granules.host.mapreduce import map_reduce_graph
    from granules.host.resident import Gang
    from granules.host.runtime import Runtime
    from granules.host.stream import Stream
    from granules.model.checkpoint import Checkpoint

__version__ = VERSION

__all__ = [
    "Calibration",
    "Cancelled",
    "Checkpoint",
    "CheckpointError",
    "Context",
    "DatasetError",
    "DatasetSpec",
    "Edge",
    "Gang",
    "GranulesError",
    "Graph",
    "GraphError",
    "Group",
    "Job",
    "JobStats",
    "Loading",
    "Message",
    "NoSubscriber",
    "NodeLost",
    "Prediction",
    "Runtime",
    "Schedule",
    "Stage",
    "Step",
    "Stream",
    "Task",
    "TaskError",
    "Trigger",
    "Upstream",
    "dataset",
    "map_reduce_graph",
    "usable_cores",
    "write_trace",
]

# Imports are most of the start-up time, so a node loads no host code and the host no node code.
_LATE = {
    "Calibration": "granules.costmodel.calibration",
    "Checkpoint": "granules.model.checkpoint",
    "Gang": "granules.host.resident",
    "Job": "granules.host.job",
    "JobStats": "granules.diagnostics.view",
    "Loading": "granules.costmodel.forecast",
    "Prediction": "granules.costmodel.forecast",
    "Runtime": "granules.host.runtime",
    "Step": "granules.costmodel.formulas",
    "Stream": "granules.host.stream",
    "map_reduce_graph": "granules.host.mapreduce",
    "usable_cores": "granules.host.cluster.cores",
    "write_trace": "granules.host.job",
}


def __getattr__(name: str) -> Any:
    if name not in _LATE:
        raise AttributeError(f"module 'granules' has no attribute {name!r}")
    return getattr(import_module(_LATE[name]), name)


def __dir__() -> list[str]:
    return __all__
