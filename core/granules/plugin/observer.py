"""The contract of an observer."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from granules.kernel.state import NEXT
from granules.model.errors import GraphError, unknown


class Event(NamedTuple):
    """Something that happened in a job. `time` is in seconds since the epoch.

    | `kind` | `detail` |
    | --- | --- |
    | `"started"`, `"ended"` | the `Job` |
    | `"initialize"`, `"activated"`, `"dormant"`, `"terminate"` | the instance's round |
    | `"error"` | a summary of what an instance raised |
    | `"dataset opened"`, `"dataset has data"`, `"dataset closed"` | the dataset's name |
    | `"node lost"` | what happened to it |
    | `"checkpoint"`, `"recovered"`, `"resumed"` | the checkpoint's number |
    | `"checkpoint failed"`, `"checkpoint damaged"`, `"checkpoint put off"` | why |
    | `"stats"` | the job's `JobStats`, for an observer that sets `stats_every` |
    | `"missed"` | how many events were dropped, as the observer was too slow |

    Attributes:
        kind: What happened, as in the table.
        time: When it happened.
        job: The job's id.
        stage: The name of the stage concerned, if any.
        instance: The index of the instance concerned, if any.
        detail: More about it, as in the table.
    """

    kind: str
    time: float
    job: str
    stage: str | None
    instance: int | None
    detail: Any


class Observer:
    """Hears what happens in a job. A function of an `Event` serves too.

    Each observer of a job is called in a thread of its own, in the host, so one that is slow or
    that raises harms neither the job nor the others.
    """

    transitions: Collection[str] = ()
    """The states whose entry it hears of, beside those that a task asks for."""

    trace: bool = False
    """Whether its jobs record each round for `Job.trace`, as if submitted with `trace=True`."""

    stats_every: float | None = None
    """Seconds between `"stats"` events, which have `oldest_round` and `checkpoint_age`."""

    def on_event(self, event: Event) -> None:
        """Is called with each event of the job, in order."""
        raise NotImplementedError


def check_observer(observer: Any) -> Any:
    if not callable(getattr(observer, "on_event", observer)) or isinstance(observer, type):
        raise GraphError(f"an observer is an Observer or a function, not {observer!r}")
    check_states(getattr(observer, "transitions", ()))
    return observer


def check_states(states: Iterable[str]) -> frozenset[str]:
    found = frozenset([states] if isinstance(states, str) else states)
    for state in found - NEXT.keys():
        raise GraphError(unknown("state", state, NEXT))
    return found
