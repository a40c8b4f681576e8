"""Running commands on the nodes of a runtime, with checkpoints if they are asked for."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

import attrs

from granules.plugin import system
from granules_apps.execute.runner import Command, Outcome
from granules_apps.execute.tasks import Work, graph_of
from granules_apps.jobs import attending

if TYPE_CHECKING:
    from granules import Checkpoint, Runtime


def run_on_nodes(
    rt: Runtime,
    command: Command,
    names: list[str],
    jobs: int,
    finished: Callable[[Outcome], object],
    checkpoint: Checkpoint | None,
) -> dict[str, str]:
    """Returns the failures, in the files' order."""
    failures: dict[str, str] = {}
    passes = count(1)
    # A finished job never runs again, so what failed in one is the next one's list of files.
    while names:
        saving = record = None
        if checkpoint is not None:
            checkpoint.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            saving = attrs.evolve(checkpoint, path=checkpoint.path / f"pass-{next(passes)}")
            record = saving.path.with_suffix(".json")
        earlier = json.loads(record.read_bytes()) if record and record.exists() else None
        job = rt.submit(graph_of(names, Work(*command), jobs), checkpoint=saving)
        with attending(job, saving):
            for report in job:
                if isinstance(report, Outcome):
                    finished(report)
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
    with open(
        system.open_file(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w"
    ) as file:
        json.dump(failures, file)
        file.flush()
        system.sync(file.fileno())
    temporary.replace(record)
