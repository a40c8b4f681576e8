"""What makes a graph the same graph, so that a checkpoint of another is refused with the reason.

A task's starting attributes count, since saved ones would silently replace them. Its code counts
only once the job has finished, so a job can be mended and resumed. These facts are stored: they
must not change. Credentials are left out of them, and no message quotes a string of the user's.
"""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Final, NamedTuple, TypeAlias

import attrs

from granules.host.recovery.describe import describe, describe_as_format_1, state_of
from granules.host.recovery.program import program_of
from granules.model.graph import Graph, Stage
from granules.model.task import DatasetSpec, Items
from granules.wire.attributes import attributes, transient
from granules.wire.datasets import split_mode

Key: TypeAlias = tuple[int, str]
"""A dataset's stage and name."""

FREE: Final = frozenset({"on_malformed", "settle", "timeout"})
"""Options that may change until the job has finished, as no record read so far depends on them."""

_SECRET_OPTION: Final = re.compile(
    r"(?i)(.*_)?(pass(word|wd|phrase)|secret(_key)?|token|credentials?|(api|access)_?key|auth)"
)
_SECRET_TEXT: Final = re.compile(r"(?i)(?<=://)[^/\s]*@|\b(password|pwd|token|secret)=[^\s&;]*")


class Difference(NamedTuple):
    why: str
    dataset: Key | None = None
    option: str | None = None  # with a dataset and none, its arguments differ
    attribute: bool = False  # whether a task has gained or lost one


class Fingerprint:
    """It describes a graph as it is when this is made."""

    def __init__(self, graph: Graph, named: Mapping[str, DatasetSpec]) -> None:
        self.graph = graph
        self.specs = {
            (number, name): bound or named[name]
            for number, stage in enumerate(graph.stages)
            for name, bound in stage.datasets.items()
        }
        self.facts = self._outline(_state) | {self._what(key): "present" for key in self.specs}
        options = [v for s in self.specs.values() for v in _options(s).values() if callable(v)]
        code = [[stage.task for stage in graph.stages], [e.route for e in graph.edges], options]
        self.program = describe(code, program_of)

    def stored(self, folder: Path) -> dict[str, Any]:
        """Its part of a checkpoint in that folder."""
        datasets = {key: _dataset(spec, folder) for key, spec in self.specs.items()}
        return {"graph": self.facts, "datasets": datasets, "program": self.program}

    def differences(self, old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[Difference]:
        """Between a checkpoint and what `stored` gives."""
        for what in _differing(old["graph"], self.facts):
            yield _difference(what, old["graph"], self.facts)
        for key, (arguments, nearby, options) in new["datasets"].items():
            was, what = old["datasets"][key], self._what(key)
            if arguments != was[0] and nearby != was[1]:
                yield Difference(f"{what} has other arguments", key)
            for name in _differing(was[2], options):
                yield Difference(f"the option {name!r} of {what} has changed", key, name)

    def differences_from_format_1(
        self, old: Mapping[str, str], added: Collection[str]
    ) -> Iterator[Difference]:
        """It had one fact for a dataset, with a stream's mode. Options in `added` may be new."""
        facts = self._outline(describe_as_format_1)
        for key, spec in self.specs.items():
            what, texts = self._what(key), list(_spellings(spec, added))
            facts[what] = old[what] if old.get(what) in texts else texts[0]
        for what in _differing(old, facts):
            yield _difference(what, old, facts)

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
            schedule = stage.schedule and attrs.astuple(stage.schedule)[:6]
            facts[f"the schedule {of}"] = repr(schedule)
            for name, value in attributes(task).items():
                if name not in transient(task):
                    facts[_start(stage, name)] = text(value)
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
    """Describes a value, but for the credentials in its addresses."""
    return describe(value, lambda v: state_of(_SECRET_TEXT.sub("", v) if type(v) is str else v))


def _options(spec: DatasetSpec | Items) -> dict[str, Any]:
    return {} if isinstance(spec, Items) else split_mode(spec.options)[1]


def _dataset(spec: DatasetSpec | Items, folder: Path) -> tuple[str, str, dict[str, str]]:
    """Its arguments, the same as seen from the folder, which may move with it, and the rest."""
    if isinstance(spec, Items):
        return (text := _state(spec.records)), text, {}

    def texts(argument: Any) -> tuple[str, str]:
        if isinstance(argument, list | tuple):
            pairs = [texts(one) for one in argument]
            return _state([pair[0] for pair in pairs]), _state([pair[1] for pair in pairs])
        absolute = isinstance(argument, str | Path) and os.path.isabs(argument)
        return _public(argument), _public(
            os.path.relpath(argument, folder) if absolute else argument
        )

    options = {k: _public(v) for k, v in _options(spec).items() if not _SECRET_OPTION.fullmatch(k)}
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
