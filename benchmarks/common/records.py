"""Small records, each with a key and a number to sum."""

from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple


class Shape(NamedTuple):
    """`make(i)` gives record i, whose key is `keys[i % 1000]`."""

    keys: list
    make: Callable
    number: Callable
    key: Callable | None


def sensors(seed):
    return [f"sensor-{1000 * seed + n}" for n in range(1000)]


def shaped(shape, seed):
    import numpy as np

    keys = sensors(seed)
    forms = {
        "tuple": (lambda i: (keys[i % 1000], i, 0.5), lambda r: r[1], itemgetter(0)),
        "dict": (
            lambda i: {"sensor": keys[i % 1000], "t": i, "v": 0.5},
            lambda r: r["t"],
            itemgetter("sensor"),
        ),
        "array": (lambda i: np.full(16, float(i)), lambda r: r.item(0), None),
    }
    return Shape(keys, *forms[shape])


def summing(number, dataset=None):
    """A task that reports the sum of what it receives, or of what it reads from that dataset."""
    from granules import Task

    class Sum(Task):
        total = 0

        def run(self, ctx):
            self.total += sum(map(number, ctx.read(dataset) if dataset else ctx.receive()))
            if ctx.inputs_ended:
                ctx.report(self.total)

    return Sum()
