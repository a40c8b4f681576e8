"""`granules kmeans`."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import click

from granules.plugin import replacing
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
    from granules_apps.kmeans import Clustering

POSITIVE = click.IntRange(min=1)
SMALL = 128 << 20
"""The bytes of points, times k, that this process is done with before nodes would be up."""


@click.command("kmeans")
@click.argument("file", required=False)
@click.option("-k", type=POSITIVE, metavar="K", required=True, help="The number of clusters.")
@click.option("--random", type=POSITIVE, metavar="N", help="Make N points instead of a FILE.")
@click.option("--init", metavar="FILE", help="Start from these K centroids.")
@click.option("--seed", type=click.IntRange(min=0), default=0, metavar="N", show_default=True)
@click.option("--starts", type=POSITIVE, metavar="N", help="k-means++ starts.  [default: 3 to 50]")
@click.option("--max-iter", type=POSITIVE, default=300, metavar="N", show_default=True)
@click.option("--labels", metavar="OUT", help="Write each point's cluster to OUT, one a line.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as an object.")
@click.option(
    "--columns",
    metavar="A,B,...",
    help="The columns to use, by name or by number from 1.  [default: all with numbers]",
)
@click.option("--header/--no-header", default=None, help="Whether the first row holds names.")
@click.option("--separator", metavar="CHAR", help="What parts the cells; or tab, or space.")
@click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark.")
@click.option(
    "--skip",
    type=click.IntRange(min=0),
    default=0,
    metavar="N",
    help="Lines to pass over at the top.",
)
@click.option("--quoting/--no-quoting", default=None, help="Whether quotes enclose cells.")
@encoding_option
@checkpoint_options
@runtime_options
def command(
    file: str | None,
    k: int,
    random: int | None,
    init: str | None,
    seed: int,
    starts: int | None,
    max_iter: int,
    labels: str | None,
    as_json: bool,
    columns: str | None,
    checkpoint: Checkpoint | None,
    start: Start,
    **table: Any,
) -> None:
    """Group the points in FILE into K clusters.

    FILE has a point in each row: .npy, CSV or columns split by white space, with or without a
    header. Ids, and columns that hold no numbers, are left out.
    """
    if (file is None) == (random is None):
        raise click.UsageError("give either a FILE or --random N")
    labels = labels and os.path.expanduser(labels)
    for given in file, init:
        if given and labels and _same_file(os.path.expanduser(given), labels):
            raise click.ClickException(f"{labels}: --labels would overwrite the input")

    with ExitStack() as stack:
        # Opened first, so that a path that cannot be written fails before the work is done.
        labels_file = None if labels is None else stack.enter_context(replacing(labels))
        small = 64 * random * k < SMALL if random else smaller_than(SMALL // k, [str(file)])
        with start(small) as runtime, progress("Clustering", "iterations") as show:
            from granules_apps.kmeans import RandomPoints, TableFormat, kmeans  # numpy is slow

            names = () if columns is None else [name.strip() for name in columns.split(",")]
            try:
                form = TableFormat(names, **table)
            except ValueError as error:
                raise click.UsageError(str(error)) from error
            result = kmeans(
                RandomPoints(random, blobs=min(k, random), seed=seed) if random else str(file),
                k,
                runtime,
                init=init,
                seed=seed,
                starts=starts,
                max_iter=max_iter,
                labels=labels is not None,
                form=form,
                note=note,
                progress=show,
                checkpoint=checkpoint,
            )
        if labels_file is not None and result.labels is not None:
            lines = [f"{label}\n" for label in range(k)]
            labels_file.write("".join(map(lines.__getitem__, result.labels.tolist())))

    if not result.converged:
        note(f"k-means did not converge in {max_iter} iterations: raise --max-iter to go on")
    elif empty := int((result.sizes == 0).sum()):
        note(f"only {k - empty} of the {k} clusters have points: there are no more distinct points")
    output([_as_json(result)] if as_json else _as_text(result))


def _same_file(a: str, b: str) -> bool:
    return os.path.exists(a) and os.path.exists(b) and os.path.samefile(a, b)


def _as_json(result: Clustering) -> str:
    return json.dumps(
        {
            "centroids": result.centroids.tolist(),
            "inertia": result.inertia,
            "iterations": result.iterations,
            "converged": result.converged,
            "sizes": result.sizes.tolist(),
        }
    )


def _as_text(result: Clustering) -> Iterator[str]:
    # Six digits, and more where the spread is small beside the values, as it is for timestamps.
    spread = (result.inertia / result.sizes.sum()) ** 0.5
    ratio = abs(result.centroids).max() / spread if spread else 1e15
    digits = min(15, 4 + len(f"{ratio:.0f}"))
    table = [["cluster", "size", "centroid", *[""] * (result.centroids.shape[1] - 1)]]
    for number, (size, centroid) in enumerate(zip(result.sizes, result.centroids, strict=True)):
        table.append([str(number), str(size), *(f"{value:.{digits}g}" for value in centroid)])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        yield "  ".join(map(str.rjust, row, widths)).rstrip()
    yield f"inertia {result.inertia:.10g}, iterations {result.iterations}"
