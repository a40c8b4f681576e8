"""The harness, on contenders that state their figures, so that nothing is timed.

It adopts orphaned processes, so it runs in a process of its own.
"""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
CONTENDER = """
import threading
from benchmarks.contenders import main

def stated(who, **outcomes):
    if outcomes[who] == "hang":
        threading.Event().wait()
    figure, result = outcomes[who]
    return figure, result

main(globals())
"""
PRELUDE = """
import json
from pathlib import Path
from benchmarks.harness import report
from benchmarks.harness.launch import workspace
from benchmarks.harness.measure import measure
from benchmarks.harness.memory import Limits
from benchmarks.harness.results import Results
from benchmarks.harness.workload import EXTRA, WIDE, Contender, Row, Workload
from benchmarks.inputs import Size
from benchmarks.subjects import subjects

(workspace() / "fixed").symlink_to(Path.cwd())

def workload(*rows, names=("ours", "a", "b")):
    everyone = [
        Contender(name, "fixed.figures", "stated", {"who": name}, reference=name == "aside")
        for name in names
    ]
    return Workload("sums", "Sums", {}, everyone, rows=list(rows))

def row(name, targets={}, group=WIDE, tolerance=1e-9, **outcomes):
    return Row(name, outcomes, targets, tuple(outcomes), group, tolerance)
"""


@pytest.fixture
def harness(tmp_path):
    """Runs some code, and gives the value that it leaves in `found`."""
    (tmp_path / "benchmarks").symlink_to(ROOT / "benchmarks")
    (tmp_path / "figures.py").write_text(CONTENDER)

    def run(code):
        script = f"{PRELUDE}{textwrap.dedent(code)}\nprint(json.dumps(found))"
        return json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path))

    return run


def test_the_mean_is_of_the_wide_rows_beside_their_best_peers(harness):
    rows, mean, tables = harness("""
        rows, _ = measure(workload(
            row("behind", {"a": 3}, ours=(8, 0), a=(4, 0), b=(1, 0), aside=(0.1, 0)),
            row("ahead", {"a": 0.25}, ours=(1, 0), a=(2, 0)),
            row("further", group=EXTRA, ours=(1, 0), b=(100, 0)),
            names=("ours", "a", "b", "aside"),
        ), 2)
        found = rows, report.overall(report.in_group(rows, WIDE)), report.markdown(rows)
    """)
    best = [(row["best"]["label"], row["best"]["ratio"]) for row in rows]
    assert best == [("b", 8), ("a", 0.5), ("b", 0.01)]
    assert mean == "geometric mean 2.00; ahead in 1 of 2"
    assert "| `sums` | behind | a | 2.00 | 3 | met |" in tables
    assert "| `sums` | ahead | a | 0.50 | 0.25 | **missed** |" in tables
    lost = tables.partition("## Where a peer wins")[2].partition("##")[0]
    assert "behind" in lost and "ahead" not in lost


def test_a_row_with_unequal_results_fails_and_has_no_ratio(harness):
    rows, failures = harness("""
        found = measure(workload(
            row("near", tolerance=0.01, ours=(1, [3, 100.0]), a=(1, [3, 100.5])),
            row("far", tolerance=0.01, ours=(1, [3, 100.0]), a=(1, [3, 100.0]), b=(1, [3, 102.0])),
            row("digest", ours=(1, 10**18), a=(1, 10**18 + 1)),
            row("short", ours=(1, [1, 2]), b=(1, [1])),
        ), 1)
    """)
    assert [row["row"] for row in rows] == ["near"]
    assert len(failures) == 3
    assert "sums, far differ" in failures[0] and "('b', [3, 102.0])" in failures[0]


def test_a_peer_that_fails_or_is_left_out_is_named_beside_the_mean(harness):
    failures, means = harness("""
        sums = workload(
            row("first", ours=(1, 0), a=(2, 0), b=None),
            row("second", ours=(1, 0), a=(2, 0), b=(2, 0)),
        )
        rows, failures = measure(sums, 1)
        fewer, _ = measure(sums.with_peers(lambda peer: peer.label == "a"), 1)
        found = failures, [report.overall(rows), report.overall(fewer)]
    """)
    assert len(failures) == 1 and "b failed" in failures[0] and "TypeError" in failures[0]
    assert means == [
        f"geometric mean 0.50; ahead in 2 of 2; a peer did not run in {count}" for count in (1, 2)
    ]


def test_a_contender_that_hangs_is_ended(harness):
    found = harness("""
        found = measure(workload(row("stuck", ours="hang"), names=["ours"]), 1, Limits(seconds=0.3))
    """)
    assert found == [[], ["ours was ended: it took over 0.3 s"]]


def test_a_folder_keeps_the_newest_figures_of_each_row_for_one_size(harness, tmp_path):
    refusal = harness("""
        for sums in (
            workload(*(row(name, ours=(1, 0)) for name in ("again", "kept", "broken"))),
            workload(row("again", ours=(5, 0)), row("broken", ours=None)),
        ):
            Results(Path("out"), {"scale": 1}).add(sums, measure(sums, 1)[0])
        try:
            Results(Path("out"), {"scale": 2})
        except ValueError as error:
            found = str(error)
    """)
    rows = json.loads((tmp_path / "out" / "results.json").read_text())["rows"]
    assert [(row["row"], row["ours"]["median"]) for row in rows] == [("again", 5), ("kept", 1)]
    assert "| `sums` | again | 5 s |" in (tmp_path / "out" / "tables.md").read_text()
    assert "other settings" in refusal


def test_there_are_seventy_wide_rows_and_one_runs_on_granules(harness):
    count, rows, failures = harness("""
        wide = {one.name: one.with_rows(groups=[WIDE]) for one in subjects(Size(0.001, seed=3))}
        found = sum(len(one.rows) for one in wide.values()), *measure(
            wide["mapreduce"].with_rows("^list"), 1
        )
    """)
    assert (count, failures) == (70, [])
    assert [(row["result"][0], row["best"]["label"]) for row in rows] == [(1000, "a plain loop")]
