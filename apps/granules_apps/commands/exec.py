"""`granules exec`."""

from __future__ import annotations

import sys
from contextlib import nullcontext
from typing import TYPE_CHECKING

import click

from granules_apps.commands.options import Start, checkpoint_options, runtime_options
from granules_apps.commands.terminal import note, progress, write_through
from granules_apps.execute import Outcome, execute

if TYPE_CHECKING:
    from granules import Checkpoint


def _seconds(ctx: click.Context, option: click.Parameter, value: float | None) -> float | None:
    if value is not None and not value > 0:
        raise click.BadParameter(f"{value:g} is not above 0")
    return value


@click.command("exec")
@click.argument("template", metavar="'COMMAND {}'")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option(
    "--jobs",
    type=click.IntRange(min=1),
    metavar="N",
    help="How many commands run at once.  [default: one for each core]",
)
@click.option(
    "--timeout", type=float, callback=_seconds, metavar="S", help="Kill an attempt after S seconds."
)
@click.option(
    "--retries",
    type=click.IntRange(min=0),
    default=0,
    metavar="N",
    help="Try a file that fails up to N more times.",
)
@checkpoint_options
@runtime_options
def command(
    template: str,
    files: tuple[str, ...],
    jobs: int | None,
    timeout: float | None,
    retries: int,
    checkpoint: Checkpoint | None,
    start: Start,
) -> None:
    """Run a command on each file, whose name replaces {}.

    No shell reads the command. Each one's output is printed whole when it ends, and those that
    failed are listed last.
    """
    try:
        with (
            start() if start.asked else nullcontext() as runtime,
            progress("Running", f"of {len(files):,} files") as show,
        ):
            failures = execute(
                template,
                files,
                runtime,
                jobs=jobs,
                timeout=timeout,
                retries=retries,
                checkpoint=checkpoint,
                finished=_show,
                progress=show,
            )
    except BrokenPipeError:  # unlike a reader's early leave elsewhere, this leaves work undone
        raise OSError("the output was closed, so the remaining files were not run") from None
    for file, failure in failures.items():
        note(f"{file}: {failure}")
    if failures:
        raise click.ClickException(f"{len(failures):,} of {len(set(files)):,} files failed")


def _show(outcome: Outcome) -> None:
    write_through(sys.stdout, outcome.stdout)
    write_through(sys.stderr, outcome.stderr)
