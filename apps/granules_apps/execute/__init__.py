"""Runs a program on each of many files, as the paper's sequence assembly does."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from itertools import count
from typing import TYPE_CHECKING

import granules
from granules.plugin import system
from granules_apps.execute.runner import Command, Outcome, run_here
from granules_apps.execute.template import parse

if TYPE_CHECKING:
    from granules import Checkpoint, Runtime

__all__ = ["Outcome", "execute"]

MOST_HERE = 100  # commands at once without nodes. Each takes two of this process's descriptors.


def execute(
    command: str | Sequence[str],
    files: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    runtime: Runtime | None = None,
    *,
    jobs: int | None = None,
    timeout: float | None = None,
    retries: int = 0,
    checkpoint: Checkpoint | None = None,
    finished: Callable[[Outcome], object] = lambda outcome: None,
    progress: Callable[[int], object] | None = None,
) -> dict[str, str]:
    """Runs `command` once for each file, whose name replaces `{}`. Returns why each failure failed.

    `finished` is called with each file's `Outcome`, and `progress` with the number so far. With a
    `checkpoint`, files that an earlier call did are skipped. With neither that nor a `runtime`,
    no nodes are needed. A command that cannot be run, or not safely, raises `GranulesError`.
    """
    if not system.PROCESS_GROUPS:
        raise granules.GranulesError("exec does not work on Windows; run it under WSL")
    if (jobs is not None and jobs < 1) or (timeout is not None and not timeout > 0) or retries < 0:
        raise ValueError("jobs and timeout must be above 0, and retries at least 0")
    if isinstance(files, str | os.PathLike):
        files = [files]
    names = list(dict.fromkeys(os.fspath(file) for file in files))
    parsed = Command(parse(command), os.getcwd(), timeout and float(timeout), retries)
    done = count(1)

    def tell(outcome: Outcome) -> None:
        finished(outcome)
        if progress:
            progress(next(done))

    if runtime is None and checkpoint is None:
        jobs = jobs or granules.usable_cores()
        if min(jobs, len(names)) <= MOST_HERE:
            return run_here(parsed, names, jobs, tell)

    from granules_apps.execute.nodes import run_on_nodes

    with granules.Runtime() if runtime is None else nullcontext(runtime) as rt:
        return run_on_nodes(rt, parsed, names, jobs or rt.cores, tell, checkpoint)
