"""The cost model against the clock: `python -m benchmarks.prediction`.

In each mode, each program is fitted on a small run and then timed at sizes that the model has not
seen. All runs take turns and each keeps its least time, as a calibration's experiments do.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

from benchmarks import inputs
from benchmarks.harness.isolation import isolate

TARGETS = {"median": 0.10, "worst": 0.30}
MODES = ("shared", "distributed", "hybrid")
SECONDS_FOR_A_MODE = 36


class Family(NamedTuple):
    """Runs are (size, repeats). Work, a value's bytes and setup grow as these powers of size.

    Without a `task`, it is the resident gang of `examples/fit.py`.
    """

    program: str
    task: Callable | None
    call: str
    powers: tuple[int, int, int]
    least: float
    small: tuple[int, int]
    checked: list[tuple[int, int]]


def families():
    from benchmarks.predicted_programs import Halo, Heat, Means, Product, Summa, Sums, thin_product

    return [
        Family("matmul", Product, "shift", (3, 2, 2), 8, (800, 2), [(1200, 2), (2000, 1)]),
        Family("matmul", thin_product, "shift", (2, 2, 2), 8, (800, 10), [(1100, 30), (1400, 20)]),
        Family("matmul", Product, "shift", (3, 2, 2), 4, (8, 300), [(12, 1000)]),
        Family("k-means", Means, "allreduce", (1, 0, 1), 64, (2**18, 8), [(2**19, 20), (2**21, 8)]),
        Family("k-means", Means, "allreduce", (1, 0, 1), 64, (256, 300), [(512, 1000)]),
        Family("heat", Heat, "halo", (2, 1, 2), 4, (800, 30), [(1200, 80), (2000, 30)]),
        Family("heat", Heat, "halo", (2, 1, 2), 4, (8, 600), [(16, 2000)]),
        Family("reduce", Sums, "allreduce", (0, 1, 1), 0.001, (16, 10), [(64, 10)]),
        Family("halo", Halo, "exchange", (3, 2, 3), 4, (64, 20), [(96, 30)]),
        Family("SUMMA", Summa, "exchange", (3, 2, 2), 8, (1000, 1), [(1600, 1)]),
        Family("fit", None, "allreduce", (1, 0, 0), 64, (100_000, 10), [(400_000, 20)]),
    ]  # fmt: skip


@contextmanager
def deployment(mode):
    """The options of the mode's runtime, and the members of its gangs."""
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        sys.exit("this benchmark needs two cores")
    if mode != "hybrid":
        yield {"nodes": 1} if mode == "shared" else {"nodes": 2, "transport": "tcp"}, 2
        return
    # Two machines of one core, with two threads on each.
    secret, addresses = os.urandom(32).hex(), []
    command = [sys.executable, "-m", "granules_apps", "node", "--listen", "127.0.0.1:0"]
    with ExitStack() as stack:
        for core in cores[:2]:
            server = subprocess.Popen(
                ["taskset", "--cpu-list", str(core), *command],
                env=os.environ | {"GRANULES_SECRET": secret},
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
            )
            stack.enter_context(server)
            stack.callback(server.terminate)
            addresses.append(server.stdout.readline().split()[2].rstrip(","))
        yield {"nodes": addresses, "secret": secret}, 4


def run_gang(rt, task, members):
    start = perf_counter()
    job = rt.submit(task, instances=members, gang=True)
    job.result()
    return perf_counter() - start, job.stats()


@cache
def labelled(rows):
    from examples.fit import sample

    return sample(rows, [1, -2, 0.5])


def run_fit(rt, rows, calls):
    """A stated number of evaluations, since an optimiser's own varies with the rows.

    It has one member on each node, since a resident gang records all its supersteps only then.
    """
    import numpy as np

    from examples.fit import Rows

    (x, y), weights = labelled(rows), np.zeros(3)
    start = perf_counter()
    with rt.gang(Rows(rt.share(x), rt.share(y)), size=rt.nodes) as gang:
        for _ in range(calls):
            weights -= gang.call("loss", weights)[0][1]
    return perf_counter() - start, gang.job.stats()


def run_app(order, rt, options):
    """`granules matmul` from file to file, and with no `rt` from the start of one."""
    from granules import Runtime
    from granules_apps.matmul import matmul

    path, out = inputs.matrix(order), inputs.folder() / "product.npy"
    out.unlink(missing_ok=True)
    start = perf_counter()
    with ExitStack() as stack:
        matmul(path, path, rt or stack.enter_context(Runtime(**options)), out=out)
        return perf_counter() - start, None


