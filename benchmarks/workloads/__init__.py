"""The workloads whose contenders are in `contenders/`: whom each runs beside, and its target."""

from benchmarks import inputs
from benchmarks.harness.workload import Contender, Workload
from benchmarks.workloads import cluster, engine, gangs, graph_exec, matmul, nats, recovery, strain


def ours(function, label="Granules", **options):
    return Contender(label, "granules", function, options)


def data(function, label="Granules", most=None, **options):
    return Contender(label, "datasets", function, options, most=most)


def workloads(quick):
    def scaled(n):
        return n // 4 if quick else n

    def text():
        return inputs.text(scaled(200))

    return [
        *engine.workloads(quick),
        *gangs.workloads(quick),
        *graph_exec.workloads(quick),
        *cluster.workloads(quick),
        *strain.workloads(quick),
        *nats.workloads(quick),
        *matmul.workloads(quick),
        *recovery.workloads(quick),
        Workload(
            "sqlite-read",
            f"Reading {scaled(1_000_000):,} SQLite rows into a task",
            {"count": scaled(1_000_000)},
            [data("rows_into_task"), data("rows_in_loop", "sqlite3 loop", 1.5)],
        ),
        *(
            Workload(
                f"follow-{kind}",
                f"From {event} to the round that sees it, p99",
                {"kind": kind, "n": scaled(800)},
                [data("latency")],
                most=0.05,
                repeats=1,
            )
            for kind, event in [("sqlite", "a commit"), ("text", "an append")]
        ),
        Workload(
            "follow-idle",
            "An idle node that follows a table, a log and a folder with 16 instances",
            {"instances": 16, "seconds": scaled(12)},
            [data("idle")],
            unit="cores",
            most=0.02,
            repeats=1,
        ),
        Workload(
            "backlog",
            "Peak memory of a fast producer, run ten times as long",
            {"n": scaled(200_000)},
            [ours("backlog")],
            unit="x",
            most=1.2,
            repeats=1,
        ),
        Workload(
            "wordcount-memory",
            f"Peak memory of a word count, from {scaled(200)} MB to {scaled(2000):,} MB",
            {"path": text, "large": lambda: inputs.text(scaled(2000))},
            [ours("wordcount_memory")],
            unit="x",
            most=1.2,
            repeats=1,
        ),
    ]
