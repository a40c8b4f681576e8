"""The ids of the messages that an instance has taken, so that it can drop a second with one."""

import pickle
from collections.abc import Iterable
from typing import Any

from granules.model.keys import digest_of
from granules.wire.codec import decode, freeze

IN_MEMORY = 20_000  # not `Final`, which would be compiled in: tests lower it


class SeenIds:
    """None is ever forgotten. All but the latest are in a nameless file, so memory stays flat."""

    def __init__(self, ids: Iterable[Any] = ()) -> None:
        self.latest: set[Any] = set()
        self.file: Any = None
        for id in ids:
            self.add(id)

    def add(self, id: Any) -> bool:
        """Says whether it is new."""
        if id in self.latest or self._find(id) is not None:
            return False
        if len(self.latest) >= IN_MEMORY:
            self._spill()
        self.latest.add(id)
        return True

    def remove(self, id: Any) -> None:
        self.latest.discard(id)
        if (row := self._find(id)) is not None:
            self.file.execute("DELETE FROM ids WHERE rowid = ?", (row,))

    def all(self) -> set[Any]:
        rows = self.file.execute("SELECT id FROM ids") if self.file else ()
        return self.latest | {decode(pickle.loads(data)) for (data,) in rows}

    def close(self) -> None:
        if self.file:
            self.file.close()
        self.latest, self.file = set(), None

    def _find(self, id: Any) -> int | None:
        query = "SELECT rowid, id FROM ids WHERE digest = ?"
        for row, data in self.file.execute(query, (digest_of(id) >> 1,)) if self.file else ():
            if decode(pickle.loads(data)) == id:
                return int(row)
        return None

    def _spill(self) -> None:
        if self.file is None:
            import sqlite3

            self.file = sqlite3.connect("", check_same_thread=False)
            self.file.executescript(
                "PRAGMA journal_mode = OFF; CREATE TABLE ids (digest, id);"
                "CREATE INDEX digests ON ids (digest)"
            )
        rows = sorted((digest_of(id) >> 1, pickle.dumps(freeze(id))) for id in self.latest)
        with self.file:
            self.file.executemany("INSERT INTO ids VALUES (?, ?)", rows)
        self.latest = set()
