"""Replacing a table. The draft is a database of its own, which one transaction copies in."""

import os
from contextlib import closing

from granules import DatasetError
from granules.plugin import Sink
from granules_plugins.datasets.paths import Paths
from granules_plugins.datasets.sqlite.base import Database, fold, quote
from granules_plugins.datasets.sqlite.sink import WRITERS, WRITERS_DEFINITION, TableSink
from granules_plugins.datasets.write.replace import FileReplacement


class TableReplacement(FileReplacement):
    def __init__(self, paths: Paths, name: str, instances: int, table: str, timeout: float) -> None:
        super().__init__(
            paths,
            f"{name}/{fold(table)!r}",
            instances,
            lambda path, writer: TableSink(path, table, writer, timeout),
        )
        self._table, self._timeout = table, timeout

    def draft_sink(self, draft: str, target: str, writer: str | None) -> Sink:
        return DraftSink(draft, target, self._table, writer, self._timeout)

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


class DraftSink(TableSink):
    """Takes the target's definition, with its defaults and constraints, if the records suit it."""

    def __init__(
        self, draft: str, target: str, table: str, writer: str | None, timeout: float
    ) -> None:
        super().__init__(draft, table, writer, timeout)
        self._target, self.place = target, f"{target}, table {table!r}"

    def columns(self, first: tuple[str, ...]) -> list[str]:
        if not super().columns(first) and os.path.exists(self._target):
            with closing(Database(self._target)) as target:
                statements = target.patiently(lambda: self._model(target, first), self.timeout)
            with self.database.writing(self.timeout):
                for statement in [] if self.database.columns(self.table) else statements:
                    self.database.rows(statement)
        return super().columns(first)

    def _model(self, target: Database, first: tuple[str, ...]) -> list[str]:
        columns, statements = target.columns(self.table), target.definitions(self.table)
        if columns and not statements:
            raise DatasetError(f"{self.place}: a view cannot be replaced")
        given, known = set(map(fold, first)), set(map(fold, columns))
        untyped = columns and statements[0].endswith(f" ({', '.join(map(quote, columns))})")
        return statements if given == known or (given < known and not untyped) else []
