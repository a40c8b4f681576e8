"""Puts the summaries of rows into words: lines for a terminal, and tables in Markdown."""

import statistics

from benchmarks.harness.workload import EXTRA, WIDE


def show(figure, unit):
    if unit == "count":
        return f"{figure:,}"
    if unit == "B":
        return f"{figure / 1e6:,.0f} MB" if figure >= 1e8 else f"{figure / 1e6:.3g} MB"
    if unit != "s":
        return f"{figure:.3g} {unit}"
    if figure >= 0.9995:
        return f"{figure:.3g} s"
    return f"{figure * 1e3:.3g} ms" if figure >= 0.9995e-3 else f"{figure * 1e6:.3g} µs"


def overall(rows):
    """The geometric mean of the ratios to each row's best peer, and how many Granules leads."""
    if not (rows := [row for row in rows if row["best"]]):
        return ""
    ratios = [row["best"]["ratio"] for row in rows]
    mean, most = statistics.geometric_mean(ratios), rows[0]["mean_most"]
    text = f"geometric mean {mean:.2f}"
    if most:
        text += f" (at most {most:.3g}: {_verdict(mean, most)})"
    text += f"; ahead in {sum(ratio < 1 for ratio in ratios)} of {len(ratios)}"
    if short := sum(bool(row["absent"]) for row in rows):
        text += f"; a peer did not run in {short}"
    return text


def in_group(rows, group):
    return [row for row in rows if row["group"] == group]


def _verdict(figure, most):
    return "met" if figure <= most else "MISSED"


def _targets(row):
    """Each target of a row: whom it is set against, the figure, the cap, and whether it is met."""
    if most := row["ours"]["most"]:
        median, unit = row["ours"]["median"], row["unit"]
        yield "", show(median, unit), show(most, unit), _verdict(median, most)
    for peer in row["peers"]:
        if most := peer["most"]:
            ratio = peer["ratio"]
            yield peer["label"], f"{ratio:.2f}", f"{most:.3g}", _verdict(ratio, most)


def _target_text(row):
    return "; ".join(
        f"{label} {figure}, at most {most}: {verdict}".strip()
        for label, figure, most, verdict in _targets(row)
    )


def _cells(row):
    """Granules' figure, the best peer, its figure, and the ratio."""
    ours, best = show(row["ours"]["median"], row["unit"]), row["best"]
    if not best:
        return ours, "", "", ""
    return ours, best["label"], show(best["median"], row["unit"]), f"{best['ratio']:.2f}"


def lines(rows):
    """For one workload: a line for each contender if it is one row, or else a line for each row."""
    for row in rows:
        yield from _by_contender(row) if row["alone"] else [_line(row)]
    counted = in_group(rows, WIDE) or [row for row in rows if row["mean_most"]]
    if len(counted) > 1:
        yield f"  {overall(counted)}"


def _line(row):
    ours, label, theirs, ratio = _cells(row)
    line = f"  {row['row']:<36}{ours:>10}  {label:<20}{theirs:>10}{ratio:>7}"
    if targets := _target_text(row):
        line += f"  [{targets}]"
    others = sorted((p for p in row["peers"] if p["label"] != label), key=lambda p: p["median"])
    return f"{line}  " + "; ".join(f"{p['label']} {show(p['median'], row['unit'])}" for p in others)


def _by_contender(row):
    for one in row["ours"], *row["peers"]:
        figures = one["median"], min(one["runs"]), max(one["runs"])
        median, low, high = (show(figure, row["unit"]) for figure in figures)
        line = f"  {one['label']:<38}{'peak ' + show(one['peak'], 'B'):<14}"
        line += f"{median:>14}  {f'({low} to {high})':<26}"
        if "ratio" in one:
            line += f"  ratio {one['ratio']:.3g}"
        if most := one["most"]:
            line += f"  at most {most:.3g}: {_verdict(one.get('ratio', one['median']), most)}"
        yield line


def markdown(rows):
    wide, extra, rest = (in_group(rows, group) for group in (WIDE, EXTRA, None))
    several = [row for row in rest if not row["alone"]]
    behind = [row for row in wide + extra if row["best"] and row["best"]["ratio"] >= 1]
    behind.sort(key=lambda row: -row["best"]["ratio"])
    means = [(f"`{name}`", overall(own)) for name, own in by_workload(wide + several).items()]
    means.insert(0, ("**All the wide rows**", overall(wide)))
    targets = [
        (f"`{row['workload']}`", row["row"], *target)
        for row in wide + extra
        for target in _targets(row)
    ]
    tables = [
        _table("Means", ["Subject", "Beside the best peer"], [mean for mean in means if mean[1]]),
        _table("Targets", ["Subject", "Work", "Peer", "Ratio", "Target", ""], targets),
        _table_of_rows("Where a peer wins", behind),
        _table_of_rows("The wide rows", wide),
        _table_of_rows("Rows outside the mean", extra + several),
        _table(
            "Workloads of one row",
            ["Workload", "Granules", "Peer", "Its figure", "Ratio", "Target", ""],
            [cells for row in rest if row["alone"] for cells in _each_peer(row)],
        ),
    ]
    return "\n".join(filter(None, tables)).replace("MISSED", "**missed**")


def by_workload(rows):
    found = {}
    for row in rows:
        found.setdefault(row["workload"], []).append(row)
    return found


def _each_peer(row):
    targets = {label: (most, verdict) for label, _, most, verdict in _targets(row)}
    first = f"`{row['workload']}`: {row['row']}", show(row["ours"]["median"], row["unit"])
    if "" in targets or not row["peers"]:
        yield *first, "", "", "", *targets.get("", ("", ""))
        first = "", ""
    for peer in row["peers"]:
        figures = show(peer["median"], row["unit"]), f"{peer['ratio']:.2g}"
        yield *first, peer["label"], *figures, *targets.get(peer["label"], ("", ""))
        first = "", ""


def _table_of_rows(title, rows):
    heads = ["Subject", "Work", "Granules", "Best peer", "Its figure", "Ratio", "Target"]
    cells = [(f"`{row['workload']}`", row["row"], *_cells(row), _target_text(row)) for row in rows]
    return _table(title, heads, cells)


def _table(title, heads, rows):
    if not rows:
        return ""
    text = "".join(f"| {' | '.join(cells)} |\n" for cells in [heads, ["---"] * len(heads), *rows])
    return f"## {title}\n\n{text}"
