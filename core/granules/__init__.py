"""Stateful tasks, streaming graphs and BSP gangs on all your cores."""

from granules.late import late_names
from granules.model.version import VERSION

TYPE_CHECKING = False  # `typing` takes longer to import than all the rest of this
if TYPE_CHECKING:
    from granules.costmodel.calibration import Calibration
    from granules.costmodel.forecast import Loading, Prediction
    from granules.costmodel.formulas import Step
    from granules.diagnostics.view import JobStats
    from granules.host.cluster.cores import usable_cores
    from granules.host.job import Job, write_trace
    from granules.host.mapreduce import map_reduce_graph
    from granules.host.recovery.summary import describe_checkpoint
    from granules.host.resident import Gang
    from granules.host.runtime import Runtime
    from granules.host.stream import Stream
    from granules.kernel.schedule import Schedule, Trigger
    from granules.model.checkpoint import Checkpoint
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
    from granules.model.times import epoch_seconds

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
    "describe_checkpoint",
    "epoch_seconds",
    "map_reduce_graph",
    "usable_cores",
    "write_trace",
]

# Imports are most of the start-up time, so each name is imported when it is first used.
_HOMES = {
    "costmodel.calibration": "Calibration",
    "costmodel.forecast": "Loading Prediction",
    "costmodel.formulas": "Step",
    "diagnostics.view": "JobStats",
    "host.cluster.cores": "usable_cores",
    "host.job": "Job write_trace",
    "host.mapreduce": "map_reduce_graph",
    "host.recovery.summary": "describe_checkpoint",
    "host.resident": "Gang",
    "host.runtime": "Runtime",
    "host.stream": "Stream",
    "kernel.schedule": "Schedule Trigger",
    "model.checkpoint": "Checkpoint",
    "model.context": "Context Group Message Upstream",
    "model.errors": "Cancelled CheckpointError DatasetError GranulesError GraphError NodeLost "
    "NoSubscriber TaskError",
    "model.graph": "Edge Graph Stage",
    "model.task": "DatasetSpec Task dataset",
    "model.times": "epoch_seconds",
}
if not TYPE_CHECKING:  # a type checker that saw it would accept any misspelt name
    __getattr__ = late_names(globals(), _HOMES)


def __dir__() -> list[str]:
    return __all__
