"""The contract of an observer."""

from collections.abc import Collection
from typing import Any, NamedTuple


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
    | `"checkpoint failed"`, `"checkpoint damaged"` | why |
    | `"missed"` | how many events were dropped, as the observer was too slow |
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

    def on_event(self, event: Event) -> None:
        raise NotImplementedError
