"""Moments in time, as seconds since the epoch."""

import sys
from datetime import UTC, date, datetime
from numbers import Real
from typing import Any

_EPOCH = datetime(1970, 1, 1)
_AWARE_EPOCH = _EPOCH.replace(tzinfo=UTC)


def epoch_seconds(time: Any) -> float:
    """A number, `datetime`, `date` or numpy `datetime64` as seconds since 1970. Naive is UTC."""
    if isinstance(time, datetime):
        seconds = (time - (_EPOCH if time.tzinfo is None else _AWARE_EPOCH)).total_seconds()
    elif isinstance(time, float | int | Real) and not isinstance(time, bool):
        seconds = float(time)
    elif isinstance(time, date):
        seconds = (time - _EPOCH.date()).total_seconds()
    elif (numpy := sys.modules.get("numpy")) and isinstance(time, numpy.datetime64):
        seconds = float((time - numpy.datetime64(0, "s")) / numpy.timedelta64(1, "s"))
    else:
        advice = ": give its column a type, as in types={'at': datetime}" * isinstance(time, str)
        raise TypeError(f"a time is a number of seconds or a datetime, not {time!r:.60}{advice}")
    if seconds != seconds:
        raise ValueError(f"{time!r} is not a time")
    return seconds
