"""Runs a contender on some rows, in one process of its own."""

import atexit
import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from benchmarks.harness.memory import Limits, Watch

ROOT = Path(__file__).resolve().parents[2]


class Outcome(NamedTuple):
    figure: float
    result: Any


class Run(NamedTuple):
    """The outcomes by row, the peak memory in bytes, and what went wrong, if anything did."""

    outcomes: dict
    peak: int
    failure: str | None


@cache
def workspace():
    """Where contenders start, so that what they leave behind is not in the checkout."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    for name in "benchmarks", "examples":
        (folder / name).symlink_to(ROOT / name)
    return folder


def run_once(contender, options, rows, limits=Limits()):  # noqa: B008 (it is immutable)
    options = options | contender.options
    command, environment = _command(contender, options)
    command.append(json.dumps(list(_calls(options, rows))))
    with tempfile.TemporaryDirectory() as scratch, Watch(limits) as watch:
        environment["TMPDIR"] = scratch
        start = perf_counter()
        done = subprocess.run(
            command, cwd=workspace(), env=environment, capture_output=True, text=True
        )
        whole_run = perf_counter() - start
    if watch.left_over:
        print(f"{contender.label} left these running: {watch.left_over}", file=sys.stderr)
    outcomes, failure = {}, None
    for line in done.stdout.splitlines():
        if line.startswith("OUTCOME "):
            name, figure, result = json.loads(line.removeprefix("OUTCOME "))
            if name is not None:
                outcomes[name] = Outcome(whole_run if figure is None else figure, result)
    if watch.exceeded:
        failure = f"{contender.label} was ended: it took over {watch.exceeded}"
    elif done.returncode or len(outcomes) < len(rows):
        failure = f"{contender.label} failed:\n{done.stderr}"
    return Run(outcomes, watch.peak, failure)


def _calls(options, rows):
    """Each row's name and arguments. A rehearsal has no name."""
    rehearsed = {None}
    for row in rows:
        given = options | row.options
        arguments = {key: value() if callable(value) else value for key, value in given.items()}
        if row.rehearsal not in rehearsed:
            rehearsed.add(row.rehearsal)
            yield None, arguments
        yield row.name, arguments


def _command(contender, options):
    module = contender.module
    module = module if "." in module else f"benchmarks.contenders.on_{module}"
    command = [contender.python, "-m", module, contender.function]
    environment = os.environ | {"MPI4PY_RC_THREAD_LEVEL": "multiple"} | contender.environment
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    if on_ranks := options.get("transport") == "mpi":  # the host takes a rank of its own
        command[1:1] = ["-m", "granules_apps", "mpi"]
    if contender.under_mpi or on_ranks:
        ranks = options.get("ranks", 2) + on_ranks
        flags = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
        if ranks <= len(os.sched_getaffinity(0)):
            flags += ["-bind-to", "core"]
        command[:0] = [str(Path(sys.executable).with_name("mpiexec")), *flags, "-n", str(ranks)]
        environment |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return command, environment
