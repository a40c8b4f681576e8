"""Every error that Granules raises on purpose."""

from collections.abc import Iterable, Mapping


class GranulesError(Exception):
    """The base of all of them."""


class GraphError(GranulesError, ValueError):
    """A graph, or a use of it inside a task, that cannot work."""


class OptionError(GraphError, TypeError):
    """A keyword that the call does not take."""


class DatasetError(GranulesError):
    """Input that cannot be read, or output that cannot be written. One line names the cause.

    `outage` says that the store or broker is at fault, and not the records that it was given.
    """

    def __init__(self, *args: object, outage: bool = False) -> None:
        super().__init__(*args)
        self.outage = outage


class CheckpointError(GranulesError):
    """A checkpoint cannot be taken, written or resumed from.

    `other_graph` says that the folder is sound, and was refused for how the graph has changed.
    """

    def __init__(self, *args: object, other_graph: bool = False) -> None:
        super().__init__(*args)
        self.other_graph = other_graph


class NodeLost(GranulesError):
    """A node died, fell silent or could not be reached."""


class NoSubscriber(GranulesError):
    """A value was published to a topic that no running task subscribes to."""


class Cancelled(GranulesError):
    """The job was cancelled. In a task, `emit` and `sync` raise this to end the round."""


class TaskError(GranulesError):
    """A task raised. `__cause__` is the original exception, where that could travel."""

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
