"""State that a task keeps in globals, class bodies and functions, and whether it has changed.

Only what has changed is saved, so a job that is mended and resumed takes its new constants.
"""

import hashlib
import sys
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from types import FunctionType
from typing import Any, Final, NamedTuple, TypeAlias

from granules.model.errors import CheckpointError
from granules.node.instance import Instance
from granules.wire import arrays
from granules.wire.attributes import attributes, put_back, transient
from granules.wire.code import Pickler
from granules.wire.script import Script
from granules.wire.state import (
    class_data,
    function_data,
    global_data,
    is_constant,
    is_data,
    methods,
)

Slot: TypeAlias = tuple[str, str]
"""What holds a value, such as "class Sum", and the value's name there. Checkpoints store these."""

GLOBALS: Final = "<globals>"
"""In `transient`, it stands for all globals, closures and class attributes but the task's own."""

_BODY: Final = "the task's class"


class Holder(NamedTuple):
    """A class, a function or a dict of variables. With `only`, its other names do not count."""

    owner: Any
    only: Container[str] | None = None

    def read(self) -> dict[str, Any]:
        if isinstance(self.owner, type):
            found = class_data(self.owner)
        elif isinstance(self.owner, FunctionType):
            found = function_data(self.owner)
        else:
            found = {n: v for n, v in list(self.owner.items()) if not n.startswith("__")}
        return found if self.only is None else {n: v for n, v in found.items() if n in self.only}

    def put(self, name: str, value: Any) -> None:
        if isinstance(self.owner, dict):
            self.owner[name] = value
        elif isinstance(self.owner, type) or name.startswith("."):
            setattr(self.owner, name.removeprefix("."), value)
        else:
            put_back(self.owner, attributes(self.owner) | {name: value}, set())


def holders_in(script: Script, functions: Iterable[FunctionType]) -> dict[str, Holder]:
    """Those of a copy of the script. Several of one name are numbered."""
    found = {f"module {name}": Holder(values) for name, values in list(script.globals.items())}
    classes = [c for t, c in list(script.classes.items()) if t in script.definitions.pickles]
    seen = Counter[str]()
    owners: list[Any] = [*classes, *functions]
    for owner in owners:
        label = f"{'class' if isinstance(owner, type) else 'function'} {owner.__qualname__}"
        seen[label] += 1
        found[label + (f" #{seen[label]}" if seen[label] > 1 else "")] = Holder(owner)
    return found


def imported_holders(task: Any, own: Container[str]) -> dict[str, Holder]:
    """The task's classes in the application's `own` modules, and the data that its code names."""
    found: dict[str, Holder] = {}
    queue = [task, *attributes(task).values()]
    for cls in type(task).__mro__:
        module = sys.modules.get(cls.__module__)
        if cls.__module__ in own and getattr(module, cls.__name__, None) is cls:
            found[f"class {cls.__qualname__}"] = Holder(cls)
            queue += methods(cls)
    seen, names = set(), dict[str, set[str]]()
    while queue:
        if isinstance(function := queue.pop(), FunctionType) and function not in seen:
            seen.add(function)
            name, values = function.__module__, global_data(function)
            queue += values.values()
            if (
                name in own
                and getattr(sys.modules.get(name), "__dict__", 0) is function.__globals__
            ):
                only = names.setdefault(name, set())
                only.update(n for n, value in values.items() if is_data(value))
                found[f"module {name}"] = Holder(function.__globals__, only)
    return found


def _read(holders: dict[str, Holder], left_out: Container[str]) -> dict[Slot, Any]:
    if GLOBALS in left_out:
        holders = {label: holder for label, holder in holders.items() if label == _BODY}
    return {
        (label, name): value
        for label, holder in holders.items()
        for name, value in holder.read().items()
        if name not in left_out
    }


def describe(slot: Slot) -> str:
    label, name = slot
    return f"{'the global ' * label.startswith('module ')}{name.removeprefix('.')!r} of {label}"


class Baseline:
    """What slots held at some time."""

    def __init__(self, values: dict[Slot, Any]) -> None:
        self.marks = {slot: (value, _digest(value)) for slot, value in values.items()}

    def forgive(self, values: dict[Slot, Any]) -> None:
        """Takes in what `setup` has made and cannot be pickled. It will be made again."""
        for slot, value in values.items():
            if not is_constant(value) and _digest(value) is None:
                self.marks[slot] = value, None

    def changed(self, values: dict[Slot, Any]) -> Iterator[Slot]:
        for slot, value in values.items():
            if slot not in self.marks:
                yield slot
                continue
            before, digest = self.marks[slot]
            if value is before and is_constant(value):
                continue
            if (digest is None and value is not before) or _digest(value) != digest:
                yield slot


