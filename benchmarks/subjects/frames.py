"""Tables as messages, from one process to another."""

from time import perf_counter

import numpy as np

from benchmarks.common import warm
from benchmarks.common.records import sensors
from benchmarks.contenders import main
from benchmarks.harness.workload import Contender, Row, Workload


def workloads(size):
    large = size.of(500_000, least=2000)
    cases = {
        "pandas numeric 16MB": ("numeric", large, 12),
        "pandas with strings": ("pandas", large, 12),
        "pandas 100 rows": ("pandas", 100, size.of(500)),
        "arrow table 19MB": ("arrow", large, 12),
        "arrow 1000-row slice": ("slice", large, 12),
        "polars 19MB": ("polars", large, 8),
    }
    rows = [
        Row(name, {"kind": kind, "length": length, "n": n}, rehearsal="imports")
        for name, (kind, length, n) in cases.items()
    ]
    contenders = [
        Contender("Granules", __name__, "granules"),
        Contender("mpi4py", __name__, "mpi4py", under_mpi=True),
    ]
    title = "Tables along an edge, for each message"
    yield Workload("frames", title, {"seed": size.seed}, contenders, rows=rows)


def _libraries():
    import pandas
    import polars
    import pyarrow

    return pandas, polars, pyarrow


def _frame(kind, length, seed):
    pd, pl, pa = _libraries()
    numbers = np.arange(length)
    last = np.ones(length) if kind == "numeric" else np.array(sensors(seed))[numbers % 1000]
    columns = {"value": numbers.astype(float), "b": np.ones(length), "c": numbers, "d": last}
    if kind in ("numeric", "pandas"):
        return pd.DataFrame(columns)
    table = pa.table(columns)
    return pl.from_arrow(table) if kind == "polars" else table[:1000] if kind == "slice" else table


def _inspect(frame):
    return len(frame) + float(np.asarray(frame["value"])[-1])


def granules(kind, length, n, seed):
    from granules import Graph, Task

    def source(ctx):
        frame = _frame(kind, length, seed)
        ctx.report((perf_counter(), None))
        for _ in range(n):
            ctx.emit(frame)

    class Sink(Task):
        count = total = 0

        def setup(self, ctx):
            _libraries()

        def run(self, ctx):
            for frame in ctx.receive():
                self.count += 1
                self.total += _inspect(frame)
            if ctx.inputs_ended:
                ctx.report((perf_counter(), [self.count, self.total]))

    graph = Graph()
    graph.connect(graph.add(source, placement=0), graph.add(Sink(), placement=1))
    (start, _), (end, result) = sorted(warm.runtime().submit(graph).result())
    return (end - start) / n, result


def mpi4py(kind, length, n, seed):
    """By pkl5, which keeps buffers out of the pickle. A slice goes in Arrow's IPC format."""
    import pyarrow as pa
    from mpi4py import MPI
    from mpi4py.util import pkl5

    def packed(table):
        with pa.ipc.new_stream(out := pa.BufferOutputStream(), table.schema) as writer:
            writer.write_table(table)
        return out.getvalue()

    def unpacked(buffer):
        return pa.ipc.open_stream(buffer).read_all()

    world, frame = pkl5.Intracomm(MPI.COMM_WORLD), _frame(kind, length, seed)
    world.Barrier()
    if world.rank:
        for _ in range(n):
            world.send(packed(frame) if kind == "slice" else frame, 0)
        return None
    start, total = perf_counter(), 0
    for _ in range(n):
        total += _inspect(unpacked(world.recv()) if kind == "slice" else world.recv())
    return (perf_counter() - start) / n, [n, total]


if __name__ == "__main__":
    main(globals())
