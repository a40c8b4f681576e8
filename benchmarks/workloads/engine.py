"""The engine beside its peers, on two nodes."""

from benchmarks import inputs
from benchmarks.harness.workload import EXTRA, MPI_OVER_TCP, Contender, Row, Workload, mpi


def ours(function, **options):
    return Contender("Granules", "granules", function, options)


def mpi_tcp(function, most):
    return mpi(function, most, "mpi4py over TCP", environment=MPI_OVER_TCP)


def stdlib(label, function, most=None):
    return Contender(label, "stdlib", function, most=most)


def other(label, function, most=None):
    return Contender(label, "others", function, most=most)


def heavy(function, most=None, compiled=True):
    """Ray and Dask. `most` is set against Ray's compiled graph."""
    graph = Contender("Ray, compiled graph", "ray", f"{function}_compiled", most=most)
    return [
        Contender("Ray", "ray", function),
        *[graph] * compiled,
        Contender("Dask", "dask", function),
    ]


def workloads(quick):
    def scaled(n):
        return n // 4 if quick else n

    def kmeans(name, count, n, most):
        title = f"k-means iteration, {count:,} x 8, k = 16"
        peers = [*mpi("kmeans", most), *heavy("kmeans")]
        return Workload(name, title, {"count": count, "n": n}, [ours("kmeans_gang"), *peers])

    def fit(name, count):
        contenders = [ours("kmeans_fit"), other("scikit-learn", "kmeans_fit", 1)]
        title = f"The k-means app, {count:,} points"
        return Workload(name, title, {"count": count}, contenders, repeats=3)

    def tcp(name, title, options, function, peers):
        contenders = [ours(function, transport="tcp"), *peers]
        return Workload(name, f"{title}, over TLS", options, contenders)

    def portable(name, title, n, function):
        shm = Contender("Granules on shm", "granules", function, most=1.1)
        contenders = [ours(function, transport="shared_memory"), shm]
        return Workload(f"shared-memory-{name}", f"{title}, on shared_memory", {"n": n}, contenders)

    ticks = {"tasks": 10_000, "period": 4, "rounds": 2 if quick else 17}
    return [
        Workload(
            "superstep",
            "Empty superstep",
            {"n": scaled(100_000)},
            [
                ours("superstep"),
                *mpi("superstep", 0.3, single=2.5),
                stdlib("multiprocessing.Barrier", "superstep"),
                *heavy("superstep"),
            ],
        ),
        Workload(
            "allreduce",
            "All-reduce of a 16x8 array",
            {"n": scaled(40_000)},
            [
                ours("allreduce"),
                *mpi("allreduce", None, "mpi4py allreduce"),
                *mpi("allreduce_buffer", 0.5, "mpi4py Allreduce", single=2),
                *heavy("allreduce"),
            ],
        ),
        Workload(
            "round-trip",
            "Task-to-task round trip, 100 B",
            {"n": scaled(60_000)},
            [
                ours("round_trip"),
                *mpi("round_trip", 3),
                stdlib("multiprocessing.Pipe", "round_trip"),
                *heavy("round_trip", 0.5),
            ],
        ),
        Workload(
            "stream",
            "Streaming, per 100 B message, which the peers send in lists of 1,000",
            {"n": scaled(2_000_000)},
            [
                ours("stream"),
                *mpi("stream", 2),
                other("pyzmq", "stream", 1),
                *heavy("stream"),
                *mpi("stream_singly", label="mpi4py, unbatched"),
            ],
        ),
        Workload(
            "array",
            "64 MiB array between nodes",
            {"n": scaled(80)},
            [ours("array"), stdlib("np.copyto", "array", 1 / 0.9), *heavy("array")],
        ),
        portable("superstep", "Empty superstep", scaled(100_000), "superstep"),
        portable("round-trip", "Round trip, 100 B", scaled(60_000), "round_trip"),
        portable("array", "64 MiB array", scaled(80), "array"),
        kmeans("kmeans-small", 10_000, scaled(4000), 1.3),
        kmeans("kmeans-large", 1_000_000, scaled(80), 1.05),
        Workload(
            "kmeans-loop",
            "k-means iteration as a map-reduce loop, 1,000,000 x 8",
            {"count": 1_000_000, "n": scaled(80)},
            [ours("kmeans"), *mpi("kmeans", 1.1)],
        ),
        fit("kmeans-app", scaled(1_000_000)),
        *([] if quick else [fit("kmeans-app-large", 10_000_000)]),
        Workload(
            "wordcount-run",
            f"Word count of {scaled(200)} MB, whole run",
            {"path": lambda: inputs.text(scaled(200))},
            [
                ours("wordcount"),
                stdlib("multiprocessing.Pool", "wordcount", 1),
                *heavy("wordcount", compiled=False),
            ],
        ),
        Workload(
            "start",
            "Start, first result, exit",
            {},
            [
                ours("start"),
                stdlib("ProcessPoolExecutor", "start", 1.25),
                *heavy("start", None, False),
            ],
            least_repeats=5,
            rows=[Row("Start, first result, exit", group=EXTRA)],
        ),
        Workload(
            "idle-memory",
            "Memory of all processes, idle",
            {},
            [ours("idle_memory"), Contender("Ray", "ray", "idle_memory", most=0.2)],
            unit="B",
            repeats=1,
        ),
        Workload(
            "idle", "An idle job", {"seconds": scaled(12)}, [ours("idle")], "cores", 0.01, repeats=1
        ),
        Workload(
            "timers",
            f"10,000 tasks every 4 s, {ticks['rounds']} rounds: p99 lateness",
            {**ticks, "figure": "lateness"},
            [ours("timers"), stdlib("asyncio", "timers", 1), other("APScheduler", "timers")],
            repeats=1,
        ),
        Workload(
            "timer-spacing",
            "The same: worst error in a spacing",
            {**ticks, "figure": "spacing"},
            [ours("timers")],
            most=0.1,
            repeats=1,
        ),
        Workload(
            "call",
            "job.call round trip",
            {"n": scaled(10_000)},
            [ours("call"), Contender("Ray actor call", "ray", "call", most=0.25)],
        ),
        Workload(
            "executor-submit",
            "Executor.submit, per call that does nothing",
            {"n": scaled(20_000)},
            [
                ours("executor"),
                stdlib("ProcessPoolExecutor", "executor", 1 / 1.5),
            ],
        ),
        tcp(
            "tcp-superstep",
            "Empty superstep",
            {"n": scaled(30_000)},
            "superstep",
            mpi_tcp("superstep", 3),
        ),
        *(
            tcp(
                f"tcp-round-trip-{size}",
                f"Round trip, {size:,} B",
                {"n": scaled(20_000), "size": size},
                "round_trip",
                mpi_tcp("round_trip", 3),
            )
            for size in (100, 10_000)
        ),
        tcp(
            "tcp-array",
            "64 MiB array",
            {"n": scaled(24)},
            "array",
            [stdlib("a bare TLS socket", "tls_array", 1 / 0.8)],
        ),
        tcp(
            "tcp-kmeans",
            "k-means iteration, 1,000,000 x 8",
            {"count": 1_000_000, "n": scaled(80)},
            "kmeans_gang",
            mpi_tcp("kmeans", 1.1),
        ),
    ]
