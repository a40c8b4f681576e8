"""Giving a changed task what is left of its saved attributes, and calling its `upgraded`."""

from collections.abc import Iterator
from math import inf
from typing import Any

from granules.kernel.schedule import Schedule
from granules.model.errors import CheckpointError
from granules.node.recovery.attributes import Attributes
from granules.wire.attributes import CODE, WITHHELD, own_values
from granules.wire.protocol.plan import TaskUpgrade
from granules.wire.saved import Saved, Saver, load_leniently, stand_ins


def reschedule(engine: dict[str, Any], schedule: Schedule, changed: bool) -> None:
    """Has the graph's schedule go on from the saved round, unless the task has set its own."""
    if engine["schedule"] is not None or "midround" in engine:
        return
    engine["left"] = inf if schedule.count is None else max(schedule.count - engine["round"], 0)
    engine["finished"] |= not engine["left"]
    if changed:
        engine["next time"] = None
        engine["delay"] = min(engine["delay"], schedule.delay)
        tick = inf if engine["next tick"] is None else engine["next tick"]
        engine["next tick"] = schedule.every and min(tick, engine["delay"] or schedule.every)


class Upgrader:
    """It is used once `setup` has run."""

    def __init__(self, attributes: Attributes, upgrade: TaskUpgrade) -> None:
        self.attributes, self.upgrade, self.instance = attributes, upgrade, attributes.instance
        self.old: dict[str, Any] = {}

    def restore(self, saved: Saved | None, baseline: dict[Any, bytes], bare: bool) -> Any:
        """As `Attributes.restore`."""
        if saved is None:
            return None
        attributes, upgrade, now = self.attributes, self.upgrade, self.attributes.now()
        values, incomplete = self._load(saved)
        if upgrade.resized:
            return attributes.put_back(now | {name: values[name] for name in upgrade.shared})
        self.old = self._old(values)
        new = set(upgrade.replaced)
        new |= {n for n in upgrade.renewed if baseline.get(n, b"") != attributes.baseline.get(n)}
        code = {slot: value for slot, value in values.pop(CODE, {}).items() if slot not in new}
        if incomplete:
            new |= self._lost(
                {n: v for n, v in (own_values(values) | code).items() if n not in new}
            )
        gone = baseline.keys() - self.old.keys() - new  # as the task has deleted them
        kept = {name: value for name, value in values.items() if name not in new}
        kept[CODE] = {(self._label(label), name): v for (label, name), v in code.items()}
        attributes.baseline |= {n: data for n, data in baseline.items() if n not in new}
        return attributes.put_back({n: v for n, v in now.items() if n not in gone} | kept, bare)

    def call(self) -> None:
        task = self.instance.task
        if self.upgrade.calls:
            self.instance.call_task(task.upgraded, self.old)
        for saved, altered in self.upgrade.earlier:
            old = _Watched(self._old(self._load(saved)[0]))
            self.instance.call_task(task.upgraded, old)
            if unread := sorted(altered - old.read):
                stage = self.instance.plan.name
                raise CheckpointError(
                    f"stage {stage!r} changes its size, and its state in "
                    f"{', '.join(map(repr, unread))} cannot be divided: have upgraded() read or "
                    f"pop that from `old`, or pass drop=[{stage!r}] to let it go"
                )

    def _load(self, saved: Saved) -> tuple[dict[str, Any], bool]:
        return load_leniently(saved, self.attributes.made | self.attributes.names)

    def _old(self, values: dict[str, Any]) -> dict[str, Any]:
        now = self.attributes.now()
        return own_values(values) | {n: now[n] for n in values.get(WITHHELD, ()) if n in now}

    def _label(self, label: str) -> str:
        return self.upgrade.renamed.get(label, label)

    def _lost(self, values: dict[Any, Any]) -> set[Any]:
        """Those that refer to something which the task no longer has, for `upgraded` to set."""
        lost, stage = set(), self.instance.plan.name
        for name, value in values.items():
            saver = Saver(self.attributes.made | self.attributes.names)
            saver.dump(value)
            if gone := stand_ins(saver):
                if not self.upgrade.calls or not isinstance(name, str):
                    raise CheckpointError(
                        f"the state in {name!r} of stage {stage!r} refers to {gone[0]}, which is "
                        "gone. Give the task an upgraded(self, ctx, old) method that converts it, "
                        f"or pass drop=[{stage!r}] to let that go"
                    )
                lost.add(name)
        return lost


class _Watched(dict[str, Any]):
    """Notes which values have been asked for, so that none is dropped by oversight."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__(values)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def __delitem__(self, name: str) -> None:
        self.pop(name)

    def __iter__(self) -> Iterator[str]:  # with it, a copy asks for each value
        return super().__iter__()

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return super().get(name, default)

    def pop(self, name: str, *default: Any) -> Any:
        self.read.add(name)
        return super().pop(name, *default)

    def items(self) -> Any:
        self.read.update(self)
        return super().items()

    def values(self) -> Any:
        self.read.update(self)
        return super().values()
