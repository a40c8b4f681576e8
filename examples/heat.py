"""The heat equation on a square plate, with halo exchange: `python heat.py [SIZE] [STEPS]`.

The plate's top edge is held at 1 and the others at 0. Each member of a gang owns a band of rows. In
each superstep it sends its first and last rows to its neighbours, and takes one explicit step.
"""

import sys

import numpy as np

from granules import Runtime, Task

ALPHA = 0.2  # diffusivity * dt / dx², which is stable up to 0.25
BLOCK = 16_000  # cells that are updated together, so that they stay in the cache


class Band(Task):
    def __init__(self, size, steps):
        self.size, self.steps = size, steps

    def setup(self, ctx):
        rows = self.size * (ctx.index + 1) // ctx.size - self.size * ctx.index // ctx.size
        self.now = np.full((rows + 2, self.size + 2), 0.0)  # with a rim of halos and edges
        if ctx.index == 0:
            self.now[0] = 1
        self.next = self.now.copy()

    def run(self, ctx):
        above, below = ctx.index - 1, ctx.index + 1
        for _ in range(self.steps):
            if above >= 0:
                ctx.send(above, self.now[1])
            if below < ctx.size:
                ctx.send(below, self.now[-2])
            for sender, row in ctx.sync(senders=True):
                self.now[0 if sender == above else -1] = row
            self.step()
        ctx.report((ctx.index, self.result()))

    def step(self):
        height = max(BLOCK // self.size, 1)
        for top in range(0, len(self.now) - 2, height):
            u = self.now[top : top + height + 2]
            around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
            new = ALPHA * around + (1 - 4 * ALPHA) * u[1:-1, 1:-1]
            self.next[top + 1 : top + 1 + len(new), 1:-1] = new
        self.now, self.next = self.next, self.now

    def result(self):
        return self.now[1:-1, 1:-1]


def heat(rt, size, steps, members=None):
    """The temperatures inside the plate, `size` by `size`, after that many steps."""
    job = rt.submit(Band(size, steps), instances=min(members or rt.cores, size), gang=True)
    bands = dict(job.result())
    return np.vstack([bands[index] for index in range(len(bands))])


if __name__ == "__main__":
    size = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    steps = int(sys.argv[2]) if len(sys.argv) > 2 else 2000
    with Runtime() as rt:
        print(f"mean temperature {heat(rt, size, steps).mean():.6f}")
