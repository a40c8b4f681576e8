"""Each module is one way of doing the work, and each function in it one workload.

A contender runs in a process of its own, where its function is called once for each row. That
returns its figure, in seconds unless the workload says otherwise, and a result that must be the
same for every contender. A figure of None stands for the time of the whole process.
"""

import json
import sys
from contextlib import ExitStack
from itertools import cycle, islice, pairwise
from time import perf_counter

BATCH = 1000
_open = ExitStack()


def main(functions):
    """Calls the function that the command line names for each row, and prints what it returns."""
    function, failed = functions[sys.argv[1]], False
    with _open:
        for row, options in json.loads(sys.argv[2]):
            try:
                if (outcome := function(**options)) is not None:
                    print("OUTCOME", json.dumps([row, *outcome]), flush=True)
            except Exception:  # the other rows are still worth having
                sys.excepthook(*sys.exc_info())
                failed = True
    sys.exit(failed)


def closed_at_end(manager):
    """Enters a context that lasts until the last row is done."""
    return _open.enter_context(manager)


def timed(function, *args, **kwargs):
    start = perf_counter()
    value = function(*args, **kwargs)
    return perf_counter() - start, value


def each(step, n):
    """The mean time of `step()` after a warm-up, and what it last returned."""
    for _ in range(max(n // 10, 1)):
        step()
    start = perf_counter()
    for _ in range(n):
        last = step()
    return (perf_counter() - start) / n, last


def messages(n):
    """Of 100 bytes. Those of a batch differ, since pickle would send one object only once."""
    return islice(cycle([b"%100d" % number for number in range(BATCH)]), n)


def batches(n):
    """The same in lists, for a peer that does not batch by itself as Granules does."""
    source = messages(n)
    return iter(lambda: list(islice(source, BATCH)), [])


def count_each(batch):
    """A receiver's work, which visits each message."""
    count = 0
    for _ in batch:
        count += 1
    return count


def points(count, part=0, parts=1):
    """A share of the same points for everyone, and the same first centroids."""
    import numpy as np

    rng = np.random.default_rng(0)
    rows = rng.random((count, 8))
    return rows[count * part // parts : count * (part + 1) // parts], rows[:16].copy()


def punctuality(times, period, figure):
    """A figure of timers that each give their start and their ticks, and the count of ticks."""
    if figure == "spacing":
        found = max(abs(b - a - period) for own in times for a, b in pairwise(own[1:]))
    else:
        late = sorted(t - own[0] - n * period for own in times for n, t in enumerate(own) if n)
        found = late[len(late) * 99 // 100]
    return found, sum(len(own) - 1 for own in times)


def submit_many(executor, n):
    """The time for each of many calls that do nothing, all submitted and then all awaited."""

    def burst():
        futures = [executor.submit(abs, -1) for _ in range(n // 10)]
        return sum(future.result() for future in futures)

    seconds, total = each(burst, 10)
    return seconds / (n // 10), total
