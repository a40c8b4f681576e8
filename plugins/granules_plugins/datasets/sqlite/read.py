"""Reading SQLite without following it.

No lock is held between reads, since that would stop writers, and the job may be one. A table is
paged by rowid. Anything else is first copied to a temporary table, which is paged instead.
"""

import re
import time
import zlib
from abc import abstractmethod
from itertools import pairwise
from typing import Any

from granules import DatasetError
from granules.plugin import Batch, Partition, Reader
from granules_plugins.datasets.sqlite.base import (
    HANDY,
    PAUSE,
    Database,
    Locked,
    Relation,
    Request,
    digest,
    quote,
)

SAMPLE = 1000  # the rows that go into a version: all of them would double the time of a read


def divide(database: Database, request: Request, instances: int) -> list[Partition]:
    with database.transaction():
        relation = Relation(database, request)
        count = database.value(*relation.bind(f"SELECT count(*) FROM {relation.sql}"))
        if not count:
            return []
        pieces = min(instances, count)
        cuts = [number * count // pieces for number in range(pieces + 1)]
        if relation.rowid and not relation.cursor:
            return _by_rowid(database, relation, cuts)
        if re.search(r"(?i)\brandom(blob)?\s*\(", request.query or ""):  # it must run only once
            return [Partition("all", count, {"by": "value", "from": None, "below": None})]
        return _by_value(database, relation, cuts)


def _by_rowid(database: Database, relation: Relation, cuts: list[int]) -> list[Partition]:
    rowid, table = relation.rowid, relation.sql
    starts = [database.value(f"SELECT min({rowid}) FROM {table}")]
    for before, cut in pairwise(cuts[:-1]):
        sql = f"SELECT {rowid} FROM {table} WHERE {rowid} >= ? ORDER BY {rowid} LIMIT 1 OFFSET ?"
        starts.append(database.value(sql, [starts[-1], cut - before]))
    (top,) = database.rows(f"SELECT *, {rowid} FROM {table} ORDER BY {rowid} DESC LIMIT 1")
    schema = database.value("PRAGMA schema_version")
    common = {"by": "rowid", "schema": schema, "top": (top[-1], digest(top))}
    version = *_version(database, relation, cuts[-1]), digest(top)
    ends = [*(start - 1 for start in starts[1:]), top[-1]]
    return [
        Partition(f"rowid {first}", high - low, {**common, "first": first, "last": last}, version)
        for first, last, (low, high) in zip(starts, ends, pairwise(cuts), strict=True)
    ]


def _by_value(database: Database, relation: Relation, cuts: list[int]) -> list[Partition]:
    """Ranges of one column's values: unlike row numbers, they stay put while others write."""
    bounds: list[Any] = []
    if inner := ", ".join(str(cut + 1) for cut in cuts[1:-1]):
        key = _key(relation)
        ranked = f"SELECT {key} AS k, row_number() OVER (ORDER BY {key}) AS n FROM {relation.sql}"
        sql = f"SELECT k FROM ({ranked}) WHERE n IN ({inner}) AND k NOTNULL ORDER BY n"
        bounds = list(dict.fromkeys(row[0] for row in database.rows(*relation.bind(sql))))
    version = _version(database, relation, cuts[-1])
    return [
        Partition(f"range {number}", 1, {"by": "value", "from": low, "below": high}, version)
        for number, (low, high) in enumerate(pairwise([None, *bounds, None]))
    ]


def _version(database: Database, relation: Relation, count: int) -> tuple[int, bytes]:
    """Made of the rows alone, so that writing to another table leaves it as it is."""
    with database.naming():
        sql, values = relation.bind(f"SELECT * FROM {relation.sql} LIMIT {SAMPLE}")
        rows = database.connection.execute(sql, values)
        return count, digest([relation.names, *map(_sketch, rows)])


def _sketch(row: tuple[Any, ...]) -> bytes:
    return digest([zlib.crc32(value) if isinstance(value, bytes) else value for value in row])


def _key(relation: Relation) -> str:
    # The plus drops the column's affinity, under which a bound might compare as another type.
    return f"+{quote(relation.cursor or relation.names[0])} COLLATE BINARY"


class _Pager(Reader):
    def __init__(self, request: Request, detail: dict[str, Any], cursor: Any) -> None:
        self.request, self.detail, self.cursor = request, detail, cursor
        self.database = Database(request.path)
        self._locked_since: float | None = None

    @abstractmethod
    def page(self, limit: int) -> Batch: ...

    def read(self, limit: int | None) -> Batch:
        try:
            batch = self.page(HANDY if limit is None else min(limit, 1 << 62))
        except Locked:
            self._locked_since = self._locked_since or time.monotonic()
            if time.monotonic() - self._locked_since > self.request.timeout:
                raise self.database.still_locked(self.request.timeout) from None
            time.sleep(PAUSE)  # the caller tries again at once, and would spin
            return Batch([], self.cursor, True)
        self.cursor, self._locked_since = batch.cursor, None
        return batch

    def close(self) -> None:
        self.database.close()


class RangeReader(_Pager):
    """Its cursor is the last rowid passed."""

    _relation: Relation | None = None
    _schema: int | None = None

    def __init__(self, request: Request, detail: dict[str, Any], cursor: Any, rows: float) -> None:
        super().__init__(request, detail, cursor)
        self.rows = max(rows, 1)

    def page(self, limit: int) -> Batch:
        first, last = self.detail["first"], self.detail["last"]
        with self.database.transaction():
            schema = self.database.value("PRAGMA schema_version")
            if self._relation is None or schema != self._schema:
                self._relation, self._schema = self._describe(schema), schema
            rowid, table = self._relation.rowid, self._relation.sql
            test, start = (">=", first) if self.cursor is None else (">", self.cursor)
            rest = f"FROM {table} WHERE {rowid} {test} ? AND {rowid} <= ? ORDER BY {rowid}"
            # Finding the page's end first costs less than fetching the rowid with every row.
            end = self.database.value(
                f"SELECT {rowid} {rest} LIMIT 1 OFFSET ?", [start, last, limit - 1]
            )
            end = last if end is None else end
            with self.database.naming():
                rows = self.database.connection.execute(f"SELECT * {rest}", [start, end])
                records = self._relation.dicts(rows)
        if self.cursor is not None and not self.progress:  # it was opened part of the way through
            self.progress = (self.cursor - first + 1) / (last - first + 1)
        # Rowids may have wide gaps, so rows are counted.
        self.progress = min(self.progress + len(records) / self.rows, 1.0)
        return Batch(records, end, end != last)

    def _describe(self, schema: int) -> Relation:
        """VACUUM counts as a change of schema. If it closed a gap, the top row has moved."""
        relation = Relation(self.database, self.request)
        if schema != self.detail["schema"] and not relation.alias:
            rowid, expected = self.detail["top"]
            sql = f"SELECT *, {relation.rowid} FROM {relation.sql} WHERE {relation.rowid} = ?"
            if not relation.rowid or list(map(digest, self.database.rows(sql, [rowid]))) != [
                expected
            ]:
                raise DatasetError(
                    f"{self.request.path}: {relation.label} was vacuumed or rebuilt while it was "
                    "being read; give it an INTEGER PRIMARY KEY, which VACUUM keeps"
                )
        return relation


class SnapshotReader(_Pager):
    """Its cursor is the number of rows given, and a digest of the last."""

    _relation: Relation | None = None
    _count = 0

    def page(self, limit: int) -> Batch:
        if self._relation is None:
            with self.database.transaction():
                relation = self._copy()
            self._relation = relation
        done = self.cursor[0] if self.cursor else 0
        sql = "SELECT * FROM temp._granules_rows WHERE rowid > ? ORDER BY rowid LIMIT ?"
        rows = self.database.rows(sql, [done, limit])
        done += len(rows)
        self.progress = done / max(self._count, 1)
        cursor = (done, digest(rows[-1])) if rows else self.cursor
        return Batch(self._relation.dicts(rows), cursor, done < self._count)

    def _copy(self) -> Relation:
        database, relation = self.database, Relation(self.database, self.request)
        key, low, high = _key(relation), self.detail["from"], self.detail["below"]
        tests = [f"{key} >= \0"] * (low is not None) + [f"{key} < \0"] * (high is not None)
        sql = f"INSERT INTO temp._granules_rows SELECT * FROM {relation.sql}"
        if tests:
            sql += f" WHERE {' AND '.join(tests)}" + f" OR {key} ISNULL" * (low is None)
        if relation.cursor:
            sql += f" ORDER BY {key}"
        columns = ", ".join(f"c{number}" for number in range(len(relation.names)))
        database.rows(f"CREATE TEMP TABLE _granules_rows ({columns})")
        database.rows(*relation.bind(sql, *(bound for bound in (low, high) if bound is not None)))
        self._count = database.value("SELECT max(rowid) FROM temp._granules_rows") or 0
        if self.cursor:
            sql = "SELECT * FROM temp._granules_rows WHERE rowid = ?"
            if list(map(digest, database.rows(sql, self.cursor[:1]))) != [self.cursor[1]]:
                raise DatasetError(
                    f"{self.request.path}: the rows of {relation.label} have changed since it was "
                    "partly read, so it cannot go on from there"
                )
        return relation
