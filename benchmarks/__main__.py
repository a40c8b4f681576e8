"""The benchmark command."""

import json
import platform
import subprocess
import sys
from pathlib import Path

import click

from benchmarks.harness import measure, workspace
from benchmarks.isolation import isolate
from benchmarks.memory import CAP
from benchmarks.workloads import workloads
from granules import usable_cores

NAMES = [workload.name for workload in workloads(quick=False)]
HEADLINE = ["superstep", "round-trip", "stream", "kmeans-small"]
GANGS = [
    "superstep", "allreduce", "allreduce-large", "halo", "collectives", "round-trip",
    "tcp-superstep", "tcp-round-trip-100", "gang-call", "bsp-call", "crowded", "neighbour",
    "allreduce-memory", "scaling",
]  # fmt: skip


def version():
    """Of the Granules that the contenders import."""
    command = [sys.executable, "-c", "from granules_apps.cli import main; main()", "--version"]
    return subprocess.check_output(command, cwd=workspace(), text=True).strip()


def show(figure, unit):
    if unit == "B":
        return f"{figure / 1e6:,.0f} MB" if figure >= 1e8 else f"{figure / 1e6:.3g} MB"
    if unit != "s":
        return f"{figure:.3g} {unit}"
    scale, name = next((s, n) for s, n in [(1, "s"), (1e-3, "ms"), (0, "µs")] if figure >= s)
    return f"{figure / (scale or 1e-6):.3g} {name}"


def verdict(ratio, most):
    return f"  at most {most:.3g}: {'met' if ratio <= most else 'MISSED'}" if most else ""


def lines(outcome):
    unit, rows = outcome["unit"], outcome["contenders"]
    for row in rows:
        line = f"  {row['label']:<38}{'peak ' + show(row['peak'], 'B'):<14}"
        if "counts" in row:
            yield line
            yield from (f"    {case:<40}{count:>12,}" for case, count in row["counts"].items())
            continue
        median, low, high = (show(x, unit) for x in (row["median"], *row["spread"]))
        line += f"{median:>14}  {f'({low} to {high})':<26}"
        if "ratio" in row:
            line += f"  ratio {row['ratio']:.3g}"
        yield line + verdict(row.get("ratio", row["median"]), row["most"])
        if "ratio" in row and "cases" in row:
            ratio, case = max((found["ratio"], case) for case, found in row["cases"].items())
            yield f"    worst: {case}, ratio {ratio:.3g}{verdict(ratio, row['worst'])}"
    for case in rows[0].get("cases", ()):
        ours, *peers = (row["cases"][case] for row in rows)
        beside = (f"{show(p['median'], unit):>12}  ratio {p['ratio']:<7.3g}" for p in peers)
        yield f"    {case:<20}{show(ours['median'], unit):>10}{''.join(beside)}"


def save(found, build, quick, out):
    out.mkdir(parents=True, exist_ok=True)
    machine = {
        "granules": build,
        "python": platform.python_version(),
        "machine": platform.machine(),
    }
    report = {**machine, "cores": usable_cores(), "quick": quick, "workloads": found}
    (out / "results.json").write_text(json.dumps(report, indent=1))


def plot(found, out):
    from benchmarks.plots import plot_ratios

    plot_ratios(found, out / "ratios.png")
    if found.keys() >= set(HEADLINE):
        plot_ratios(found, out / "headline.png", HEADLINE)


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
@click.option("--quick", is_flag=True, help="Smaller sizes, one run, and fewer peers.")
@click.option("--repeats", type=click.IntRange(1), help="Runs of each contender.  [default: 3]")
@click.option("--out", type=click.Path(path_type=Path), help="A folder for the JSON and the plot.")
@click.option("--targets", is_flag=True, help="Only the peers that a target is set against.")
@click.option("--gangs", is_flag=True, help="Gangs and small steps, without Ray and Dask.")
@click.option("--cap", default=CAP / 1e9, show_default=True, help="GB for a contender's processes.")
def main(names, quick, repeats, out, targets, gangs, cap):
    """Runs the named workloads, or all. A ratio is Granules' figure over the peer's."""
    names = [*names, *GANGS] if gangs else names
    chosen = [workload for workload in workloads(quick) if not names or workload.name in names]
    if absent := set(names) - {workload.name for workload in chosen}:
        raise click.UsageError(f"too large for --quick: {', '.join(sorted(absent))}")
    isolate()
    found, failed, build = {}, [], version()
    click.echo(build)
    for workload in chosen:
        if gangs:
            workload = workload.without("ray", "dask")
        if targets or gangs or (quick and not names):
            workload = workload.with_targets_only()
        click.echo(f"{workload.title} [{workload.name}]")
        try:
            found[workload.name] = measure(workload, repeats or (1 if quick else 3), cap * 1e9)
        except RuntimeError as error:  # the rest of a long run is still worth having
            click.echo(error, err=True)
            failed.append(workload.name)
            continue
        for line in lines(found[workload.name]):
            click.echo(line.rstrip())
        if out:  # after each workload, so that an interrupted run keeps what it has
            save(found, build, quick, out)
    if out and found:
        plot(found, out)
    if failed:
        raise click.ClickException(f"these failed: {', '.join(failed)}")


main()
