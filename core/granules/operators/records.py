"""What operators share: taking records with their keys and times, and passing results on."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from itertools import repeat
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple, TypeAlias

from granules import Cancelled, Context, GraphError
from granules.operators.times import in_seconds

Field: TypeAlias = Callable[[Any], Any] | str | int
"""A function of a record, or its column: a name, or a place in a tuple."""


def check_field(name: str, field: Any) -> None:
    if not callable(field) and (not isinstance(field, str | int) or isinstance(field, bool)):
        raise GraphError(f"{name}= is a function of the record or a column's name, not {field!r}")


def column(name: str, field: Field, records: list[Any]) -> list[Any]:
    """That field of each record. There must be at least one."""
    if callable(field):
        return list(map(field, records))
    first = records[0]
    named = isinstance(field, str) and (
        isinstance(first, tuple) or not hasattr(first, "__getitem__")
    )
    try:
        return list(map(attrgetter(str(field)) if named else itemgetter(field), records))
    except (LookupError, AttributeError, TypeError):
        has = f"has {list(first)}" if isinstance(first, Mapping) else f"is a {type(first).__name__}"
        raise GraphError(f"{name}={field!r} names no column of a record, which {has}") from None


class Errors:
    """Holds a round's first exception until its end, so that a bad record costs only itself."""

    def __init__(self) -> None:
        self._first: Exception | None = None
        self._more = 0

    def add(self, error: Exception) -> None:
        if isinstance(error, Cancelled):
            raise error
        if self._first is None:
            self._first = error
        else:
            self._more += 1

    def raise_first(self) -> None:
        if (error := self._first) is not None:
            if self._more:
                error.add_note(f"The round had {self._more} more errors.")
            self._first, self._more = None, 0
            raise error


class Batch(NamedTuple):
    """Records, with the key of each and its time in seconds."""

    keys: list[Any]
    times: list[float]
    records: list[Any]


class Intake:
    """Takes batches from edges and datasets. A table counts as its rows.

    With no `time`, batches have no times, and their records need no keys.
    """

    def __init__(self, ctx: Context, errors: Errors, time: Field | None, key: Field | None) -> None:
        self._ctx, self._errors, self._time, self._key = ctx, errors, time, key
        self.set_aside: Callable[[Any, Exception], None] | None = None  # a record with a bad key

    def from_edge(self, edge: str | None, limit: int | None = None) -> Batch:
        """With None, from all edges."""
        if self._key is not None:
            records = list(self._ctx.receive(edge, limit))
            keys: list[Any] = [None] * len(records)
        else:
            messages = self._ctx.messages(edge, limit)
            keys, records = list(map(itemgetter(2), messages)), list(map(itemgetter(0), messages))
        if (table := _table_type()) and table in map(type, records):
            keys, records = self._with_rows(keys, records, table)
        return self._batch(keys, records)

    def from_dataset(self, name: str, limit: int | None = None) -> Batch:
        read = self._ctx.read(name, limit)
        records = read.to_pylist() if type(read) is _table_type() else list(read)
        return self._batch([None] * len(records), records)

    def raw_time(self, record: Any) -> Any:
        assert self._time is not None
        return (
            self._time(record) if callable(self._time) else column("time", self._time, [record])[0]
        )

    def _with_rows(
        self, keys: list[Any], values: list[Any], table: Any
    ) -> tuple[list[Any], list[Any]]:
        row_keys: list[Any] = []
        records: list[Any] = []
        needs_keys = self._key is None and self._time is not None
        for key, value in zip(keys, values, strict=True):
            if type(value) is table and key is None and needs_keys:
                advice = "name their column in key=, as in emit_table's by="
                self._errors.add(GraphError(f"the rows of a table come without keys: {advice}"))
                continue
            rows = value.to_pylist() if type(value) is table else [value]
            records += rows
            row_keys += [key] * len(rows)
        return row_keys, records

    def _batch(self, keys: list[Any], records: list[Any]) -> Batch:
        try:
            return self._measured(keys, records) if records else Batch([], [], [])
        except Cancelled:
            raise
        except Exception:  # one by one, to find which records are at fault
            batch = Batch([], [], [])
        for key, record in zip(keys, records, strict=True):
            try:
                for whole, part in zip(batch, self._measured([key], [record]), strict=True):
                    whole += part
            except Exception as error:
                if self.set_aside is None or isinstance(error, Cancelled):
                    self._errors.add(error)
                else:
                    self.set_aside(record, error)
        return batch

    def _measured(self, keys: list[Any], records: list[Any]) -> Batch:
        if self._key is not None:
            keys = column("key", self._key, records)
        if self._time is None:
            if self._key is not None and None in set(keys):  # which also refuses a list
                raise GraphError("key= gives None for a record")
            return Batch(keys, [], records)
        if self._ctx.size > 1 and keys[0] is None and self._key is None:
            raise GraphError(
                f"a record has no key, so {self._ctx.size} instances cannot share the work: emit "
                "records with key= along an edge with route='key', give the operator the key= "
                "that a stream's values were published with, or use one instance"
            )
        return Batch(keys, in_seconds(column("time", self._time, records)), records)


def _table_type() -> Any:
    return getattr(sys.modules.get("pyarrow"), "Table", None)


class Outlet:
    """Passes results along all edges, with their keys where those are taken, or reports them."""

    def __init__(self, ctx: Context, errors: Errors, edges: Iterable[str] | None = None) -> None:
        """With `edges`, it uses only those."""
        self._ctx, self._errors, routes = ctx, errors, ctx.output_edges
        self._takes_key = {e: routes[e] != "spread" for e in (routes if edges is None else edges)}

    def give_all(self, results: list[Any], keys: list[Any]) -> None:
        """As `give` for each, with the loop in C."""
        ctx = self._ctx
        sends = [
            map(ctx.emit, results, keys if takes_key else repeat(None), repeat(edge))
            for edge, takes_key in self._takes_key.items()
        ]
        if len(sends) > 1:  # one edge must not run ahead of another
            sends = [map(self.give, results, keys)]
        sending = sends[0] if sends else map(ctx.report, results)
        while True:
            try:
                deque(sending, maxlen=0)
                return
            except Exception as error:
                self._errors.add(error)

    def give(self, result: Any, key: Any) -> None:
        try:
            if not self._takes_key:
                self._ctx.report(result)
            for edge, takes_key in self._takes_key.items():
                self._ctx.emit(result, key if takes_key else None, edge)
        except Exception as error:
            self._errors.add(error)
