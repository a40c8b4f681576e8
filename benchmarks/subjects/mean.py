"""Three stages: readings, the running mean of each key, and a sink that sums those means.

All readings of a key come from one source, so their order is fixed, and with it the result.
"""

from functools import partial
from time import perf_counter

import numpy as np

from benchmarks.common import warm
from benchmarks.common.records import sensors
from benchmarks.contenders import main, timed
from benchmarks.harness.workload import EXTRA, Contender, Row, Workload

TABLE_ROWS = 50_000


def workloads(size):
    def bytewax(label, reference=False, **options):
        return Contender(label, __name__, "bytewax", options, reference=reference)

    contenders = [
        Contender("Granules", __name__, "granules"),
        bytewax("Bytewax"),
        bytewax("Bytewax, 2 processes", processes=2),
        bytewax("Bytewax, stateful_map", reference=True, singly=True),
        Contender("csp", __name__, "on_csp"),
        Contender("a plain loop", __name__, "plain_loop", reference=True),
    ]
    rows = [
        Row("3-stage running mean", {}, {"csp": 1}),
        Row("by table", {"tables": True}, {"csp": 0.25}, ("csp",), EXTRA, rehearsal="tables"),
    ]
    options = {"n": size.of(400_000), "seed": size.seed}
    yield Workload("mean", "A keyed running mean, for each record", options, contenders, rows=rows)


def _readings(n, seed, index=0, size=1):
    keys = sensors(seed)
    return ((keys[i % 1000], i % 97 * 0.5) for i in range(index, n, size))


def _columns(numbers):
    """The same readings at once: the place of each one's key among the sensors, and its value."""
    return numbers % 1000, numbers % 97 * 0.5


def _advance(states, key, value):
    state = states.get(key)
    if state is None:
        state = states[key] = [0, 0.0]
    state[0] += 1
    state[1] += value
    return state[1] / state[0]


def _record_tasks(n, seed):
    from granules import Task

    def source(ctx):
        for reading in _readings(n, seed, ctx.index, ctx.size):
            ctx.emit(reading, key=reading[0])

    class Mean(Task):
        def setup(self, ctx):
            self.states = {}

        def run(self, ctx):
            emit, states = ctx.emit, self.states
            for key, value in ctx.receive():
                emit((key, _advance(states, key, value)))

    return source, Mean(), lambda pairs: (len(pairs), sum([mean for _, mean in pairs]))


def _table_tasks(n, seed):
    import pyarrow as pa

    from granules import Task

    def source(ctx):
        keys, stride = pa.array(sensors(seed)), TABLE_ROWS * ctx.size
        for low in range(0, n, stride):
            places, values = _columns(np.arange(low + ctx.index, min(low + stride, n), ctx.size))
            ctx.emit_table(pa.table({"key": keys.take(places), "value": values}), by="key")

    class Mean(Task):
        def setup(self, ctx):
            self.states = {}

        def run(self, ctx):
            for table in ctx.receive():
                keys = table["key"].combine_chunks().dictionary_encode()
                names, codes = keys.dictionary.to_pylist(), keys.indices.to_numpy()
                means = _advance_all(self.states, names, codes, table["value"].to_numpy())
                ctx.emit(pa.table({"key": table["key"], "mean": means}))

    def tally(tables):
        return sum(map(len, tables)), sum(float(t["mean"].to_numpy().sum()) for t in tables)

    return source, Mean(), tally


def _advance_all(states, keys, codes, values):
    """`_advance` for a column of values, whose keys are `keys[codes]`."""
    before = np.array([states.get(key, (0, 0)) for key in keys], float)
    order = np.argsort(codes.astype(np.min_scalar_type(len(keys))), kind="stable")
    lengths = np.bincount(codes)
    ends, sums = lengths.cumsum(), np.append(0, values[order].cumsum())
    starts = ends - lengths
    counts = np.arange(1, len(codes) + 1) + (before[:, 0] - starts).repeat(lengths)
    totals = sums[1:] + (before[:, 1] - sums[starts]).repeat(lengths)
    after = zip(counts[ends - 1].tolist(), totals[ends - 1].tolist(), strict=True)
    states.update(zip(keys, after, strict=True))
    means = np.empty(len(codes))
    means[order] = totals / counts
    return means


def granules(n, seed, tables=False):
    from granules import Graph, Task

    source, mean, tally = (_table_tasks if tables else _record_tasks)(n, seed)

    class Sink(Task):
        count = total = 0

        def run(self, ctx):
            count, total = tally(ctx.receive())
            self.count += count
            self.total += total
            if ctx.inputs_ended:
                ctx.report((self.count, self.total))

    rt, graph = warm.runtime(), Graph()
    first, middle, last = (graph.add(task, instances=2) for task in (source, mean, Sink()))
    graph.connect(first, middle, route="key")
    graph.connect(middle, last, route="same")
    seconds, parts = timed(lambda: rt.submit(graph).result())
    return seconds / n, np.sum(parts, 0).tolist()


def bytewax(n, seed, processes=1, singly=False):
    from benchmarks.common import dataflow

    def many(state, values):
        means = []
        for value in values:
            state[0] += 1
            state[1] += value
            means.append(state[1] / state[0])
        return means

    def one(state, value):
        count, total = state or (0, 0)
        return (count + 1, total + value), (total + value) / (count + 1)

    step = dataflow.mapping(one) if singly else dataflow.folding(many)
    seconds, *result = dataflow.run(processes, partial(_readings, n, seed), step)
    return seconds / n, result


def on_csp(n, seed, tables=False):
    """Beside tables, its readings are made by numpy too."""
    from datetime import datetime, timedelta

    import csp

    @csp.node
    def mean(reading: csp.ts[object]) -> csp.ts[object]:
        with csp.state():
            s_states = {}
        return reading[0], _advance(s_states, reading[0], reading[1])

    @csp.node
    def sink(pair: csp.ts[object], result: object):
        with csp.state():
            s_count = 0
            s_total = 0.0
        with csp.stop():
            result.extend((s_count, s_total))
        s_count += 1
        s_total += pair[1]

    start, result, epoch = perf_counter(), [], datetime(2026, 1, 1)
    if tables:
        places, values = _columns(np.arange(n))
        pairs = zip(np.array(sensors(seed), object)[places].tolist(), values.tolist(), strict=True)
    else:
        pairs = _readings(n, seed)
    times = np.datetime64(epoch, "ns") + np.arange(n).astype("timedelta64[us]")
    ticks = times, np.fromiter(pairs, object, n)
    csp.run(
        lambda: sink(mean(csp.curve(object, ticks)), result),
        starttime=epoch,
        endtime=timedelta(hours=1),
    )
    return (perf_counter() - start) / n, result


def plain_loop(n, seed):
    start, states, count, total = perf_counter(), {}, 0, 0.0
    for key, value in _readings(n, seed):
        count += 1
        total += _advance(states, key, value)
    return (perf_counter() - start) / n, [count, total]


if __name__ == "__main__":
    main(globals())
