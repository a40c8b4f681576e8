"""Session windows.

A record extends the fragment of a session that its key touched last, or else starts another.
Fragments wait in a heap, and those that are within a gap of each other are joined when the key's
timer fires. Without `merge` two values cannot be joined, so fragments hold their records, and of a
key's open sessions only one is folded as it grows.
"""

from heapq import heappop, heappush
from math import inf, nextafter
from typing import Any, Final

import attrs

from granules import Context
from granules.operators.folding import Folding, Functions
from granules.operators.keyed import Entry
from granules.operators.records import Batch
from granules.operators.times import shifted

# A fragment is a list, which a heap orders and pickle saves without a call of Python.
_FIRST: Final = 0  # the time of its earliest record
_NUMBER: Final = 1  # settles ties in the heap
_LAST: Final = 2
_CONTENT: Final = 3  # its value or, without `merge`, the records that are not folded yet
_FOLDED: Final = 4  # without `merge`, its value in a tuple, which is empty until it has one
_LATE: Final = 5

_NO_FRAGMENT: Final[list[Any]] = [inf]


@attrs.define(slots=False)
class Fragments(Entry):
    """One key's open sessions."""

    kind: str
    heap: list[list[Any]] = attrs.Factory(list)
    latest: list[Any] | None = None
    """The fragment that was started last, unless that was late or has been given."""

    count: int = 0
    has_value: bool = False
    """Without `merge`, whether one of its fragments has been folded."""

    given_until: float = -inf
    """The end of the last session that was given."""

    given_early: float = -inf
    """The same, for those that a stop gave before their time."""


class Sessions(Folding[Fragments]):
    def __init__(self, ctx: Context, layout: str, functions: Functions, gap: float) -> None:
        super().__init__(ctx, layout, functions)
        self.gap = gap

    def add(self, batch: Batch) -> None:
        fold, gap = self.merge and self.fold, self.gap
        touched: dict[Any, list[Any]] = {}
        for key, time, record in zip(*batch, strict=True):
            try:
                if (fragment := touched.get(key)) is None:
                    entry = self.entries.get(key)
                    fragment = touched[key] = (entry and entry.latest) or _NO_FRAGMENT
                if time < fragment[_FIRST] or time - fragment[_LAST] > gap:
                    touched[key] = self._open(key, time, record) or fragment
                    continue
                if fold is None:
                    fragment[_CONTENT].append(record)
                else:
                    fragment[_CONTENT] = fold(fragment[_CONTENT], record)
                if time > fragment[_LAST]:
                    fragment[_LAST] = time
            except Exception as error:
                self.errors.add(error)

    def advance(self, key: Any, entry: Fragments) -> float:
        heap, watermark = entry.heap, self.watermark
        while heap:
            session = heappop(heap)
            end = shifted(session[_LAST], self.gap)
            while heap and heap[0][_FIRST] <= end:
                self._join(session, other := heappop(heap))
                end = shifted(session[_LAST], self.gap)
                if other is entry.latest:
                    entry.latest = session
            is_open = end >= watermark  # a record at its very end would still belong to it
            if self.merge is None:
                another_has_value = entry.has_value and not session[_FOLDED]
                if not (is_open and another_has_value):
                    self._fold_records(session)
                entry.has_value = another_has_value or (is_open and bool(session[_FOLDED]))
            if is_open:
                heappush(heap, session)
                return nextafter(end, inf)
            self._close(key, entry, session, end)
        return inf

    def _open(self, key: Any, time: float, record: Any) -> list[Any] | None:
        """Starts a fragment. Gives it, unless it is late: later records must not share its flag."""
        content = [record] if self.merge is None else self.fold(self.start(), record)
        entry: Fragments | None = self.entries.get(key)
        if entry is None:
            entry = self.entries[key] = Fragments(self.layout, self.kind_of(record))
        end = shifted(time, self.gap)
        watermark = self.watermark_of(key) if self.watermark_of else self.watermark
        late = time < watermark and (end < watermark or time <= entry.given_until)
        entry.count += 1
        heappush(entry.heap, fragment := [time, entry.count, time, content, (), late])
        self.wake_by(key, entry, nextafter(end, inf))
        if late:
            return None
        entry.latest = fragment
        return fragment

    def _join(self, session: list[Any], other: list[Any]) -> None:
        session[_LAST] = max(session[_LAST], other[_LAST])
        session[_LATE] &= other[_LATE]
        if self.merge is None:
            session[_CONTENT] += other[_CONTENT]
            session[_FOLDED] += other[_FOLDED]
            return
        try:
            session[_CONTENT] = self.merge(session[_CONTENT], other[_CONTENT])
        except Exception as error:
            self.errors.add(error)

    def _fold_records(self, session: list[Any]) -> None:
        fold, folded = self.fold, bool(session[_FOLDED])
        value = session[_FOLDED][0] if folded else None
        for record in session[_CONTENT]:
            try:
                value, folded = fold(value if folded else self.start(), record), True
            except Exception as error:
                self.errors.add(error)
        session[_CONTENT], session[_FOLDED] = [], (value,) if folded else ()

    def _close(self, key: Any, entry: Fragments, session: list[Any], end: float) -> None:
        if session is entry.latest:
            entry.latest = None
        late = session[_LATE] or session[_FIRST] <= entry.given_early
        if end > entry.given_until:
            entry.given_until, entry.kept_until = end, nextafter(shifted(end, self.gap), inf)
        if self.is_cut_short():
            entry.given_early = max(entry.given_early, end)
        try:
            for value in session[_FOLDED] if self.merge is None else [session[_CONTENT]]:
                self.give_window(key, entry.kind, session[_FIRST], end, value, late)
        except Exception as error:
            self.errors.add(error)
