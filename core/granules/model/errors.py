"""Every error that Granules raises on purpose."""

from collections.abc import Iterable, Mapping


class GranulesError(Exception):
    """The base of every error that Granules raises on purpose."""


class GraphError(GranulesError, ValueError):
    """A graph, an option or a call on `ctx` that cannot work."""


class OptionError(GraphError, TypeError):
    """A keyword that the call does not take."""


class DatasetError(GranulesError):
    """Input that cannot be read, or output that cannot be written. One line names the cause.

    If a task's read raises it, the job fails with a `TaskError` whose cause it is.

    Attributes:
        outage: Whether the store or broker is at fault, and not the records that it was given.
    """

    def __init__(self, *args: object, outage: bool = False) -> None:
        super().__init__(*args)
        self.outage = outage


class CheckpointError(GranulesError):
    """A checkpoint cannot be taken, written or resumed from.

    Attributes:
        other_graph: Whether the folder is sound, and was refused because the graph has changed.
    """

    def __init__(self, *args: object, other_graph: bool = False) -> None:
        super().__init__(*args)
        self.other_graph = other_graph


class NodeLost(GranulesError):
    """A node died, fell silent or could not be reached.

    The node is replaced, so the runtime can take the next job.
    """


class NoSubscriber(GranulesError):
    """A value was published to a topic that no running task subscribes to."""


class Cancelled(GranulesError):
    """The job was cancelled. In a task, `emit` and `sync` raise this to end the round."""


class TaskError(GranulesError):
    """A task raised. `__cause__` is the original exception, where that could travel.

    Attributes:
        stage: The name of the task's stage.
        index: The number of the instance.
        round: The number of the round.
        traceback: The traceback on the node, as text.
    """

    def __init__(
        self,
        summary: str,
        stage: str | None = None,
        index: int | None = None,
        round: int | None = None,
        traceback: str = "",
    ) -> None:
        super().__init__(summary)
        self.stage = stage
        self.index = index
        self.round = round
        self.traceback = traceback
        if traceback:
            self.add_note(f"\nOn the node:\n{traceback.rstrip()}")


def unknown(
    what: str, name: object, known: Iterable[str], synonyms: Mapping[str, str] | None = None
) -> str:
    """The message for a name that is not among the `known` ones, to which `synonyms` lead."""
    from difflib import get_close_matches

    names = sorted(known)
    meant = (synonyms or {}).get(str(name).lower())
    if close := [meant] if meant else get_close_matches(str(name), names, n=1):
        return f"unknown {what} {name!r}: did you mean {close[0]!r}?"
    return f"unknown {what} {name!r}: there are {', '.join(map(repr, names)) or 'none'}"
