"""The `sqlite` dataset: it checks its arguments, and picks a reader or a sink."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from itertools import repeat
from typing import Any

from granules import DatasetError
from granules.plugin import Dataset, Partition, Position, Reader, Replacement, Sink
from granules_plugins.datasets.follow.listing import cursors_of, moved_to, one_each, starting_at
from granules_plugins.datasets.options import flag, refuse_unknown, seconds, starts_at_end
from granules_plugins.datasets.paths import PathArgument, Paths
from granules_plugins.datasets.sqlite.base import Database, Locked, Parameters, Relation, Request
from granules_plugins.datasets.sqlite.follow import TableFollower, check_followable, cursor_at_end
from granules_plugins.datasets.sqlite.partitions import divide, hash_rows
from granules_plugins.datasets.sqlite.read import RangeReader, RowsReader, SnapshotReader
from granules_plugins.datasets.sqlite.records import Records
from granules_plugins.datasets.sqlite.replace import TableReplacement
from granules_plugins.datasets.sqlite.shares import cursor_behind
from granules_plugins.datasets.sqlite.sink import TableRehearsal, open_table
from granules_plugins.datasets.tables.shape import OPTIONS, Shape

_OPTIONS = ["cursor", "follow", "parameters", "query", "start", "table", "timeout", *OPTIONS]


class SqliteDataset(Dataset):
    """A table, a view or a query of an SQLite database. A record is a dict.

    Args:
        *paths: The path of the database. There must be exactly one.
        table: The name of a table or view, as it is, without quotes.
        query: A `SELECT`, in place of `table`.
        parameters: A list or dict of values for the placeholders of `query`.
        cursor: A column that increases. Rows come in its order. The default is the rowid.
        follow: Goes on reading what is added, until the job is stopped.
        start: With `follow`, `"end"` gives only what comes after `submit`.
        timeout: The seconds to wait for a lock before failing.
        batch: With `"arrow"`, `ctx.read` and `ctx.load` give a `pyarrow.Table` in place of a list.
            It has no rows if nothing is ready.
        types: Converts columns, by name, to `int`, `float`, `bool`, `str`, `date` or `datetime`.
        source: The name of one more column, which holds the absolute path of the file that each
            record is from.
        decimal: `"."` or `","`, the decimal mark of numbers that are written as text. By default it
            is found from the data.
        date_format: A `strptime` format, such as `"%d/%m/%Y"`. ISO 8601 is read as well. By default
            it is found from the data.
    """

    def __init__(
        self,
        *paths: PathArgument,
        table: str | None = None,
        query: str | None = None,
        parameters: Parameters = (),
        cursor: str | None = None,
        follow: bool = False,
        start: str = "beginning",
        timeout: float = 600,
        batch: str = "list",
        types: Mapping[str, type] | None = None,
        source: str | None = None,
        decimal: str | None = None,
        date_format: str | None = None,
        **unknown: object,
    ) -> None:
        refuse_unknown("sqlite", unknown, _OPTIONS)
        if len(paths) != 1 or not isinstance(paths[0], str | os.PathLike) or ":memory:" in paths:
            raise DatasetError("the sqlite dataset takes the path of one database file")
        if (table is None) == (query is None):
            raise DatasetError("the sqlite dataset needs table= or query=, and not both")
        for name, text in ("table", table), ("query", query), ("cursor", cursor):
            if text is not None and (not isinstance(text, str) or not text or "\0" in text):
                raise DatasetError(f"{name} must be a string, and not {text!r}")
        if not isinstance(parameters, list | tuple | Mapping) or (parameters and query is None):
            raise DatasetError("parameters= takes a list or a dict, and goes with query=")
        self._paths = Paths("sqlite", paths)
        self.follow = flag("follow", follow)
        self._at_end = starts_at_end(start, follow)
        query = query and query.rstrip("; \t\r\n")
        path = self._paths.patterns()[0][0]
        self._request = Request(path, table, query, parameters, cursor, seconds("timeout", timeout))
        self._shape = Shape(
            "sqlite",
            batch=batch,
            types=types,
            source=source,
            decimal=decimal,
            date_format=date_format,
        )
        self._records = Records(self._request, self._shape)

    def partitions(self, instances: int) -> list[Partition]:
        partitions = self._divide(instances)
        if not self._shape.arrow:
            return partitions
        kinds = self._records.judge()
        return [each._replace(detail=each.detail | {"kinds": kinds}) for each in partitions]

    def join(self, batches: Sequence[Any]) -> Any:
        return self._records.join(batches)

    def _divide(self, instances: int) -> list[Partition]:
        request = self._request
        if self._paths.numbered():
            raise DatasetError(
                f"{request.path}: a database for each instance can be written but not read; "
                "to write to those that are there, pass mode='append' or mode='replace'"
            )
        with closing(Database(request.path)) as database:
            if not self.follow:
                return divide(database, request, instances)
            if self._at_end:
                end = database.patiently(lambda: cursor_at_end(database, request), request.timeout)
                return starting_at(one_each(instances), repeat(end))
            with suppress(Locked):  # the readers check it too
                check_followable(request, Relation(database, request))
        return one_each(instances)

    def rescale(self, positions: Sequence[Position], instances: int) -> Sequence[Position]:
        if not self.follow:
            return positions
        return moved_to(positions, [cursor_behind(cursors_of(positions))] * instances)

    def open(self, partition: Partition, cursor: Any, notify: Callable[[], None]) -> Reader:
        request, records, detail = self._request, self._records, partition.detail
        records.kinds = detail.get("kinds", records.kinds)
        if self.follow:
            return TableFollower(request, records, detail, cursor, notify)
        if detail["by"] == "rowid":
            return RangeReader(request, records, detail, cursor, partition.weight)
        if detail["by"] == "rows":
            return RowsReader(records, detail, cursor)
        return SnapshotReader(request, records, detail, cursor)

    def digest(self, partitions: Sequence[Partition]) -> str | None:
        version = partitions[0].version if partitions else ()  # each has that of the whole
        if version and partitions[0].detail.get("by") == "rowid":
            with closing(Database(self._request.path)) as database:
                version = (*version, hash_rows(database, self._request, partitions))
        return None if version is None else repr(version)

    def exists(self, instances: int) -> bool:
        try:
            table, path = self._table(), self._paths.target(0)
            paths = [path, *(each for _, each in self._paths.numbered())]
            return any(self._holds(path, table) for path in paths if os.path.exists(path))
        except DatasetError:  # it cannot be written, and reading will say what is wrong
            return True

    def sink(self, index: int, instances: int, writer: str | None = None) -> Sink:
        table = self._table()
        return open_table(self._paths.output(index), table, writer, self._request.timeout)

    def rehearsal(self, index: int, instances: int) -> Sink:
        table, path = self._table(), self._paths.target(index)
        return TableRehearsal(path, path, table, self._request.timeout)

    def replacement(self, name: str, instances: int) -> Replacement:
        return TableReplacement(self._paths, name, instances, self._table(), self._request.timeout)

    def _holds(self, path: str, table: str) -> bool:
        with closing(Database(path)) as database:
            return bool(database.patiently(lambda: database.columns(table), self._request.timeout))

    def _table(self) -> str:
        if self._request.table is None:
            raise DatasetError(f"{self._request.path}: a query cannot be written; pass table=")
        return self._request.table
