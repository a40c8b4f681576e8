"""Replacing a table. The draft is a database of its own, which one transaction copies in."""

import os
from contextlib import closing
from functools import partial

from granules import DatasetError
from granules.plugin import Sink
from granules_plugins.datasets.paths import Paths
from granules_plugins.datasets.sqlite.base import Database, fold, quote
from granules_plugins.datasets.sqlite.sink import (
    WRITERS,
    WRITERS_DEFINITION,
    TableRehearsal,
    TableSink,
    open_table,
)
from granules_plugins.datasets.write.replace import FileReplacement


class TableReplacement(FileReplacement):
    def __init__(self, paths: Paths, name: str, instances: int, table: str, timeout: float) -> None:
        super().__init__(
            paths,
            f"{name}/{fold(table)!r}",
            instances,
            lambda path, writer: open_table(path, table, writer, timeout),
        )
        self._table, self._timeout = table, timeout

    def draft_sink(self, draft: str, target: str, writer: str | None) -> Sink:
        database, prepare = Database(target, True, draft), partial(self._prepare, draft, target)
        return TableSink(database, self._table, writer, self._timeout, prepare)

    def draft_rehearsal(self, draft: str, target: str) -> Sink:
        prepare = partial(self._prepare, draft, target)
        return TableRehearsal(target, draft, self._table, self._timeout, prepare)

    def install(self, draft: str, target: str) -> None:
        with closing(Database(target, write=True)) as database:
            database.patiently(lambda: database.rows("ATTACH ? AS draft", [draft]), self._timeout)
            with database.writing(self._timeout):
                self._copy(database)

    def remove(self, path: str) -> None:
        with closing(Database(path, write=True)) as database, database.writing(self._timeout):
            database.rows(f"DROP TABLE IF EXISTS {quote(self._table)}")

    def _copy(self, database: Database) -> None:
        """Foreign keys are checked afterwards: if they were on, deleting would cascade."""
        name, table = self._table, quote(self._table)
        old, new = database.columns(name), database.columns(name, "draft")
        if old and (not new or set(map(fold, old)) == set(map(fold, new))):
            database.rows(f"DELETE FROM main.{table}")
        elif new:
            database.rows(f"DROP TABLE IF EXISTS main.{table}")
            database.rows(database.definitions(name, "draft")[0])
        if new:
            columns = ", ".join(map(quote, new))
            select = f"SELECT {columns} FROM draft.{table} NOT INDEXED"
            database.rows(f"INSERT INTO main.{table} ({columns}) {select}")
        for child in database.tables():
            parents = database.rows("""SELECT "table" FROM pragma_foreign_key_list(?)""", [child])
            if fold(name) in [fold(child), *(fold(parent) for (parent,) in parents)]:
                for _, _, parent, _ in database.rows(f"PRAGMA foreign_key_check({quote(child)})"):
                    if fold(name) in (fold(child), fold(parent)):
                        raise DatasetError(
                            f"{database.path}: table {name!r} was not replaced: a FOREIGN KEY of "
                            f"{child!r} would name a row that {parent!r} lacks"
                        )
        if database.columns(WRITERS):
            database.rows(f"DELETE FROM main.{WRITERS} WHERE target = ? COLLATE NOCASE", [name])
        if database.columns(WRITERS, "draft"):
            database.rows(WRITERS_DEFINITION)
            database.rows(f"INSERT INTO main.{WRITERS} SELECT * FROM draft.{WRITERS}")

    def _prepare(self, draft: str, target: str, first: tuple[str, ...]) -> None:
        """Gives the draft the old table's defaults and constraints, if the records suit it."""
        if os.path.exists(target):
            with closing(Database(target)) as old:
                statements = old.patiently(lambda: self._model(old, first), self._timeout)
            with closing(Database(draft, write=True)) as new, new.writing(self._timeout):
                new.define(self._table, statements)

    def _model(self, old: Database, first: tuple[str, ...]) -> list[str]:
        columns, statements = old.columns(self._table), old.definitions(self._table)
        if columns and not statements:
            raise DatasetError(f"{old.path}: {self._table!r} is a view, which cannot be replaced")
        given, known = set(map(fold, first)), set(map(fold, columns))
        untyped = columns and statements[0].endswith(f" ({', '.join(map(quote, columns))})")
        if given != known and (untyped or not given < known):
            return []
        if "sqlite_sequence" in old.tables():  # AUTOINCREMENT never gives a key twice
            sql = (
                "SELECT quote(name), quote(seq) FROM sqlite_sequence WHERE name = ? COLLATE NOCASE"
            )
            for name, last in old.rows(sql, [self._table]):
                statements.append(f"INSERT INTO sqlite_sequence VALUES ({name}, {last})")
        return statements
