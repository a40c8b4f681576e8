"""Dates and times as people spell them. A spelling with two meanings is never guessed at."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, time

_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    spelling: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for spelling in (name, name[:3], name[:4])
}
_MOMENT = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
    r"(?P<a>\d{1,4}|[a-z]+)(?:st|nd|rd|th)?(?P<mark>[-/., ]{1,2})"
    r"(?P<b>\d{1,2}|[a-z]+)(?:st|nd|rd|th)?[-/., ]{1,2}(?P<c>\d{1,4})"
    r"(?:(?:t|,? +)(?P<hour>\d\d?)(?P<rest>:[\d:.,]+) ?(?P<half>[ap]m)?"
    r" ?(?P<zone>z|utc|gmt|[-+][\d:]+)?)?",
    re.ASCII,
)


class Ambiguous(ValueError):
    """A cell has two meanings. It is not malformed, so it is never skipped."""


def moment(text: str, day_first: bool | None, form: str | None) -> datetime:
    """The time that a cell spells, with its offset if it has one. `form` is for `strptime`."""
    if form:
        with suppress(ValueError):
            return datetime.strptime(text, form)
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    if form or not (found := _MOMENT.fullmatch(" ".join(text.lower().split()))):
        raise ValueError
    days = _days(found)
    if day_first is not None and None not in days:
        days = {order: day for order, day in days.items() if order == day_first}
    if len(set(days.values())) > 1:
        clock = " %H:%M" + ":%S" * (found["rest"].count(":") > 1) if found["hour"] else ""
        one, other = (found["mark"].join([*order, "%Y"]) + clock for order in _ORDERS)
        raise Ambiguous(
            f"may have the day or the month first; pass date_format={one!r} or {other!r}"
        )
    if not days:
        raise ValueError
    return datetime.combine(days.popitem()[1], _clock(found))


_ORDERS = ("%d", "%m"), ("%m", "%d")


def naive(value: datetime) -> datetime:
    """A time with an offset becomes the same instant in UTC, without one."""
    return value.astimezone(UTC).replace(tzinfo=None) if value.tzinfo else value


def day_comes_first(cells: Iterable[str]) -> bool | None:
    """What the cells that can only be read one way show, if they agree."""
    found = filter(None, (_MOMENT.fullmatch(cell.strip().lower()) for cell in cells))
    orders = set()
    for each in found:
        with suppress(Ambiguous):
            if len(days := _days(each)) == 1 and None not in days:
                orders |= set(days)
    return orders.pop() if len(orders) == 1 else None


def _days(found: re.Match[str]) -> dict[bool | None, datetime]:
    """The days that may be meant, by whether the day comes first. None: that is not in doubt."""
    a, b, c = found["a"], found["b"], found["c"]
    readings: dict[bool | None, tuple[str, str, str]]
    if len(a) == 4 and a.isdigit():
        readings = {None: (a, b, c)}
    elif len(c) != 4:
        raise Ambiguous("has no year of four digits; pass date_format=, such as '%d/%m/%y'")
    elif a.isalpha():
        readings = {None: (c, a, b)}
    elif b.isalpha() or found["mark"].startswith("."):
        readings = {None: (c, b, a)}
    else:
        readings = {True: (c, b, a), False: (c, a, b)}
    days = {}
    for order, (year, month, day) in readings.items():
        with suppress(ValueError):
            days[order] = datetime(int(year), _MONTHS.get(month) or int(month), int(day))
    return days


def _clock(found: re.Match[str]) -> time:
    if not found["hour"]:
        return time()
    hour, half, zone = int(found["hour"]), found["half"], found["zone"] or ""
    if half:
        if not 1 <= hour <= 12:
            raise ValueError
        hour = hour % 12 + 12 * (half == "pm")
    return time.fromisoformat(f"{hour:02}{found['rest']}{'Z' if zone.isalpha() else zone}")
