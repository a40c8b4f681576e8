"""A stage's datasets, with those that `on_malformed` adds for dead letters."""

from collections.abc import Mapping
from typing import NamedTuple

import attrs

from granules.model.errors import GraphError, unknown
from granules.model.graph import Stage
from granules.model.task import DatasetSpec, Items


class Bound(NamedTuple):
    spec: DatasetSpec | Items
    letters: str | None = None  # the dataset that takes its malformed records


def bound_datasets(stage: Stage, named: Mapping[str, DatasetSpec]) -> dict[str, Bound]:
    """By name. `named` are the config's. A plugin is told only to skip what becomes a letter."""
    found = {
        name: Bound(spec or _named(stage, name, named)) for name, spec in stage.datasets.items()
    }
    for name, (spec, _) in list(found.items()):
        if isinstance(spec, Items):
            continue
        target = spec.options.get("on_malformed")
        if isinstance(target, DatasetSpec):
            letters = f"{name}.malformed"
        elif not isinstance(target, str) or target in ("fail", "skip"):
            continue
        elif target in found or target in named:
            letters, target = target, found[target].spec if target in found else named[target]
        else:
            continue  # its plugin says what is wrong
        if (
            letters == name
            or isinstance(target, Items)
            or target.options.get("mode") == "read"
            or target.options.get("follow")
        ):
            raise GraphError(
                f"on_malformed of dataset {name!r} of stage {stage.name!r} names an input: "
                "give it a dataset that can be written"
            )
        found[letters] = Bound(_with(target, mode=target.options.get("mode") or "append"))
        found[name] = Bound(_with(spec, on_malformed="skip"), letters)
    return found


def _with(spec: DatasetSpec, **options: str) -> DatasetSpec:
    return attrs.evolve(spec, options={**spec.options, **options})


def _named(stage: Stage, name: str, named: Mapping[str, DatasetSpec]) -> DatasetSpec:
    if name not in named:
        raise GraphError(
            f"a dataset of stage {stage.name!r} is not bound, and no config supplies it: "
            + unknown("dataset", name, named)
        )
    return named[name]
