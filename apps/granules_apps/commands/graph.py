"""`granules graph`."""

from __future__ import annotations

from collections.abc import Iterator
from math import inf
from typing import TYPE_CHECKING

import click

from granules_apps.commands.options import (
    Start,
    checkpoint_options,
    encoding_option,
    runtime_options,
    smaller_than,
)
from granules_apps.commands.terminal import note, output, progress

if TYPE_CHECKING:
    from granules import Checkpoint
    from granules_apps.graph import Analysis

LINES_AT_ONCE = 1 << 16
SMALL = 64 << 20
"""The bytes of edges that this process is done with before nodes would be up."""


@click.command("graph")
@click.argument("algorithm", type=click.Choice(["pagerank", "bfs", "sssp", "wcc"]))
@click.argument("edges")
@click.option("--vertices", metavar="FILE", help="All vertices, one a line, if some have no edge.")
@click.option("--undirected", is_flag=True, help="Each edge leads both ways.")
@click.option("--source", metavar="V", help="The number or name where bfs and sssp start.")
@click.option(
    "--iterations",
    type=click.IntRange(min=1),
    metavar="N",
    help="For pagerank.  [default: until the ranks settle]",
)
@click.option("--names/--no-names", default=None, help="Whether vertices are names, not numbers.")
@click.option("--header/--no-header", default=None, help="Whether the first row names the columns.")
@encoding_option
@checkpoint_options
@runtime_options
def command(
    algorithm: str,
    edges: str,
    vertices: str | None,
    undirected: bool,
    source: str | None,
    iterations: int | None,
    names: bool | None,
    header: bool | None,
    encoding: str,
    checkpoint: Checkpoint | None,
    start: Start,
) -> None:
    """Print each vertex's rank, hops, distance or component.

    EDGES has a line for each edge: its source, its target and, for sssp, its weight.
    """
    if (source is None) == (algorithm in ("bfs", "sssp")):
        raise click.UsageError(f"{algorithm} {'needs' if source is None else 'takes no'} --source")
    if iterations is not None and algorithm != "pagerank":
        raise click.UsageError(f"{algorithm} takes no --iterations: it runs until it is done")
    with start(smaller_than(SMALL, [edges])) as runtime, progress(algorithm, "iterations") as show:
        from granules_apps.graph import analyse  # numpy is slow to import

        result = analyse(
            algorithm,
            edges,
            runtime,
            vertices=vertices,
            undirected=undirected,
            source=source,
            iterations=iterations,
            names=names,
            header=header,
            encoding=encoding,
            checkpoint=checkpoint,
            note=note,
            progress=show,
        )
    output(_as_text(result))


def _as_text(result: Analysis) -> Iterator[str]:
    spaced = result.vertices.dtype == object and any(" " in name for name in result.vertices)
    between = "\t" if spaced else " "
    for at in range(0, len(result.vertices), LINES_AT_ONCE):
        rows = slice(at, at + LINES_AT_ONCE)
        values = result.values[rows].tolist()
        if result.values.dtype.kind == "f":
            values = [f"{value:.15e}" if value < inf else "Infinity" for value in values]
        pairs = zip(result.vertices[rows].tolist(), values, strict=True)
        yield "\n".join([f"{vertex}{between}{value}" for vertex, value in pairs])
