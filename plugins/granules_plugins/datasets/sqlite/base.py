"""Connections to SQLite, and what a table or a query looks like."""

import os
import re
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from hashlib import blake2b
from typing import Any, NamedTuple, TypeAlias, TypeVar
from urllib.parse import quote as escape

from granules import DatasetError
from granules_plugins.datasets.records import quoted

T = TypeVar("T")
Parameters: TypeAlias = Sequence[Any] | Mapping[str, Any]

HANDY = 2048  # rows
PAUSE = 0.005  # seconds between tries at a locked database


class Locked(Exception):
    """Another connection holds a lock."""


class Database:
    """A connection that never waits inside SQLite, where no cancel could reach it."""

    def __init__(self, path: str, write: bool = False, at: str | None = None) -> None:
        """With `at`, that file is opened in the place of `path`. "" is a temporary one."""
        self.path, self._write = path, write
        if not write and not os.path.isfile(path):
            cause = "not a database file" if os.path.exists(path) else "no such file"
            raise DatasetError(f"{path}: {cause}")
        location = escape(os.fsencode(path if at is None else at))
        address = f"file:{location}?mode={'rwc' if write else 'ro'}"
        with self.naming():
            self.connection = sqlite3.connect(
                address, uri=True, timeout=0, isolation_level=None, check_same_thread=False
            )
            if write:  # on macOS a commit would otherwise stop at the drive's cache
                self.connection.execute("PRAGMA fullfsync = ON")

    @contextmanager
    def naming(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OverflowError) as error:
            code = getattr(error, "sqlite_errorcode", 0)
            if code & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL):
                raise Locked from None
            if code != sqlite3.SQLITE_READONLY_ROLLBACK:
                damaged = code & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
                raise DatasetError(f"{self.path}: {error}", outage=damaged) from None
            if self._write:
                raise DatasetError(
                    f"{self.path}: a writer died in a transaction, and undoing that needs write "
                    "permission; open the database once as a user who has it"
                ) from None
            # A dead writer left a hot journal, which the first read that may write rolls back.
            with closing(Database(self.path, write=True)) as writable:
                writable.rows("PRAGMA schema_version")
            raise Locked from None

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """One view of the data for several statements. No lock outlasts it."""
        self.rows("BEGIN")
        try:
            yield
            self.rows("COMMIT")
        finally:
            self.connection.rollback()

    @contextmanager
    def writing(self, timeout: float) -> Iterator[None]:
        """A transaction that holds the write lock, for which it waits."""
        try:
            self.patiently(lambda: self.rows("BEGIN IMMEDIATE"), timeout)
            yield
            if self.connection.in_transaction:
                self.patiently(lambda: self.rows("COMMIT"), timeout)
        finally:
            self.connection.rollback()

    def rows(self, sql: str, parameters: Parameters = ()) -> list[Any]:
        with self.naming():
            return self.connection.execute(sql, parameters).fetchall()

    def value(self, sql: str, parameters: Parameters = ()) -> Any:
        rows = self.rows(sql, parameters)
        return rows[0][0] if rows else None

    def names(self, sql: str, parameters: Parameters = ()) -> list[str]:
        with self.naming():
            found = self.connection.execute(f"{sql} LIMIT 0", parameters)
            return [column[0] for column in found.description]

    def tables(self) -> dict[str, tuple[str, str]]:
        """The type and definition of each table and view."""
        rows = self.rows(
            "SELECT name, type, sql FROM sqlite_master WHERE type IN ('table', 'view')"
        )
        return {name: (kind, sql) for name, kind, sql in sorted(rows)}

    def columns(self, table: str, schema: str = "main") -> list[str]:
        """Those that can be written. There are none if it is missing."""
        rows = self.rows("SELECT name FROM pragma_table_info(?, ?)", [table, schema])
        return [name for (name,) in rows]

    def definitions(self, table: str, schema: str = "main") -> list[str]:
        """The statements that make a table, and then its unique indexes."""
        sql = (
            f"SELECT sql FROM {schema}.sqlite_master WHERE tbl_name = ? COLLATE NOCASE "
            "AND (type = 'table' OR sql LIKE 'CREATE UNIQUE INDEX%') ORDER BY type DESC"
        )
        return [statement for (statement,) in self.rows(sql, [table])]

    def define(self, table: str, statements: list[str]) -> None:
        """Makes a table, unless it is there."""
        for statement in [] if self.columns(table) else statements:
            self.rows(statement)

    def patiently(self, attempt: Callable[[], T], timeout: float) -> T:
        deadline = time.monotonic() + timeout
        while True:
            try:
                return attempt()
            except Locked as lock:
                if time.monotonic() >= deadline:
                    raise self.still_locked(timeout) from lock
            time.sleep(PAUSE)

    def still_locked(self, timeout: float) -> DatasetError:
        return DatasetError(
            f"{self.path}: the database stayed locked for {timeout:g} s; end the transaction "
            "that holds it, or pass a longer timeout=",
            outage=True,
        )

    def close(self) -> None:
        self.connection.close()


