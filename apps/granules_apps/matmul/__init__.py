"""Matrix multiplication, as a BSP program or as maps that wake when their data arrives."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, TypeAlias

import granules
from granules_apps.arrays import open_npy
from granules_apps.matmul.matrices import InFile, Matrix, Problem, destination
from granules_apps.matmul.plans import MOST_MAPS, InPlacePlan, RingPlan, StreamPlan
from granules_plugins.datasets.paths import compressed

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from granules import Calibration, Prediction, Runtime

__all__ = ["gains_from_nodes", "matmul", "predict"]

SMALL_STREAM = 1 << 30
"""The multiply-adds that maps on threads are done with before nodes would be up."""

Given: TypeAlias = "str | os.PathLike[str] | ArrayLike"


def matmul(
    a: Given,
    b: Given,
    runtime: Runtime | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    mode: str = "bsp",
    maps: int | None = None,
    progress: Callable[[int], object] | None = None,
) -> Matrix:
    """`a @ b`, for matrices or vectors that are arrays or .npy files.

    With `out`, the product is saved there, whole or not at all, and returned mapped read-only.
    `mode` is "bsp", or "stream" with at most `maps` maps. `progress` is called with a percentage.
    Without a `runtime` it starts one of its own. Bad input raises `DatasetError`.
    """
    _check(mode, maps)
    path = None if out is None else os.path.expanduser(out)
    problem = Problem(a, b, path)
    show = progress or (lambda percent: None)
    with destination(problem, path) as product:
        file = product if isinstance(product, InFile) else None
        if problem.m and problem.k and problem.n:
            with granules.Runtime() if runtime is None else nullcontext(runtime) as rt:
                # Maps compute as they are fed, so most of their progress is in the feeding.
                fed, done = 90 if mode == "stream" else 0, 0
                plan = _plan(problem, rt, mode, maps)
                job = plan.submit(rt, file, lambda share: show(int(fed * share)))
                try:
                    for tile in job:
                        if tile.values is not None:
                            product.put(tile.row, tile.column, tile.values)
                        done += tile.cells
                        show(fed + (100 - fed) * done // (problem.m * problem.n))
                finally:
                    job.cancel()
    if isinstance(product, InFile):
        return open_npy(product.name)
    return product.array.reshape(problem.shape)


def predict(
    a: Given,
    b: Given,
    runtime: Runtime,
    *,
    to_file: bool = False,
    mode: str = "bsp",
    maps: int | None = None,
    calibration: Calibration | None = None,
) -> Prediction:
    """The time that `matmul` would take, with the start of the runtime."""
    _check(mode, maps)
    problem = Problem(a, b)
    calibration = calibration or runtime.calibrate()
    if not (problem.m and problem.k and problem.n):
        return calibration.predict([])
    return _plan(problem, runtime, mode, maps).predict(runtime, calibration, to_file)


def gains_from_nodes(a: str, b: str, mode: str) -> bool:
    """Whether processes would multiply two files sooner than threads.

    numpy multiplies outside the interpreter's lock, so only many maps have a use for processes.
    """
    if mode != "stream":
        return False
    if compressed(a) or compressed(b):
        return True
    problem = Problem(a, b)
    return bool(problem.m * problem.k * problem.n > SMALL_STREAM)


def _check(mode: str, maps: int | None) -> None:
    if mode not in ("bsp", "stream"):
        raise ValueError(f"mode is 'bsp' or 'stream', not {mode!r}")
    if maps is not None and mode != "stream":
        raise ValueError("maps goes with mode='stream'")
    if maps is not None and not (hasattr(maps, "__index__") and 1 <= maps <= MOST_MAPS):
        raise ValueError(f"maps must be a whole number from 1 to {MOST_MAPS:,}, not {maps!r}")


def _plan(
    problem: Problem, rt: Runtime, mode: str, maps: int | None
) -> InPlacePlan | RingPlan | StreamPlan:
    if mode == "stream":
        return StreamPlan(problem, maps, rt.cores)
    # Where BLAS will not spread a product over its node's cores, each core needs a member.
    serial = "1" in (os.environ.get(f"{name}_NUM_THREADS") for name in ("OMP", "OPENBLAS", "MKL"))
    spreads = problem.dtype.char in "fdFD" and not serial
    members = rt.nodes if spreads else max(rt.cores, rt.nodes)
    here = set(rt.machines) == {"localhost"}
    return InPlacePlan(problem, members) if here else RingPlan(problem, members)
