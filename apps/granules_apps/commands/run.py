"""`granules run`."""

from __future__ import annotations

import json
import os
import re
import runpy
import shlex
import signal
import sys
import threading
import time
import traceback
from ast import literal_eval
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import click

from granules import CheckpointError, DatasetError, GranulesError, Graph, Task, TaskError
from granules_apps.commands.options import checkpoint_options, runtime_options
from granules_apps.commands.terminal import note, output, printable

if TYPE_CHECKING:
    from granules import Checkpoint, Job, Runtime

STUCK = 5.0  # seconds after a signal. With a cancel's grace, it is less than Docker's 10.

_UPGRADE = re.compile("upgrade=True( to Checkpoint)?")
_DROP = re.compile(r"""drop=(\[(?:(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(?:, )?)+\])?""")


@click.command("run")
@click.argument("target", metavar="FILE.py[:NAME]")
@click.option("--json", "as_json", is_flag=True, help="Print each reported value as a JSON line.")
@click.option("--seed", type=click.IntRange(min=0), help="Fixes every task's ctx.rng.")
@click.option("--stop-after", type=click.FloatRange(min=0), metavar="S", help="Stop in S seconds.")
@click.option("--mermaid", is_flag=True, help="Print a picture of the graph, and do not run it.")
@checkpoint_options
@click.option(
    "--upgrade", is_flag=True, help="Resume the checkpoint under a graph that has changed."
)
@click.option(
    "--drop",
    multiple=True,
    metavar="STAGE",
    help="With --upgrade, let the saved state of a stage, an edge or STAGE.DATASET go.",
)
@runtime_options
def command(
    target: str,
    as_json: bool,
    seed: int | None,
    stop_after: float | None,
    mermaid: bool,
    checkpoint: Checkpoint | None,
    upgrade: bool,
    drop: tuple[str, ...],
    start: Callable[[], Runtime],
) -> None:
    """Run a graph, and print what it reports.

    NAME, by default `graph`, is a Graph, a Task, or a function of no arguments that returns one.
    Ctrl-C or SIGTERM stops the job and lets it drain, or with --checkpoint suspends it. A second
    one cancels it, and so does SIGTERM if a round or a call of Map goes on for 5 s more.
    """
    if upgrade and checkpoint is None:
        raise click.UsageError("--upgrade needs --checkpoint DIR")
    if drop and not upgrade:
        raise click.UsageError("--drop needs --upgrade")
    work = _load(target)
    if mermaid:
        if isinstance(work, Task):
            task, work = work, Graph()
            work.add(task)
        output([work.mermaid()])
        return
    if checkpoint is not None:  # it replays the reports, so that the last run's output is whole
        checkpoint = attrs.evolve(checkpoint, replay=True, upgrade=upgrade, drop=drop)
    with start() as runtime, _advice_as_flags():
        job = runtime.submit(work, seed=seed, stop_after=stop_after, checkpoint=checkpoint)
        _on_signals(job, job.stop if checkpoint is None else partial(_suspend, job))
        try:
            for value in job:
                output([json.dumps(value, default=_plain) if as_json else str(value)])
        except TaskError as error:
            if not isinstance(error.__cause__, DatasetError):  # the fault is in the user's code
                click.echo(error.traceback, err=True, nl=False)
            raise
        if job.state == "suspended":
            note("the job is suspended: run the same command to go on")


def _load(target: str) -> Graph | Task:
    file, colon, name = target.rpartition(":")
    if not colon or not name.isidentifier():
        file, name = target, "graph"
    file = os.path.expanduser(file)
    if not Path(file).is_file():
        raise click.ClickException(f"{file}: no such file")
    sys.path.insert(0, str(Path(file).absolute().parent))
    try:
        names = runpy.run_path(file, run_name="__granules__")
        found = names.get(name)
        work = found() if callable(found) and not isinstance(found, Task) else found
    except Exception as error:
        traceback.print_exception(error)
        raise click.ClickException(f"{file} could not be loaded: {error}") from error
    if name not in names:
        there = ", ".join(key for key, value in names.items() if isinstance(value, Graph | Task))
        raise click.ClickException(f"{file} has no {name!r}; its graphs are: {there or 'none'}")
    if not isinstance(work, Graph | Task):
        raise click.ClickException(f"{file}:{name} gives a {type(work).__name__}, and no Graph")
    return work


@contextmanager
def _advice_as_flags() -> Iterator[None]:
    """Has the refusal of a changed graph name flags, in place of the keywords of `Checkpoint`."""

    def as_flags(found: re.Match[str]) -> str:
        names = literal_eval(found[1] or "[]")
        return " ".join(f"--drop {shlex.quote(name)}" for name in names) or "--drop"

    try:
        yield
    except CheckpointError as error:
        text = _DROP.sub(as_flags, _UPGRADE.sub("--upgrade", str(error)))
        raise click.ClickException(printable(text)) from error


def _suspend(job: Job) -> None:
    with suppress(GranulesError):  # the loop over the job raises it too
        job.suspend()


def _outwait(job: Job, cancel: bool) -> None:
    """A job may drain for as long as its rounds and calls end. One that does not end is named."""
    began, told = time.monotonic(), False
    while not job.done():
        time.sleep(0.25)
        if time.monotonic() - began < STUCK:
            continue
        if stuck := [stack for stack in job.stacks() if stack.age >= STUCK and not stack.waits]:
            if cancel:
                job.cancel()  # whose error names the round
            else:
                note(printable(f"{stuck[0].summary}: press Ctrl-C again to cancel the job"))
            return
        if not told:
            note("the job is still finishing what it has taken: a second signal cancels it")
            told = True


def _on_signals(job: Job, end: Callable[[], None]) -> None:
    def interrupt(*_: object) -> None:
        raise KeyboardInterrupt

    def stop(received: int, _: object) -> None:
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, interrupt)
        threading.Thread(target=end).start()  # this thread may hold one of the job's locks
        # Whoever sends SIGTERM may not be there to send a second.
        threading.Thread(
            target=_outwait, args=(job, received == signal.SIGTERM), daemon=True
        ).start()

    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, stop)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
