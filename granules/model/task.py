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
        """Runs once on the node, before the first round. It may read, but not emit."""

    def run(self, ctx: Context) -> None:
        """One round."""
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
    """A description of data, which a plugin opens on the node. Made by `dataset`."""

    kind: str = attrs.field(validator=attrs.validators.instance_of(str))
    args: tuple[Any, ...]
    options: Mapping[str, Any]

    def __repr__(self) -> str:
        return f"dataset({self.kind!r}, ...)"  # the rest may hold a password


def dataset(kind: str, *args: Any, **options: Any) -> DatasetSpec:
    """Describes data of some `kind`. Its partitions are shared out among a stage's instances."""
    return DatasetSpec(kind, args, options)


@attrs.frozen(eq=False)
class Items:
    """Records that the host holds in memory, bound to a stage as a dataset is."""

    records: Sequence[Any]
