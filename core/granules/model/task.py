"""Tasks, and descriptions of the data that they are given."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from granules.kernel.schedule import Schedule
from granules.model.context import Context


class Task:
    """An object that stays in a node's memory and runs in rounds.

    Each instance of a stage is a copy of the object that was given.
    """

    schedule: Schedule | None = None
    """When a round is due. None means on data if the task has inputs, and otherwise once."""

    transient: Sequence[str] = ()
    """Attributes that `setup` makes, and that are no part of the task's saved state."""

    observed: Sequence[str] = ()
    """The states whose entry the job's observers should hear of."""

    def setup(self, ctx: Context) -> None:
        """Runs once on the node, before the first round. It may read and report, but not emit.

        Make here what cannot be pickled, such as a connection. A task that holds such a thing stays
        on one thread.
        """

    def run(self, ctx: Context) -> None:
        """Does one round of work. An instance never runs two rounds at once."""
        raise NotImplementedError(f"{type(self).__name__} has no run(self, ctx) method")

    def restored(self, ctx: Context) -> None:
        """Runs after a recovery, once `setup` has run and the saved attributes are back."""

    def upgraded(self, ctx: Context, old: dict[str, Any]) -> None:
        """Runs in an upgrade that changes this task, before `restored`, to convert its state.

        `old` has the saved attributes. Those whose starting value has changed now have the new one,
        and the rest are back. If the stage's size has changed, all are as `setup` left them, and it
        runs once for each old instance, on one of the new. An exception refuses the upgrade.
        """

    def teardown(self, ctx: Context) -> None:
        """Runs once for every `setup` that succeeded, after a failure or a cancel too."""


@attrs.frozen(eq=False, repr=False)
class DatasetSpec:
    """A description of data, which a plugin opens on the node. `dataset` makes it.

    Attributes:
        kind: The name of the plugin's dataset, such as `"csv"`.
        args: Its positional arguments, such as paths.
        options: Its keyword arguments.
    """

    kind: str = attrs.field(validator=attrs.validators.instance_of(str))
    args: tuple[Any, ...]
    options: Mapping[str, Any]

    def __repr__(self) -> str:
        return f"dataset({self.kind!r}, ...)"  # the rest may hold a password


def dataset(kind: str, *args: Any, **options: Any) -> DatasetSpec:
    """Describes an input or an output, for `Graph.add(datasets=)`. Nothing is opened yet.

    An input's partitions are shared out among the stage's instances. These options are for every
    kind:

    - `mode`: `"read"` for an input, `"append"` for an output that keeps what is there, or
      `"replace"` for one that takes the old one's place when the job is done. By default it is an
      input if it exists, is followed or is a stream, and otherwise a new output.
    - `time`: a column, or a function of the record, that gives its event time in seconds or as a
      `datetime`.
    - `lateness`: how far the watermark stays behind a partition's latest time. The default is 0.
    - `idle`: how long a followed partition may be silent before it stops holding the watermark
      back. By default there is no limit.

    Args:
        kind: `"text"`, `"csv"`, `"jsonl"`, `"npy"`, `"files"`, `"sqlite"`, `"parquet"`, `"stream"`,
            `"kafka"`, `"mqtt"`, or a plugin's.
        *args: The paths, or the topic.
        **options: Those above, and those of the kind.
    """
    return DatasetSpec(kind, args, options)


@attrs.frozen(eq=False)
class Items:
    """Records that the host holds in memory, bound to a stage as a dataset is."""

    records: Sequence[Any]
