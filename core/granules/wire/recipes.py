"""The tasks behind `rt.map_reduce` and `rt.bsp`. The host builds them, and nodes import them."""

import pickle
from collections.abc import Callable
from typing import Any, Final, NamedTuple

from granules.model.context import Context
from granules.model.errors import GraphError
from granules.model.keys import index_of, indices_of
from granules.model.task import Task
from granules.wire.codec import PLAIN, pickle_flat
from granules.wire.folding import fold

MOST_KEYS: Final = 200_000
"""A map passes its table on at this size, so that its memory stays flat."""

MANY_KEYS: Final = 20_000
"""Enough to be worth importing numpy for."""


def by_index(key: int, size: int) -> int:
    return key


class Map(Task):
    def __init__(
        self,
        mapper: Callable[[Any], Any],
        reducer: Callable[[Any, Any], Any],
        reducers: int,
    ) -> None:
        self.mapper, self.reducer, self.reducers = mapper, reducer, reducers
        self.table: dict[Any, Any] = {}

    def run(self, ctx: Context) -> None:
        self.map(ctx.read("data"))
        if ctx.inputs_ended or len(self.table) >= MOST_KEYS:
            parts, self.table = _split(self.table, self.reducers), {}
            for index, part in enumerate(parts):
                ctx.emit(part, key=index, final=ctx.inputs_ended)

    def map(self, batch: Any) -> None:
        if hasattr(batch, "column_names"):
            raise GraphError("a table has no records to map singly: pass batched=True")
        fold(self.table, batch, self.mapper, self.reducer)


class MapBatches(Map):
    """Its mapper takes a whole batch."""

    def map(self, batch: Any) -> None:
        if len(batch):
            _merge(self.table, self.mapper(batch), self.reducer)


class Reduce(Task):
    def __init__(self, reducer: Callable[[Any, Any], Any]) -> None:
        self.reducer = reducer
        self.table: dict[Any, Any] = {}

    def run(self, ctx: Context) -> None:
        for part in ctx.receive():
            pairs = (
                zip(pickle.loads(part[0]), part[1], strict=True) if type(part) is tuple else part
            )
            _merge(self.table, pairs, self.reducer)
        if ctx.inputs_ended:
            ctx.report(self.table)


def _merge(table: dict[Any, Any], more: Any, reducer: Callable[[Any, Any], Any]) -> None:
    """`more` is pairs or a mapping."""
    if hasattr(type(more), "columns"):
        raise GraphError("a mapper returns pairs or a mapping, not a table: zip its columns' lists")
    if isinstance(more, dict) and table.keys().isdisjoint(more):
        table.update(more)
    else:
        fold(table, [more.items() if hasattr(more, "items") else more], iter, reducer)


def _split(table: dict[Any, Any], size: int) -> list[Any]:
    """Each reducer's part: a dict or, of many plain keys, their pickle and a list of the values."""
    if len(table) < MANY_KEYS or not PLAIN.issuperset(map(type, table)):
        parts: list[dict[Any, Any]] = [{} for _ in range(size)]
        for key, value in table.items():
            parts[index_of(key, size)][key] = value
        return parts
    import numpy

    indices = indices_of(list(table), size)
    keys, values = (numpy.fromiter(each, object, len(table)) for each in (table, table.values()))
    rows = numpy.split(indices.argsort(kind="stable"), numpy.bincount(indices, None, size).cumsum())
    return [(pickle_flat(keys[own].tolist()), values[own].tolist()) for own in rows[:size]]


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
