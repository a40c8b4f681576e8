"""Sums in windows of event time, over 1,000 keys that each have a reading a second.

Readings are up to two seconds out of order, and pause after each half minute, which ends a session.
The result is the number of windows and the sum of the squares of their values.
"""

from datetime import UTC, datetime, timedelta
from functools import partial
from operator import add, itemgetter

from benchmarks.common import warm
from benchmarks.common.records import sensors
from benchmarks.contenders import main, timed
from benchmarks.harness.workload import EXTRA, Contender, Row, Workload

SIZE, STEP, GAP, LATENESS = 60, 10, 5, 2  # seconds
ORIGIN, BURST, PAUSE = 1_700_000_000_000, 30_000, 20_000  # milliseconds
ROUND = 20_000  # of the readings of both sources


def workloads(size):
    layouts = {"1 worker": (1, 1), "2 workers": (1, 2), "2 processes": (2, 1)}
    peers = [
        Contender(
            f"Bytewax, {name}, batches of {batch:,}",
            __name__,
            "bytewax",
            {"processes": processes, "workers": workers, "batch": batch},
            most=0.5,
        )
        for name, (processes, workers) in layouts.items()
        for batch in (10_000, 100_000)
    ]
    rows = [
        Row(f"{shape}, {times}", {"shape": shape, "times": times}, group=EXTRA, rehearsal="all")
        for times in ("seconds", "datetimes")
        for shape in ("tumbling", "sliding", "session")
    ]
    contenders = [Contender("Granules", __name__, "granules"), *peers]
    options = {"n": size.of(500_000), "seed": size.seed}
    yield Workload("windows", "Keyed windows, for each record", options, contenders, rows=rows)


def _readings(numbers, keys, times):
    """Pairs of a key and a record, which is a time and a value."""
    for i in numbers:
        time = (_earliest(i) + i * 7919 % 1999) / 1000
        if times == "datetimes":
            time = datetime.fromtimestamp(time, UTC)
        yield keys[i % 1000], (time, i % 97)


def _earliest(i):
    return ORIGIN + i + i // BURST * PAUSE


def _fold(total, record):
    return total + record[1]


def graph(shape, times, n, seed):
    from granules import Graph, Schedule, Task
    from granules.operators import Session, Sliding, Tumbling, Windows

    keys = sensors(seed)

    def source(ctx):
        low, emit = ctx.round * ROUND, ctx.emit
        numbers = range(low + ctx.index, min(low + ROUND, n), ctx.size)
        for key, record in _readings(numbers, keys, times):
            emit(record, key)
        ctx.advance_watermark(_earliest(low + ROUND) / 1000)

    class Sink(Task):
        count = total = 0

        def run(self, ctx):
            windows = ctx.receive()
            self.count += len(windows)
            self.total += sum([window.value**2 for window in windows])
            if ctx.inputs_ended:
                ctx.report((self.count, self.total))

    shapes = {"tumbling": Tumbling(SIZE), "sliding": Sliding(SIZE, STEP), "session": Session(GAP)}
    made = Graph()
    sources = made.add(source, 2, schedule=Schedule(count=-(-n // ROUND)))
    windows = made.add(Windows(shapes[shape], itemgetter(0), int, _fold, add), 2)
    made.connect(sources, windows, route="key")
    made.connect(windows, made.add(Sink(), 2), route="same")
    return made


def granules(shape, times, n, seed):
    rt, job = warm.runtime(), graph(shape, times, n, seed)
    seconds, parts = timed(lambda: rt.submit(job).result())
    return seconds / n, [sum(column) for column in zip(*parts, strict=True)]


def bytewax(shape, times, n, seed, processes, workers, batch):
    """`fold_window` at its quickest: records are not sorted, and the system clock is never read."""
    from bytewax.operators import windowing

    from benchmarks.common import dataflow

    def seconds(count):
        return timedelta(seconds=count)

    def converted(record):
        return datetime.fromtimestamp(record[0], UTC)

    keys, epoch = sensors(seed), datetime.fromtimestamp(0, UTC)
    time = itemgetter(0) if times == "datetimes" else converted
    clock = windowing.EventClock(time, seconds(LATENESS), lambda: epoch, lambda _: None)
    windower = {
        "tumbling": partial(windowing.TumblingWindower, seconds(SIZE), epoch),
        "sliding": partial(windowing.SlidingWindower, seconds(SIZE), seconds(STEP), epoch),
        "session": partial(windowing.SessionWindower, seconds(GAP)),
    }[shape]()

    def step(stream):
        return windowing.fold_window("sum", stream, clock, windower, int, _fold, add, False).down

    def records(index, size):
        return _readings(range(index, n, size), keys, times)

    def total(items):
        return sum([value**2 for _, (_, value) in items])

    took, *result = dataflow.run(processes, records, step, workers, batch, total)
    return took / n, result


if __name__ == "__main__":
    main(globals())
