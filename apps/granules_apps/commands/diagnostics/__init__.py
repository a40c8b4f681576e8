"""The observers behind `--watch` and `--trace`, as a plugin for a command's runtimes."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import click

import granules
from granules.plugin import Event, Observer, hookimpl
from granules_apps.commands.diagnostics.watching import Watcher
from granules_apps.commands.terminal import note, printable

if TYPE_CHECKING:
    from granules import Job


class Diagnostics:
    def __init__(self) -> None:
        self.observers: list[Observer] = []

    @hookimpl
    def granules_observers(self) -> list[Observer]:
        return self.observers


@contextmanager
def diagnostics(watch: bool, trace: str | None) -> Iterator[Diagnostics]:
    """Leaving the block prints the tables and writes the trace, after a failure too."""
    plugin = Diagnostics()
    with ExitStack() as stack:
        if trace is not None:
            plugin.observers.append(stack.enter_context(Tracer(trace)))
        if watch:
            plugin.observers.append(stack.enter_context(Watcher()))
        yield plugin


class Tracer(Observer):
    trace = True

    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(path)  # a graph's file may change the directory
        self.jobs: list[Job] = []
        if problem := _problem(path):
            raise click.BadParameter(printable(f"{path}: {problem}"), param_hint="--trace")

    def __enter__(self) -> Tracer:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is not None and not self.jobs:
            return
        try:
            granules.write_trace(self.path, self.jobs)
        except granules.GranulesError as error:
            if failure is None:
                raise
            note(str(error))  # the command's own failure matters more

    def on_event(self, event: Event) -> None:
        if event.kind == "started":
            self.jobs.append(event.detail)


def _problem(path: str) -> str | None:
    """Why the trace could not be written to a path. This is checked before a long run."""
    if not os.path.basename(path) or os.path.isdir(path):
        return "a file's name is needed, not a folder's"
    if os.path.exists(path) and not os.path.isfile(path):
        return None
    folder = os.path.dirname(os.path.realpath(path))
    if not os.path.isdir(folder):
        return "no such folder"
    if not os.access(folder, os.W_OK | os.X_OK):
        return "its folder cannot be written"
    if os.path.exists(path):  # `--trace a.txt b.txt`, with FILE forgotten, must not cost an input
        with open(path, "rb") as file:
            if file.read(15) not in (b"", b'{"traceEvents":'):
                return "it exists and is no trace, so it is not replaced"
    return None
