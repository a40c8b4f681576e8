"""A checkpointed job's reports, or its publishes: stored by a checkpoint, and only then released.

A checkpoint keeps those that have not been taken, so a new host gets them too.
"""

from collections.abc import Callable
from typing import Any, Final, TypeAlias

from granules.host.cluster.answers import unpack_value
from granules.host.jobs.reports import Reports
from granules.host.recovery.store import Bookmark, Store
from granules.wire.codec import by_value, detach, encode
from granules.wire.recipes import Reported
from granules.wire.saved import Saver, load

BLOB: Final = 16 << 20
Stored: TypeAlias = tuple[int, int, str]  # the number of its first value, how many, and the blob


class HeldValues:
    def __init__(
        self,
        store: Store,
        names: dict[str, Any],
        bookmark: Bookmark,
        release: Callable[[list[Any], int], None],
    ) -> None:
        self.store, self.names, self.bookmark, self.release = store, names, bookmark, release
        self.incoming = Reports()  # since the last cut, under the cluster's lock
        self.stored: list[Stored] = []
        self.count = 0  # the values that checkpoints have
        self.restored = 0  # those of the checkpoint that the job last went back to
        self.released = 0
        self.heard: Bookmark | None = None  # counts what is taken of a program, which keeps all
        self.again = 0  # returned values that it has counted, and that are given once more
        self.waiting: list[Reports] = []
        self._written: tuple[list[Stored], int] = [], 0

    def restore(self, stored: list[Stored], count: int) -> None:
        self.stored, self.count, self.waiting, self.incoming = stored, count, [], Reports()
        self.restored, self.released = count, max(self.released, self.bookmark.count)
        for first, length, blob in stored:
            if first + length > self.released:
                data = self.store.get(blob)
                values = load((bytes(data), ()), self.names)
                if self.heard is not None and self.heard.count > self.released:
                    heard = values[self.released - first : self.heard.count - first]
                    self.released += len(heard)
                    if returned := [one for one in heard if type(one) is not Reported]:
                        self.again += len(returned)
                        self.release(_encoded(returned), len(data))
                self._release(first, _encoded(values), len(data))

    def took(self, count: int, keep: bool) -> None:
        """The application has taken values, which the folder may `keep` all the same."""
        if not keep:
            self.bookmark.advance(count)
        elif self.heard is not None:
            again = min(count, self.again)
            self.again -= again
            self.heard.advance(count - again)

    def is_past(self, count: int) -> bool:
        """Whether more have been given out than a checkpoint with that count has."""
        return max(self.released, (self.heard or self.bookmark).count) > count

    def is_behind(self) -> bool:
        """Whether any have come that have not been taken."""
        return bool(self.incoming or any(self.waiting)) or self.bookmark.count < self.count

    def cut(self) -> None:
        """What has come so far belongs to the checkpoint. It is called with the cluster's lock."""
        self.waiting.append(self.incoming)
        self.incoming = Reports()

    def write(self) -> tuple[list[Stored], int]:
        """Stores the new values, and gives what the checkpoint must say of all."""
        taken, count, staged = self.bookmark.count, self.count, Reports()
        stored = [one for one in self.stored if one[0] + one[1] > taken]
        queues, self.waiting = self.waiting, [staged, *self.waiting]  # in order, should this fail
        for queue in queues:
            while queue:
                batch, size = queue.take_up_to(BLOB)
                staged.put(batch, size)
                data = Saver(self.names, apart=False).dumps(list(map(unpack_value, batch)))
                stored.append((count, len(batch), self.store.put(data)))
                count += len(batch)
        self.waiting, self._written = [staged], (stored, count)
        return stored, count

    def commit(self) -> None:
        (staged,), first = self.waiting, self.count
        (self.stored, self.count), self.waiting = self._written, []
        while staged:
            batch, size = staged.take_up_to(0)
            self._release(first, batch, size)
            first += len(batch)

    def _release(self, first: int, batch: list[Any], size: int) -> None:
        # An earlier host's application may have taken a part of a stored batch.
        if batch := batch[max(self.released - first, 0) :]:
            self.released = max(self.released, first) + len(batch)
            self.release(batch, size)


def _encoded(values: list[Any]) -> list[Any]:
    return [detach(encode(one, by_value)) for one in values]