class Request(NamedTuple):
    """The arguments of a dataset."""

    path: str
    table: str | None
    query: str | None
    parameters: Parameters
    cursor: str | None
    timeout: float


class Relation:
    """A table, view or query, as it is in the database."""

    def __init__(self, database: Database, request: Request) -> None:
        self._parameters = request.parameters
        self.rowid: str | None = None
        """A name for the rowid that no column hides, if the rows have one."""
        self.alias: str | None = None
        """The INTEGER PRIMARY KEY."""
        self.keys: list[str] = []
        """The columns of the primary key."""
        self.never_reused = False
        if request.table is None:
            self.label, self.sql = "the query", f"(\n{request.query}\n)"
            self.names = self._describe_query(database)
        else:
            self.label, self.sql = f"table {request.table!r}", f"main.{quote(request.table)}"
            self._describe_table(database, request.table)
        self.cursor = self._column(database, request.cursor)

    @property
    def sort_key(self) -> str:
        # The plus drops the column's affinity, under which a bound might compare as another type.
        return f"+{quote(self.cursor or self.names[0])} COLLATE BINARY"

    def bind(self, sql: str, *values: Any) -> tuple[str, Parameters]:
        """`SELECT`'s tail, with a value for each `\\0`, beside the query's own parameters."""
        if not isinstance(self._parameters, Mapping):
            return sql.replace("\0", "?"), [*self._parameters, *values]
        named = {f"granules_{number}": value for number, value in enumerate(values)}
        for name in named:
            sql = sql.replace("\0", f":{name}", 1)
        return sql, {**self._parameters, **named}

    def _describe_query(self, database: Database) -> list[str]:
        try:
            names = database.names(*self.bind(f"SELECT * FROM {self.sql}"))
        except DatasetError as error:
            raise DatasetError(f"{error}{self._hint(database, str(error))}") from None
        for name in names:
            if (twin := re.fullmatch(r"(.*):\d+", name)) and find(twin[1], names):
                raise DatasetError(
                    f"{database.path}: the query has two columns named {twin[1]!r}; "
                    "rename one with AS"
                )
        return names

    def _hint(self, database: Database, error: str) -> str:
        if "no such table" in error:
            return f"; there are {quoted(_visible(database))}"
        if "no such column" not in error:
            return "; query= takes one SELECT" if "syntax error" in error else ""
        used = [name for name in _visible(database) if name.lower() in self.sql.lower()]
        columns = {name: database.names(f"SELECT * FROM {quote(name)}") for name in used}
        return "".join(f"; {name!r} has {quoted(names)}" for name, names in columns.items())

    def _describe_table(self, database: Database, wanted: str) -> None:
        tables = database.tables()
        name = find(wanted, list(tables))
        if name is None:
            raise DatasetError(
                f"{database.path}: no table {wanted!r}; there are {quoted(_visible(database))}"
            )
        kind, definition = tables[name]
        self.names = database.names(f"SELECT * FROM {self.sql}")
        keys = database.rows("SELECT name FROM pragma_table_info(?) WHERE pk", [name])
        self.keys = [key for (key,) in keys]
        free = [word for word in ("rowid", "_rowid_", "oid") if not find(word, self.names)]
        if kind != "table" or not free:
            return
        try:
            database.names(f"SELECT {free[0]} FROM {self.sql}")  # quoted, it would be a string
        except DatasetError:
            return
        self.rowid = free[0]
        indexed = database.rows("SELECT 1 FROM pragma_index_list(?) WHERE origin = 'pk'", [name])
        if len(keys) == 1 and not indexed:
            self.alias = self.keys[0]
            bare = re.sub(r"""(?s)'.*?'|".*?"|`.*?`|\[.*?]|--[^\n]*|/\*.*?\*/""", " ", definition)
            self.never_reused = bool(re.search(r"(?i)\bAUTOINCREMENT\b", bare))

    def _column(self, database: Database, wanted: str | None) -> str | None:
        """The cursor's column, or None if it is the rowid."""
        if wanted is None:
            return None
        name = find(wanted, self.names)
        if name is None and not (self.rowid and find(wanted, ["rowid", "_rowid_", "oid"])):
            raise DatasetError(
                f"{database.path}: {self.label} has no column {wanted!r}; "
                f"it has {quoted(self.names)}"
            )
        return None if name == self.alias else name


def quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def fold(name: str) -> bytes:
    """SQLite ignores the case of ASCII letters in names, and of no others."""
    return name.encode(errors="replace").lower()


def find(wanted: str, names: Sequence[str]) -> str | None:
    return next((name for name in names if fold(name) == fold(wanted)), None)


def digest(row: Sequence[Any]) -> bytes:
    return blake2b(ascii(row).encode(), digest_size=8).digest()


def _visible(database: Database) -> list[str]:
    return [name for name in database.tables() if not name.startswith(("sqlite_", "_granules_"))]
