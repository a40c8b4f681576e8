"""The host's side of each way to multiply: what it submits and publishes, and what that costs."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import ceil, sqrt
from typing import TYPE_CHECKING

import numpy as np

import granules
from granules import NoSubscriber, dataset
from granules_apps.matmul.matrices import InFile, Matrix, Problem
from granules_apps.matmul.tasks import InPlace, Map, Ring, by_columns, part, weigh

if TYPE_CHECKING:
    from granules import Calibration, Job, Prediction, Runtime

MOST_MAPS = 16_000
TILE = 512
PORTION_BYTES = 1 << 20


class InPlacePlan:
    def __init__(self, problem: Problem, members: int) -> None:
        self.problem, self.members = problem, members

    def submit(self, rt: Runtime, file: InFile | None, sent: Callable[[float], object]) -> Job:
        a, b = (factor.path or rt.share(factor.array) for factor in self.problem.factors)
        task = InPlace(a, b, self.problem.dtype, file)
        return rt.submit(task, instances=self.members, gang=True)

    def predict(self, rt: Runtime, calibration: Calibration, to_file: bool) -> Prediction:
        p, members = self.problem, self.members
        m, n = (p.m, p.n / members) if by_columns(p.m, p.n, members) else (p.m / members, p.n)
        product = p.m * p.n * p.dtype.itemsize
        loading = granules.Loading(
            read=sum(f.array.nbytes for f in p.factors if f.path) / members,
            share=sum(f.array.nbytes for f in p.factors if not f.path),
            write=product / members * to_file,
            collect=product * (not to_file),
        )
        step = granules.Step(flops=_flops(rt, p, m, p.k, n))
        return calibration.predict(step, members=members, loading=loading)


class RingPlan:
    def __init__(self, problem: Problem, members: int) -> None:
        self.problem, self.members = problem, members

    def submit(self, rt: Runtime, file: InFile | None, sent: Callable[[float], object]) -> Job:
        p, members, topic = self.problem, self.members, _topic()
        datasets = {"blocks": dataset("stream", f"{topic}.{{index}}")}
        job = rt.submit(Ring(p.m, p.n), instances=members, gang=True, datasets=datasets)
        with _feeding(rt, job, topic):
            for index in range(members):
                stream = rt.stream(f"{topic}.{index}")
                stream.publish(_block(p.a[part(p.m, index, members)]))
                stream.publish(_block(p.b[:, part(p.n, index, members)]))
        return job

    def predict(self, rt: Runtime, calibration: Calibration, to_file: bool) -> Prediction:
        p, members = self.problem, self.members
        flops = _flops(rt, p, p.m / members, p.k, p.n / members)
        steps = [
            granules.Step("shift", flops=flops, bytes=p.b.nbytes / members, repeat=members - 1),
            granules.Step(flops=flops),
        ]
        factors, product = p.a.nbytes + p.b.nbytes, p.m * p.n * p.dtype.itemsize
        loading = granules.Loading(
            read=factors, publish=factors, collect=product, write=product * to_file
        )
        return calibration.predict(steps, members=members, loading=loading)


class StreamPlan:
    """A grid of maps, each with a stream of rows and a stream of columns."""

    def __init__(self, problem: Problem, maps: int | None, cores: int) -> None:
        self.problem = p = problem
        if maps is None:
            maps = min(max(ceil(p.m / TILE) * ceil(p.n / TILE), 4 * cores), MOST_MAPS)
        self.grid = _grid(p.m, p.n, maps)
        self.maps = self.grid[0] * self.grid[1]
        longest = max(ceil(p.m / self.grid[0]), ceil(p.n / self.grid[1]))
        self.portions = ceil(p.k / max(PORTION_BYTES // (longest * p.dtype.itemsize), 64))

    def submit(self, rt: Runtime, file: InFile | None, sent: Callable[[float], object]) -> Job:
        p, (high, wide), topic = self.problem, self.grid, _topic()
        sides = "rows", "columns"
        datasets = {side: dataset("stream", f"{topic}.{side}.{{index}}") for side in sides}
        job = rt.submit(Map(p.m, p.n, self.grid, p.dtype), instances=self.maps, datasets=datasets)
        with _feeding(rt, job, topic):
            for portion in range(self.portions):
                inner = part(p.k, portion, self.portions)
                panels = [_block(p.b[inner, part(p.n, j, wide)]) for j in range(wide)]
                for i in range(high):
                    band = _block(p.a[part(p.m, i, high), inner])
                    for index, panel in enumerate(panels, i * wide):
                        rt.stream(f"{topic}.rows.{index}").publish(band)
                        rt.stream(f"{topic}.columns.{index}").publish(panel)
                    sent((portion * high + i + 1) / (self.portions * high))
        return job

    def predict(self, rt: Runtime, calibration: Calibration, to_file: bool) -> Prediction:
        p, (high, wide) = self.problem, self.grid
        rounds, product = self.maps * self.portions, p.m * p.n * p.dtype.itemsize
        flops = _flops(rt, p, p.m / high, p.k / self.portions, p.n / wide) * rounds / rt.cores
        loading = granules.Loading(
            read=p.a.nbytes + p.b.nbytes,
            publish=p.a.nbytes * wide + p.b.nbytes * high,
            values=2 * rounds + self.maps,
            instances=self.maps,
            collect=product,
            write=product * to_file,
        )
        return calibration.predict(granules.Step(flops=flops), loading=loading)


def _grid(m: int, n: int, maps: int) -> tuple[int, int]:
    """As many tiles as it can, up to `maps`, among the grids whose tiles are nearly square."""
    ideal = min(max(sqrt(maps * m / n), 1), m, maps)
    highs = range(max(int(ideal * 0.9), 1), min(ceil(ideal * 1.1), m, maps) + 1)
    grids = [(high, min(maps // high, n)) for high in highs]
    return max(grids, key=lambda grid: (grid[0] * grid[1], -abs(grid[0] - ideal)))


def _flops(rt: Runtime, problem: Problem, m: float, k: float, n: float) -> float:
    (weight,) = rt.bsp(weigh, (ceil(m), ceil(k), ceil(n)), problem.dtype, size=1)
    return 2 * m * k * n * float(weight)


def _topic() -> str:
    return f"matmul-{os.urandom(8).hex()}"


def _block(view: Matrix) -> Matrix:
    """The array in a form that is sent with no further copy."""
    return np.require(view, view.dtype.newbyteorder("="), ["C", "W"])


@contextmanager
def _feeding(rt: Runtime, job: Job, topic: str) -> Iterator[None]:
    try:
        yield
        rt.stream(f"{topic}.*").close()
    except NoSubscriber:  # the job has failed, and knows why
        job.result()
        raise
    except BaseException:
        job.cancel()
        raise
