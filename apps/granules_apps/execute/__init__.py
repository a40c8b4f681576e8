"""Runs a program on each of many files, as the paper's sequence assembly does."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

import attrs

import granules
from granules_apps.execute.tasks import Outcome, Work, graph_of
from granules_apps.execute.template import parse
from granules_apps.jobs import attending

if TYPE_CHECKING:
    from granules import Checkpoint, Runtime

__all__ = ["Outcome", "execute"]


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
    `checkpoint`, files that an earlier call did are skipped. Without a `runtime` it starts one of
    its own. A command that cannot be run, or not safely, raises `GranulesError`.
    """
    if (jobs is not None and jobs < 1) or (timeout is not None and not timeout > 0) or retries < 0:
        raise ValueError("jobs and timeout must be above 0, and retries at least 0")
    if isinstance(files, str | os.PathLike):
        files = [files]
    names = list(dict.fromkeys(os.fspath(file) for file in files))
    work = Work(parse(command), os.getcwd(), timeout and float(timeout), retries)
    failures: dict[str, str] = {}
    done, passes = count(1), count(1)
    with granules.Runtime() if runtime is None else nullcontext(runtime) as rt:
        # A finished job never runs again, so what failed in one is the next one's list of files.
        while names:
            saving = record = None
            if checkpoint is not None:
                checkpoint.path.mkdir(mode=0o700, parents=True, exist_ok=True)
                saving = attrs.evolve(checkpoint, path=checkpoint.path / f"pass-{next(passes)}")
                record = saving.path.with_suffix(".json")
            earlier = json.loads(record.read_bytes()) if record and record.exists() else None
            job = rt.submit(graph_of(names, work, jobs or rt.cores), checkpoint=saving)
            with attending(job, saving):
                for report in job:
                    if isinstance(report, Outcome):
                        finished(report)
                        if progress:
                            progress(next(done))
                    else:
                        failures, earlier = dict(report), None
                        if record:  # now, since no later host is given a report that was taken
                            _keep(record, failures)
            if earlier is None:
                break
            names = list(earlier)
    return failures


def _keep(record: Path, failures: dict[str, str]) -> None:
    temporary = record.with_suffix(".new")
    with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        json.dump(failures, file)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(record)
