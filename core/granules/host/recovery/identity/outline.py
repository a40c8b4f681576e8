"""The shape of a checkpoint's graph, read from the facts that every format has of it."""

import re
from ast import literal_eval
from collections.abc import Mapping
from typing import Final, NamedTuple

_NAME: Final = r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_EDGE: Final = re.compile(f"edge {_NAME} from {_NAME} to {_NAME}")
_DATASET: Final = re.compile(f"dataset {_NAME} of stage {_NAME}")
_START: Final = re.compile(f"the starting value of {_NAME} in the task of stage {_NAME}")


class StageOutline(NamedTuple):
    number: int
    name: str
    task: str
    size: int
    gang: bool
    schedule: str
    starts: dict[str, str]  # what stands for each starting attribute
    datasets: list[str]


class Link(NamedTuple):
    """What tells an edge from all others: its name, and those of its stages."""

    name: str
    source: str
    target: str


class Outline:
    def __init__(self, facts: Mapping[str, str]) -> None:
        self.stages: dict[str, StageOutline] = {}
        self.routes: dict[Link, str] = {}
        for number, name in enumerate(literal_eval(facts["the list of stages"])):
            task, size, schedule = (
                facts[f"the {what} of stage {name!r}"] for what in ("task", "size", "schedule")
            )
            count, _, gang = size.partition(" ")
            self.stages[name] = StageOutline(
                number, name, task, int(count), bool(gang), schedule, {}, []
            )
        for what, text in facts.items():
            if found := _EDGE.fullmatch(what):
                link = Link(*map(literal_eval, found.groups()))
                self.routes[link] = text.removesuffix(" (feedback)")
            elif found := _DATASET.fullmatch(what):
                self.stages[literal_eval(found[2])].datasets.append(literal_eval(found[1]))
            elif found := _START.fullmatch(what):
                self.stages[literal_eval(found[2])].starts[literal_eval(found[1])] = text
