"""The experiments of the Granules and BSPCloud papers, at the scale of two cores."""

import json
import os
import statistics
import sys
from pathlib import Path

import click

from benchmarks import inputs
from benchmarks.harness.isolation import isolate
from benchmarks.harness.measure import measure
from benchmarks.harness.workload import Contender, Workload, mpi
from benchmarks.plots import plot_lines
from benchmarks.prediction import MODES, deployment, run_gang


def measured(title, options, contenders, repeats):
    rows, failures = measure(Workload("papers", title, options, contenders), repeats)
    if failures:
        raise click.ClickException("\n".join(failures))
    return rows[0]


def sweep(title, x, y, values, options, contenders, log=True, scale=1):
    """A panel of each contender's median, as `options(value)` varies."""
    lines = {contender.label: [] for contender in contenders}
    for value in values:
        row = measured(title, options(value), contenders, 3)
        for one in row["ours"], *row["peers"]:
            lines[one["label"]].append((value, one["median"] * scale))
    return {"title": title, "x": x, "y": y, "lines": lines, "log": log}


def granules_paper():
    yield sweep(
        "Latency by payload",
        "bytes",
        "round trip (µs)",
        [100, 1000, 10_000, 100_000, 1_000_000],
        lambda size: {"size": size, "n": min(10_000, 500_000_000 // size)},
        [
            Contender("Granules, shared memory", "granules", "round_trip"),
            Contender("Granules, TLS", "granules", "round_trip", {"transport": "tcp"}),
            *mpi("round_trip", label="mpi4py, shared memory"),
        ],
        scale=1e6,
    )
    yield sweep(
        "Word count by size",
        "MB",
        "whole run (s)",
        [25, 50, 100, 200],
        lambda size: {"path": inputs.text(size)},
        [
            Contender("Granules", "granules", "wordcount"),
            Contender("multiprocessing.Pool", "stdlib", "wordcount"),
        ],
        log=False,
    )
    yield sweep(
        "k-means by points",
        "points",
        "iteration (ms)",
        [10**4, 10**5, 10**6, 10**7],
        lambda count: {"count": count, "n": max(4, 10**7 // count)},
        [Contender("Granules", "granules", "kmeans"), *mpi("kmeans")],
        scale=1e3,
    )
    ticks = {"tasks": 10_000, "period": 4, "rounds": 17}
    groups = measured("Spacing", ticks, [Contender("Granules", "granules", "spacings")], 1)[
        "result"
    ]
    lines = {
        name: [(100 * at, group[end]) for at, group in enumerate(groups)]
        for end, name in enumerate(["least", "most"])
    }
    yield {"title": "Periodic spacing, 17 rounds", "x": "task", "y": "seconds", "lines": lines}
    yield sweep(
        "Data-driven 3000 x 3000 product",
        "nodes",
        "whole run (s)",
        [1, 2, 4],
        lambda nodes: {"path": inputs.matrix(3000), "flags": ["--mode=stream", f"--nodes={nodes}"]},
        [Contender("Granules", "matmul", "granules")],
        log=False,
    )
    yield sweep(
        "An external program on 256 files",
        "workers",
        "whole run (s)",
        [1, 2, 4],
        lambda jobs: {"megabytes": 3, "jobs": jobs},
        [
            Contender("Granules", "graph_exec", "granules_exec"),
            Contender("xargs -P", "graph_exec", "xargs"),
        ],
        log=False,
    )


def bspcloud_paper():
    from benchmarks.predicted_programs import Product
    from granules import Runtime

    def seconds(rt, order, members):
        return statistics.median(run_gang(rt, Product(order, 1), members)[0] for _ in range(3))

    speed_up, by_size = {}, {}
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    for mode in MODES:
        with deployment(mode) as (options, members), Runtime(**options) as rt:
            click.echo(f"{mode}\n{rt.calibrate()}\n")
            times = {size: seconds(rt, 2000, size) for size in (1, 2, 4)}
            speed_up[mode] = [(size, times[1] / time) for size, time in times.items()]
            by_size[mode] = [(n, seconds(rt, n, members)) for n in (500, 1000, 2000, 3000)]
    yield {"title": "BSP 2000 x 2000 product", "x": "members", "y": "speed-up", "lines": speed_up}
    yield {"title": "BSP product by size", "x": "order", "y": "s", "lines": by_size, "log": True}


def free_threading(python):
    builds = {"with the GIL": sys.executable, "free-threaded": python}
    yield sweep(
        "Pure Python on one node",
        "threads",
        "seconds",
        [1, 2, 4],
        lambda threads: {"threads": threads, "steps": 40},
        [
            Contender(label, "granules", "pure_python", python=path)
            for label, path in builds.items()
        ],
        log=False,
    )


@click.command()
@click.option("--out", type=click.Path(path_type=Path), required=True, help="A folder.")
@click.option("--free-threaded", metavar="PYTHON", help="Such a Python, with Granules installed.")
def main(out, free_threaded):
    """Writes papers.json and papers.png, and prints BSPCloud's table for each mode."""
    isolate()
    panels = [*granules_paper(), *(free_threading(free_threaded) if free_threaded else ())]
    panels += bspcloud_paper()
    out.mkdir(parents=True, exist_ok=True)
    (out / "papers.json").write_text(json.dumps(panels, indent=1))
    plot_lines(panels, out / "papers.png")


if __name__ == "__main__":
    main()
