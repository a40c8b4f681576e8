"""The benchmark command."""

import platform
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import click

from benchmarks import inputs
from benchmarks.harness import report
from benchmarks.harness.isolation import isolate
from benchmarks.harness.launch import workspace
from benchmarks.harness.measure import measure
from benchmarks.harness.memory import Limits
from benchmarks.harness.results import Results
from benchmarks.harness.workload import EXTRA, WIDE
from benchmarks.inputs import Size
from benchmarks.subjects import subjects
from benchmarks.workloads import workloads
from granules import usable_cores

NAMES = [workload.name for workload in [*subjects(Size()), *workloads(quick=False)]]
GANGS = [
    "superstep", "allreduce", "collectives-out", "round-trip", "tcp-superstep",
    "tcp-round-trip-100", "gang-call", "calls", "crowded", "neighbour", "allreduce-memory",
    "scaling",
]  # fmt: skip
FOLDER = click.Path(file_okay=False, resolve_path=True, path_type=Path)
QUICK, TINY = 0.25, 0.01


def version():
    """Of the Granules that the contenders import."""
    command = [sys.executable, "-c", "from granules_apps.cli import main; main()", "--version"]
    return subprocess.check_output(command, cwd=workspace(), text=True).strip()


def expression(text):
    try:
        return re.compile(text, re.IGNORECASE)
    except re.error as error:
        raise click.BadParameter(str(error)) from None


def choose(names, size, quick, groups, gangs, targets, rows, peers):
    names = [*names, *GANGS] if gangs else names
    found = [*subjects(size), *workloads(quick)]
    if absent := set(names) - {workload.name for workload in found}:
        raise click.UsageError(f"too large for --quick and --tiny: {', '.join(sorted(absent))}")
    for workload in found:
        workload = workload.with_rows(rows, groups).with_peers(lambda p: peers.search(p.label))
        if gangs or groups:
            workload = workload.with_peers(lambda peer: peer.module not in ("ray", "dask"))
        if targets or gangs or (quick and not names and not groups):
            workload = workload.with_targets_only()
        if workload.rows and (not names or workload.name in names):
            yield workload


def open_results(out, size):
    settings = {"granules": version(), "python": platform.python_version(), **size._asdict()}
    try:
        return Results(out, settings | {"machine": platform.machine(), "cores": usable_cores()})
    except ValueError as error:
        raise click.UsageError(str(error)) from None


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(NAMES), metavar="[WORKLOAD]...")
@click.option("--wide", is_flag=True, help="The 70 rows of the overall mean.")
@click.option("--extra", is_flag=True, help="Rows outside it: batches, tables, 1 GB, memory.")
@click.option("--gangs", is_flag=True, help="Gangs and small steps, without Ray and Dask.")
@click.option("--rows", type=expression, default="", metavar="REGEX", help="Only such rows.")
@click.option("--peers", type=expression, default="", metavar="REGEX", help="Only such peers.")
@click.option("--targets", is_flag=True, help="Only the peers that a target is set against.")
@click.option("--quick", is_flag=True, help="A quarter of the size, and fewer peers.")
@click.option("--tiny", is_flag=True, help="A hundredth of the size, to check results.")
@click.option("--scale", type=click.FloatRange(TINY), default=1.0, help="Multiplies rows' sizes.")
@click.option("--seed", type=click.IntRange(0), default=0, help="Gives the rows other inputs.")
@click.option("--repeats", type=click.IntRange(1), help="Runs of each contender.")
@click.option("--inputs", "kept", type=FOLDER, help="A folder that keeps inputs between runs.")
@click.option("--out", type=FOLDER, help="A folder for JSON, Markdown tables and pictures.")
@click.option("--cap", default=Limits().bytes / 1e9, show_default=True, help="GB for a contender.")
@click.option("--limit", default=Limits().seconds, show_default=True, help="Seconds for one.")
def main(names, wide, extra, quick, tiny, scale, seed, repeats, kept, out, cap, limit, **choice):
    """Runs the named workloads, or all. A ratio is Granules' figure over the peer's.

    Each contender runs three times, or once with --wide, --extra, --quick or --tiny. What --out
    holds already is kept, and the tables and pictures cover all of it.
    """
    size = Size(scale * (TINY if tiny else QUICK if quick else 1), seed)
    groups, quick = [WIDE] * wide + [EXTRA] * extra, quick or tiny
    if not (chosen := list(choose(names, size, quick, groups, **choice))):
        raise click.UsageError("no row fits that choice")
    isolate()
    inputs.keep_in(kept)
    results, found, failed = out and open_results(out, size), [], []
    repeats = repeats or (1 if quick or groups else 3)
    click.echo(version())
    for workload in chosen:
        click.echo(f"{workload.title} [{workload.name}]")
        rows, failures = measure(workload, repeats, Limits(cap * 1e9, limit))
        found += rows
        for line in report.lines(rows):
            click.echo(line.rstrip())
        if failures:  # the rest of a long run is still worth having
            click.echo("\n".join(failures), err=True)
            failed.append(workload.name)
        if results:
            results.add(workload, rows)
    if mean := report.overall(report.in_group(found, WIDE)):
        click.echo(f"The wide rows: {mean}")
    if results:
        from benchmarks.plots import plot_results

        plot_results(results.rows, out)
    if failed:
        raise click.ClickException(f"these failed: {', '.join(failed)}")


main.epilog = "\b\nThe workloads:\n" + textwrap.fill(" ".join(NAMES), 76, break_on_hyphens=False)
main()
