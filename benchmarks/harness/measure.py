"""Has a workload's contenders take turns, checks their results, and works out the ratios."""

import math
import statistics

from benchmarks.harness.launch import run_once
from benchmarks.harness.memory import Limits


def measure(workload, repeats, limits=Limits()):  # noqa: B008 (it is immutable)
    """A summary of each row, and a message for each failure.

    A machine's speed drifts, so each ratio is of neighbouring runs, and the order is reversed in
    every other turn.
    """
    ours = workload.contenders[0]
    runs, failures = {contender.label: [] for contender in workload.contenders}, []
    for turn in range(max(min(repeats, workload.repeats or repeats), workload.least_repeats)):
        for contender in workload.contenders[:: -1 if turn % 2 else 1]:
            if rows := [row for row in workload.rows if contender is ours or row.is_for(contender)]:
                run = run_once(contender, workload.options, rows, limits)
                runs[contender.label].append(run)
                failures += filter(None, [run.failure])
        if failures:
            break
    summaries = []
    for row in workload.rows:
        complete = {
            label: own
            for label, own in runs.items()
            if own and all(row.name in run.outcomes for run in own)
        }
        if ours.label not in complete:
            continue
        if differing := _differing(row, complete):
            failures.append(f"the results of {workload.name}, {row.name} differ: {differing}")
        else:
            summaries.append(_summary(workload, row, complete))
    return summaries, failures


def _differing(row, runs):
    """Granules' first result with those that are unequal to it, or nothing if all are equal."""
    first, *others = (
        (label, run.outcomes[row.name].result) for label, own in runs.items() for run in own
    )
    odd = [other for other in others if not _same(first[1], other[1], row.tolerance)]
    return odd and [first, *odd]


def _same(a, b, tolerance):
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(_same(x, y, tolerance) for x, y in zip(a, b, strict=True))
    if {type(a), type(b)} in ({float}, {float, int}):
        return math.isclose(a, b, rel_tol=tolerance)
    return a == b


def _summary(workload, row, runs):
    def figures(contender):
        own = [run.outcomes[row.name].figure for run in runs[contender.label]]
        peak = max(run.peak for run in runs[contender.label])
        median = statistics.median(own)
        return {"label": contender.label, "median": median, "runs": own, "peak": peak}

    ours, peers = figures(workload.contenders[0]), []
    for contender in workload.contenders[1:]:
        if contender.label in runs:
            peer = figures(contender)
            ratios = [a / b for a, b in zip(ours["runs"], peer["runs"], strict=True)]
            peer |= {"ratio": statistics.median(ratios), "most": row.target(contender)}
            peers.append(peer | {"reference": contender.reference})
    rivals = [peer for peer in peers if not peer["reference"]]
    everyone = [*workload.contenders[1:], *workload.left_out]
    return {
        "workload": workload.name,
        "row": row.name,
        "alone": row.name == workload.title,
        "group": row.group,
        "unit": workload.unit,
        "mean_most": workload.mean_most,
        "result": runs[ours["label"]][0].outcomes[row.name].result,
        "ours": ours | {"most": workload.most},
        "peers": peers,
        "best": min(rivals, key=lambda peer: peer["median"], default=None),
        "absent": [
            peer.label
            for peer in everyone
            if row.is_for(peer) and not peer.reference and peer.label not in runs
        ],
    }
