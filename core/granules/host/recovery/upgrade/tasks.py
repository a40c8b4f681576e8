"""Which of a task's saved attributes are state, and what an upgrade does with each.

An attribute is state once the task has altered it: when it is no longer as `setup` left it.
"""

from collections.abc import Callable, Mapping
from functools import partial
from types import FunctionType
from typing import Any

from granules.host.recovery.identity.describe import Whole, describe, describe_as_format_1, state_of
from granules.host.recovery.identity.outline import StageOutline
from granules.host.recovery.upgrade.changes import Changes
from granules.model.task import Task
from granules.wire.attributes import CODE, attributes, own_values, transient
from granules.wire.code import Collector
from granules.wire.protocol.plan import TaskUpgrade
from granules.wire.saved import StandIn, load_leniently

Name = str | tuple[str, str]
"""An attribute, or the holder and name of a global or a class attribute."""


def check_removed(changes: Changes, was: StageOutline) -> None:
    """Refuses to remove a stage that has state."""
    what, cure = f"stage {was.name!r} is gone, and it holds", f"Give a stage name={was.name!r}"
    for record in () if was.name in changes.drop else changes.records(was):
        if record.get("keyed"):
            changes.lose(f"{what} keyed state or timers", was.name, cure=cure)
        if altered := _sort(changes, was, record)[0]:
            changes.lose(f"{what} state in {_list(altered)}", was.name, cure=cure)


def upgrades(changes: Changes, was: StageOutline, now: StageOutline) -> list[TaskUpgrade]:
    """By index, what the node of each instance is to do with the saved attributes."""
    records, engines = changes.records(was), changes.engines(was)
    blank = TaskUpgrade(rescheduled=was.schedule != now.schedule)
    if was.name in changes.drop:
        return [blank._replace(restarts=True)] * now.size
    task = changes.planner.stages[now.number].task
    has_hook = isinstance(task, Task) and type(task).upgraded is not Task.upgraded
    changed = {n for n in was.starts | now.starts if was.starts.get(n) != now.starts.get(n)}
    other = bool(changed) or was.task != now.task
    is_new = changes.saved["hooks"].get(was.name) != changes.fingerprint.hooks[was.name]
    calls = has_hook and (other or is_new)
    unrelated = was.task != now.task and was.starts and not was.starts.keys() & now.starts.keys()
    if unrelated and not has_hook and any(record.get("keyed") for record in records):
        changes.lose(
            f"stage {was.name!r} has the keyed state of {was.task}, and {now.task} is another task",
            was.name,
            cure="Give it an upgraded(self, ctx, old) method that takes that state on",
        )
    if (was.size, was.gang) != (now.size, now.gang) or other:
        _check_gang(changes, was, engines, (was.size, was.gang) != (now.size, now.gang))
    if was.size != now.size:
        return _rescaled(changes, was, now, blank._replace(resized=True), has_hook, calls)
    renamed = changes.contents.own["aliases"] | {f"class {was.task}": f"class {now.task}"}
    blank = blank._replace(calls=calls, renamed=renamed)
    found = []
    for record, engine in zip(records, engines, strict=True):
        # What `setup` makes may be random, so only its code is renewed if the task is the same.
        altered, same, _ = _sort(changes, was, record, code_only=not other)
        clashes = altered & changed & was.starts.keys()
        if clashes and not has_hook:
            changes.lose(
                f"the task of stage {was.name!r} has altered {_list(clashes)}, whose starting "
                "value has changed or is gone",
                was.name,
                cure="Give the task an upgraded(self, ctx, old) method that decides",
            )
        replaced = clashes | (same & changed) | transient(task)
        one = blank._replace(replaced=frozenset(replaced), renewed=frozenset(same))
        found.append(one._replace(calls=False) if "midround" in engine else one)
    return found


def _check_gang(
    changes: Changes, was: StageOutline, engines: list[dict[str, Any]], reshaped: bool
) -> None:
    if any("midround" in engine for engine in engines):
        changes.lose(
            f"gang {was.name!r} was saved inside a round, which needs the same members",
            was.name,
            cure="Let that round end first",
        )
    if reshaped and any(engine.get("letters") for engine in engines):
        changes.lose(f"letters between the members of gang {was.name!r} await a sync", was.name)


