"""What one member does in a step as its gang grows, on a node for each member. Nothing is timed.

Calls are those that Python's profiler sees, less those made while waiting. A compiled build hides
the engine's own, so take them from a plain one. Bytes are those that numpy writes, by a copy or a
fold. To see them this goes behind the public API, and has the engine use a counting kind of array.
"""

import sys
from functools import cache

import numpy as np

from benchmarks.contenders import closed_at_end, main
from granules import Runtime
from granules.node.gang import members, records


class Counted(np.ndarray):
    written = 0

    def __setitem__(self, where, value):
        Counted.written += self[where].nbytes
        super().__setitem__(where, value)

    def copy(self):
        Counted.written += self.nbytes
        return super().copy()

    def __array_ufunc__(self, ufunc, method, *inputs, out=()):
        result = getattr(ufunc, method)(*map(np.asarray, (*inputs, *out)))
        Counted.written += result.nbytes
        return out[0] if out else result.view(Counted)


def _steps(ctx, kind):
    small, large, row = (np.ones(shape).view(kind) for shape in [(16, 8), 1 << 17, 1 << 10])
    sides = dict.fromkeys([(ctx.index - 1) % ctx.size, (ctx.index + 1) % ctx.size], row)
    return {
        "empty superstep": ctx.sync,
        "allreduce 16x8": lambda: ctx.allreduce(small, "max", out=small),
        "allreduce 1MB": lambda: ctx.allreduce(large, "max", out=large),
        "halo 8KB": lambda: ctx.exchange(sides),
    }


def _calls(step):
    count, waiting, wait = 0, False, getattr(members.Seat.wait, "__code__", None)

    def hook(frame, event, _):
        nonlocal count, waiting
        if frame.f_code is wait and event in ("call", "return"):
            waiting = event == "call"
        count += not waiting and event in ("call", "c_call")

    sys.setprofile(hook)
    step()
    sys.setprofile(None)
    return count - 1  # that last call


def _bytes(step):
    before = Counted.written
    step()
    return Counted.written - before


def _program(ctx, step, unit):
    count, kind = (_calls, np.ndarray) if unit == "calls" else (_bytes, Counted)
    records.NUMPY.load()
    records.NUMPY.ndarray = kind
    take = _steps(ctx, kind)[step]
    return min(count(take) for _ in range(4))


@cache
def _runtime(nodes):
    return closed_at_end(Runtime(nodes=nodes))


def scaling(nodes, step, unit, size):
    """The most that any member took, as the least over a few steps.

    The last to arrive at a barrier also makes a call for each other node. That is left out.
    """
    counts = _runtime(nodes).bsp(_program, step, unit, size=size, placement=list(range(size)))
    return max(counts), None


if __name__ == "__main__":
    main(globals())
