"""Which instance a followed row goes to, and how the instances' cursors pass to a new size.

Each instance is somewhere else in the table. The new ones all start where the slowest was. Their
cursor has under `"earlier"` the place of each instance at each earlier size, and they leave out the
rows that their owners had passed then. A row here ends with the value that is followed.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import and_
from typing import Any, Final, TypeAlias

from granules_plugins.datasets.sqlite.base import digest

Place: TypeAlias = tuple[Any, bytes, int, int]
"""A cursor's last value, ties, width and number of rows below."""

START: Final[dict[str, Any]] = {"last": None, "ties": b"", "below": 0, "width": 0}


def owner(row: Sequence[Any], by_rowid: bool, instances: int) -> int:
    return int(row[-1] if by_rowid else int.from_bytes(digest(row[-1:]))) % instances


def rank(value: Any) -> tuple[int, Any]:
    """Orders values as SQLite does: NULL, numbers, text, blobs."""
    if isinstance(value, str):
        return 2, value.encode(errors="surrogateescape")
    return (0, 0) if value is None else (3 if isinstance(value, bytes) else 1, value)


def counted(ties: bytes) -> Counter[bytes]:
    return Counter(ties[at : at + 8] for at in range(0, len(ties), 8))


def cursor_behind(cursors: Sequence[Any]) -> dict[str, Any]:
    """A cursor, for any instance, before the rows that a stage's instances have yet to give."""
    cursors = [cursor or START for cursor in cursors]
    slowest = min(cursors, key=lambda cursor: (rank(cursor["last"]), len(cursor["ties"])))
    level = [c for c in cursors if (c["last"], c["width"]) == (slowest["last"], slowest["width"])]
    ties = reduce(and_, (counted(cursor["ties"]) for cursor in level))
    places = tuple((c["last"], c["ties"], c["width"], c["below"]) for c in cursors)
    earlier = [*(one for cursor in cursors for one in cursor.get("earlier", ())), places]
    return {**slowest, "ties": b"".join(ties.elements()), "earlier": (*dict.fromkeys(earlier),)}


def not_given(
    rows: list[Any], before: list[Any], earlier: Sequence[Sequence[Place]], by_rowid: bool
) -> list[Any]:
    """The rows that no earlier instance gave. Those `before` them tell equal rows apart."""
    rows = before + rows
    given = {at for places in earlier for at in _given(rows, places, by_rowid)}
    return [row for at, row in enumerate(rows) if at >= len(before) and at not in given]


def _given(rows: list[Any], places: Sequence[Place], by_rowid: bool) -> Iterator[int]:
    lasts, ties = [rank(place[0]) for place in places], [counted(place[1]) for place in places]
    for at, row in enumerate(rows):
        index, value = owner(row, by_rowid, len(places)), rank(row[-1])
        if value == lasts[index] and not by_rowid:
            ties[index][found := digest(row[: places[index][2]])] -= 1
            if ties[index][found] >= 0:
                yield at
        elif value <= lasts[index]:
            yield at
