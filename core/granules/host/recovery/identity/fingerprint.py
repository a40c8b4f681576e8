"""What makes a graph the same graph, so that a checkpoint of another is refused with the reason.

A task's starting attributes count, since saved ones would silently replace them. Its code counts
only once the job has finished, so a job can be mended and resumed. These facts are stored: they
must not change. Credentials are left out of them, and no message quotes a string of the user's.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Final, NamedTuple, TypeAlias

import attrs

from granules.host.jobs.letters import bound_datasets
from granules.host.recovery.identity.describe import (
    describe,
    describe_as_format_1,
    state_of,
    without_credentials,
)
from granules.host.recovery.identity.program import program_of
from granules.host.recovery.store import FORMAT
from granules.model.graph import Graph, Stage
from granules.model.task import DatasetSpec, Items
from granules.wire.attributes import attributes, transient
from granules.wire.bundle import class_names
from granules.wire.credentials import is_secret, is_secret_name, public
from granules.wire.datasets import split_mode

Key: TypeAlias = tuple[int, str]
"""A dataset's stage and name."""

_ACCESS: Final = "username tls ca_file cert_file key_file session_expiry"
FREE: Final = frozenset({"max_bytes", "on_malformed", "settle", "timeout", *_ACCESS.split()})
"""Options that may change until the job has finished, as no record read so far depends on them."""


class Difference(NamedTuple):
    why: str
    dataset: Key | None = None
    option: str | None = None  # with a dataset and none, its arguments differ
    attribute: bool = False  # whether a task has gained or lost one


class Fingerprint:
    """It describes a graph as it is when this is made, in the terms of one format."""

    def __init__(
        self, graph: Graph, named: Mapping[str, DatasetSpec], format: int = FORMAT
    ) -> None:
        self.graph, self.named, self.format = graph, named, format
        self.specs = {
            (number, name): bound.spec
            for number, stage in enumerate(graph.stages)
            for name, bound in bound_datasets(stage, named).items()
        }
        text = {1: describe_as_format_1, 2: _state}.get(format, _public)
        self.facts = self._outline(text) | {self._what(key): "present" for key in self.specs}
        options = [v for s in self.specs.values() for v in _options(s).values() if callable(v)]
        code = [[stage.task for stage in graph.stages], [e.route for e in graph.edges], options]
        self.program = describe(
            code, program_of if format < 3 else partial(without_credentials, program_of)
        )
        self.hooks = {stage.name: _hook(stage.task) for stage in graph.stages}

    def as_of(self, format: int) -> "Fingerprint":
        return self if format == self.format else Fingerprint(self.graph, self.named, format)

    def stored(self, folder: Path) -> dict[str, Any]:
        """Its part of a checkpoint in that folder."""
        datasets = {key: _dataset(spec, folder, self.format) for key, spec in self.specs.items()}
        return {"graph": self.facts, "datasets": datasets, "program": self.program}

    @staticmethod
    def classes(classes: Iterable[type]) -> dict[str, str]:
        """What stands for the fields and methods of each, by which a renamed one is known."""
        return {name: _shape(cls) for name, cls in class_names(classes).items()}

    def differences(
        self, old: Mapping[str, Any], folder: Path, free: Collection[str]
    ) -> Iterator[Difference]:
        """From a checkpoint of its format. Options that are `free` may be new since format 1."""
        was = old["graph"] | {w: "present" for w in old["graph"] if w.startswith("dataset ")}
        for what in _differing(was, self.facts):
            yield _difference(what, was, self.facts)
        for key in self.specs:
            what = self._what(key)
            for name in sorted(self.dataset_changes(old, key, key, folder, free), key=repr):
                if self.format == 1:
                    yield Difference(f"{what} has changed")
                elif name is None:
                    yield Difference(f"{what} has other arguments", key)
                else:
                    yield Difference(f"the option {name!r} of {what} has changed", key, name)

    def dataset_changes(
        self, old: Mapping[str, Any], was: Key, key: Key, folder: Path, free: Collection[str]
    ) -> set[str | None]:
        """The options of a dataset that differ from a checkpoint's, and None for its arguments."""
        if self.format == 1:  # it had one fact for a dataset, with a stream's mode
            same = old["graph"][self._what(key)] in _spellings(self.specs[key], free)
            return set() if same else {None}
        then, now = old["datasets"][was], _dataset(self.specs[key], folder, self.format)
        other = then[0] != now[0] and then[1] != now[1]
        options = {name for name in _differing(then[2], now[2]) if not is_secret_name(name)}
        return {*options, *[None] * other}  # format 2 took fewer options for credentials

    def added_attributes(self, old: Mapping[str, str]) -> list[list[str]]:
        """By stage, those that its task did not start with when a checkpoint was made."""
        new = self.facts.keys() - old.keys()
        return [
            [name for name in attributes(stage.task) if _start(stage, name) in new]
            for stage in self.graph.stages
        ]

    def _what(self, key: Key) -> str:
        return f"dataset {key[1]!r} of stage {self.graph.stages[key[0]].name!r}"

    def _outline(self, text: Callable[[Any], str]) -> dict[str, str]:
        facts = {"the list of stages": repr([stage.name for stage in self.graph.stages])}
        for stage in self.graph.stages:
            of, task = f"of stage {stage.name!r}", stage.task
            facts[f"the task {of}"] = getattr(task, "__qualname__", type(task).__qualname__)
            facts[f"the size {of}"] = f"{stage.instances}" + " (a gang)" * stage.gang
            fields = None if stage.schedule and stage.schedule.is_calendar else 6
            schedule = stage.schedule and attrs.astuple(stage.schedule)[:fields]
            facts[f"the schedule {of}"] = repr(schedule)
            for name, value in attributes(task).items():
                if name not in transient(task):
                    hidden = self.format > 2 and is_secret(name, value)
                    facts[_start(stage, name)] = text("" if hidden else value)
        for edge in self.graph.edges:
            route = edge.route if isinstance(edge.route, str) else text(edge.route)
            what = f"edge {edge.name!r} from {edge.source.name!r} to {edge.target.name!r}"
            facts[what] = route + " (feedback)" * edge.feedback
        return facts


