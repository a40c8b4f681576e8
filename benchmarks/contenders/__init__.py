"""Each module is one way of doing the work, and each function in it one workload.

A function runs in a process of its own. It returns its figure, in seconds unless the workload says
otherwise, and a result that must be the same for every contender.
"""

import json
import sys
from itertools import pairwise
from time import perf_counter

PAYLOAD = b"x" * 100


def main(functions):
    """Calls the function that the command line names, and prints what it returns."""
    outcome = functions[sys.argv[1]](**json.loads(sys.argv[2]))
    if outcome is not None:
        print("OUTCOME", json.dumps(outcome), flush=True)


def each(step, n):
    """The mean time of `step()` after a warm-up, and what it last returned."""
    for _ in range(max(n // 10, 1)):
        step()
    start = perf_counter()
    for _ in range(n):
        last = step()
    return (perf_counter() - start) / n, last


def points(count, part=0, parts=1):
    """A share of the same points for everyone, and the same first centroids."""
    import numpy as np

    rng = np.random.default_rng(0)
    rows = rng.random((count, 8))
    return rows[count * part // parts : count * (part + 1) // parts], rows[:16].copy()


def spacing(times, period):
    """The worst error in the spacing of any timer's rounds, and how many rounds there were."""
    worst = max(abs(b - a - period) for own in times for a, b in pairwise(own))
    return worst, sum(map(len, times))
