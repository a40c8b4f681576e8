"""`ctx.state`: a mapping that knows which of its keys may have changed."""

from collections import OrderedDict
from collections.abc import Callable, ItemsView, Iterator, MutableMapping, ValuesView
from datetime import date, datetime, timedelta
from typing import Any, Final

from granules.wire.codec import PLAIN

CONSTANT: Final = PLAIN | {date, datetime, timedelta}
_MISSING: Final = object()


class KeyedState(MutableMapping[Any, Any]):
    """A value that is handed out may be changed in place, so it counts as changed.

    `changed` is None in a job with no checkpoints. `stamps` has, with a `ttl`, when each key was
    last written, oldest first.
    """

    __slots__ = ("changed", "check", "clock", "data", "default", "name", "stamps", "ttl", "watched")

    def __init__(
        self, name: str, check: Callable[[Any], None], clock: Callable[[], float], saved: bool
    ) -> None:
        """`check` refuses a key of another instance."""
        self.name, self.check, self.clock = name, check, clock
        self.data: dict[Any, Any] = {}
        self.changed: dict[Any, None] | None = {} if saved else None
        self.stamps: OrderedDict[Any, float] | None = None
        self.default: Callable[[], Any] | None = None
        self.ttl: float | None = None
        self.watched = saved

    def __getitem__(self, key: Any) -> Any:
        value = self.data.get(key, _MISSING)
        if value is _MISSING:
            if self.default is None:
                self.check(key)
                raise KeyError(key)
            value = self[key] = self.default()
        elif self.watched and not _is_constant(value):
            self._written(key)
        return value

    def __setitem__(self, key: Any, value: Any) -> None:
        if key not in self.data:
            self.check(key)
        self.data[key] = value
        if self.watched:
            self._written(key)

    def __delitem__(self, key: Any) -> None:
        self.pop(key)

    def __contains__(self, key: object) -> bool:
        if key in self.data:
            return True
        self.check(key)
        return False

    def __iter__(self) -> Iterator[Any]:
        return iter(self.data)

    def __len__(self) -> int:
        return len(self.data)

    def __repr__(self) -> str:
        return f"<keyed state {self.name!r} of {len(self):,} keys>"

    def __reduce__(self) -> tuple[Any, ...]:
        """It is emitted or reported as a plain dict."""
        return dict, (self.data,)

    def get(self, key: Any, default: Any = None) -> Any:
        value = self.data.get(key, _MISSING)
        if value is _MISSING:
            self.check(key)
            return default
        if self.changed is not None and not _is_constant(value):
            self.changed[key] = None
        return value

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self.data:
            self[key] = default
        return self[key]

    def pop(self, key: Any, default: Any = _MISSING) -> Any:
        value = self.data.pop(key, _MISSING)
        if value is _MISSING:
            self.check(key)
            if default is _MISSING:
                raise KeyError(key)
            return default
        if self.changed is not None:
            self.changed[key] = None
        if self.stamps is not None:
            del self.stamps[key]
        return value

    def popitem(self) -> tuple[Any, Any]:
        if not self.data:
            raise KeyError("the keyed state is empty")
        key, value = self.data.popitem()  # which, unlike a look at the last key, leaves no gap
        self.data[key] = value
        return key, self.pop(key)

    def items(self) -> ItemsView[Any, Any]:
        self._hand_out_all()
        return self.data.items()

    def values(self) -> ValuesView[Any]:
        self._hand_out_all()
        return self.data.values()

    def set_ttl(self, ttl: float) -> None:
        self.ttl = ttl
        if self.stamps is None:
            self.load(self.data, {})
        self.expire(self.clock())

    def expire(self, now: float) -> None:
        while self.stamps and self.ttl is not None:
            key, written = next(iter(self.stamps.items()))
            if written + self.ttl > now:
                return
            self.pop(key)

    def load(self, data: dict[Any, Any], stamps: dict[Any, float]) -> None:
        """Takes the entries of a checkpoint. Those that have no stamp are as if written now."""
        self.data, self.stamps = data, None
        if stamps or self.ttl is not None:
            unstamped = dict.fromkeys(data.keys() - stamps.keys(), self.clock())
            self.stamps = OrderedDict(sorted((stamps | unstamped).items(), key=lambda one: one[1]))
            self.watched = True
            if self.changed is not None:
                self.changed.update(dict.fromkeys(unstamped))

    def _written(self, key: Any) -> None:
        if self.changed is not None:
            self.changed[key] = None
        if (stamps := self.stamps) is not None:
            stamps[key] = self.clock()
            stamps.move_to_end(key)

    def _hand_out_all(self) -> None:
        if self.changed is not None and not CONSTANT.issuperset(map(type, self.data.values())):
            self.changed.update({k: None for k, v in self.data.items() if not _is_constant(v)})


def _is_constant(value: Any) -> bool:
    kind = type(value)
    return kind in CONSTANT or (kind is tuple and CONSTANT.issuperset(map(type, value)))


def rejoin(ctx: Any, name: str, default: Any, ttl: float | None) -> KeyedState:
    """A state that an attribute held, unless `setup` asks otherwise. Checkpoints name this."""
    state: KeyedState = ctx.state(name)
    return ctx.state(name, state.default or default, ttl if state.ttl is None else state.ttl)  # type: ignore[no-any-return]
