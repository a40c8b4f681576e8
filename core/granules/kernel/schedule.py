"""Schedules: the three axes of count, period and data."""

from collections.abc import Iterable
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from math import inf, isfinite
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, TypeAlias

import attrs


def seconds(value: float | timedelta) -> float:
    """A length of time, given in seconds or as a `timedelta`."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"a time is a number of seconds or a timedelta, not {value!r}")
    if not isfinite(value) or value < 0:
        raise ValueError(f"a time must be finite and not negative, not {value!r}")
    return float(value)


def _period(value: float | timedelta | None) -> float | None:
    return None if value is None else seconds(value)


def _zone_name(zone: str | tzinfo | None) -> str | None:
    if zone is None or isinstance(zone, str):
        return zone
    name = "UTC" if zone is UTC else getattr(zone, "key", None)
    if not isinstance(name, str):
        raise TypeError(f"tz is a name such as 'Europe/Paris', or a ZoneInfo, not {zone!r}")
    return name


Moment: TypeAlias = datetime | time | str


def _moments(at: Moment | Iterable[Moment] | None) -> tuple[datetime | time, ...]:
    given: Any = at
    several = isinstance(given, Iterable) and not isinstance(given, str)
    moments = tuple(map(_moment, given if several else () if at is None else [given]))
    if several and not moments and given != ():
        raise ValueError("at names no time")
    return moments


def _moment(given: Any) -> datetime | time:
    if isinstance(given, str):
        try:
            daily = ":" in given[:3]
            given = time.fromisoformat(given.zfill(5)) if daily else datetime.fromisoformat(given)
        except ValueError:
            raise ValueError(f"at={given!r} is not as in '02:00' or '2030-01-31 02:00'") from None
    if isinstance(given, time) and given.tzinfo is not None:
        raise ValueError("a time of day takes its zone from tz=")
    if isinstance(given, datetime | time):
        return given
    if isinstance(given, date):
        return datetime.combine(given, time())
    raise TypeError(f"at takes a datetime, a time of day, or a list of those, not {given!r}")


_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


def _cron_after(line: str, after: float, zone: tzinfo) -> float:
    from cronsim import CronSim

    second, *rest = line.split() or [""]
    if len(rest) == 5 and second.isdigit() and int(second) < 60:
        # cronsim allows for changes of the clocks only in a line that has no seconds.
        return _cron_after(" ".join(rest), after - int(second), zone) + int(second)
    # In an hour that the clocks repeat, the first that it gives may be of the earlier pass.
    ticks = CronSim(_ALIASES.get(line.strip().lower(), line), datetime.fromtimestamp(after, zone))
    return next((tick for tick in map(datetime.timestamp, ticks) if tick > after), inf)


@attrs.frozen
class Schedule:
    """When a task's rounds are due. Lengths of time are seconds or `timedelta`s.

    Attributes:
        count: The most rounds, whatever brings them. With no ticks and no `on_data`, they run back
            to back.
        every: Runs a round on each tick of this period. Ticks lie on a fixed grid of the monotonic
            clock, so they never drift. The first comes one period after `setup`.
        on_data: With True, runs a round when a message or a record waits. Data that arrives during
            a round brings one more. With `"all"`, runs a round when each sender that has not ended
            has a message waiting. That round takes one from each, in sender order. If it receives
            only some, the rest stay queued. If it receives none, they are dropped, with one
            warning. With no edges, `"all"` waits for a record in each followed dataset.
        at_start: Adds one round at the start.
        delay: No round starts before this. With `every`, it is the first tick.
        missed: Ticks that pass during a long round give one round (`"coalesce"`), none (`"skip"`)
            or one each (`"all"`). With `cron` or `at`, so do those that pass while a job with
            checkpoints is down.
        cron: Ticks on a crontab line, such as `"0 2 * * MON-FRI"` or `"@daily"`, in place of
            `every`. A sixth field, in front, is the second.
        tz: The time zone of `cron` and `at`, such as `"Europe/Paris"`. The default is UTC, on every
            machine.
        at: Ticks at a `datetime`, a time of day such as `"02:00"`, or a list of those. After the
            last, a task that does not run on data ends.
    """

    count: int | None = None
    every: float | None = attrs.field(default=None, converter=_period)
    on_data: bool | Literal["all"] = False
    at_start: bool = False
    delay: float = attrs.field(default=0, converter=seconds)
    missed: Literal["coalesce", "skip", "all"] = "coalesce"
    cron: str | None = attrs.field(default=None, kw_only=True)
    tz: str | None = attrs.field(default=None, converter=_zone_name, kw_only=True)
    at: tuple[datetime | time, ...] = attrs.field(default=None, converter=_moments, kw_only=True)

    def __attrs_post_init__(self) -> None:
        count: Any = self.count
        whole = isinstance(count, Integral) and not isinstance(count, bool)
        if count is not None and (not whole or count < 0):
            raise ValueError(f"count must be a whole number of rounds, not {count!r}")
        if self.every == 0:
            raise ValueError("every must be above 0: leave it out for rounds back to back")
        if self.on_data not in (False, True, "all"):
            raise ValueError(f"on_data must be True, False or 'all', not {self.on_data!r}")
        if self.missed not in ("coalesce", "skip", "all"):
            raise ValueError(f"missed must be 'coalesce', 'skip' or 'all', not {self.missed!r}")
        if self.is_calendar or self.tz is not None:
            self._check_calendar()

    @property
    def is_calendar(self) -> bool:
        """Whether its ticks lie on the wall clock."""
        return self.cron is not None or bool(self.at)

    @property
    def zone(self) -> tzinfo:
        """The zone that `tz` names."""
        if self.tz in (None, "UTC"):
            return UTC
        from zoneinfo import ZoneInfo

        return ZoneInfo(str(self.tz))

    def time_after(self, after: float) -> float:
        """Its first calendar time past that one, in seconds since the epoch, or else infinity."""
        daily = [f"{t.second} {t.minute} {t.hour} * * *" for t in self.at if isinstance(t, time)]
        lines = daily if self.cron is None else [self.cron, *daily]
        times = [_cron_after(line, after, self.zone) for line in lines] + self._fixed_times()
        return min((one for one in times if one > after), default=inf)

    def first_time(self, now: float) -> float:
        """As `time_after`, but a `datetime` that has passed is a tick that was missed."""
        return min([self.time_after(now), *self._fixed_times()])

    def _fixed_times(self) -> list[float]:
        fixed = (one for one in self.at if isinstance(one, datetime))
        return [one.replace(tzinfo=one.tzinfo or self.zone).timestamp() for one in fixed]

    def _check_calendar(self) -> None:
        from zoneinfo import ZoneInfoNotFoundError, available_timezones

        from cronsim import CronSimError

        if self.every is not None:
            raise ValueError("every counts from the start, and cannot go with cron, at or tz")
        if not self.is_calendar:
            raise ValueError("tz is the zone of cron or at: pass one of them")
        try:
            zone = self.zone
        except (ZoneInfoNotFoundError, ValueError, OSError):
            from difflib import get_close_matches

            near = get_close_matches(str(self.tz), available_timezones(), 1, 0.5)
            example = near[0] if near else "Europe/Paris"
            raise ValueError(f"unknown zone {self.tz!r}: use a name such as {example!r}") from None
        if not isinstance(self.cron, str | None):
            raise TypeError(f"cron is a line such as '0 2 * * *', not {self.cron!r}")
        try:
            if self.cron is not None and _cron_after(self.cron, 0, zone) == inf:
                raise CronSimError("it names no day that there is")
        except CronSimError as error:
            fields = "minute, hour, day of the month, month and day of the week"
            raise ValueError(f"cron={self.cron!r}: {error}. Its fields are {fields}") from None


class Trigger(NamedTuple):
    """Why a round runs. Both are false at the start, back to back, and after `job.wake`.

    Attributes:
        timer: Whether a tick of the schedule is due. A timer from `ctx.set_timer` is no tick.
        data: Whether a message or a record waits.
    """

    timer: bool
    data: bool
