"""The operands and the timing of the collectives, which Granules and MPI share.

A case is a collective and a size, such as "allgather 1MB". In an all-to-all, each member gets that
size from each. Broadcasts take turns as the root, so that the root cannot run ahead.
"""

import statistics
from time import perf_counter

import numpy as np

DOUBLES = {"scalar": 1, "1KB": 1 << 7, "8KB": 1 << 10, "64KB": 1 << 13}
DOUBLES |= {"1MB": 1 << 17, "16MB": 1 << 21, "32MB": 1 << 22}


def operands(kind, size, index):
    """What one of two members gives, and the array that takes the result."""
    value = np.arange(DOUBLES[size], dtype=float) + index + 1
    if kind == "halo":
        grid = np.tile(value, (66, 1))
        grid[-2] += 2
        return grid, grid
    out = np.zeros((2, len(value)) if kind in ("allgather", "alltoall") else len(value))
    return np.array([value, value + 2]) if kind == "alltoall" else value, out


def time_cases(cases, batch, index, make_step, slowest):
    """Each case's seconds, and the sum of its result.

    `make_step(kind, value, out)` gives a function of the root. `slowest` is a maximum over members.
    """
    seconds, sums = {}, {}
    for case in cases:
        kind, size = case.split()
        step = make_step(kind, *operands(kind, size, index))
        seconds[case] = _paced(step, batch, slowest)
        sums[case] = float(np.sum(step(1)))
    return seconds, sums


def _paced(step, batch, slowest):
    """The median of five batches of at least `batch` seconds."""

    def run(pairs):
        start = perf_counter()
        for _ in range(pairs):
            step(0)
            step(1)
        return slowest(perf_counter() - start)

    pairs = 1
    run(pairs)
    while run(pairs) < batch:
        pairs *= 2
    return statistics.median(run(pairs) for _ in range(5)) / (2 * pairs)
