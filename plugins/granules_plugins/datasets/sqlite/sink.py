"""Writing to a table."""

from itertools import groupby
from operator import itemgetter
from typing import Any

from granules import DatasetError
from granules.plugin import Sink
from granules_plugins.datasets.records import converted, keys, listed, quoted
from granules_plugins.datasets.sqlite.base import Database, fold, quote

MOST_HELD = 100_000  # rows, past which a write flushes
LAST_WAIT = 1.0  # seconds that `close` gives a lock which a flush has already waited for
WRITERS = "_granules_writers"
WRITERS_DEFINITION = (
    f"CREATE TABLE IF NOT EXISTS {WRITERS} (writer TEXT, target TEXT, done INTEGER, "
    "PRIMARY KEY (writer, target)) WITHOUT ROWID"
)


class TableSink(Sink):
    """Holds rows until a flush, so that the database is locked only while they are inserted."""

    def __init__(self, path: str, table: str, writer: str | None, timeout: float) -> None:
        self.place = f"{path}, table {table!r}"
        self.table, self._writer, self.timeout = table, writer, timeout
        self._held: list[tuple[tuple[str, ...], tuple[Any, ...]]] = []
        self._checked: dict[tuple[str, ...], tuple[str, ...]] = {}
        self._waited = self._inserted = False
        self.database = Database(path, write=True)
        try:
            if writer is not None:
                self.done = self.database.patiently(self._stored, timeout)
        except BaseException:
            self.database.close()
            raise
        self._total = self.done

    def write(self, records: Any) -> None:
        rows = converted(self.place, listed(self.place, records), _row)
        if new := [names for names in dict(rows) if names not in self._checked]:
            self._check(new)
        self._held += [(self._checked[names], values) for names, values in rows]
        if len(self._held) > MOST_HELD:
            self.flush()

    def flush(self) -> None:
        self._commit(self.timeout)

    def close(self) -> None:
        try:
            self._commit(min(LAST_WAIT, self.timeout) if self._waited else self.timeout)
        finally:
            self.database.close()

    def columns(self, first: tuple[str, ...]) -> list[str]:
        """The table's columns, if it is there. `first` has the keys of the first record."""
        return self.database.patiently(lambda: self.database.columns(self.table), self.timeout)

    def _check(self, shapes: list[tuple[str, ...]]) -> None:
        first = self._held[0][0] if self._held else shapes[0]
        columns = self.columns(first) or list(first)
        for names in shapes:
            if len(set(map(fold, names))) < len(names):
                raise DatasetError(f"{self.place}: the keys {quoted(names)} name a column twice")
            self._refuse_unknown(names, columns)
        self._checked.update(zip(shapes, shapes, strict=True))

    def _refuse_unknown(self, names: tuple[str, ...], columns: list[str]) -> None:
        known = set(map(fold, columns))
        if unknown := [name for name in names if fold(name) not in known]:
            raise DatasetError(f"{self.place}: no column {unknown[0]!r}; it has {quoted(columns)}")

    def _stored(self) -> int:
        if WRITERS not in self.database.tables():
            return 0
        sql = f"SELECT done FROM {WRITERS} WHERE writer = ? AND target = ?"
        return int(self.database.value(sql, [self._writer, self.table]) or 0)

    def _commit(self, timeout: float) -> None:
        if not self._held:
            return
        database = self.database
        self._waited = True
        try:
            database.patiently(lambda: database.rows("BEGIN IMMEDIATE"), timeout)
            try:
                self._insert()
            except DatasetError as error:  # trying again would fail again, and block later rows
                count, self._held = len(self._held), []
                raise DatasetError(f"{error}; none of these {count} row(s) was written") from None
            database.patiently(lambda: database.rows("COMMIT"), timeout)
        except BaseException:
            # A cancel may interrupt just after the commit, and `close` must not repeat it.
            if not database.connection.in_transaction and self._inserted:
                self._held = []
            self._inserted = False
            database.connection.rollback()
            raise
        self._total += len(self._held)
        self._held, self._waited, self._inserted = [], False, False

    def _insert(self) -> None:
        database, table = self.database, quote(self.table)
        if not (columns := database.columns(self.table)):
            # Columns with no type keep each value as it is given.
            columns = list(self._held[0][0])
            database.rows(f"CREATE TABLE {table} ({', '.join(map(quote, columns))})")
        for names, rows in groupby(self._held, itemgetter(0)):
            self._refuse_unknown(names, columns)
            marks = ", ".join("?" * len(names))
            sql = f"INSERT INTO {table} ({', '.join(map(quote, names))}) VALUES ({marks})"
            with database.naming():
                database.connection.executemany(sql, map(itemgetter(1), rows))
        if self._writer is not None:
            if self._stored() != self._total:
                raise DatasetError(f"{self.place}: another process is writing as {self._writer!r}")
            database.rows(WRITERS_DEFINITION)
            row = [self._writer, self.table, self._total + len(self._held)]
            database.rows(f"INSERT OR REPLACE INTO {WRITERS} VALUES (?, ?, ?)", row)
        self._inserted = True


def _row(record: Any) -> tuple[tuple[str, ...], tuple[Any, ...]]:
    return keys(record), tuple(map(_value, record.values()))


def _value(value: Any) -> Any:
    if type(value).__module__ == "numpy" and not value.shape and value.dtype.kind in "biufUS":
        value = value.item()  # or SQLite would store its bytes
    if isinstance(value, float):
        if value != value:
            raise ValueError("SQLite would store NaN as NULL; write None if that is meant")
    elif isinstance(value, int):
        if not -(1 << 63) <= value < 1 << 63:
            raise ValueError("SQLite's integers have 64 bits")
    elif isinstance(value, str):
        if not value.isascii():
            value.encode()  # a lone surrogate is refused now, rather than at the flush
    elif isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    elif value is not None:
        raise ValueError(f"SQLite has no {type(value).__name__}; convert it to a string or number")
    return value