def measure(mode, passes):
    from granules import Loading, Runtime
    from granules_apps.matmul import predict

    deadline = perf_counter() + SECONDS_FOR_A_MODE
    with deployment(mode) as (options, members), Runtime(**options) as rt:
        calibration = rt.calibrate()
        runs = {"cold": partial(run_app, 1500, None, options)}
        runs["warm"] = partial(run_app, 2000, rt, options)
        for number, family in enumerate(families()):
            for run in (family.least, family.small[1]), family.small, *family.checked:
                runs[number, run] = (
                    partial(run_gang, rt, family.task(*run), members)
                    if family.task
                    else partial(run_fit, rt, *run)
                )
        best = {}
        for _ in range(passes):
            began = perf_counter()
            for key, run in runs.items():
                outcome = run()
                if key not in best or outcome[0] < best[key][0]:
                    best[key] = outcome
            if 2 * perf_counter() - began > deadline:
                break
        cases = []

        def add(program, case, key, prediction):
            parts = prediction.parts
            if key == "warm":
                parts["startup"] = sum(
                    prediction.startup_parts[p] for p in ("deploying", "loading")
                )
            predicted, measured = sum(parts.values()), best[key][0]
            row = {"mode": mode, "program": program, "case": case, "parts": parts}
            row |= {"predicted": predicted, "measured": measured}
            cases.append(
                row | {"error": predicted / measured - 1, "limit": max(parts, key=parts.get)}
            )

        for key, order in ("cold", 1500), ("warm", 2000):
            path = inputs.matrix(order)
            prediction = predict(path, path, rt, to_file=True, calibration=calibration)
            add("matmul", f"{order}, files, {key}", key, prediction)
    for number, family in enumerate(families()):
        for size, repeats in family.checked:
            work, traffic, setup = ((size / family.small[0]) ** power for power in family.powers)
            shared = 0 if family.task else sum(array.nbytes for array in labelled(size))
            prediction = calibration.predict(
                best[number, family.small][1],
                baseline=best[number, (family.least, family.small[1])][1],
                calls=family.call,
                work=work,
                traffic=traffic,
                setup=setup,
                steps=repeats / family.small[1],
                loading=None if family.task else Loading(share=shared, calls=repeats),
                cold=False,
            )
            thin = ", thin" if getattr(family.task, "__name__", "") == "thin_product" else ""
            add(family.program, f"{size} x {repeats}{thin}", (number, (size, repeats)), prediction)
    return json.loads(calibration.to_json()), cases


def plot(cases, errors, path):
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

    colours = dict(zip(MODES, ["#0072b2", "#d55e00", "#009e73"], strict=True))
    shapes = {"matmul": "o", "k-means": "s", "heat": "^"}
    shapes |= {"reduce": "D", "halo": "v", "SUMMA": "p", "fit": "P"}
    figure = Figure(figsize=(6.4, 6.4), layout="constrained")
    axes = figure.subplots()
    times = [case[key] for case in cases for key in ("predicted", "measured")]
    ends = [min(times) / 1.4, max(times) * 1.4]
    handles = []
    for most, shade in (TARGETS["worst"], "0.92"), (TARGETS["median"], "0.82"):
        low, high = ([end * (1 + sign * most) for end in ends] for sign in (-1, 1))
        handles.append(axes.fill_between(ends, low, high, color=shade, label=f"within {most:.0%}"))
    axes.plot(ends, ends, color="0.4", linewidth=0.8)
    for case in cases:
        colour = colours[case["mode"]]
        fill = colour if case["limit"] == "compute" else "none"
        point = case["measured"], case["predicted"]
        axes.plot(*point, shapes[case["program"]], color=colour, markerfacecolor=fill)
    key = partial(Line2D, [], [], linestyle="none", color="0.2")
    handles += [key(linestyle="-", linewidth=5, color=c, label=mode) for mode, c in colours.items()]
    handles += [key(marker=shape, label=program) for program, shape in shapes.items()]
    handles.append(key(marker="o", markerfacecolor="none", label="hollow: not compute-bound"))
    axes.legend(handles=handles, loc="upper left", frameon=False)
    axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends, aspect="equal")
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(FormatStrFormatter("%g"))
        axis.set_minor_formatter(NullFormatter())
    title = f"Median error {errors['median']:.0%}, worst {errors['worst']:.0%}"
    axes.set(xlabel="measured (s)", ylabel="predicted (s)", title=title)
    figure.savefig(path, dpi=130)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("prediction.json"))
    parser.add_argument("--plot", type=Path, default=Path("prediction.png"))
    parser.add_argument("--passes", type=int, choices=range(1, 10), default=5)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    arguments = parser.parse_args()
    isolate()
    # Two cores in every mode, and one thread for each member, so that the modes compare.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}

    calibrations, cases = {}, []
    print(
        f"{'mode':12}{'program':9}{'case':20}{'predicted':>10}{'measured':>10}{'error':>7}  limit"
    )
    for mode in arguments.modes:
        calibrations[mode], found = measure(mode, arguments.passes)
        cases += found
        for case in found:
            line = "{mode:12}{program:9}{case:20}{predicted:10.3f}{measured:10.3f}{error:+7.0%}"
            print(line.format(**case), "", case["limit"], flush=True)
    sizes = [abs(case["error"]) for case in cases]
    errors = {"median": statistics.median(sizes), "worst": max(sizes)}
    for name, most in TARGETS.items():
        verdict = "met" if errors[name] <= most else "missed"
        print(f"{name} error {errors[name]:.1%} (target {most:.0%}: {verdict})")
    report = {"errors": errors, "targets": TARGETS, "cases": cases, "calibrations": calibrations}
    arguments.json.write_text(json.dumps(report, indent=1))
    plot(cases, errors, arguments.plot)


if __name__ == "__main__":
    main()
