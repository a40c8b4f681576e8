"""What makes a graph the same graph, so that a checkpoint of another is refused with the reason.

A task's starting attributes count, since saved ones would silently replace them. Its code does not,
so a job can be mended and resumed. These descriptions are stored: they must not change.
"""

import hashlib
import os
import sys
from collections.abc import Mapping
from enum import Enum
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import attrs

from granules.model.graph import Graph
from granules.model.task import DatasetSpec, Items
from granules.wire.attributes import attributes, transient
from granules.wire.datasets import split_mode


class Fingerprint:
    """`facts` about a graph, by what each is a fact of. A dataset's `mode` is not among them."""

    def __init__(self, graph: Graph, named: Mapping[str, DatasetSpec]) -> None:
        self.facts = _outline(graph, named, None)
        self.graph, self.named = graph, named

    def difference(self, saved: Mapping[str, str]) -> str | None:
        given = self.facts
        differ = [what for what in {**saved, **given} if saved.get(what) != given.get(what)]
        for mode in ("read", "write") if differ else ():  # which format 1 had, for a stream
            spelt = _outline(self.graph, self.named, mode)
            differ = [what for what in differ if saved.get(what) != spelt.get(what)]
        for what in differ:
            return f"{what} was {saved.get(what, 'absent')}, and is {given.get(what, 'absent')}"
        return None


def _outline(graph: Graph, named: Mapping[str, DatasetSpec], mode: str | None) -> dict[str, str]:
    facts = {"the list of stages": repr([stage.name for stage in graph.stages])}
    for stage in graph.stages:
        of, task = f"of stage {stage.name!r}", stage.task
        facts[f"the task {of}"] = getattr(task, "__qualname__", type(task).__qualname__)
        facts[f"the size {of}"] = f"{stage.instances}" + " (a gang)" * stage.gang
        schedule = stage.schedule and attrs.astuple(stage.schedule)[:6]
        facts[f"the schedule {of}"] = repr(schedule)
        for name, value in attributes(task).items():
            if name not in transient(task):
                facts[f"the starting value of {name!r} in the task {of}"] = _brief(value)
        for name, bound in stage.datasets.items():
            spec = bound or named[name]
            if isinstance(spec, Items):
                facts[f"dataset {name!r} {of}"] = _brief(spec.records)
            else:
                options = split_mode(spec.options)[1] | ({"mode": mode} if mode else {})
                facts[f"dataset {name!r} {of}"] = _brief([spec.kind, spec.args, options])
    for edge in graph.edges:
        route = edge.route if isinstance(edge.route, str) else _brief(edge.route)
        what = f"edge {edge.name!r} from {edge.source.name!r} to {edge.target.name!r}"
        facts[what] = route + " (feedback)" * edge.feedback
    return facts


def _brief(value: Any) -> str:
    text = _describe(value, [])
    return text if len(text) <= 200 else f"{text[:40]}... #{_digest(text.encode(errors='replace'))}"


def _describe(value: Any, inside: list[int]) -> str:
    """Text that is the same for equal values in any process, which a pickle is not."""
    if value is None or type(value) in (bool, int, float, complex, str):
        return hex(value) if type(value) is int and value.bit_length() > 4096 else repr(value)
    if isinstance(value, bytes | bytearray):
        return f"bytes #{_digest(value)}"
    if isinstance(value, os.PathLike):
        return repr(os.fspath(value))
    if isinstance(value, Enum):
        return f"{type(value).__qualname__}.{value.name}"
    if isinstance(value, type | ModuleType | BuiltinFunctionType):
        return str(getattr(value, "__qualname__", value.__name__))
    if id(value) in inside or len(inside) > 50:
        return "..."
    inside = [*inside, id(value)]
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray | numpy.generic):
        if value.dtype.hasobject:
            return _describe(value.tolist(), inside)
        data = numpy.ascontiguousarray(value).reshape(-1).view("B")
        return f"array {value.dtype.str} {value.shape} #{_digest(data)}"
    if isinstance(value, Mapping):
        pairs = (f"{_describe(k, inside)}: {_describe(v, inside)}" for k, v in value.items())
        return "{" + ", ".join(sorted(pairs)) + "}"
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(_describe(item, inside) for item in value)) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(_describe(item, inside) for item in value) + "]"
    name = getattr(value, "__qualname__", type(value).__qualname__)
    if isinstance(value, FunctionType | MethodType):
        return f"{name}{_describe(attributes(value), inside)}"
    try:
        recipe = value.__reduce_ex__(4)
    except Exception:
        return str(name)
    if isinstance(recipe, str):
        return recipe
    parts = [part if n < 2 else list(part or ()) for n, part in enumerate(recipe[1:5])]
    return f"{name}{_describe(parts, inside)}"


def _digest(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:24]
