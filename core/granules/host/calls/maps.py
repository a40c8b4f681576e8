"""One `executor.map`: packing its arguments, cutting them into batches, and ordering the results.

The arguments are packed one by one as they are drawn, so a batch can be cut anywhere later. Its
size follows the time that the calls so far have taken.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, repeat, starmap
from time import monotonic
from typing import Any, Final

from granules.host.calls.blocks import Lease, dumps
from granules.host.cluster.answers import original, unpack_value
from granules.host.cluster.interrupts import Monitor
from granules.host.cluster.members import Cluster
from granules.model.errors import GranulesError
from granules.wire.bundle import Packer, is_reusable
from granules.wire.codec import LARGE, PLAIN, are_plain
from granules.wire.protocol.failure import revive

BATCH_BYTES: Final = 1 << 20
GROWTH: Final = 16
"""A batch has at most this many times the calls of the last one that ended."""

DRAWN: Final = 8192
"""How many arguments are drawn at once from a list, or whatever else runs no code to give them."""

_INERT: Final = frozenset({list, tuple, range, repeat})
_NUMBERS: Final = frozenset({bool, int, float, complex, type(None)})


class Batch:
    """The calls of a map from `start` on. Each row is a call's argument, or a tuple of them."""

    def __init__(self, owner: Map, start: int, rows: Iterable[Any]) -> None:
        self.map, self.start, self.rows = owner, start, deque(rows)
        self.answered = 0
        self.queued = False

    def split(self, size: int) -> Batch:
        """Takes the first calls away, as a batch of their own. Rows may be added meanwhile."""
        size = min(size, len(self.rows))
        self.start += size
        return Batch(self.map, self.start - size, starmap(self.rows.popleft, repeat((), size)))

    def split_off(self, size: int) -> Batch:
        """Takes the last calls away."""
        rows = [self.rows.pop() for _ in range(size)]
        return Batch(self.map, self.start + len(self.rows), reversed(rows))

    def give(self, values: list[Any], error: Any = None) -> None:
        """Passes on the results of its next calls, and the error of the one after those."""
        if self.answered + len(values) == len(self.rows):  # a node was lost after its last call
            error = None
        if values or error is not None:
            with self.map.news:
                if not self.map.unwanted:
                    self.map.results[self.start + self.answered] = values, error
                self.map.news.notify_all()
            self.answered += len(values) + (error is not None)


class Map:
    def __init__(self, packer: Packer, setup: Lease | None, chunksize: int | None) -> None:
        self.packer, self.setup, self.chunksize = packer, setup, chunksize
        self.news = Monitor()
        self.results: dict[int, tuple[list[Any], Any]] = {}  # by the number of the first call
        self.function: Any = None
        self.spread = self.reusable = self.unwanted = False
        self.plain = True  # whether each argument so far stands for itself
        self.count, self.size, self.largest = 0, 1, 1
        self.refusal: GranulesError | None = None  # for the call after the last

    def next_size(self) -> int:
        return self.chunksize or max(min(self.size, BATCH_BYTES // self.largest), 1)

    def took(self, calls: int, seconds: float, ideal: float) -> None:
        fitting = int(calls * ideal / max(seconds, 1e-6))
        self.size = max(min(fitting, max(self.size, GROWTH * calls)), 1)

    def dumps(self, batch: Batch) -> tuple[bytes, list[Lease]]:
        packer, fixed = self.packer, self.chunksize is not None
        work = self.function, self.spread, self.reusable and packer.stateless, self.plain
        return dumps((self.setup, packer.definitions, work, fixed, list(batch.rows)))

    def feed(
        self, function: Any, iterables: Sequence[Iterable[Any]], queue: Callable[[Batch], None]
    ) -> None:
        """Packs all the calls. They start meanwhile, as the pump takes them from one batch."""
        self.spread, self.reusable = len(iterables) != 1, is_reusable(function)
        inert = _INERT.issuperset(map(type, iterables))
        rows = zip(*iterables, strict=False) if self.spread else iter(iterables[0])
        try:
            self.function = self.packer.pack(function)
        except GranulesError as error:
            self.refusal = error if list(islice(rows, 1)) else None
            return
        batch, chunk, whole = Batch(self, 0, ()), list[Any](), self.chunksize or 1
        for packed in self._pack_inert(rows) if inert else self._pack_each(rows, None):
            chunk += packed
            if len(chunk) >= whole:
                ready = len(chunk) - len(chunk) % whole
                batch.rows += chunk[:ready]
                del chunk[:ready]
                if not batch.queued:  # which the pump clears before it looks for more rows
                    queue(batch)
        if chunk:
            batch.rows += chunk
            queue(batch)

    def read(self, cluster: Cluster, deadline: float, cancel: Callable[[], None]) -> Iterator[Any]:
        """The results in order. Leaving early cancels the calls that have not started."""
        done = 0
        try:
            while done < self.count:
                values, error = self._await(cluster, done, deadline)
                done += len(values)
                yield from map(unpack_value, values) if not are_plain(values) else values
                if error is not None:
                    raise error if isinstance(error, BaseException) else original(revive(error))
            if self.refusal is not None:
                raise self.refusal
        finally:
            if done < self.count:
                cancel()

    def _await(self, cluster: Cluster, first: int, deadline: float) -> tuple[list[Any], Any]:
        if first not in self.results:
            cluster.check_may_wait()
        with self.news:
            if not self.news.wait_for(lambda: first in self.results, deadline - monotonic()):
                raise TimeoutError
            return self.results.pop(first)

    def _pack_inert(self, rows: Iterator[Any]) -> Iterator[Sequence[Any]]:
        last: dict[int, tuple[Any, Any]] = {}
        while self.refusal is None and (drawn := list(islice(rows, DRAWN))):
            columns = zip(*drawn, strict=True) if self.spread else [drawn]
            if (size := sum(map(_plain_size, columns))) < LARGE:
                self.count, self.largest = self.count + len(drawn), max(self.largest, size)
                yield drawn
            else:
                yield from self._pack_each(drawn, last)

    def _pack_each(
        self, rows: Iterable[Any], last: dict[int, tuple[Any, Any]] | None
    ) -> Iterator[Sequence[Any]]:
        """`last` has each column's latest argument, packed. It is None if that may have changed."""

        def pack(value: Any, column: int = 0) -> Any:
            if last is None:
                return self._pack(value)
            if column not in last or last[column][0] is not value:
                last[column] = value, self._pack(value)
            return last[column][1]

        group: list[Any] = []
        for row in rows:
            try:
                packed = tuple(map(pack, row, range(len(row)))) if self.spread else pack(row)
            except GranulesError as error:
                self.refusal = error
                break
            self.count += 1
            group.append(packed)
            if last is None or len(group) * self.largest >= LARGE:  # the next may be long in coming
                yield group
                group = []
        yield group

    def _pack(self, value: Any) -> Any:
        if type(value) not in PLAIN or (size := value.__sizeof__()) >= LARGE:
            self.plain, value = False, self.packer.pack(value)
            size = min(self.packer.size, BATCH_BYTES)
        if size > self.largest:
            self.largest = size
        return value


def _plain_size(values: Sequence[Any]) -> int:
    """About the bytes of the largest, if all are numbers or all are text. Or else `LARGE`."""
    if (kinds := set(map(type, values))) <= _NUMBERS:
        return 8
    return max(map(len, values)) + 8 if kinds <= {str, bytes} else LARGE
