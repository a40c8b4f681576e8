"""Writing rows to a table, or only checking that they could be written."""

import os
import re
import sqlite3
from collections.abc import Callable
from contextlib import closing
from itertools import chain, groupby
from operator import attrgetter
from typing import Any, TypeAlias

from granules import DatasetError
from granules.plugin import Sink
from granules_plugins.datasets.records import quoted
from granules_plugins.datasets.sqlite.base import Database, Locked, fold, quote
from granules_plugins.datasets.sqlite.values import Rows, rows_of_batch, rows_of_list
from granules_plugins.datasets.write.tables import encoded, taken

MOST_HELD = 100_000  # rows, past which a write flushes
STATEMENT_VALUES = 500  # values that one INSERT takes, in as many rows as they make
LAST_WAIT = 1.0  # seconds that `close` gives a lock which a flush has already waited for
WRITERS = "_granules_writers"
WRITERS_DEFINITION = (
    f"CREATE TABLE IF NOT EXISTS {WRITERS} (writer TEXT, target TEXT, done INTEGER, "
    "PRIMARY KEY (writer, target)) WITHOUT ROWID"
)


Prepare: TypeAlias = Callable[[tuple[str, ...]], None]
"""Called with the keys of the first record, before the table is looked at."""


class TableSink(Sink):
    """Holds rows until a flush, so that the database is locked only while they are inserted."""

    def __init__(
        self,
        database: Database,
        table: str,
        writer: str | None,
        timeout: float,
        prepare: Prepare | None = None,
    ) -> None:
        self._database, self._table, self._writer, self._timeout = database, table, writer, timeout
        self._place, self._prepare = f"{database.path}, table {table!r}", prepare
        self._held: list[Rows] = []
        self._rows = 0  # that are held
        self._checked: dict[tuple[str, ...], None] = {}
        self._waited = False
        try:
            if writer is not None:
                self.done = database.patiently(self._stored, timeout)
        except BaseException:
            database.close()
            raise
        self._total = self.done

    def write(self, records: Any) -> None:
        records = taken(self._place, records)
        runs = list(chain(*encoded(self._place, records, rows_of_list, rows_of_batch)))
        if not runs and (names := getattr(records, "column_names", None)):
            runs = [Rows(tuple(names), [])]  # an empty table tells the columns of a new one
        if new := list(dict.fromkeys(run.names for run in runs if run.names not in self._checked)):
            self._check(new)
        self._held += runs
        self._rows += len(records)
        if self._rows > MOST_HELD:
            self.flush()

    def flush(self) -> None:
        self._commit(self._timeout)

    def close(self) -> None:
        try:
            self._commit(min(LAST_WAIT, self._timeout) if self._waited else self._timeout)
        finally:
            self._database.close()

    def _columns(self) -> list[str]:
        return self._database.patiently(lambda: self._database.columns(self._table), self._timeout)

    def _check(self, shapes: list[tuple[str, ...]]) -> None:
        first = next(iter(self._checked), shapes[0])
        if self._prepare:
            self._prepare(first)
        columns = self._columns() or list(first)
        for names in shapes:
            if len(set(map(fold, names))) < len(names):
                raise DatasetError(f"{self._place}: the keys {quoted(names)} name a column twice")
            self._refuse_unknown(names, columns)
        self._checked.update(dict.fromkeys(shapes))

    def _refuse_unknown(self, names: tuple[str, ...], columns: list[str]) -> None:
        known = set(map(fold, columns))
        if unknown := [name for name in names if fold(name) not in known]:
            raise DatasetError(f"{self._place}: no column {unknown[0]!r}; it has {quoted(columns)}")

    def _stored(self) -> int:
        if WRITERS not in self._database.tables():
            return 0
        sql = f"SELECT done FROM {WRITERS} WHERE writer = ? AND target = ?"
        return int(self._database.value(sql, [self._writer, self._table]) or 0)

    def _commit(self, timeout: float) -> None:
        if not self._held:
            return
        self._waited = True
        try:
            self._store(timeout)
        except DatasetError as error:
            if isinstance(error.__cause__, Locked):
                raise
            # Trying again would fail again, and block later rows.
            count, self._held, self._rows = self._rows, [], 0
            raise DatasetError(f"{error}; none of these {count} row(s) was written") from None
        self._total += self._rows
        self._held, self._rows, self._waited = [], 0, False

    def _store(self, timeout: float) -> None:
        database, inserted = self._database, False
        with database.writing(timeout):
            try:
                database.rows("PRAGMA defer_foreign_keys = ON")  # rows may come in any order
                self._insert(database)
                self._count()
                inserted = True
                database.patiently(lambda: database.rows("COMMIT"), timeout)
            except BaseException as error:
                # A cancel may interrupt just after the commit, and `close` must not repeat it.
                committed = inserted and not database.connection.in_transaction
                if committed and not isinstance(error, DatasetError):
                    self._held, self._rows = [], 0
                raise

    def _insert(self, database: Database) -> None:
        table = quote(self._table)
        if not (columns := database.columns(self._table)):
            # Columns with no type keep each value as it is given.
            columns = list(self._held[0].names)
            database.rows(f"CREATE TABLE {table} ({', '.join(map(quote, columns))})")
        for names, runs in groupby(self._held, attrgetter("names")):
            self._refuse_unknown(names, columns)
            values: list[Any] = []
            for run in runs:
                values += run.values
            with database.naming():
                _insert_all(database.connection, table, names, values)

    def _count(self) -> None:
        if self._writer is None:
            return
        if self._stored() != self._total:
            message = f"{self._place}: another process is writing as {self._writer!r}"
            raise DatasetError(message, outage=True)
        self._database.rows(WRITERS_DEFINITION)
        row = [self._writer, self._table, self._total + self._rows]
        self._database.rows(f"INSERT OR REPLACE INTO {WRITERS} VALUES (?, ?, ?)", row)


