"""What is measured, beside whom, and the target of each."""

from benchmarks import inputs
from benchmarks.harness import Contender, Workload


def ours(function, label="Granules", **options):
    return Contender(label, "granules", function, options)


def mpi(function, most=None, label="mpi4py", **more):
    return Contender(label, "mpi", function, most=most, **more)


def stdlib(label, function, most=None, **more):
    return Contender(label, "stdlib", function, most=most, **more)


def data(function, label="Granules", most=None, **options):
    return Contender(label, "datasets", function, options, most=most)


def workloads(quick):
    def scaled(n):
        return n // 4 if quick else n

    def text():
        return inputs.text(scaled(200))

    return [
        Workload(
            "superstep",
            "Empty superstep",
            {"n": scaled(100_000)},
            [ours("superstep"), mpi("superstep", 3)],
        ),
        Workload(
            "allreduce",
            "All-reduce of a 16x8 array",
            {"n": scaled(40_000)},
            [
                ours("allreduce"),
                mpi("allreduce", 0.5, "mpi4py allreduce"),
                mpi("allreduce_buffer", None, "mpi4py Allreduce"),
            ],
        ),
        Workload(
            "round-trip",
            "Task-to-task round trip, 100 B",
            {"n": scaled(60_000)},
            [ours("round_trip"), mpi("round_trip", 7)],
        ),
        Workload(
            "stream",
            "Streaming, per 100 B message",
            {"n": scaled(2_000_000)},
            [ours("stream"), mpi("stream", 2)],
        ),
        Workload(
            "array",
            "64 MiB array between nodes",
            {"n": scaled(80)},
            [ours("array"), stdlib("np.copyto", "array", 1 / 0.7)],
        ),
        Workload(
            "kmeans",
            "k-means iteration, 1e6 x 8, k = 16",
            {"count": 1_000_000, "n": scaled(80)},
            [ours("kmeans"), mpi("kmeans", 1.1)],
        ),
        Workload(
            "wordcount",
            f"Word count of {scaled(200)} MB, whole run",
            {"path": text},
            [ours("wordcount"), stdlib("multiprocessing.Pool", "wordcount", 1.15)],
        ),
        Workload(
            "start",
            "Start, first result, exit",
            {},
            [ours("start"), stdlib("ProcessPoolExecutor", "start", 3)],
        ),
        Workload(
            "timers",
            "10,000 tasks every 4 s: worst error in a spacing",
            {"tasks": 10_000, "period": 4, "rounds": 3 if quick else 17},
            [ours("timers")],
            most=0.1,
            repeats=1,
        ),
        Workload(
            "idle",
            "An idle job",
            {"seconds": scaled(12)},
            [ours("idle")],
            unit="cores",
            most=0.01,
            repeats=1,
        ),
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
