"""`granules wordcount`."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import TYPE_CHECKING

import click

from granules_apps.commands.options import encoding_option, runtime_options
from granules_apps.commands.terminal import output, printable, progress
from granules_apps.wordcount import ranked, wordcount

if TYPE_CHECKING:
    from granules import Runtime


@click.command("wordcount")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option("--top", type=click.IntRange(min=0), metavar="N", help="Only the N commonest words.")
@click.option("--json", "as_json", is_flag=True, help="Print an object of words and their counts.")
@encoding_option
@runtime_options
def command(
    paths: tuple[str, ...],
    top: int | None,
    as_json: bool,
    encoding: str,
    start: Callable[[], Runtime],
) -> None:
    """Count the words in files, folders or globs.

    A word is a run of characters between white space, with its case and punctuation.
    """
    with start() as runtime, progress("Counting", "words") as show:
        counts = wordcount(paths, runtime, encoding=encoding, progress=show)
    words = ranked(counts, top)
    if as_json:
        output([json.dumps(dict(words))])
    elif words:
        width = len(str(words[0][1]))
        output(f"{count:>{width}} {printable(word)}" for word, count in words)
