"""Keyed state in checkpoints: a log of segments, each with the keys that changed since the last.

A segment is a pickle of the wall clock's lead over the node's clock, and by table the keys that it
sets, their values, their times on the node's clock, and the keys that it deletes. This is part of
the stored format.

Two things keep the log short, and neither takes a long pause. A small segment takes in the smaller
ones before it. And once the log is twice the size of the state, a sweep begins: each checkpoint
also writes some keys that have not changed, and when all have been written the older segments go.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress
from typing import Any, Final, NamedTuple, TypeAlias

from granules.model.keys import indices_of

Name: TypeAlias = tuple[str, str]
Keys: TypeAlias = dict[Name, dict[Any, None]]
Edit: TypeAlias = tuple[int, int, list[bytes]]
"""The slice of the last checkpoint's log that stays, and the segments to add."""

Stored: TypeAlias = tuple[Any, Sequence[tuple[int, int]]]
"""A segment's bytes, and each index and size of stage to which a key must belong to count."""

SMALL_KEYS: Final = 4096
SMALL: Final = 128 << 10  # bytes
MOST_SEGMENTS: Final = 512


class Table(NamedTuple):
    """A mapping, as values, as times on the node's clock, or as both."""

    values: dict[Any, Any] | None
    times: dict[Any, float] | None
    changed: dict[Any, None]

    @property
    def entries(self) -> dict[Any, Any]:
        return self.times or {} if self.values is None else self.values


class _Segment(NamedTuple):
    entries: int
    size: int
    keys: Keys | None  # of a small one


class Log:
    def __init__(self) -> None:
        self.segments: list[_Segment] = []
        self.base = self.swept = 0  # the bytes of the whole state, as last written and so far
        self.unswept: list[tuple[Name, list[Any]]] = []
        self.stale = 0  # the segments that the sweep will replace

    def save(
        self, tables: Mapping[Name, Table], lead: float, whole: bool, dumps: Callable[[Any], bytes]
    ) -> Edit:
        """With `whole`, the host lacks the last checkpoint, and so all is written."""
        keys: Keys = {name: table.changed for name, table in tables.items() if table.changed}
        live, changed = sum(len(table.entries) for table in tables.values()), _count(keys)
        if not whole and not changed:
            return 0, len(self.segments), []

        def segment(keys: Keys) -> tuple[_Segment, bytes]:
            data = dumps((lead, {name: _section(tables[name], keys[name]) for name in keys}))
            small = _count(keys) <= SMALL_KEYS and len(data) <= SMALL
            own = {name: dict.fromkeys(some) for name, some in keys.items()} if small else None
            return _Segment(_count(keys), len(data), own), data

        if whole or changed >= live:
            self.segments, self.unswept, self.stale = [], [], 0
            added = [segment({name: t.entries for name, t in tables.items()})] if live else []
            self.base = sum(len(data) for _, data in added)
        else:
            self._absorb(keys)
            added = [segment(keys)]
            if unchanged := self._sweep(tables, live, len(added[0][1])):
                added.insert(0, segment(unchanged))
                self.swept += len(added[0][1])
        start, stop = 0 if self.unswept else self.stale, len(self.segments)
        self.segments = self.segments[start:] + [one for one, _ in added]
        if start:
            self.base, self.stale = self.swept, 0
        return start, stop, [data for _, data in added]

    def load(
        self, log: Sequence[Stored], lead: float, loads: Callable[[Any], Any]
    ) -> dict[Name, tuple[dict[Any, Any], dict[Any, float]]]:
        """Each table's values and times."""
        tables: dict[Name, tuple[dict[Any, Any], dict[Any, float]]] = {}
        self.segments, self.unswept, self.stale = [], [], 0
        for data, owners in log:
            then, sections = loads(data)
            count = 0
            for name, (keys, values, times, deleted) in sections.items():
                count += len(keys) + len(deleted)
                to_values, to_times = tables.setdefault(name, ({}, {}))
                own = _owned(keys, owners)
                if values is not None:
                    to_values.update(_only(zip(keys, values, strict=True), own))
                if times is not None:
                    shifted = [time + (then - lead) for time in times]
                    to_times.update(_only(zip(keys, shifted, strict=True), own))
                for key in _only(deleted, _owned(deleted, owners)):
                    to_values.pop(key, None)
                    to_times.pop(key, None)
            self.segments.append(_Segment(count, memoryview(data).nbytes, None))
        live = sum(max(map(len, table)) for table in tables.values())
        size, count = self._totals()
        self.base = live * size // max(count, 1)
        return tables

    def _totals(self) -> tuple[int, int]:
        return sum(s.size for s in self.segments), sum(s.entries for s in self.segments)

    def _sweep(self, tables: Mapping[Name, Table], live: int, changes: int) -> Keys:
        """The next keys of the sweep, if one is due: of half as many bytes again as the changes."""
        (size, count), long = self._totals(), len(self.segments) > MOST_SEGMENTS
        if not self.stale and (size > 2 * self.base + SMALL or count > 2 * live + 64 or long):
            self.unswept = [(name, list(t.entries)) for name, t in tables.items() if t.entries]
            self.stale, self.swept = len(self.segments), 0
        budget, keys = int(max(1.5 * changes, SMALL) * live / max(self.base, live)) + 1, {}
        while self.unswept and budget:
            name, left = self.unswept[-1]
            keys[name] = dict.fromkeys(left[-budget:])
            del left[-budget:]
            budget -= len(keys[name])
            if not left:
                self.unswept.pop()
        return keys

    def _absorb(self, keys: Keys) -> None:
        while len(self.segments) > self.stale and (last := self.segments[-1]).keys is not None:
            if last.entries > _count(keys) or _count(keys) > SMALL_KEYS:
                return
            for name, some in last.keys.items():
                keys[name] = some | keys.get(name, {})
            self.segments.pop()


def _count(keys: Keys) -> int:
    return sum(map(len, keys.values()))


def _section(table: Table, keys: dict[Any, Any]) -> tuple[Any, ...]:
    entries = table.entries
    present = list(keys) if keys is entries else list(filter(entries.__contains__, keys))
    deleted = [] if len(present) == len(keys) else [key for key in keys if key not in entries]

    def column(of: dict[Any, Any] | None) -> list[Any] | None:
        if of is None:
            return None
        return list(of.values() if of is keys else map(of.__getitem__, present))

    return present, column(table.values), column(table.times), deleted


def _owned(keys: list[Any], owners: Sequence[tuple[int, int]]) -> list[bool] | None:
    own = None
    for index, size in owners if keys else ():
        fits = indices_of(keys, size) == index
        own = fits if own is None else own & fits
    return None if own is None else own.tolist()


def _only(items: Iterable[Any], own: list[bool] | None) -> Iterable[Any]:
    return items if own is None else compress(items, own)
