"""Tumbling and sliding windows.

Time is cut into panes, the longest pieces that no window's start or end divides. Window `n` starts
at pane `n * step`, and has `size` panes. A record is late for each of its windows whose end the
watermark has reached.
"""

import pickle
from bisect import bisect_left, insort
from copy import deepcopy
from fractions import Fraction
from functools import reduce
from heapq import heappop, heappush
from math import gcd, inf, isfinite
from typing import Any

import attrs

from granules import Context
from granules.operators.folding import ATOMS, Folding, Functions
from granules.operators.keyed import Entry
from granules.operators.records import Batch
from granules.operators.times import Panes, exact


@attrs.define(slots=False)
class Slots(Entry):
    """One key's values so far, each of a window or of a pane."""

    kind: str
    values: dict[int, Any] = attrs.Factory(dict)
    waiting: list[int] = attrs.Factory(list)
    """A heap of the numbers in `values` that no window has been given from."""

    in_use: list[int] = attrs.Factory(list)
    """The others, in order."""

    next_window: int | None = None
    first_open: float = -inf
    """The window after the last that fell due. A rescaling may take the watermark back past it."""

    given_early: set[int] | None = None
    """The windows that a stop gave before their time."""


class Grid(Folding[Slots]):
    """Keeps a value for each window, and folds a record into each window that it lies in."""

    def __init__(
        self, ctx: Context, layout: str, functions: Functions, size: float, step: float
    ) -> None:
        super().__init__(ctx, layout, functions)
        long, short = exact(size), exact(step)
        common = gcd(long.numerator * short.denominator, short.numerator * long.denominator)
        width = Fraction(common, long.denominator * short.denominator)
        self.panes, self.size, self.step = Panes(width), long // width, short // width

    def add(self, batch: Batch) -> None:
        fold, size, step, first_open = self.fold, self.size, self.step, self.first_open()
        touched: dict[Any, Slots] = {}
        for key, pane, record in self.by_pane(batch):
            try:
                if (entry := touched.get(key)) is None:
                    entry = touched[key] = self.entries.get(key) or self.new_entry(record)
                    if self.watermark_of:
                        self.catch_up(entry, self.watermark_of(key))
                values = entry.values
                for window in range((pane - size) // step + 1, pane // step + 1):
                    if window in values:
                        values[window] = fold(values[window], record)
                    elif window < first_open or window < entry.first_open:
                        self.give_late(key, entry, window, record)
                    else:
                        self.open(key, entry, window, window, record)
            except Exception as error:
                self.errors.add(error)

    def advance(self, key: Any, entry: Slots) -> float:
        while (window := entry.next_window) is not None:
            start, end = self.bounds(window)
            if end > self.watermark:
                return end
            early = entry.given_early
            late = early is not None and window in early
            if self.is_cut_short():
                early = entry.given_early = early or set()
                early.add(window)
                entry.kept_until = max(entry.kept_until, end)
            else:
                entry.first_open = window + 1
                if early:
                    early.discard(window)
            try:
                self.give_window(key, entry.kind, start, end, self.close(entry, window), late)
            except Exception as error:
                self.errors.add(error)
        return inf

    def close(self, entry: Slots, window: int) -> Any:
        """Gives the window's value. Even if that fails, the entry has moved on to the next."""
        heappop(waiting := entry.waiting)
        entry.next_window = waiting[0] if waiting else None
        return entry.values.pop(window)

    def bounds(self, window: int) -> tuple[float, float]:
        pane = window * self.step
        return self.panes.start(pane), self.panes.start(pane + self.size)

    def first_window(self, pane: int) -> int:
        return (pane - self.size) // self.step + 1

    def first_open(self) -> float:
        """The number of the first window that ends after the watermark."""
        watermark = self.watermark
        return self.first_window(self.panes.at(watermark)) if isfinite(watermark) else watermark

    def catch_up(self, entry: Slots, watermark: float) -> None:
        """Closes the windows that the key's former instance had closed, and perhaps forgotten."""
        if self.watermark < watermark:
            first = self.first_window(self.panes.at(watermark))
            waiting = inf if entry.next_window is None else entry.next_window  # is yet to be given
            entry.first_open = max(entry.first_open, min(first, waiting))

    def by_pane(self, batch: Batch) -> "zip[tuple[Any, int, Any]]":
        return zip(batch.keys, self.panes.at_each(batch.times), batch.records, strict=True)

    def new_entry(self, record: Any) -> Slots:
        """It is stored only once it has a value, which a bad or late record does not give it."""
        return Slots(self.layout, self.kind_of(record))

    def open(self, key: Any, entry: Slots, slot: int, window: int, record: Any) -> None:
        """Starts a value, which `window` is the first to need."""
        value = self.fold(self.start(), record)
        if entry.due == inf:
            self.entries[key] = entry
        entry.values[slot] = value
        heappush(entry.waiting, slot)
        if entry.next_window is None or window < entry.next_window:
            entry.next_window = window
            self.wake_by(key, entry, self.panes.start(window * self.step + self.size))

    def give_late(self, key: Any, entry: Slots, window: int, record: Any) -> None:
        value = self.fold(self.start(), record)
        self.give_window(key, entry.kind, *self.bounds(window), value, True)


class PaneGrid(Grid):
    """Folds a record once, into its pane. A tumbling window is one pane."""

    def add(self, batch: Batch) -> None:
        fold, first_open = self.fold, self.first_open()
        on_time = (first_open - 1) * self.step + self.size  # the first pane with no closed window
        touched: dict[Any, Slots] = {}
        for key, pane, record in self.by_pane(batch):
            try:
                if (entry := touched.get(key)) is None:
                    entry = touched[key] = self.entries.get(key) or self.new_entry(record)
                    if self.watermark_of:
                        self.catch_up(entry, self.watermark_of(key))
                values = entry.values
                if pane in values and pane >= on_time and entry.first_open <= first_open:
                    values[pane] = fold(values[pane], record)
                else:
                    self._place(key, entry, pane, record, max(first_open, entry.first_open))
            except Exception as error:
                self.errors.add(error)

    def _place(self, key: Any, entry: Slots, pane: int, record: Any, first_open: float) -> None:
        """For a record that starts a pane, or may be late."""
        window = self.first_window(pane)
        while window < first_open:
            self.give_late(key, entry, window, record)
            window += 1
            if window * self.step > pane:
                return
        if pane in entry.values:
            entry.values[pane] = self.fold(entry.values[pane], record)
        else:
            self.open(key, entry, pane, window, record)


class MergingGrid(PaneGrid):
    """Makes a sliding window by merging its panes."""

    def close(self, entry: Slots, window: int) -> Any:
        values, waiting, in_use = entry.values, entry.waiting, entry.in_use
        start = window * self.step
        while waiting and waiting[0] < start + self.size:
            insort(in_use, heappop(waiting))
        parts = [values[pane] for pane in in_use]
        for pane in in_use[: (done := bisect_left(in_use, start + self.step))]:
            del values[pane]
        del in_use[:done]
        if in_use:
            entry.next_window = window + 1
        else:
            entry.next_window = self.first_window(waiting[0]) if waiting else None
        assert self.merge is not None
        return reduce(self.merge, _copies(parts))


def _copies(values: list[Any]) -> list[Any]:
    """`merge` may change what it is given, and later windows need the same panes."""
    if ATOMS.issuperset(map(type, values)):
        return values
    try:
        copies: list[Any] = pickle.loads(pickle.dumps(values, 5))  # far quicker than `deepcopy`
    except (pickle.PicklingError, AttributeError, TypeError):  # a class of the script's own
        return deepcopy(values)
    return copies