class TableRehearsal(TableSink):
    """Inserts rows into the database `at`, and rolls them back.

    That cannot show a clash with earlier rows that still wait for a checkpoint, so a table with
    unique keys also gets a temporary twin that keeps them. Foreign keys are not checked, since a
    row's parent may be waiting too.
    """

    def __init__(
        self, path: str, at: str, table: str, timeout: float, prepare: Prepare | None = None
    ) -> None:
        super().__init__(Database(path, write=True, at=""), table, None, timeout, prepare)
        self._at = at

    def _real(self) -> "closing[Database]":
        at = self._at if os.path.exists(self._at) else ""
        return closing(Database(self._database.path, write=True, at=at))

    def _columns(self) -> list[str]:
        with self._real() as real:
            return real.patiently(lambda: real.columns(self._table), self._timeout)

    def _store(self, timeout: float) -> None:
        with self._real() as real:
            if not real.patiently(lambda: real.columns(self._table), timeout):
                return
            real.patiently(lambda: real.rows("BEGIN IMMEDIATE"), timeout)
            self._insert(real)
            statements = real.definitions(self._table)
        if re.search(r"(?i)\b(UNIQUE|PRIMARY)\b", " ".join(statements)):
            with self._database.writing(timeout):
                self._database.define(self._table, statements)
                self._insert(self._database)


def open_table(path: str, table: str, writer: str | None, timeout: float) -> TableSink:
    database = Database(path, write=True)
    database.rows("PRAGMA foreign_keys = ON")
    return TableSink(database, table, writer, timeout)


def _insert_all(
    connection: sqlite3.Connection, table: str, names: tuple[str, ...], values: list[Any]
) -> None:
    """Many rows go in each statement, so that the database is locked for less time."""
    head = f"INSERT INTO {table} ({', '.join(map(quote, names))}) VALUES "
    row, start = f"({', '.join('?' * len(names))})", 0
    for count in max(STATEMENT_VALUES // len(names), 1), 1:
        step = count * len(names)
        if starts := range(start, len(values) - step + 1, step):
            groups = (values[at : at + step] for at in starts)
            connection.executemany(head + ", ".join([row] * count), groups)
            start += len(starts) * step
