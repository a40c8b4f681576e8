"""Pictures of results."""

import matplotlib

matplotlib.use("Agg")

import matplotlib.pyplot as plt

from benchmarks.harness.report import by_workload, in_group
from benchmarks.harness.workload import WIDE

OURS, PEER = "#c2410c", "#64748b"
HEADLINE = ["superstep", "round-trip", "stream", "kmeans-small"]


def plot_results(rows, folder):
    """Draws those of ratios.png, headline.png and wide.png that there are rows for."""
    alone = {
        row["workload"]: (row["row"], [(peer["label"], peer["ratio"]) for peer in row["peers"]])
        for row in rows
        if row["alone"] and row["peers"]
    }
    if alone:
        plot_ratios(list(alone.values()), folder / "ratios.png")
    if alone.keys() >= set(HEADLINE):
        plot_ratios([alone[name] for name in HEADLINE], folder / "headline.png")
    if wide := by_workload(row for row in in_group(rows, WIDE) if row["best"]):
        groups = [
            (name, [(f"{r['row']}: {r['best']['label']}", r["best"]["ratio"]) for r in own])
            for name, own in wide.items()
        ]
        plot_ratios(groups, folder / "wide.png")


def plot_ratios(rows, path):
    """Groups of labelled ratios, each drawn as its inverse, so that right of the line is a win."""
    bars = sum(len(peers) + 1.3 for _, peers in rows)
    figure, axes = plt.subplots(figsize=(8, 0.7 + 0.2 * bars), layout="constrained")
    at, ticks = 0, {}
    for title, peers in rows:
        axes.text(
            -0.3,
            at,
            title,
            transform=axes.get_yaxis_transform(),
            weight="bold",
            va="center",
            fontsize=9,
        )
        for label, ratio in peers:
            at, times = at + 1, 1 / ratio
            ticks[at] = label
            axes.barh(at, times - 1, 0.7, left=1, color=OURS if times >= 1 else PEER)
            axes.text(
                max(times, 1) * 1.08, at, f"{float(f'{times:.2g}'):g}x", va="center", fontsize=8
            )
        at += 1.3
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        xscale="log", ylim=(at, -1), xlabel="The peer's cost over Granules' (right: Granules wins)"
    )
    axes.set_yticks(list(ticks), list(ticks.values()), fontsize=8)
    axes.margins(x=0.1)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    figure.savefig(path, dpi=110)
    plt.close(figure)


def plot_lines(panels, path):
    """A panel for each experiment: its title, the labels of its axes, and its lines by name."""
    columns = min(len(panels), 3)
    rows = -(-len(panels) // columns)
    figure, grid = plt.subplots(rows, columns, figsize=(4.2 * columns, 3.2 * rows), squeeze=False)
    for axes, panel in zip(grid.flat, [*panels, *[None] * columns], strict=False):
        if panel is None:
            axes.set_visible(False)
            continue
        for label, points in panel["lines"].items():
            axes.plot(*zip(*points, strict=True), marker="o", markersize=3, label=label)
        axes.set(xlabel=panel["x"], ylabel=panel["y"])
        axes.set_title(panel["title"], fontsize=10)
        if panel.get("log"):
            axes.set(xscale="log", yscale="log")
        axes.legend(fontsize=8)
    figure.tight_layout()
    figure.savefig(path, dpi=90)
    plt.close(figure)
