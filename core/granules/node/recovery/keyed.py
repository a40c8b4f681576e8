"""An instance's keyed state and timers as a checkpoint holds them, and back."""

import sys
from collections.abc import Sequence
from enum import Enum
from typing import Any, Final

from granules.kernel.alarms import Alarms
from granules.model.errors import CheckpointError
from granules.node.keyed.keyed import Keyed
from granules.node.keyed.log import Edit, Log, Name, Stored, Table
from granules.node.keyed.state import CONSTANT, KeyedState, rejoin
from granules.node.rounds import Runner
from granules.wire.saved import Saver, load

_CLOCK: Final = "timers", "clock"
_EVENT: Final = "timers", "watermark"
_OVERDUE: Final = "timers", "overdue"


class TaskSaver(Saver):
    """Saves a keyed state that an attribute holds by its name."""

    ctx: object

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is KeyedState:
            return rejoin, (self.ctx, obj.name, obj.default, obj.ttl)
        return super().reducer_override(obj)


class KeyedLog:
    """`held` has, by state and key, the values that something else referred to at the last save.

    Those can change unseen, so each checkpoint writes them.
    """

    def __init__(self, instance: Runner) -> None:
        self.instance, self.log = instance, Log()
        self.held: dict[tuple[str, Any], Any] = {}

    def save(self, whole: bool) -> Edit | None:
        keyed: Keyed | None = self.instance.keyed
        if keyed is None:
            return None
        self.held = {}  # which would count as references
        self.held = {(s.name, k): s.data[k] for s in keyed.states.values() for k in _held(s)}
        tables = _tables(keyed)
        try:
            edit = self.log.save(tables, keyed.links.lead(), whole, self._dumps)
        except Exception as error:
            raise CheckpointError(
                f"{self._culprit(keyed)} of {self.instance} cannot be pickled ({error})"
            ) from error
        for table in tables.values():
            table.changed.clear()
        for name, key in self.held:
            tables["state", name].changed[key] = None
        return edit

    def restore(self, stored: Sequence[Stored]) -> None:
        """What `setup` has put there goes, as it has had its effect before."""
        if not stored and self.instance.keyed is None:
            return
        keyed, names = self.instance.ctx.keyed(), self.instance.job.names
        tables = self.log.load(stored, keyed.links.lead(), lambda data: load((data, ()), names))
        for table in _tables(keyed).values():
            table.changed.clear()
        for name in {*keyed.states, *(name for kind, name in tables if kind == "state")}:
            keyed.state(name, None, None).load(*tables.get(("state", name), ({}, {})))
        timers, none = keyed.timers, (dict[Any, Any](), dict[Any, float]())
        timers.clock = Alarms(tables.get(_CLOCK, none)[1])
        timers.event = Alarms(tables.get(_EVENT, none)[0])
        timers.overdue = tables.get(_OVERDUE, none)[0]

    def put_back(self, held: dict[tuple[str, Any], Any]) -> None:
        """Values that were saved with the attributes, so that both have the same objects again."""
        for (name, key), value in held.items():
            state = self.instance.ctx.keyed().state(name, None, None)
            if key in state.data and state.changed is not None:
                state.data[key], state.changed[key] = value, None

    def _dumps(self, value: Any) -> bytes:
        instance = self.instance
        return Saver(instance.job.names, apart=False, script=instance.script).dumps(value)

    def _culprit(self, keyed: Keyed) -> str:
        for name, state in keyed.states.items():
            for entry in state.data.items():
                try:
                    self._dumps(entry)
                except Exception:
                    return f"the key {entry[0]!r:.80} in the keyed state {name!r}"
        return "a timer's key"


def _tables(keyed: Keyed) -> dict[Name, Table]:
    timers = keyed.timers
    assert timers.changed is not None
    tables: dict[Name, Table] = {
        _CLOCK: Table(None, timers.clock.times, timers.changed),
        _EVENT: Table(timers.event.times, None, timers.changed),
        _OVERDUE: Table(timers.overdue, None, timers.changed),
    }
    for name, state in keyed.states.items():
        assert state.changed is not None
        tables["state", name] = Table(state.data, state.stamps, state.changed)
    return tables


def _references(values: dict[Any, Any], keys: list[Any]) -> list[int]:
    return list(map(sys.getrefcount, map(values.__getitem__, keys)))


_ALONE: Final = _references({0: []}, [0])[0]


def _held(state: KeyedState) -> list[Any]:
    data = state.data
    keys = list(filter(data.__contains__, state.changed or ()))
    counts = _references(data, keys)
    if max(counts, default=0) <= _ALONE or CONSTANT.issuperset(map(type, map(data.get, keys))):
        return []
    shared = (key for key, count in zip(keys, counts, strict=True) if count > _ALONE)
    return [
        key
        for key in shared
        if type(data[key]) not in CONSTANT
        and not isinstance(data[key], tuple | frozenset | Enum | type)
    ]
