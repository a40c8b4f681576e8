"""PageRank, BFS, shortest paths and components, as LDBC Graphalytics defines them."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

import granules
from granules import DatasetError, TaskError, dataset
from granules_apps.graph.algorithms import UNREACHED
from granules_apps.graph.edges import Array, find_listing
from granules_apps.graph.tasks import Iterate, Part, Question
from granules_apps.jobs import attending
from granules_plugins.datasets.lines.blocks import TextFile
from granules_plugins.datasets.options import text_encoding

if TYPE_CHECKING:
    from granules import Checkpoint, Job, Runtime

__all__ = ["UNREACHED", "Analysis", "analyse"]


class Analysis(NamedTuple):
    """The vertices in rising order, the value of each, and how many rounds that took."""

    vertices: Array
    values: Array
    iterations: int


def analyse(
    algorithm: str,
    edges: str | os.PathLike[str],
    runtime: Runtime | None = None,
    *,
    vertices: str | os.PathLike[str] | None = None,
    undirected: bool = False,
    source: int | None = None,
    iterations: int | None = None,
    encoding: str = "utf-8",
    checkpoint: Checkpoint | None = None,
    note: Callable[[str], object] = lambda text: None,
    progress: Callable[[int], object] | None = None,
) -> Analysis:
    """Runs "pagerank", "bfs", "sssp" or "wcc" on the edge list in a file.

    "bfs" and "sssp" need a `source`. "pagerank" runs for `iterations`, or until the ranks settle.
    `note` is told of a header that was skipped, and `progress` of the iterations so far. Without a
    `runtime` it starts one of its own. Bad input raises `DatasetError`.
    """
    if algorithm not in ("pagerank", "bfs", "sssp", "wcc"):
        raise ValueError(f"the algorithm must be pagerank, bfs, sssp or wcc, not {algorithm!r}")
    if (source is None) == (algorithm in ("bfs", "sssp")):
        raise ValueError(f"{algorithm} {'needs a' if source is None else 'takes no'} source")
    if iterations is not None and (algorithm != "pagerank" or operator.index(iterations) < 1):
        raise ValueError("iterations is for pagerank alone, and must be at least 1")
    paths = {"edges": _file(edges)} | ({} if vertices is None else {"vertices": _file(vertices)})
    source = None if source is None else operator.index(source)
    files = {name: TextFile(path, text_encoding(encoding)) for name, path in paths.items()}
    listings = {"edges": find_listing(files["edges"], 2, algorithm == "sssp", note)}
    if vertices is not None:
        listings["vertices"] = find_listing(files["vertices"], 1, False, note)
    undirected = undirected or listings["edges"].symmetric
    question = algorithm, paths["edges"], paths.get("vertices"), undirected, source, iterations
    task = Iterate(Question(*question), listings)
    datasets = {name: dataset("text", path, encoding=encoding) for name, path in paths.items()}
    with granules.Runtime() if runtime is None else nullcontext(runtime) as rt:
        try:
            job = rt.submit(
                task, instances=rt.cores, gang=True, datasets=datasets, checkpoint=checkpoint
            )
            with attending(job, checkpoint):
                parts = sorted(_parts(job, progress), key=lambda part: part.member)
        except TaskError as error:
            if isinstance(error.__cause__, DatasetError):
                raise error.__cause__ from None
            raise
    return Analysis(
        np.concatenate([part.vertices for part in parts]),
        np.concatenate([part.values for part in parts]),
        parts[0].iterations,
    )


def _file(path: str | os.PathLike[str]) -> str:
    """The path of one file. A dataset would also take a folder or a glob."""
    path = os.path.expanduser(path)
    if os.path.isdir(path):
        raise DatasetError(f"{path}: is a folder, not a file")
    if not os.path.exists(path):
        raise DatasetError(f"{path}: no such file")
    return path


def _parts(job: Job, progress: Callable[[int], object] | None) -> list[Part]:
    """Waits for the answer. It polls for progress, since reading reports would consume them."""
    while progress and not job.done():
        try:
            job.result(timeout=0.25)
        except TimeoutError:
            progress(job.stats().stages[job.stage.name].instances[0].rounds)
    parts: list[Part] = job.result()
    if progress:
        progress(parts[0].iterations)
    return parts
