"""Conjugate gradients for Poisson's equation on a grid: `python cg.py [SIZE]`.

It solves A x = b, where A is the five-point Laplacian with zero edges, and never stores A. Each
member of a gang owns a band of rows. An iteration is one halo exchange and two all-reduces, which
give every member the same bits, so all of them leave the loop together.
"""

import sys

import numpy as np

from granules import Runtime


def laplacian(ctx, band):
    """This member's rows of A times the vector whose rows here are `band`."""
    above, below = ctx.index - 1, ctx.index + 1
    if above >= 0:
        ctx.send(above, band[0])
    if below < ctx.size:
        ctx.send(below, band[-1])
    u = np.pad(band, 1)
    for sender, row in ctx.sync(senders=True):
        u[0 if sender == above else -1, 1:-1] = row
    return 4 * band - u[:-2, 1:-1] - u[2:, 1:-1] - u[1:-1, :-2] - u[1:-1, 2:]


def iterate(ctx, b, tolerance, most):
    residual = np.array_split(b, ctx.size)[ctx.index].astype(float)
    x, direction = np.zeros_like(residual), residual.copy()
    squared = ctx.allreduce(np.vdot(residual, residual))
    enough = tolerance**2 * squared
    for iteration in range(most + 1):
        if squared <= enough:
            return x, iteration
        image = laplacian(ctx, direction)
        length = squared / ctx.allreduce(np.vdot(direction, image))
        x += length * direction
        residual -= length * image
        before, squared = squared, ctx.allreduce(np.vdot(residual, residual))
        direction = residual + squared / before * direction
    raise ArithmeticError(f"no convergence in {most} iterations")


def solve(rt, b, tolerance=1e-10, most=10_000, members=None):
    """The solution, in the shape of the grid `b`, and the iterations that it took."""
    size = min(members or rt.cores, len(b))
    bands, iterations = zip(*rt.bsp(iterate, rt.share(b), tolerance, most, size=size), strict=True)
    return np.vstack(bands), iterations[0]


if __name__ == "__main__":
    size = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    with Runtime() as rt:
        x, iterations = solve(rt, np.full((size, size), 1 / (size + 1) ** 2))
    print(f"peak {x.max():.6f} after {iterations} iterations")
