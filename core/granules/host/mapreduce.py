"""Map-reduce, as a graph of two stages."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from typing import Any, TypeAlias

from granules.model.errors import GraphError
from granules.model.graph import Graph
from granules.model.task import DatasetSpec, Items
from granules.wire.recipes import Map, MapBatches, Reduce, by_index

Mapper: TypeAlias = Callable[[Any], Iterable[tuple[Any, Any]] | Mapping[Any, Any]]


class Result(dict[Any, Any]):
    """Values by key. `partial` says that `stop_after` ended the job, perhaps before its data."""

    def __init__(self, values: Any = (), partial: bool = False) -> None:
        super().__init__(values)
        self.partial = partial


def map_reduce_graph(
    mapper: Mapper,
    reducer: Callable[[Any, Any], Any],
    data: DatasetSpec | Iterable[Any] | None,
    maps: int = 1,
    reducers: int = 1,
    batched: bool = False,
) -> Graph:
    """Builds a map-reduce as a graph, with the stages `"map"` and `"reduce"`.

    Each reducer reports a dict of its keys when the data ends.

    Args:
        mapper: Takes a record, and yields `(key, value)` pairs.
        reducer: Folds two values of one key into one. It is called in no fixed order, first in the
            map stage.
        data: A dataset, or an iterable of records. With None, the dataset named `"data"` is left
            for the runtime to bind.
        maps: The number of map instances.
        reducers: The number of reduce instances.
        batched: Whether the mapper takes a whole batch. It then returns pairs or a mapping.
    """
    if isinstance(data, str | bytes | PathLike):
        raise GraphError(f"data is a dataset or an iterable: try dataset('text', {data!r})")
    if hasattr(type(data), "columns"):  # a loop over it would give its columns
        raise GraphError(
            f"data is a dataset or an iterable of records, not a {type(data).__name__}: "
            "pass a list of its rows, or save it and pass dataset('parquet', path)"
        )
    bound = data if isinstance(data, DatasetSpec | None) else Items(list(data))
    graph = Graph()
    task = (MapBatches if batched else Map)(mapper, reducer, reducers)
    first = graph.add(task, maps, name="map", datasets={"data": bound})
    graph.connect(first, graph.add(Reduce(reducer), reducers, name="reduce"), route=by_index)
    return graph
