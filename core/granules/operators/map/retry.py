"""`Retry`: which failed calls are made again, and after what pause."""

from collections.abc import Callable
from datetime import timedelta
from math import inf
from numbers import Integral, Real
from typing import Any, Final

import attrs

from granules import GraphError

LONGEST_PAUSE: Final = 60.0  # seconds, at which the doubling stops


def whole(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise GraphError(f"{name} is a whole number from {least}, not {value!r}")
    return int(value)


def span(name: str, value: Any) -> float:
    time = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(time, bool) or not isinstance(time, Real) or not 0 <= float(time) < inf:
        raise GraphError(f"{name} is a number of seconds or a timedelta, not {value!r}")
    return float(time)


def _times(value: int) -> int:
    return whole("Retry's times", value, 0)


def _backoff(value: float | timedelta | Callable[[int], Any]) -> float | Callable[[int], Any]:
    return value if callable(value) else span("backoff=", value)


def _classes(value: Any) -> tuple[type[BaseException], ...]:
    classes = tuple(value) if isinstance(value, tuple | list | set) else (value,)
    if not all(isinstance(one, type) and issubclass(one, BaseException) for one in classes):
        raise GraphError(f"on= is an exception class or a tuple of them, not {value!r}")
    return classes


@attrs.frozen
class Retry:
    """Which failed calls a `Map` makes again, and after what pause.

    Attributes:
        times: The most calls after the first.
        backoff: The first pause. Each is twice the last, up to a minute. It may also be a function,
            which gets the number of calls that have failed and returns the pause.
        on: The exception class to retry, or a tuple of them.
    """

    times: int = attrs.field(converter=_times)
    backoff: float | Callable[[int], Any] = attrs.field(default=0.1, converter=_backoff)
    on: tuple[type[BaseException], ...] = attrs.field(default=(Exception,), converter=_classes)

    def pause(self, failures: int, error: BaseException) -> float | None:
        """The seconds before the next call, or None if there is to be none."""
        if failures > self.times or not isinstance(error, self.on):
            return None
        if callable(self.backoff):
            return span("what backoff= gives", self.backoff(failures))
        return min(self.backoff * 2.0 ** min(failures - 1, 64), max(self.backoff, LONGEST_PAUSE))
