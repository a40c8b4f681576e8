"""Following a table or a query, with guards against every way that a cursor can miss a row.

The cursor has the last value read, digests of the rows read that have it, and the number of rows
below it. The digests tell a new row with that value from an old one, and show a rowid that has been
reused or renumbered. The number shows a row that came in behind the cursor. Deletes can hide that,
so the cursor also has the latest values read, and the highest rowid that the table had.
"""

import os
import time
from collections import Counter
from collections.abc import Callable
from itertools import takewhile
from typing import Any

from granules import DatasetError
from granules.plugin import Batch, Reader
from granules_plugins.datasets.follow.watcher import Probe, Watch
from granules_plugins.datasets.sqlite.base import (
    HANDY,
    Database,
    Locked,
    Relation,
    Request,
    digest,
    quote,
)
from granules_plugins.datasets.sqlite.records import Records
from granules_plugins.datasets.sqlite.shares import START, counted, not_given, owner, rank

MOST_TIES = 10_000
RECENT = 128  # values
CHEAP = 0.002  # seconds of work that may be spent on counting after every commit
_FIX = "give it an INTEGER PRIMARY KEY AUTOINCREMENT column"


def check_followable(request: Request, relation: Relation) -> None:
    if not relation.rowid and not relation.cursor:
        raise DatasetError(
            f"{request.path}: {relation.label} has no rowids to follow; pass cursor= with a "
            f"column that increases, of {', '.join(map(repr, relation.names))}"
        )


def _key(relation: Relation) -> str:
    return f"{quote(relation.cursor)} COLLATE BINARY" if relation.cursor else str(relation.rowid)


def cursor_at_end(database: Database, request: Request) -> dict[str, Any] | None:
    """A cursor, for any instance, past all the rows that are there now."""
    with database.transaction():
        check_followable(request, relation := Relation(database, request))
        key, table, width = _key(relation), relation.sql, len(relation.names)
        if (last := database.value(*relation.bind(f"SELECT max({key}) FROM {table}"))) is None:
            return None
        sql = f"SELECT * FROM {table} WHERE {key} = \0 LIMIT {MOST_TIES + 1}"
        ties = database.rows(*relation.bind(sql, last))
        below = database.value(*relation.bind(f"SELECT count(*) FROM {table}")) - len(ties)
    return {"last": last, "ties": b"".join(map(digest, ties)), "below": below, "width": width}


