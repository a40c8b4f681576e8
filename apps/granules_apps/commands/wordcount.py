"""`granules wordcount`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from granules_apps.commands.options import (
    Start,
    checkpoint_options,
    encoding_option,
    runtime_options,
    smaller_than,
)
from granules_apps.commands.terminal import output, printable, progress
from granules_apps.wordcount import ranked, wordcount

if TYPE_CHECKING:
    from granules import Checkpoint

SMALL = 16 << 20  # bytes that are counted before nodes would be up


@click.command("wordcount")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option("--top", type=click.IntRange(min=0), metavar="N", help="Only the N commonest words.")
@click.option("--json", "as_json", is_flag=True, help="Print an object of words and their counts.")
@encoding_option
@click.option(
    "--on-malformed",
    type=click.Choice(["fail", "skip"]),
    default="fail",
    show_default=True,
    help="What to do with a line that does not decode.",
)
@checkpoint_options
@runtime_options
def command(
    paths: tuple[str, ...],
    top: int | None,
    as_json: bool,
    encoding: str,
    on_malformed: str,
    checkpoint: Checkpoint | None,
    start: Start,
) -> None:
    """Count the words in files, folders or globs.

    A word is a run of characters between white space, with its case and punctuation.
    """
    for path in paths:
        if checkpoint and _is_listed(checkpoint.path.resolve(), Path(path).resolve()):
            raise click.ClickException(f"{path}: holds --checkpoint, whose files would be counted")
    with start(smaller_than(SMALL, paths)) as runtime, progress("Counting", "words") as show:
        counts = wordcount(
            paths,
            runtime,
            encoding=encoding,
            on_malformed=on_malformed,
            progress=show,
            checkpoint=checkpoint,
            warm=False,
        )
    words = ranked(counts, top)
    if as_json:
        output([json.dumps(dict(words))])
    elif words:
        width = len(str(words[0][1]))
        output(f"{count:>{width}} {printable(word)}" for word, count in words)


def _is_listed(inner: Path, folder: Path) -> bool:
    inside = inner.is_relative_to(folder)
    return inside and not any(part.startswith(".") for part in inner.relative_to(folder).parts)
