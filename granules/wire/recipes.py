"""The tasks behind `rt.map_reduce` and `rt.bsp`. The host builds them, and nodes import them."""

from collections.abc import Callable, Iterable
from typing import Any, Final, NamedTuple

from granules.model.context import Context
from granules.model.keys import index_of
from granules.model.task import Task

MOST_KEYS: Final = 200_000
"""A map passes its table on at this size, so that its memory stays flat."""


def _fold(
    table: dict[Any, Any], pairs: Iterable[tuple[Any, Any]], reducer: Callable[[Any, Any], Any]
) -> None:
    for key, value in pairs:
        table[key] = reducer(table[key], value) if key in table else value


def by_index(key: int, size: int) -> int:
    return key


class Map(Task):
    def __init__(
        self,
        mapper: Callable[[Any], Iterable[tuple[Any, Any]]],
        reducer: Callable[[Any, Any], Any],
        reducers: int,
    ) -> None:
        self.mapper, self.reducer, self.reducers = mapper, reducer, reducers
        self.table: dict[Any, Any] = {}

    def run(self, ctx: Context) -> None:
        for record in ctx.read("data"):
            _fold(self.table, self.mapper(record), self.reducer)
        if ctx.inputs_ended or len(self.table) >= MOST_KEYS:
            parts: list[dict[Any, Any]] = [{} for _ in range(self.reducers)]
            for key, value in self.table.items():
                parts[index_of(key, self.reducers)][key] = value
            self.table = {}
            for index, part in enumerate(parts):
                ctx.emit(part, key=index, final=ctx.inputs_ended)


class Reduce(Task):
    def __init__(self, reducer: Callable[[Any, Any], Any]) -> None:
        self.reducer = reducer
        self.table: dict[Any, Any] = {}

    def run(self, ctx: Context) -> None:
        for part in ctx.receive():
            _fold(self.table, part.items(), self.reducer)
        if ctx.inputs_ended:
            ctx.report(self.table)


class Reported(NamedTuple):
    """A report from inside a program, whose other reports are what its members return."""

    value: Any


class Program:
    """One member of `rt.bsp`."""

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.__wrapped__, self.args = fn, args

    def __call__(self, ctx: Any) -> None:
        ctx.aside = True
        returned = self.__wrapped__(ctx, *self.args)
        ctx.aside = False
        ctx.report((ctx.index, returned))


class Resident:
    """One member of `rt.gang`."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def __call__(self, ctx: Any) -> None:
        ctx.serve_calls(self.model)
