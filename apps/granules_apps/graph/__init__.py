"""PageRank, BFS, shortest paths and components, as LDBC Graphalytics defines them."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable
from contextlib import nullcontext, suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

import granules
from granules import DatasetError, TaskError, dataset
from granules_apps.arrays import Array
from granules_apps.graph.edges import find_listing
from granules_apps.graph.tasks import UNREACHED, Iterate, Part, Question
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
    source: int | str | None = None,
    iterations: int | None = None,
    names: bool | None = None,
    header: bool | None = None,
    encoding: str = "utf-8",
    checkpoint: Checkpoint | None = None,
    note: Callable[[str], object] = lambda text: None,
    progress: Callable[[int], object] | None = None,
) -> Analysis:
    """Runs "pagerank", "bfs", "sssp" or "wcc" on the edge list in a file.

    "bfs" and "sssp" need a `source`. "pagerank" runs for `iterations`, or until the ranks settle.
    `names` says whether vertices are names, and `header` whether the first row names the columns,
    where the file leaves a doubt.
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
    if not (find_spec("pyarrow") and find_spec("scipy")):
        raise DatasetError('graph needs pyarrow and scipy: pip install "granules[graph]"')
    files = {name: TextFile(path, text_encoding(encoding)) for name, path in paths.items()}
    listings = {"edges": find_listing(files["edges"], 2, algorithm == "sssp", note, names, header)}
    named = listings["edges"].named
    if vertices is not None:
        listings["vertices"] = find_listing(files["vertices"], 1, False, note, named)
    source = None if source is None else _as_vertex(source, named)
    undirected = undirected or listings["edges"].symmetric
    question = algorithm, paths["edges"], paths.get("vertices"), undirected, source, iterations
    # A checkpoint resumes only with the datasets that it was made with, which give lines.
    options = {"encoding": encoding} | ({"blocks": True} if checkpoint is None else {})
    task = Iterate(Question(*question), listings, blocks=checkpoint is None)
    datasets = {name: dataset("text", path, **options) for name, path in paths.items()}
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


def _as_vertex(source: int | str, named: bool) -> int | str:
    """The source as a name or a number, whichever the file has, if it can be that."""
    if not isinstance(source, str):
        return str(operator.index(source)) if named else operator.index(source)
    with suppress(ValueError):
        return source if named else int(source)
    return source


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
