"""Runs the contenders of a workload in turn, checks their results, and compares their figures."""

import atexit
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from benchmarks.memory import CAP, Watch

ROOT = Path(__file__).resolve().parents[1]
MPI_OVER_TCP = {
    "MPIR_CVAR_NOLOCAL": "1",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
}


@dataclass(frozen=True)
class Contender:
    """A function of `contenders/on_<module>.py`. `most` caps Granules' figure over this one's.

    A figure may be a dict of cases. Then `most` caps their geometric mean, and `worst` each one.
    """

    label: str
    module: str
    function: str
    options: dict = field(default_factory=dict)
    environment: dict = field(default_factory=dict)
    most: float | None = None
    python: str = sys.executable
    worst: float | None = None


def mpi(function, most=None, label="mpi4py", single=None, environment=None, **more):
    """MPI at mpi4py's default thread level, and single-threaded, whose target is `single`."""
    default = Contender(label, "mpi", function, environment=environment or {}, most=most, **more)
    lockless = default.environment | {"MPI4PY_RC_THREAD_LEVEL": "single"}
    label = f"{label}, single-threaded"
    return [default, replace(default, label=label, environment=lockless, most=single, worst=None)]


@dataclass(frozen=True)
class Workload:
    """Granules is the first contender. `most` caps its figure itself."""

    name: str
    title: str
    options: dict
    contenders: list
    unit: str = "s"
    most: float | None = None
    repeats: int | None = None

    def with_targets_only(self):
        """MPI stays at both thread levels if either has a target."""
        ours, *peers = self.contenders
        aims = [(peer.module, peer.function, peer.options) for peer in peers if peer.most]
        kept = [peer for peer in peers if (peer.module, peer.function, peer.options) in aims]
        return replace(self, contenders=[ours, *kept])

    def without(self, *modules):
        ours, *peers = self.contenders
        return replace(self, contenders=[ours, *(p for p in peers if p.module not in modules)])


class Run(NamedTuple):
    figure: Any
    result: Any
    peak: int


@cache
def workspace():
    """Where contenders start. In the checkout, its source would hide the Granules installed."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    for name in "benchmarks", "examples":
        (folder / name).symlink_to(ROOT / name)
    return folder


def run_once(contender, options, cap=CAP):
    options = options | contender.options
    arguments = json.dumps({key: v() if callable(v) else v for key, v in options.items()})
    module = f"benchmarks.contenders.on_{contender.module}"
    command = [contender.python, "-m", module, contender.function, arguments]
    environment = os.environ | {"MPI4PY_RC_THREAD_LEVEL": "multiple"} | contender.environment
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    if on_ranks := options.get("transport") == "mpi":  # the host takes a rank of its own
        command[1:1] = ["-m", "granules_apps", "mpi"]
    if contender.module == "mpi" or on_ranks:
        ranks = str(options.get("ranks", 2) + on_ranks)
        local = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
        command = [str(Path(sys.executable).with_name("mpiexec")), *local, "-n", ranks, *command]
        environment |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with Watch(cap) as watch:
        start = perf_counter()
        done = subprocess.run(
            command, cwd=workspace(), env=environment, capture_output=True, text=True
        )
        whole_run = perf_counter() - start
    if watch.peak > cap:
        raise RuntimeError(f"{contender.label} was ended: it took over {cap / 1e9:g} GB of memory")
    if watch.left_over:
        print(f"{contender.label} left these running: {watch.left_over}", file=sys.stderr)
    lines = [line for line in done.stdout.splitlines() if line.startswith("OUTCOME ")]
    if done.returncode or not lines:
        raise RuntimeError(f"{contender.label} failed:\n{done.stdout}{done.stderr}")
    figure, result = json.loads(lines[-1].removeprefix("OUTCOME "))
    return Run(whole_run if figure is None else figure, result, watch.peak)


def measure(workload, repeats, cap=CAP):
    """A machine's speed drifts, so contenders take turns and each ratio is of neighbouring runs."""
    runs = {contender.label: [] for contender in workload.contenders}
    for _ in range(min(repeats, workload.repeats or repeats)):
        for contender in workload.contenders:
            runs[contender.label].append(run_once(contender, workload.options, cap))
        results = {label: own[-1].result for label, own in runs.items()}
        first, *others = results.values()
        if not all(_same(first, other) for other in others):
            raise RuntimeError(f"the results of {workload.name} differ: {results}")
    ours, rows = None, []
    for contender in workload.contenders:
        figures = [run.figure for run in runs[contender.label]]
        row = {"label": contender.label, "peak": max(run.peak for run in runs[contender.label])}
        if workload.unit == "count":
            row["counts"] = figures[0]
        else:
            row |= _compare(figures, ours)
            row["most"], row["worst"] = contender.most if ours else workload.most, contender.worst
            row["met"] = row["most"] and row.get("ratio", row["median"]) <= row["most"]
        ours = ours or figures
        rows.append(row)
    return {"title": workload.title, "unit": workload.unit, "result": first, "contenders": rows}


def _compare(figures, ours):
    """A contender's runs, summed up, with their ratio unless they are Granules' own."""
    if isinstance(figures[0], dict):
        cases = {
            case: _compare([run[case] for run in figures], ours and [run[case] for run in ours])
            for case in figures[0]
        }
        found = _compare([statistics.geometric_mean(run.values()) for run in figures], None)
        if ours:
            found["ratio"] = statistics.geometric_mean(case["ratio"] for case in cases.values())
        return found | ({"cases": cases} if len(cases) > 1 else {})
    found = {"median": statistics.median(figures), "runs": figures}
    if ours:
        found["ratio"] = statistics.median(a / b for a, b in zip(ours, figures, strict=True))
    return found | {"spread": [min(figures), max(figures)]}


def _same(a, b):
    return math.isclose(a, b, rel_tol=1e-6) if isinstance(a, float) else a == b
