"""Runs the contenders of a workload in turn, checks their results, and compares their figures."""

import json
import math
import os
import statistics
import subprocess
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import perf_counter

ROOT = Path(__file__).resolve().parents[1]
MPI_OVER_TCP = {
    "MPIR_CVAR_NOLOCAL": "1",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
}


@dataclass(frozen=True)
class Contender:
    """A function of `contenders/on_<module>.py`. `most` caps Granules' figure over this one's."""

    label: str
    module: str
    function: str
    options: dict = field(default_factory=dict)
    environment: dict = field(default_factory=dict)
    most: float | None = None
    python: str = sys.executable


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
        ours, *peers = self.contenders
        return replace(self, contenders=[ours, *(peer for peer in peers if peer.most is not None)])


def run_once(contender, options):
    options = options | contender.options
    arguments = json.dumps({key: v() if callable(v) else v for key, v in options.items()})
    module = f"benchmarks.contenders.on_{contender.module}"
    command = [contender.python, "-m", module, contender.function, arguments]
    environment = os.environ | contender.environment
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    if on_ranks := options.get("transport") == "mpi":  # the host takes a rank of its own
        command[1:1] = ["-m", "granules_apps", "mpi"]
    if contender.module == "mpi" or on_ranks:
        ranks = "3" if on_ranks else "2"
        local = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
        command = [str(Path(sys.executable).with_name("mpiexec")), *local, "-n", ranks, *command]
        environment |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    start = perf_counter()
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    whole_run = perf_counter() - start
    lines = [line for line in done.stdout.splitlines() if line.startswith("OUTCOME ")]
    if done.returncode or not lines:
        raise RuntimeError(f"{contender.label} failed:\n{done.stdout}{done.stderr}")
    figure, result = json.loads(lines[-1].removeprefix("OUTCOME "))
    return whole_run if figure is None else figure, result


def measure(workload, repeats):
    """A machine's speed drifts, so contenders take turns and each ratio is of neighbouring runs."""
    figures = {contender.label: [] for contender in workload.contenders}
    for _ in range(min(repeats, workload.repeats or repeats)):
        results = {}
        for contender in workload.contenders:
            figure, results[contender.label] = run_once(contender, workload.options)
            figures[contender.label].append(figure)
        first, *others = results.values()
        if not all(_same(first, other) for other in others):
            raise RuntimeError(f"the results of {workload.name} differ: {results}")
    ours = figures[workload.contenders[0].label]
    rows = []
    for contender in workload.contenders:
        runs = figures[contender.label]
        row = {"label": contender.label, "median": statistics.median(runs), "runs": runs}
        row["spread"] = [min(runs), max(runs)]
        if runs is ours:
            row["most"], judged = workload.most, row["median"]
        else:
            judged = statistics.median(a / b for a, b in zip(ours, runs, strict=True))
            row["most"], row["ratio"] = contender.most, judged
        row["met"] = None if row["most"] is None else judged <= row["most"]
        rows.append(row)
    return {"title": workload.title, "unit": workload.unit, "result": first, "contenders": rows}


def _same(a, b):
    return math.isclose(a, b, rel_tol=1e-6) if isinstance(a, float) else a == b
