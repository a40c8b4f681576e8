"""What all shapes of window share: the user's functions, and the way in and out."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Final, NamedTuple, TypeAlias

from granules import Context
from granules.operators.keyed import E, Keyed
from granules.operators.records import Batch, Field, Intake
from granules.operators.shapes import Window
from granules.operators.times import bounds, kind_of

Combine: TypeAlias = Callable[[Any, Any], Any]

ATOMS: Final = frozenset({bool, bytes, complex, float, int, str, type(None)})


class Functions(NamedTuple):
    """The arguments of `Windows`, less the shape."""

    time: Field
    key: Field | None
    start: Callable[[], Any]
    fold: Combine
    merge: Combine | None


def _returning(combine: Combine) -> Combine:
    """For a function that may change its first argument and return nothing, like `list.append`."""

    def combined(value: Any, other: Any) -> Any:
        result = combine(value, other)
        return value if result is None else result

    return combined


class Folding(Keyed[E]):
    def __init__(self, ctx: Context, layout: str, functions: Functions) -> None:
        super().__init__(ctx, layout)
        time, key, self.start, self.fold, self.merge = functions
        self.watermark_of: Callable[[Any], float] | None = None  # just after an upgrade
        self._intake = Intake(ctx, self.errors, time, key)
        if type(self.start()) not in ATOMS | {tuple, frozenset}:
            self.fold = _returning(self.fold)
            self.merge = self.merge and _returning(self.merge)

    @abstractmethod
    def add(self, batch: Batch) -> None:
        """Puts each record in its windows."""

    def take(self) -> None:
        self.watermark_of = self.ctx.watermark_by_key
        if (batch := self._intake.from_edge(None)).records:
            self.add(batch)
        for name in self.ctx.input_names:
            if (batch := self._intake.from_dataset(name)).records:
                self.add(batch)

    def kind_of(self, record: Any) -> str:
        return kind_of(self._intake.raw_time(record))

    def give_window(
        self, key: Any, kind: str, start: float, end: float, value: Any, late: bool
    ) -> None:
        first, last = bounds(kind, start, end)
        self.give(tuple.__new__(Window, (key, first, last, value, late)), key)
