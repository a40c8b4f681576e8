"""Diffusion in a periodic cube, with a 3-D halo exchange: `python halo.py [SIZE] [STEPS]`.

The members of a gang form a 3-D grid, and each owns a block of the cube. In each step it swaps its
six faces with its neighbours, and waits for no other member.
"""

import sys

import numpy as np

from granules import Runtime

ALPHA = 0.1  # diffusivity * dt / dx², which is stable up to 1/6
INSIDE = (slice(1, -1),) * 3


def grid(members):
    """Three factors of the number of members, which are close to each other."""
    sides = [1, 1, 1]
    while members > 1:
        primes = (n for n in range(members, 1, -1) if all(n % m for m in range(2, n)))
        factor = next(prime for prime in primes if members % prime == 0)
        sides[sides.index(min(sides))] *= factor
        members //= factor
    return sides


def layer(axis, at):
    return (*INSIDE[:axis], at, *INSIDE[axis + 1 :])


def diffuse_block(ctx, cube, steps):
    sides = grid(ctx.size)
    here = np.array(np.unravel_index(ctx.index, sides))
    block = tuple(
        slice(length * at // side, length * (at + 1) // side)
        for length, at, side in zip(cube.shape, here, sides, strict=True)
    )
    u = np.pad(cube[block].astype(float), 1)  # with a rim of halos
    faces = {}  # by neighbour, which lies on several sides where the grid is narrow
    for axis, unit in enumerate(np.eye(3, dtype=int)):
        for way in -1, 1:
            neighbour = int(np.ravel_multi_index(here + way * unit, sides, mode="wrap"))
            faces.setdefault(neighbour, []).append((axis, way))
    for _ in range(steps):
        going = {
            neighbour: tuple(u[layer(axis, 1 if way < 0 else -2)] for axis, way in shared)
            for neighbour, shared in faces.items()
        }
        for neighbour, coming in ctx.exchange(going).items():
            # Its lower face, which it sends first, is this block's upper halo.
            halos = sorted(faces[neighbour], key=lambda face: (face[0], -face[1]))
            for (axis, way), face in zip(halos, coming, strict=True):
                u[layer(axis, 0 if way < 0 else -1)] = face
        around = sum(u[layer(axis, at)] for axis in range(3) for at in (slice(-2), slice(2, None)))
        u[INSIDE] = ALPHA * around + (1 - 6 * ALPHA) * u[INSIDE]
    return block, u[INSIDE]


def diffuse(rt, cube, steps, members=None):
    """The cube after that many steps."""
    members = members or rt.cores
    while any(side > length for side, length in zip(grid(members), cube.shape, strict=True)):
        members -= 1  # so that no block is empty
    result = np.empty(cube.shape)
    for block, values in rt.bsp(diffuse_block, rt.share(cube), steps, size=members):
        result[block] = values
    return result


if __name__ == "__main__":
    size = int(sys.argv[1]) if len(sys.argv) > 1 else 64
    steps = int(sys.argv[2]) if len(sys.argv) > 2 else 200
    cube = np.zeros((size, size, size))
    cube[0, 0, 0] = 1
    with Runtime() as rt:
        cube = diffuse(rt, cube, steps)
    print(f"peak {cube.max():.6f} of {cube.sum():.6f}")
