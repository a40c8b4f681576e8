"""The shapes of windows, and the record that a window is given as."""

from datetime import timedelta
from typing import Any, Final, NamedTuple, TypeAlias

import attrs

from granules import GraphError
from granules.operators.times import duration

_SHORTEST: Final = 1e-6


class Window(NamedTuple):
    """The folded records of one key in one window.

    Attributes:
        key: The records' key.
        start: The time at which the window starts, which is included.
        end: The time at which it ends.
        value: What `fold` made of the records.
        late: Whether the records came after the window was due. The value then holds only those.
    """

    key: Any
    start: Any
    end: Any
    value: Any
    late: bool = False


def _length(name: str, value: float | timedelta) -> float:
    if (seconds := duration(f"a window's {name}", value)) < _SHORTEST:
        raise GraphError(f"a window's {name} must be at least a microsecond, not {value!r}")
    return seconds


def _size(value: float | timedelta) -> float:
    return _length("size", value)


def _step(value: float | timedelta) -> float:
    return _length("step", value)


def _gap(value: float | timedelta) -> float:
    return _length("gap", value)


@attrs.frozen
class Tumbling:
    """Windows of one size, each starting where the last ends. One starts at the epoch.

    A window includes its start, and not its end.

    Attributes:
        size: A window's length, in seconds or as a `timedelta`.
    """

    size: float = attrs.field(converter=_size)


@attrs.frozen
class Sliding:
    """Windows of one size, one starting at each multiple of `step` from the epoch.

    A window includes its start, and not its end.

    Attributes:
        size: A window's length, in seconds or as a `timedelta`.
        step: The time from one window's start to the next one's. It is at most `size`.
    """

    size: float = attrs.field(converter=_size)
    step: float = attrs.field(converter=_step)

    def __attrs_post_init__(self) -> None:
        if self.step > self.size:
            raise GraphError(
                f"a step of {self.step:g} s is longer than the size of {self.size:g} s, so records "
                "between windows would be lost: the order is Sliding(size, step)"
            )


@attrs.frozen
class Session:
    """Windows of records that follow each other closely.

    A session starts at its first record, and ends `gap` after its last.

    Attributes:
        gap: The longest time between two records of one session, in seconds or as a `timedelta`.
    """

    gap: float = attrs.field(converter=_gap)


Shape: TypeAlias = Tumbling | Sliding | Session
