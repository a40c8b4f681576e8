"""The records that a `Map` has taken and not yet passed on, and their place in its checkpoints."""

from collections import deque
from copy import deepcopy
from datetime import date, datetime, timedelta
from itertools import chain, count
from math import inf
from operator import itemgetter
from typing import Any, Final

from granules import Context, GraphError

_CONSTANT: Final = frozenset({type(None), bool, int, float, str, bytes, date, datetime, timedelta})


def copies(records: list[Any]) -> list[Any]:
    """For the calls, which may change them. A retry or a checkpoint needs them as they came."""
    kinds = set(map(type, records))
    if kinds <= _CONSTANT:
        return records
    if kinds == {dict}:
        if _CONSTANT.issuperset(map(type, chain.from_iterable(map(dict.values, records)))):
            return list(map(dict.copy, records))
    elif kinds == {tuple} and _CONSTANT.issuperset(map(type, chain.from_iterable(records))):
        return records
    return list(map(_copy, records))


def _copy(value: Any) -> Any:
    """What JSON gives is copied in a fraction of the time of `deepcopy`."""
    try:
        return _copy_plain(value)
    except RecursionError:  # it contains itself
        return deepcopy(value)


def _copy_plain(value: Any) -> Any:
    kind = type(value)
    if kind is dict:
        return {k: v if type(v) in _CONSTANT else _copy_plain(v) for k, v in value.items()}
    if kind is list:
        return [v if type(v) in _CONSTANT else _copy_plain(v) for v in value]
    return value if kind is memoryview else deepcopy(value)


class Held:
    """Records are numbered in the order that they came in, and leave in that order.

    Those that outlast a round go into keyed state: under their own key if it is this instance's, so
    that a rescale keeps them ahead of that key's later records, and else under a spare one.
    """

    def __init__(self, ctx: Context) -> None:
        self.first = 0  # the number of the oldest
        self.keys: list[Any] = []
        self.records: list[Any] = []
        self._marks: deque[tuple[int, float]] = deque()  # the watermarks before these numbers
        self._state = ctx.state("held")  # of dicts, by number: the key, record and watermark
        self._places: deque[Any] = deque()  # the keys in that state of the oldest records
        self._spare = next(filter(self._owns, count()))

    def __len__(self) -> int:
        return len(self.records)

    @property
    def watermark(self) -> float:
        """The one that the oldest record came behind, and so none of them is before."""
        return self._marks[0][1] if self._marks else inf

    def add(self, keys: list[Any], records: list[Any], watermark: float) -> int:
        """Gives the number of the first."""
        number = self.first + len(self.records)
        self.keys += keys
        self.records += records
        self._marks.append((number + len(records), watermark))
        return number

    def remove(self, amount: int) -> list[Any]:
        """Lets the oldest go, and gives their keys."""
        keys, state = self.keys[:amount], self._state
        for number in range(self.first, self.first + min(amount, len(self._places))):
            saved = state[place := self._places.popleft()]
            del saved[number]
            if not saved:
                del state[place]
        del self.keys[:amount], self.records[:amount]
        self.first += amount
        while self._marks and self._marks[0][0] <= self.first:
            self._marks.popleft()
        return keys

    def save(self) -> None:
        """A round is ending."""
        state, watermark = self._state, self.watermark
        for at in range(len(self._places), len(self.records)):
            key = self.keys[at]
            place = key if key is not None and self._owns(key) else self._spare
            state.setdefault(place, {})[self.first + at] = key, self.records[at], watermark
            self._places.append(place)

    def restore(self) -> None:
        """After a rescale they are of several instances, so they are numbered again."""
        saved = sorted(
            chain.from_iterable(map(dict.items, self._state.values())), key=itemgetter(0)
        )
        self._state.clear()
        if saved:
            keys, records, watermarks = map(list, zip(*map(itemgetter(1), saved), strict=True))
            self.add(keys, records, min(watermarks))
            self.save()

    def _owns(self, key: Any) -> bool:
        try:
            self._state.get(key)
        except (GraphError, TypeError):
            return False
        return True
