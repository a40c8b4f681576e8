"""One call from the host to workers that are up, and its answer."""

import statistics

import numpy as np

from benchmarks.common import warm
from benchmarks.contenders import main, timed
from benchmarks.harness.workload import Contender, Row, Workload


def workloads(size):
    options = {"length": size.of(1 << 20), "seconds": min(0.3 * size.scale, 0.3)}
    contenders = [
        Contender("Granules", __name__, "granules"),
        Contender("Pool", __name__, "pool"),
        Contender("loky", __name__, "loky"),
    ]
    rows = [
        Row("rt.bsp(noop)", {"call": "both"}, {"Pool": 1.5}),
        Row("rt.bsp(fn, 8MB)", {"call": "array"}),
        Row("rt.submit().result()", {"call": "one"}, {"loky": 1}),
    ]
    yield Workload("calls", "A call on a warm runtime", options, contenders, rows=rows)


def nothing(*_):
    return 1


def second(_, array):
    return float(array[1])


def _median(call, seconds):
    """Of at least seven calls, which take that long together."""
    times, spent = [], 0
    while len(times) < 7 or spent < seconds:
        taken, answers = timed(call)
        times.append(taken)
        spent += taken
    return statistics.median(times), list(answers)


def granules(call, length, seconds):
    rt, array = warm.runtime(), np.arange(float(length))
    calls = {
        "both": lambda: rt.bsp(nothing),
        "array": lambda: rt.bsp(second, array),
        "one": lambda: rt.submit(lambda ctx: ctx.report(1)).result(),
    }
    return _median(calls[call], seconds)


def pool(call, length, seconds):
    workers, array = warm.pool(), np.arange(float(length))
    calls = {
        "both": lambda: workers.map(nothing, (0, 1), 1),
        "array": lambda: workers.starmap(second, [(0, array), (1, array)], 1),
        "one": lambda: [workers.apply(nothing)],
    }
    return _median(calls[call], seconds)


def loky(call, length, seconds):
    executor, array = warm.loky_executor(), np.arange(float(length))
    calls = {
        "both": lambda: list(executor.map(nothing, (0, 1))),
        "array": lambda: list(executor.map(second, (0, 1), (array, array))),
        "one": lambda: [executor.submit(nothing).result()],
    }
    return _median(calls[call], seconds)


if __name__ == "__main__":
    main(globals())
