"""The benchmark command."""

import json
import platform
from pathlib import Path

import click

from benchmarks.harness import measure
from benchmarks.isolation import isolate
from benchmarks.workloads import workloads
from granules import usable_cores

NAMES = [workload.name for workload in workloads(quick=False)]
HEADLINE = ["superstep", "round-trip", "stream", "kmeans-small"]


def show(figure, unit):
    if unit == "B":
        return f"{figure / 1e6:.3g} MB"
    if unit != "s":
        return f"{figure:.3g} {unit}"
    scale, name = next((s, n) for s, n in [(1, "s"), (1e-3, "ms"), (0, "µs")] if figure >= s)
    return f"{figure / (scale or 1e-6):.3g} {name}"


def save(found, quick, out):
    out.mkdir(parents=True, exist_ok=True)
    machine = {"python": platform.python_version(), "machine": platform.machine()}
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
def main(names, quick, repeats, out, targets):
    """Runs the named workloads, or all. A ratio is Granules' figure over the peer's."""
    chosen = [workload for workload in workloads(quick) if not names or workload.name in names]
    if absent := set(names) - {workload.name for workload in chosen}:
        raise click.UsageError(f"too large for --quick: {', '.join(sorted(absent))}")
    isolate()
    found, failed = {}, []
    for workload in chosen:
        if targets or (quick and not names):
            workload = workload.with_targets_only()
        click.echo(f"{workload.title} [{workload.name}]")
        try:
            outcome = found[workload.name] = measure(workload, repeats or (1 if quick else 3))
        except RuntimeError as error:  # the rest of a long run is still worth having
            click.echo(error, err=True)
            failed.append(workload.name)
            continue
        for row in outcome["contenders"]:
            median, low, high = (show(x, workload.unit) for x in (row["median"], *row["spread"]))
            line = f"  {row['label']:<26}{median:>14}  {f'({low} to {high})':<26}"
            if "ratio" in row:
                line += f"  ratio {row['ratio']:.3g}"
            if row["most"] is not None:
                line += f"  at most {row['most']:.3g}: {'met' if row['met'] else 'MISSED'}"
            click.echo(line.rstrip())
        if out:  # after each workload, so that an interrupted run keeps what it has
            save(found, quick, out)
    if out and found:
        plot(found, out)
    if failed:
        raise click.ClickException(f"these failed: {', '.join(failed)}")


main()
