"""The experiments of a calibration. They run on the nodes, so this imports none of the host."""

from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, Final

from granules.wire.codec import LARGE

SIZES: Final = (64, 4 << 10, LARGE - 8, LARGE, 120 << 10, 8 * LARGE, 1 << 20, 8 << 20, 32 << 20)
"""Under `LARGE` a value travels inside a frame, and up to 120 KiB it lies whole on a board. The
largest are out of the caches.
"""

G_SIZE: Final = 1 << 20
LOAD: Final = 8 << 20
BATCH: Final = 0.0015
TOO_SLOW: Final = 0.008
ORDER: Final = 640


def nothing(ctx: Any) -> None:
    pass


class Idle:
    def nothing(self, ctx: Any) -> None:
        pass


def imports(ctx: Any) -> float:
    start = perf_counter()
    import numpy  # noqa: F401

    return perf_counter() - start


def has_board(ctx: Any) -> bool:
    """Whether all members are on one island."""
    gang = ctx.seat.gang
    return len({gang.job.plan.islands[rank] for rank in gang.plan.ranks}) == 1


def _timed(ctx: Any, step: Callable[[], object]) -> float:
    """The median of three batches of `step`, as the slowest member saw them."""

    def batch(count: int) -> float:
        ctx.sync()
        start = perf_counter()
        for _ in range(count):
            step()
        return float(ctx.allreduce(perf_counter() - start, "max")) / count

    count = max(1, min(int(BATCH / max(min(batch(1), batch(1)), 1e-7)), 500))
    return sorted(batch(count) for _ in range(3))[1]


def rate(ctx: Any) -> float:
    """Seconds for a flop of a matrix product, while all members compute."""
    import numpy as np

    a, b, out = np.ones((3, ORDER, ORDER))
    times = []
    for _ in range(2):
        ctx.sync()
        start = perf_counter()
        np.matmul(a, b, out=out)
        ctx.sync()
        times.append(perf_counter() - start)
    return min(times) / (2 * ORDER**3)


def level(ctx: Any) -> dict[Any, float]:
    """The seconds of each kind of superstep. Two members try every size, and others only one."""
    import numpy as np

    def shift(value: Any, times: int = 1) -> None:
        for _ in range(times):
            ctx.send((ctx.index + 1) % ctx.size, value)
        ctx.sync()

    found: dict[Any, float] = {"l": _timed(ctx, ctx.sync), "flop": rate(ctx)}
    for size in SIZES if ctx.size == 2 else (G_SIZE,) if ctx.size > 2 else ():
        value = np.ones(size // 8)
        found["exchange", size] = _timed(ctx, partial(shift, value))
        if ctx.size == 2:
            found["reduce", size] = _timed(ctx, partial(ctx.allreduce, value))
            found["gather", size] = _timed(ctx, partial(ctx.allgather, value))
        if size >= 8 * LARGE and found["exchange", size] > TOO_SLOW:
            break
    if ctx.size == 2:
        found["pieces"] = _timed(ctx, partial(shift, np.ones(LARGE // 8), 8))
    return found


def alone(ctx: Any) -> dict[str, float]:
    """Seconds for a word read from a board, and for a byte written to a file and read from it."""
    import tempfile

    import numpy as np

    words, lines = memoryview(bytes(1 << 17)).cast("q"), range(0, 1 << 14, 16)
    start = perf_counter()
    for line in lines:
        if words[line]:
            break
    found = {"entry": (perf_counter() - start) / len(lines)}
    block = np.ones(LOAD, np.uint8)
    with tempfile.TemporaryFile(prefix="granules-") as file:
        start = perf_counter()
        file.write(block.data)
        file.flush()
        found["write"] = (perf_counter() - start) / LOAD
        file.seek(0)
        start = perf_counter()
        file.read()
        found["read"] = (perf_counter() - start) / LOAD
    return found


def produce(ctx: Any) -> Any:
    import numpy as np

    return np.ones(LOAD, np.uint8)


def consume(ctx: Any) -> None:
    ctx.read("values")
