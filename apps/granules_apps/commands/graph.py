"""`granules graph`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import click

from granules_apps.commands.options import checkpoint_options, encoding_option, runtime_options
from granules_apps.commands.terminal import note, output, progress

if TYPE_CHECKING:
    from granules import Checkpoint, Runtime
    from granules_apps.graph import Analysis

LINES_AT_ONCE = 1 << 16


@click.command("graph")
@click.argument("algorithm", type=click.Choice(["pagerank", "bfs", "sssp", "wcc"]))
@click.argument("edges")
@click.option("--vertices", metavar="FILE", help="All vertices, one a line, if some have no edge.")
@click.option("--undirected", is_flag=True, help="Each edge leads both ways.")
@click.option("--source", type=int, metavar="V", help="Where bfs and sssp start.")
@click.option(
    "--iterations",
    type=click.IntRange(min=1),
    metavar="N",
    help="For pagerank.  [default: until the ranks settle]",
)
@encoding_option
@checkpoint_options
@runtime_options
def command(
    algorithm: str,
    edges: str,
    vertices: str | None,
    undirected: bool,
    source: int | None,
    iterations: int | None,
    encoding: str,
    checkpoint: Checkpoint | None,
    start: Callable[[], Runtime],
) -> None:
    """Print each vertex's rank, hops, distance or component.

    EDGES has a line for each edge: its source, its target and, for sssp, its weight.
    """
    if (source is None) == (algorithm in ("bfs", "sssp")):
        raise click.UsageError(f"{algorithm} {'needs' if source is None else 'takes no'} --source")
    if iterations is not None and algorithm != "pagerank":
        raise click.UsageError(f"{algorithm} takes no --iterations: it runs until it is done")
    with start() as runtime, progress(algorithm, "iterations") as show:
        from granules_apps.graph import analyse  # numpy is slow to import

        result = analyse(
            algorithm,
            edges,
            runtime,
            vertices=vertices,
            undirected=undirected,
            source=source,
            iterations=iterations,
            encoding=encoding,
            checkpoint=checkpoint,
            note=note,
            progress=show,
        )
    output(_as_text(result))


def _as_text(result: Analysis) -> Iterator[str]:
    line = "{} {:.15e}" if result.values.dtype.kind == "f" else "{} {}"
    for at in range(0, len(result.vertices), LINES_AT_ONCE):
        rows = slice(at, at + LINES_AT_ONCE)
        lines = map(line.format, result.vertices[rows].tolist(), result.values[rows].tolist())
        yield "\n".join(lines).replace("inf", "Infinity")
