"""Splits a table or a query among instances, so that each row reaches one of them, once.

Instances read at different moments, while other programs may write. So the only ranges that are
safe are those of what identifies a row: its rowid or primary key. The rows of anything else are
fetched here, in one transaction, and travel in the partitions. If they are too many for that, one
instance reads them all.
"""

import marshal
import pickle
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from hashlib import sha256
from itertools import pairwise
from typing import Any

from granules.plugin import Partition
from granules_plugins.datasets.sqlite.base import Database, Relation, Request, digest

SAMPLE = 1000
PAGE = 256  # rows
MOST_CARRIED = 32 << 20  # bytes of rows in the partitions of one dataset
_COPY = "temp._granules_rows"


class Version(tuple[Any, ...]):
    """The count of rows, digests of the first `SAMPLE` and perhaps the last, and one of all.

    Checkpoints of format 1 lack that last digest, and are compared on the rest.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, tuple) and tuple(other) in (tuple(self), self[:-1])

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self[0])


def divide(database: Database, request: Request, instances: int) -> list[Partition]:
    timeout = request.timeout
    relation = database.patiently(lambda: Relation(database, request), timeout)
    if relation.rowid and not relation.cursor:
        return database.patiently(lambda: _by_rowid(database, relation, instances), timeout)
    if re.search(r"(?i)\brandom(blob)?\s*\(", request.query or ""):  # no two runs have one version
        return [Partition("all", 1, {"by": "value", "from": None, "below": None})]
    database.patiently(lambda: _copy(database, relation), timeout)
    return _by_value(database, relation, instances)


def hash_rows(database: Database, request: Request, partitions: Sequence[Partition]) -> Any:
    """What stands for all the rows in ranges of rowids. It reads them, so only checkpoints ask."""
    relation = database.patiently(lambda: Relation(database, request), request.timeout)
    return _digest(_pages(database, relation, partitions, request.timeout))


def _cuts(count: int, instances: int) -> list[int]:
    pieces = min(instances, count)
    return [number * count // pieces for number in range(pieces + 1)]


def _by_rowid(database: Database, relation: Relation, instances: int) -> list[Partition]:
    rowid, table = relation.rowid, relation.sql
    with database.transaction():
        if not (count := database.value(f"SELECT count(*) FROM {table}")):
            return []
        cuts = _cuts(count, instances)
        starts = [database.value(f"SELECT min({rowid}) FROM {table}")]
        sql = f"SELECT {rowid} FROM {table} WHERE {rowid} >= ? ORDER BY {rowid} LIMIT 1 OFFSET ?"
        for before, cut in pairwise(cuts[:-1]):
            starts.append(database.value(sql, [starts[-1], cut - before]))
        (top,) = database.rows(f"SELECT *, {rowid} FROM {table} ORDER BY {rowid} DESC LIMIT 1")
        schema = database.value("PRAGMA schema_version")
        version = count, _sample(database, relation, table), digest(top)
    common = {"by": "rowid", "schema": schema, "top": (top[-1], digest(top))}
    ends = [*(start - 1 for start in starts[1:]), top[-1]]
    return [
        Partition(f"rowid {first}", high - low, {**common, "first": first, "last": last}, version)
        for first, last, (low, high) in zip(starts, ends, pairwise(cuts), strict=True)
    ]


def _pages(
    database: Database, relation: Relation, partitions: Sequence[Partition], timeout: float
) -> Iterator[list[Any]]:
    """The rows of a table, with no lock held for longer than a page."""
    rowid = relation.rowid
    sql = f"SELECT *, {rowid} FROM {relation.sql} WHERE {rowid} BETWEEN ? AND ? ORDER BY {rowid}"
    for partition in partitions:
        first, last = partition.detail["first"], partition.detail["last"]
        while first <= last:
            fetch = partial(database.rows, f"{sql} LIMIT {PAGE}", [first, last])
            yield (rows := database.patiently(fetch, timeout))
            first = (rows[-1][-1] if rows else last) + 1


def _copy(database: Database, relation: Relation) -> None:
    columns = ", ".join(f"c{number}" for number in range(len(relation.names)))
    with database.transaction():
        database.rows(f"CREATE TABLE {_COPY} ({columns})")
        database.rows(*relation.bind(f"INSERT INTO {_COPY} SELECT * FROM {relation.sql}"))


def _by_value(database: Database, relation: Relation, instances: int) -> list[Partition]:
    if not (count := database.value(f"SELECT max(rowid) FROM {_COPY}")):
        return []
    column = relation.cursor or relation.names[0]
    key, bounds = f"c{relation.names.index(column)}", []
    if inner := ", ".join(str(cut + 1) for cut in _cuts(count, instances)[1:-1]):
        ranked = f"SELECT {key} AS k, row_number() OVER (ORDER BY {key}) AS n FROM {_COPY}"
        sql = f"SELECT k FROM ({ranked}) WHERE n IN ({inner}) AND k NOTNULL ORDER BY n"
        bounds = list(dict.fromkeys(row[0] for row in database.rows(sql)))
    with database.naming():
        found = database.connection.execute(f"SELECT * FROM {_COPY}")
        whole = _digest(iter(partial(found.fetchmany, PAGE), []))
    version = Version((count, _sample(database, relation, _COPY), whole))

    def carrying(rows: list[Any]) -> tuple[float, dict[str, Any]]:
        return len(rows), {"by": "rows", "names": relation.names, "rows": pickle.dumps(rows)}

    def between(low: Any, high: Any) -> tuple[float, dict[str, Any]]:
        return 1, {"by": "value", "from": low, "below": high}

    # A checkpoint knows partitions by name, so there is one for each range, however they are cut.
    if column in relation.keys:
        parts = [between(low, high) for low, high in pairwise([None, *bounds, None])]
    elif whole[0] > MOST_CARRIED:
        parts = [between(None, None), *(carrying([]) for _ in bounds)]
    else:
        order = key if relation.cursor else "rowid"
        rows = database.rows(f"SELECT * FROM {_COPY} ORDER BY {order}")
        parts = [carrying(rows[low:high]) for low, high in pairwise(_cuts(count, len(bounds) + 1))]
    return [Partition(f"range {number}", *part, version) for number, part in enumerate(parts)]


def _sample(database: Database, relation: Relation, table: str) -> bytes:
    with database.naming():
        rows = database.connection.execute(f"SELECT * FROM {table} LIMIT {SAMPLE}")
        short = ([zlib.crc32(v) if isinstance(v, bytes) else v for v in row] for row in rows)
        return digest([relation.names, *map(digest, short)])


def _digest(pages: Iterable[list[Any]]) -> tuple[int, bytes]:
    """The size of rows in bytes, and their hash."""
    size, hashed = 0, sha256()
    for page in pages:
        hashed.update(data := marshal.dumps(page, 2))  # later versions depend on object identity
        size += len(data)
    return size, hashed.digest()
