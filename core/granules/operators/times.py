"""Operators reckon in seconds since the epoch, as watermarks do. This converts to and from them.

Lengths are exact fractions, and a bound is the float nearest to its exact value. So the time 0.3
starts a window of size 0.1, though `3 * 0.1 > 0.3`.
"""

from datetime import UTC, date, datetime, timedelta
from fractions import Fraction
from functools import lru_cache
from itertools import repeat
from math import floor, isfinite
from numbers import Integral, Real
from operator import sub
from typing import Any, Final

from granules import GraphError, epoch_seconds

_MICROSECONDS: Final = 1_000_000
_DAY: Final = 86_400
_EPOCHS: Final = {"naive": datetime(1970, 1, 1), "aware": datetime(1970, 1, 1, tzinfo=UTC)}
_NUMBERS: Final = {int: "int", float: "float"}


def duration(name: str, value: Any) -> float:
    """The seconds of the argument with that name."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    if _numpy_kind(value) == "m":  # it would pass for an integer
        return duration(name, value.astype("m8[us]").item())
    if isinstance(value, bool) or not isinstance(value, Real):
        raise GraphError(f"{name} is a number of seconds or a timedelta, not {value!r}")
    if not isfinite(value):
        raise GraphError(f"{name} must be finite, not {value!r}")
    return float(value)


def exact(seconds: float) -> Fraction:
    """The length that was meant: a tenth for 0.1, and a third for 1 / 3."""
    return Fraction(seconds).limit_denominator(_MICROSECONDS)


def shifted(time: float, seconds: float) -> float:
    """Their sum, with no error of rounding if both are whole microseconds."""
    if not (time % 1 or seconds % 1):
        return time + int(seconds)
    own, added = round(time * _MICROSECONDS), round(seconds * _MICROSECONDS)
    if own / _MICROSECONDS == time and added / _MICROSECONDS == seconds:
        return (own + added) / _MICROSECONDS
    return time + seconds


def in_seconds(times: list[Any]) -> list[float]:
    """`epoch_seconds` of each, without a call for each where all are of one usual type."""
    types = set(map(type, times))
    if types == {datetime} and len(zoned := {time.tzinfo is not None for time in times}) == 1:
        if zoned.pop():
            return list(map(datetime.timestamp, times))
        return list(map(timedelta.total_seconds, map(sub, times, repeat(_EPOCHS["naive"]))))
    seconds = times if types <= _NUMBERS.keys() else list(map(epoch_seconds, times))
    if not isfinite(sum(seconds)):
        raise ValueError(f"a record's time must be finite, not {sum(seconds)}")
    return seconds


def kind_of(time: Any) -> str:
    """The kind of time that the bounds of this time's windows are given in."""
    if kind := _NUMBERS.get(type(time)):
        return kind
    if isinstance(time, datetime):
        return "naive" if time.utcoffset() is None else "aware"
    if isinstance(time, date):
        return "date"
    if _numpy_kind(time) == "M":
        return "naive"
    return "int" if isinstance(time, Integral) else "float"


def _numpy_kind(value: Any) -> str | None:
    return getattr(getattr(value, "dtype", None), "kind", None)


@lru_cache(1024)  # many keys close the same window together
def bounds(kind: str, start: float, end: float) -> tuple[Any, Any]:
    """Those seconds as times of a kind, or of the next finer kind if that cannot hold them."""
    if kind == "int" and not (start % 1 or end % 1):
        return int(start), int(end)
    if kind in ("int", "float"):
        return float(start), float(end)
    epoch: date = _EPOCHS.get(kind, _EPOCHS["naive"])
    if kind == "date" and not (start % _DAY or end % _DAY):
        epoch = date(1970, 1, 1)
    return epoch + timedelta(0, start), epoch + timedelta(0, end)


class Panes:
    """Time cut into equal pieces, which are numbered from 0 at the epoch."""

    def __init__(self, width: Fraction) -> None:
        self._numerator, self._denominator = width.as_integer_ratio()

    def start(self, pane: int) -> float:
        product = pane * self._numerator
        return product if self._denominator == 1 else product / self._denominator

    def at(self, time: float) -> int:
        pane = floor(time * self._denominator // self._numerator)
        return pane - 1 if time < self.start(pane) else pane + (time >= self.start(pane + 1))

    def at_each(self, times: list[float]) -> list[int]:
        if self._denominator != 1:
            return list(map(self.at, times))
        width = self._numerator
        return [floor(time // width) for time in times]
