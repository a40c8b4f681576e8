"""The readers of SQLite partitions that are not followed.

No lock is held between reads, since that would stop writers, and the job may be one. A table is
paged by rowid. Anything else is paged from a copy.
"""

import pickle
import time
from abc import abstractmethod
from typing import Any

from granules import DatasetError
from granules.plugin import Batch, Reader
from granules_plugins.datasets.sqlite.base import Database, Locked, Relation, Request, digest
from granules_plugins.datasets.sqlite.records import Records


class RowsReader(Reader):
    """Reads a partition that holds its own rows. Its cursor is the number given."""

    def __init__(self, records: Records, detail: dict[str, Any], cursor: int | None) -> None:
        self._records = records
        self._names, self._cursor = detail["names"], cursor or 0
        self._rows = pickle.loads(detail["rows"])

    def read(self, limit: int | None) -> Batch:
        rows = self._rows[self._cursor : self._cursor + (limit or self._records.handy)]
        records = self._records.batch(self._names, rows)
        self._cursor += len(rows)
        self.progress = self._cursor / max(len(self._rows), 1)
        return Batch(records, self._cursor, self._cursor < len(self._rows))

    def close(self) -> None:
        self._rows = []


class _Pager(Reader):
    def __init__(
        self, request: Request, records: Records, detail: dict[str, Any], cursor: Any
    ) -> None:
        self.request, self.records, self.detail, self.cursor = request, records, detail, cursor
        self.database = Database(request.path)
        self._locked_since: float | None = None

    @abstractmethod
    def page(self, limit: int) -> Batch: ...

    def read(self, limit: int | None) -> Batch:
        try:
            batch = self.page(self.records.handy if limit is None else min(limit, 1 << 62))
        except Locked:
            self._locked_since = self._locked_since or time.monotonic()
            if time.monotonic() - self._locked_since > self.request.timeout:
                raise self.database.still_locked(self.request.timeout) from None
            return Batch(self.records.join([]), self.cursor, True)
        self.cursor, self._locked_since = batch.cursor, None
        return batch

    def close(self) -> None:
        self.database.close()


class RangeReader(_Pager):
    """Its cursor is the last rowid passed."""

    _relation: Relation | None = None
    _schema: int | None = None

    def __init__(
        self, request: Request, records: Records, detail: dict[str, Any], cursor: Any, rows: float
    ) -> None:
        super().__init__(request, records, detail, cursor)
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
                records = self.records.batch(self._relation.names, rows)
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
        return Batch(self.records.batch(self._relation.names, rows), cursor, done < self._count)

    def _copy(self) -> Relation:
        database, relation = self.database, Relation(self.database, self.request)
        key, low, high = relation.sort_key, self.detail["from"], self.detail["below"]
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