class TableFollower(Reader):
    """Every partition passes over all rows, so that each is guarded, and keeps its own."""

    def __init__(
        self,
        request: Request,
        records: Records,
        share: dict[str, Any],
        cursor: Any,
        notify: Callable[[], None],
    ) -> None:
        self._request, self._records, self._share = request, records, share
        cursor = cursor or share.get("start")
        self._cursor: dict[str, Any] = cursor or START
        self._cursor = {"floor": self._cursor["last"], "recent": [], "top": None, **self._cursor}
        self._database = Database(request.path)
        self._inode = _inode(request.path)
        self._schema: int | None = None
        self._audit_due = 0.0
        self._watch = Watch(repr(request), lambda: _Commits(request), notify)

    def read(self, limit: int | None) -> Batch:
        if _inode(self._request.path) != self._inode:
            raise DatasetError(f"{self._request.path}: the file was replaced or removed")
        try:
            with self._database.transaction():
                schema = self._database.value("PRAGMA schema_version")
                if schema != self._schema:
                    self._relation = Relation(self._database, self._request)
                    check_followable(self._request, self._relation)
                    self._check_earlier()
                    self._schema = schema
                # With no index on the cursor, each batch costs a pass over the table.
                handy = HANDY * (8 if self._relation.cursor else 1)
                limit = handy if limit is None else min(limit, 1 << 62)
                before, rows, cursor = self._next(limit)
                self._check_behind()
                if not (more := len(rows) == limit):
                    cursor = self._audit(cursor)
        except Locked:
            self._watch.again()
            return Batch(self._records.join([]), self._cursor, False)
        index, size, by_rowid = self._share["index"], self._share["of"], not self._relation.cursor
        if earlier := cursor.get("earlier"):
            rows = not_given(rows, before, earlier, by_rowid)
            furthest = max(rank(place[0]) for places in earlier for place in places)
            if not more or rank(cursor["last"]) > furthest:
                cursor = {**cursor, "earlier": ()}
        if size > 1:
            rows = [row for row in rows if owner(row, by_rowid, size) == index]
        records, self._cursor = self._records.batch(self._relation.names, rows), cursor
        return Batch(records, cursor, more)

    def close(self) -> None:
        self._watch.close()
        self._database.close()

    def _select(self, tail: str, *values: Any) -> list[Any]:
        sql = f"SELECT *, {_key(self._relation)} FROM {self._relation.sql} WHERE {tail}"
        return self._database.rows(*self._relation.bind(sql, *values))

    def _next(self, limit: int) -> tuple[list[Any], list[Any], dict[str, Any]]:
        """The rows that were read at the last value, the next rows, and the cursor after those."""
        key, last, below = _key(self._relation), self._cursor["last"], self._cursor["below"]
        rows: list[Any] = []
        known: list[Any] = []
        before: list[Any] = []
        if last is None:
            later = self._select(f"{key} NOTNULL ORDER BY {key} LIMIT \0", limit)
        else:
            before, rows = self._ties(last, self._cursor["width"])
            rows = rows[:limit]
            known = before + rows
            later = self._select(f"{key} > \0 ORDER BY {key} LIMIT \0", last, limit - len(rows))
            if not (known or later or self._relation.cursor or self._relation.never_reused):
                raise self._error(
                    f"has lost rowid {last}, the last one read, to a DELETE or VACUUM, so new rows "
                    f"would reuse rowids and be missed; {_FIX}"
                )
        if later:
            last = later[-1][-1]
            below += len(known) + len(later)
            known = list(takewhile(lambda row: row[-1] == last, reversed(later)))
            below -= len(known)
        if len(known) > MOST_TIES:
            raise self._error(
                f"has more than {MOST_TIES:,} rows whose {self._relation.cursor!r} is {last!r}; "
                "pass cursor= with a column that has fewer ties"
            )
        width = len(self._relation.names)
        ties = b"".join(digest(row[:width]) for row in known)
        cursor = {**self._cursor, "last": last, "ties": ties, "below": below, "width": width}
        recent = cursor["recent"] + [row[-1] for row in (rows + later)[-RECENT - 1 :]]
        if len(recent) > RECENT:
            cursor["floor"] = recent[-RECENT - 1]
        cursor["recent"] = recent[-RECENT:]
        relation = self._relation
        if relation.rowid and relation.cursor and relation.cursor not in relation.keys:
            sql = f"SELECT max({relation.rowid}) FROM {relation.sql}"
            cursor["top"] = self._database.value(sql)
        return before, rows + later, cursor

    def _check_behind(self) -> None:
        """Looks behind the cursor for a row that was not read: close to it, or with a new rowid."""
        key, rowid = _key(self._relation), self._relation.rowid
        last, floor, recent, top = map(self._cursor.get, ("last", "floor", "recent", "top"))
        if last is None:
            return
        above, values = ("", []) if floor is None else (f"AND {key} > \0", [floor])
        near = self._select(f"{key} < \0 {above} LIMIT {RECENT + 1}", last, *values)
        if Counter(row[-1] for row in near) - Counter(recent):
            raise self._late(last)
        if rowid and top and self._select(f"{rowid} > \0 AND +{key} < \0 LIMIT 1", top, last):
            raise self._late(last)

    def _check_earlier(self) -> None:
        """A row that came in behind the cursor of an earlier instance would pass for given."""
        count = f"SELECT count(*) FROM {self._relation.sql} WHERE {_key(self._relation)} < \0"
        places = (place for each in self._cursor.get("earlier", ()) for place in each)
        for last, below in {place[0]: place[3] for place in places}.items():
            if self._database.value(*self._relation.bind(count, last)) > below:
                raise self._late(last)

    def _ties(self, last: Any, width: int) -> tuple[list[Any], list[Any]]:
        """The rows with the last value: those read, and those not. Added columns do not count."""
        relation, ties = self._relation, self._cursor["ties"]
        rows = self._select(f"{_key(relation)} = \0", last)
        if relation.never_reused and not relation.cursor:
            return rows, []
        unmatched = counted(ties)
        known, new = [], []
        for row in rows:
            if unmatched[found := digest(row[:width])]:
                unmatched[found] -= 1
                known.append(row)
            else:
                new.append(row)
        if new and unmatched.total():
            raise self._error(
                f"has another row at {relation.cursor or 'rowid'} {last!r} than the one read: "
                "after an UPDATE, DELETE or VACUUM there is no telling which rows are new; "
                f"{_FIX}, and follow that"
            )
        return known, new

    def _audit(self, cursor: dict[str, Any]) -> dict[str, Any]:
        """Counts the rows behind the cursor: in a large table, less often than rows come."""
        if (wait := self._audit_due - time.monotonic()) > 0:
            self._watch.again(wait)
            return cursor
        began, relation, last = time.thread_time(), self._relation, cursor["last"]
        key, name = _key(relation), relation.cursor
        if relation.cursor and self._select(f"{key} ISNULL LIMIT 1"):
            raise self._error(f"has a row whose {name!r} is NULL, which a cursor never reaches")
        count = f"SELECT count(*) FROM {relation.sql}"  # with no WHERE it need not visit the rows
        ahead = self._database.value(*relation.bind(f"{count} WHERE {key} >= \0", last))
        below = self._database.value(*relation.bind(count)) - ahead
        if below > cursor["below"]:
            raise self._late(last)
        cost = time.thread_time() - began
        self._audit_due = time.monotonic() + 100 * cost if cost > CHEAP else 0
        return {**cursor, "below": below}

    def _late(self, last: Any) -> DatasetError:
        name = self._relation.cursor or self._relation.alias or "rowid"
        return self._error(
            f"has a new row whose {name!r} is below {last!r}, which was already read; "
            "follow a column that increases in the order of commits"
        )

    def _error(self, cause: str) -> DatasetError:
        return DatasetError(f"{self._request.path}: {self._relation.label} {cause}")