class _Watch:
    """State that a node's instances share, and that no one of them could be given back."""

    def __init__(self) -> None:
        self.baseline = Baseline({})
        self.checks = 0


class CodeState:
    """One instance's. It is made before `setup`."""

    def __init__(self, instance: Instance) -> None:
        self.instance, self.script, self.task = instance, instance.script, instance.task
        self.functions = [one for one in self.script.functions if one is not self.task]
        self.baseline = Baseline(self.read())
        self.kept: set[Slot] = set()  # once saved, always saved
        self.watch: _Watch = instance.job.script.watches.setdefault(instance.number, _Watch())
        self.checks = 0

    def read(self) -> dict[Slot, Any]:
        return _read(self._holders(), transient(self.task))

    def transients(self) -> dict[Slot, Any]:
        names = transient(self.task)
        everything = _read(self._holders(), ()) if names else {}
        return {
            slot: v for slot, v in everything.items() if slot[1] in names and not is_constant(v)
        }

    def after_setup(self) -> dict[Slot, Any]:
        """Gives the transient values."""
        self.baseline.forgive(self.read())
        self.watch.baseline = Baseline(self._shared())
        return self.transients()

    def changed(self, values: dict[Slot, Any]) -> dict[Slot, Any]:
        self.kept.update(self.baseline.changed({s: values[s] for s in values.keys() - self.kept}))
        return {slot: value for slot, value in values.items() if slot in self.kept}

    def keep_aliases(self, values: dict[Slot, Any], saver: Pickler) -> bool:
        """Keeps unchanged values that are in a pickle, which would else come back as two."""
        others = {s: v for s, v in values.items() if s not in self.kept and not is_constant(v)}
        met = saver.memo.copy() if others else {}
        aliases = {slot for slot, value in others.items() if id(value) in met}
        self.kept |= aliases
        return bool(aliases)

    def check(self) -> None:
        """Refuses a change of shared state. The first instance to come checks for the others."""
        self.checks += 1
        if self.checks > self.watch.checks:
            self.watch.checks = self.checks
            baseline, values = self.watch.baseline, self._shared()
            for slot in baseline.changed({s: v for s, v in values.items() if s in baseline.marks}):
                raise CheckpointError(
                    f"{describe(slot)} has changed, and cannot be saved for {self.instance}, since "
                    "the instances on a node share it: keep that state in an attribute of the task "
                    "or, if it is only a cache, name it in the task's `transient`"
                )

    def restore(self, saved: dict[Slot, Any]) -> None:
        """What mended code no longer has is left out."""
        names = self.script.definitions.names
        for label in {label for label, _ in saved} & names.keys():
            self.script.find(names[label])
        holders = self._holders()
        for (label, name), value in saved.items():
            if label.startswith("module "):
                self.script.module(label.removeprefix("module "), {})[name] = value
            elif label in holders:
                holders[label].put(name, value)
        self.kept.update(saved)

    def _holders(self) -> dict[str, Holder]:
        found = holders_in(self.script, self.functions)
        if body := self.instance.class_body:
            found[_BODY] = Holder(vars(self.task), body)
        return found

    def _shared(self) -> dict[Slot, Any]:
        holders = imported_holders(self.task, self.instance.job.plan.modules)
        if (lender := self.script.lender) is not None:
            holders |= holders_in(lender, list(lender.functions))
        return _read(holders, transient(self.task))


class _Digester(Pickler):
    """Its pickle is never loaded, so classes and functions go by their identity."""

    def by_value(self, cls: type, token: bytes, reduced: tuple[Any, ...]) -> Any:
        return hex, (id(cls),)

    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        return (hex, (id(obj),)) if self.functions and self.functions.pop() is obj else reduced


def _digest(value: Any) -> bytes | None:
    """None for what cannot be pickled."""
    total = hashlib.sha256()
    with suppress(Exception):
        total.update(_Digester((), arrays.regions, lambda b: total.update(b.raw())).dumps(value))
        return total.digest()
    return None
