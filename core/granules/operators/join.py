"""`IntervalJoin`: pairs of records that have one key and are close in time.

A pair is given when its second record comes. Records wait for partners in buckets of time, each
sorted, so that the cost of one does not depend on how many others its key holds.

A `Window` is given when the watermark reaches its end, so one that is timed by its start lags
behind the watermark by its length. Its key's records are held for that much longer.
"""

import logging
from bisect import bisect_left, bisect_right
from datetime import timedelta
from heapq import heappop, heappush
from math import floor, inf
from typing import Any, Final, TypeAlias

import attrs

from granules import Context, Edge, GraphError, epoch_seconds
from granules.operators.keyed import Entry, Keyed, Operator
from granules.operators.records import Batch, Field, Intake, check_field
from granules.operators.shapes import Window
from granules.operators.times import duration, shifted

_NARROWEST: Final = 1.0  # seconds of a bucket
_MARGIN: Final = 0.001  # seconds that a bucket is kept longer, for errors of rounding

_Side: TypeAlias = tuple[list[float], list[Any]]
"""Times in order, and their records."""


class IntervalJoin(Operator):
    """A task that gives `(left, right)` for each two records of one key that are close in time.

    Args:
        left: An edge into the stage, or the name of an edge or a dataset.
        right: The other input.
        before: How much earlier than the left record the right one may be. The limit is included.
        after: How much later it may be. The limit is included.
        time: As for `Windows`, or a pair of those with one for each side.
        key: As for `Windows`, or a pair of those with one for each side.
    """

    def __init__(
        self,
        left: str | Edge,
        right: str | Edge,
        before: float | timedelta = 0,
        after: float | timedelta = 0,
        *,
        time: Field | tuple[Field, Field],
        key: Field | tuple[Field | None, Field | None] | None = None,
    ) -> None:
        self.left, self.right = _name("left", left), _name("right", right)
        if self.left == self.right:
            raise GraphError(f"a join needs two inputs, and both are named {self.left!r}")
        self.before, self.after = duration("before", before), duration("after", after)
        if self.before + self.after < 0:
            raise GraphError(f"no time is from {before} before another to {after} after it")
        self.time, self.key = _for_each_side(time), _for_each_side(key)
        for field in self.time:
            check_field("time", field)
        for field in self.key:
            if field is not None:
                check_field("key", field)

    def layout(self, settings: dict[str, Any]) -> str:
        form = "a join of {left!r} and {right!r} with before={before} and after={after}"
        return form.format_map(settings)

    def begin(self, ctx: Context, layout: str) -> Keyed[Any]:
        inputs = [*ctx.input_edges, *ctx.input_names]
        if set(inputs) != {self.left, self.right}:
            raise GraphError(
                f"the join is of {self.left!r} and {self.right!r}, but its inputs are {inputs}: "
                "give its two edges those names, with graph.connect(..., name=)"
            )
        return _Pairing(ctx, layout, self)


def _name(side: str, given: Any) -> str:
    name = given.name if isinstance(given, Edge) else given
    if not isinstance(name, str):
        raise GraphError(f"{side} is the name of an edge or a dataset, not {given!r}")
    return name


def _for_each_side(field: Any) -> tuple[Any, ...]:
    return tuple(field) if isinstance(field, tuple | list) and len(field) == 2 else (field, field)


@attrs.define(slots=False)
class Buckets(Entry):
    """One key's records that may still find partners."""

    sides: dict[int, tuple[_Side, _Side]] = attrs.Factory(dict)
    heap: list[int] = attrs.Factory(list)
    lag: float = 0


class _Pairing(Keyed[Buckets]):
    def __init__(self, ctx: Context, layout: str, join: IntervalJoin) -> None:
        super().__init__(ctx, layout)
        self.names, self.before, self.after = (join.left, join.right), join.before, join.after
        self.intakes = [
            Intake(ctx, self.errors, join.time[side], join.key[side]) for side in (0, 1)
        ]
        self.width = max(join.before + join.after, _NARROWEST)
        self.reach = max(join.before, join.after)
        self.least_lag = [inf, inf]  # of each side's records
        self.late = self.logged = 0

    def take(self) -> None:
        ctx = self.ctx
        for side, (name, intake) in enumerate(zip(self.names, self.intakes, strict=True)):
            if name in ctx.input_edges:
                self._add(side, intake.from_edge(name))
            if name in ctx.input_names:
                self._add(side, intake.from_dataset(name))
        if self.late > (self.logged if ctx.inputs_ended else 2 * self.logged):
            self.logged = self.late
            logging.getLogger("granules").warning(
                "late records in the join of %r and %r: %d so far, on instance %d. They may lack "
                "partners that it no longer held: raise lateness=, and time a Window by its end",
                *self.names,
                self.late,
                ctx.index,
            )

    def advance(self, key: Any, entry: Buckets) -> float:
        heap = entry.heap
        if self.is_cut_short():
            entry.kept_until = self._expiry(entry, heap[0])
            return inf
        while heap and self._expiry(entry, heap[0]) <= self.watermark:
            del entry.sides[heappop(heap)]
        return self._expiry(entry, heap[0]) if heap else inf

    def _expiry(self, entry: Buckets, bucket: int) -> float:
        return (bucket + 1) * self.width + self.reach + entry.lag + _MARGIN

    def _add(self, side: int, batch: Batch) -> None:
        back, ahead = (-self.after, self.before) if side else (-self.before, self.after)
        width, give, watermark = self.width, self.give, self.watermark
        touched: dict[Any, Buckets] = {}
        for key, time, record in zip(*batch, strict=True):
            try:
                if (entry := touched.get(key)) is None:
                    entry = touched[key] = self.entries.get(key) or self._open(key)
                sides, earliest, latest = entry.sides, shifted(time, back), shifted(time, ahead)
                if type(record) is Window:
                    self._note_lag(side, entry, epoch_seconds(record.end) - time, earliest)
                else:
                    self.least_lag[side] = 0
                    self.late += time < watermark
                for bucket in range(floor(earliest / width), floor(latest / width) + 1):
                    if bucket in sides:
                        times, others = sides[bucket][1 - side]
                        low, high = bisect_left(times, earliest), bisect_right(times, latest)
                        for other in others[low:high]:
                            give((other, record) if side else (record, other), key)
                if (bucket := floor(time / width)) not in sides:
                    sides[bucket] = ([], []), ([], [])
                    heappush(entry.heap, bucket)
                    self.wake_by(key, entry, self._expiry(entry, bucket))
                times, records = sides[bucket][side]
                times.insert(place := bisect_right(times, time), time)
                records.insert(place, record)
            except Exception as error:
                self.errors.add(error)

    def _note_lag(self, side: int, entry: Buckets, lag: float, earliest: float) -> None:
        """For a window. It is late if a partner of that `earliest` time may have been let go."""
        lag = max(lag, 0)
        entry.lag, self.least_lag[side] = max(entry.lag, lag), min(self.least_lag[side], lag)
        self.late += earliest + self.reach + min(self.least_lag[1 - side], lag) < self.watermark

    def _open(self, key: Any) -> Buckets:
        entry = self.entries[key] = Buckets(self.layout)
        return entry
