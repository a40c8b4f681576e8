"""Matrix multiplication by SUMMA, on groups of rows and columns: `python summa.py [SIZE]`.

The members of a gang form a 2-D grid, and each owns a block of A, of B and of their product. Panel
by panel, A is broadcast along the grid's rows and B down its columns, and each member adds their
product to its block.
"""

import sys
from itertools import pairwise
from math import isqrt

import numpy as np

from granules import Runtime


def cuts(length, parts):
    return [length * part // parts for part in range(parts + 1)]


def share_of(length, group):
    return slice(*cuts(length, group.size)[group.index : group.index + 2])


def panel(group, block, length, start, end):
    """The rows `start` to `end` of a matrix whose rows the group's members share."""
    edges = cuts(length, group.size)
    owner = int(np.searchsorted(edges, start, "right")) - 1
    mine = block[start - edges[owner] : end - edges[owner]] if owner == group.index else None
    return group.broadcast(mine, root=owner)


def multiply_block(ctx, a, b):
    width = max(n for n in range(1, isqrt(ctx.size) + 1) if ctx.size % n == 0)
    row, column = ctx.split(ctx.index // width), ctx.split(ctx.index % width)
    rows, columns, inner = share_of(len(a), column), share_of(b.shape[1], row), len(b)
    a, b = a[rows, share_of(inner, row)], b[share_of(inner, column), columns]  # its own blocks
    c = np.zeros((len(a), b.shape[1]), np.result_type(a, b))
    for start, end in pairwise(sorted({*cuts(inner, row.size), *cuts(inner, column.size)})):
        c += panel(row, a.T, inner, start, end).T @ panel(column, b, inner, start, end)
    return (rows, columns), c


def summa(rt, a, b, members=None):
    """The product `a @ b`."""
    if a.shape[1] != len(b):
        raise ValueError(f"matrices of shapes {a.shape} and {b.shape} have no product")
    c = np.empty((len(a), b.shape[1]), np.result_type(a, b))
    for block, values in rt.bsp(multiply_block, rt.share(a), rt.share(b), size=members):
        c[block] = values
    return c


if __name__ == "__main__":
    size = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    a, b = np.random.default_rng(0).random((2, size, size))
    with Runtime() as rt:
        print(f"trace {summa(rt, a, b).trace():.6f}")