class _Commits(Probe):
    """Sees commits, but tells only of those that touch the rows followed.

    Otherwise a task that writes to another table in every round would wake itself for ever.
    """

    def __init__(self, request: Request) -> None:
        self._request = request
        self._database: Database | None = None
        self._version: int | None = None
        self._relation: Relation | None = None
        self._schema: int | None = None
        self._state: object = None
        self._count = 0
        self._count_due = 0.0
        self._owed = False

    def look(self) -> object:
        database = self._database = self._database or Database(self._request.path)
        try:
            version = database.value("PRAGMA data_version")
            if version != self._version or (self._owed and time.monotonic() >= self._count_due):
                with database.transaction():
                    self._survey(database)
                self._version = version
        except Locked:
            return None
        return self._state, self._count, _inode(self._request.path)

    def _survey(self, database: Database) -> None:
        schema = database.value("PRAGMA schema_version")
        if self._relation is None or schema != self._schema:
            self._relation, self._schema = Relation(database, self._request), schema
        relation = self._relation
        sql = (
            f"SELECT *, {_key(relation)} FROM {relation.sql} ORDER BY {_key(relation)} DESC LIMIT 1"
        )
        self._state = database.rows(*relation.bind(sql))
        self._owed = time.monotonic() < self._count_due
        if not self._owed:
            began = time.thread_time()
            self._count = database.value(*relation.bind(f"SELECT count(*) FROM {relation.sql}"))
            cost = time.thread_time() - began
            self._count_due = time.monotonic() + 100 * cost if cost > CHEAP else 0

    def close(self) -> None:
        if self._database:
            self._database.close()


def _inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None