def _start(stage: Stage, attribute: str) -> str:
    return f"the starting value of {attribute!r} in the task of stage {stage.name!r}"


def _difference(what: str, old: Mapping[str, str], new: Mapping[str, str]) -> Difference:
    attribute = what.startswith("the starting") and (what in old) != (what in new)
    return Difference(_explain(what, old, new), attribute=attribute)


def _state(value: Any) -> str:
    return describe(value, state_of)


def _public(value: Any) -> str:
    return describe(value, partial(without_credentials, state_of))


def _public_in_format_2(value: Any) -> str:
    return describe(value, lambda part: state_of(public(part)))


def _hook(task: Any) -> str:
    """Stands for a task's `upgraded`, in any version of Python."""
    code = getattr(getattr(task, "upgraded", None), "__code__", None)
    if code is None:
        return ""
    constants = {one for one in code.co_consts if type(one) in (str, int, float)}
    return _state([set(code.co_names), constants])


def _shape(cls: type) -> str:
    start = getattr(vars(cls).get("__init__"), "__code__", None)
    names = {*vars(cls), *getattr(cls, "__annotations__", ()), *(start.co_names if start else ())}
    return _state({name for name in names if not name.startswith("__")})


def _options(spec: DatasetSpec | Items) -> dict[str, Any]:
    return {} if isinstance(spec, Items) else split_mode(spec.options)[1]


def _dataset(
    spec: DatasetSpec | Items, folder: Path, format: int
) -> tuple[str, str, dict[str, str]]:
    """Its arguments, the same as seen from the folder, which may move with it, and the rest."""
    if isinstance(spec, Items):
        return (text := _state(spec.records)), text, {}

    text_of = _public if format > 2 else _public_in_format_2

    def texts(argument: Any) -> tuple[str, str]:
        if isinstance(argument, list | tuple):
            pairs = [texts(one) for one in argument]
            return _state([pair[0] for pair in pairs]), _state([pair[1] for pair in pairs])
        relative = argument
        if isinstance(argument, str | Path) and os.path.isabs(argument):
            with suppress(ValueError):  # it is on another drive
                relative = os.path.relpath(argument, folder)
        return text_of(argument), text_of(relative)

    options = {k: text_of(v) for k, v in _options(spec).items() if not is_secret_name(k)}
    return *texts(spec.args), options | {"kind": spec.kind}


def _spellings(spec: DatasetSpec | Items, added: Collection[str]) -> Iterator[str]:
    if isinstance(spec, Items):
        yield describe_as_format_1(spec.records)
        return
    given = _options(spec)
    for options in given, {name: value for name, value in given.items() if name not in added}:
        for mode in {}, {"mode": "read"}, {"mode": "write"}:
            yield describe_as_format_1([spec.kind, spec.args, options | mode])


def _differing(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return [what for what in {**old, **new} if old.get(what) != new.get(what)]


def _explain(what: str, old: Mapping[str, str], new: Mapping[str, str]) -> str:
    texts = old.get(what, "absent"), new.get(what, "absent")
    if not what.startswith(("the starting", "dataset", "edge")) or not re.search(
        "['\"]", "".join(texts)
    ):
        return f"{what} was {texts[0]}, and is {texts[1]}"
    if "absent" in texts:
        return f"{what} {'is' if what in old else 'was'} absent"
    return f"{what} has changed"