def _rescaled(
    changes: Changes,
    was: StageOutline,
    now: StageOutline,
    blank: TaskUpgrade,
    has_hook: bool,
    calls: bool,
) -> list[TaskUpgrade]:
    """Each new instance starts as a new one, and `upgraded` may take in the old ones."""
    what = f"stage {was.name!r} goes from {was.size} to {now.size} instances, and its state in"
    earlier: list[list[Any]] = [[] for _ in range(now.size)]
    shared = []
    for index, record in enumerate(changes.records(was)):
        altered, _, states = _sort(changes, was, record)
        shared.append(frozenset(states))
        if stuck := {name for name in altered if not has_hook or not isinstance(name, str)}:
            cure = "Keep it in ctx.state, name it in the task's `transient`"
            if all(isinstance(name, str) for name in stuck):
                cure += ", give the task an upgraded(self, ctx, old) method that takes it in"
            changes.lose(f"{what} {_list(stuck)} cannot be divided", was.name, cure=cure)
        if (calls or altered) and _has_task(record):
            saved = changes.store.get_saved(record["attributes"])
            earlier[index % now.size].append((saved, frozenset(altered)))
    models = [changes.model(was, now, index) for index in range(now.size)]
    return [
        blank._replace(earlier=e, shared=shared[m]) for e, m in zip(earlier, models, strict=True)
    ]


def _has_task(record: Mapping[str, Any]) -> bool:
    return record["attributes"] is not None and not record["over"]


def _sort(
    changes: Changes,
    was: StageOutline,
    record: Mapping[str, Any],
    code_only: bool = False,
) -> tuple[set[Name], set[Name], set[str]]:
    """The names that an instance has altered, those that it has not, and those of keyed states.

    With `code_only`, it looks only at the starting attributes that hold a function.
    """
    if not _has_task(record):
        return set(), set(), set()

    def load(saved: Any) -> Any:
        try:
            return load_leniently(saved, changes.contents.names, in_host=True)[0]
        except Exception as error:
            changes.lose(f"the attributes of stage {was.name!r} cannot be read ({error})", was.name)

    saved = load(changes.store.get_saved(record["attributes"]))
    values: dict[Name, Any] = own_values(saved) | saved.get(CODE, {})
    describer: Callable[[Any], str] = partial(describe, take_apart=partial(_as_given, was.starts))
    if changes.saved["format"] == 1:
        describer = partial(describe_as_format_1, take_apart=partial(_as_given, was.starts))
    baseline, altered = record.get("baseline", {}), set()
    states = {
        n
        for n, v in own_values(saved).items()
        if isinstance(v, StandIn) and type(v).__name__ == "rejoin"
    }
    now = changes.new.stages.get(was.name)
    left_out = transient(changes.planner.stages[now.number].task) if now else ()
    names = {
        n for n in values.keys() - states if (n if isinstance(n, str) else n[1]) not in left_out
    }
    if code_only:
        names = {name for name in names & was.starts.keys() if _holds_code(values[name])}
    for name in names:
        if name in baseline:
            same = _is_same(load((baseline[name], ())), values[name])
        else:
            same = name in was.starts and describer(values[name]) == was.starts[str(name)]
        if not same:
            altered.add(name)
    return altered, names - altered, states


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, dict | list | set) and (
        type(first) is not type(second) or len(first) != len(second)
    ):
        return False  # which spares a large state its description
    return describe(first, _with_code) == describe(second, _with_code)


def _holds_code(value: Any) -> bool:
    pickler = Collector((), None, lambda buffer: False)
    pickler.dump(value)
    return any(isinstance(part, FunctionType) for _, part in pickler.memo.copy().values())


def _with_code(value: Any) -> str | Whole:
    if isinstance(value, FunctionType):
        code = value.__code__
        return Whole("object", [[code.co_code, code.co_firstlineno, attributes(value)]], "function")
    return state_of(value)


def _as_given(starts: Mapping[str, str], value: Any) -> str | Whole:
    """Describes what was saved by name as the value that came with the job."""
    if isinstance(value, type) and issubclass(value, StandIn):
        name = value.__qualname__
        if name.startswith("the shared array "):
            layout, _, digest = (
                name.removeprefix("the shared ").replace(" again", "").rpartition(" ")
            )
            return f"{layout} #{digest}"
        if name.startswith("the original "):
            return starts.get(name.removeprefix("the original "), name)
    return state_of(value)


def _list(names: set[Any]) -> str:
    texts = (repr(n) if isinstance(n, str) else f"{n[1]!r} of {n[0]}" for n in names)
    return ", ".join(sorted(texts))
