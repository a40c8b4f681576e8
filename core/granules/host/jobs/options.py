"""Refusing a keyword that a way of submitting does not take, with the one that was meant."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any

from granules.model.errors import GraphError, OptionError, unknown
from granules.model.graph import Graph, Work

COUNTS = ("instances", "size", "n", "workers", "processes", "parallelism", "replicas")


def check_keywords(given: Collection[str], submit: Callable[..., Any], gang: bool = False) -> None:
    """They must be those of `submit` or of `Graph.add`. A gang's number of members is `size`."""
    if not given:
        return
    count = "size" if gang else "instances"
    known = (_keywords(submit) | _keywords(Graph.add) | {count}) - {"gang" if gang else ""}
    for name in given:
        if name not in known:
            raise OptionError(unknown("option", name, known, dict.fromkeys(COUNTS, count)))


def as_graph(work: Graph | Work, options: Mapping[str, Any], name: str | None = None) -> Graph:
    """A lone task becomes a stage, with the options of `Graph.add`."""
    if not isinstance(work, Graph):
        graph = Graph()
        graph.add(work, **{"name": name, **options})
        return graph
    if options:
        raise GraphError(f"a graph takes no {', '.join(options)}: pass that to graph.add")
    return work


@cache
def _keywords(function: Callable[..., Any]) -> frozenset[str]:
    parameters = inspect.signature(function).parameters.values()
    return frozenset(one.name for one in parameters if one.kind is one.KEYWORD_ONLY)
