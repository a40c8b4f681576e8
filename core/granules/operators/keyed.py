"""The round that operators share, and the life of a key's state.

A key has one entry in `ctx.state`, and one watermark timer for the next time that the entry needs
attention. A round first serves the timers and then takes records, so no record meets an entry that
the watermark has overtaken.

A stop brings the watermark to infinity, but the service may be submitted again. So an entry that
would matter then is kept, and its timer is parked until the watermark is finite once more.
"""

from abc import ABC, abstractmethod
from math import inf
from typing import Any, Generic, TypeVar

import attrs

from granules import CheckpointError, Context, Task
from granules.operators.outputs import check_outputs
from granules.operators.records import Errors, Outlet


@attrs.define(slots=False)  # so that pickle saves it without a call of Python
class Entry:
    """What an operator holds for one key. Checkpoints store it, and its subclasses."""

    layout: str
    """The settings that it was made under, and cannot be read without."""

    due: float = attrs.field(default=inf, init=False)
    """The time of its timer."""

    kept_until: float = attrs.field(default=-inf, init=False)
    """It stays until the watermark is here, even with nothing more to give."""


E = TypeVar("E", bound=Entry)


class Keyed(ABC, Generic[E]):
    """One instance's work. It holds nothing that a checkpoint needs."""

    def __init__(self, ctx: Context, layout: str) -> None:
        self.ctx, self.layout, self.watermark = ctx, layout, -inf
        self.errors = Errors()
        self.give = Outlet(ctx, self.errors).give
        self.entries = ctx.state("entries")
        self._parked = ctx.state("parked timers")

    @abstractmethod
    def take(self) -> None:
        """Takes in the records that wait."""

    @abstractmethod
    def advance(self, key: Any, entry: E) -> float:
        """Does what the watermark allows. Gives the time at which there is more, or infinity."""

    def run(self) -> None:
        ctx, entries = self.ctx, self.entries
        watermark = self.watermark = ctx.watermark
        if watermark < inf and self._parked:
            for key, due in list(self._parked.items()):
                ctx.set_timer(key, watermark=due)
            self._parked.clear()
        for key in ctx.fired():
            entry = entries[key]
            due = self.advance(key, entry)
            if due == inf and entry.kept_until > watermark:
                due = entry.kept_until
            if due < inf:
                entry.due = due
                ctx.set_timer(key, watermark=due)
            elif self.is_cut_short():
                entry.due = self._parked[key] = entry.kept_until
            else:
                del entries[key]
        self.take()
        self.errors.raise_first()

    def is_cut_short(self) -> bool:
        """Whether the input has ended by a stop, so that more may come in a later run."""
        return self.watermark == inf and self.ctx.stopping

    def wake_by(self, key: Any, entry: E, due: float) -> None:
        if due < entry.due:
            entry.due = due
            self.ctx.set_timer(key, watermark=due)


class Operator(Task, ABC):
    """A task whose attributes are its settings alone, so that it can be upgraded and rescaled."""

    transient = ("_work",)

    @abstractmethod
    def layout(self, settings: dict[str, Any]) -> str:
        """Describes those of these attributes that the saved entries depend on."""

    @abstractmethod
    def begin(self, ctx: Context, layout: str) -> Keyed[Any]:
        """Makes what does an instance's work."""

    def setup(self, ctx: Context) -> None:
        check_outputs(self, Operator, ctx)
        self._work = self.begin(ctx, self.layout(vars(self)))

    def restored(self, ctx: Context) -> None:
        self._work = self.begin(ctx, self.layout(vars(self)))
        if entries := self._work.entries:
            self._check_layout(entries[next(iter(entries))].layout)

    def upgraded(self, ctx: Context, old: dict[str, Any]) -> None:
        self._check_layout(self.layout(vars(self) | old))

    def run(self, ctx: Context) -> None:
        self._work.run()

    def _check_layout(self, saved: str) -> None:
        if saved != (now := self.layout(vars(self))):
            raise CheckpointError(
                f"the saved state is of {saved}, and would give wrong results as {now}: change "
                "that back, or name the stage in drop= to start it afresh"
            )
