"""mpi4py on two ranks, unless a workload has `ranks`. Rank 0 gives the outcome."""

from time import perf_counter

import numpy as np
from mpi4py import MPI

from benchmarks.contenders import batches, count_each, each, main, messages

world = MPI.COMM_WORLD
first = world.rank == 0


def superstep(n):
    seconds, _ = each(world.Barrier, n)
    return (seconds, None) if first else None


def allreduce(n):
    array = np.full((16, 8), world.rank + 1.0)
    seconds, total = each(lambda: world.allreduce(array), n)
    return (seconds, total.sum()) if first else None


def allreduce_buffer(n):
    array, total = np.full((16, 8), world.rank + 1.0), np.empty((16, 8))
    seconds, _ = each(lambda: world.Allreduce(array, total), n)
    return (seconds, total.sum()) if first else None


def round_trip(n, size=100):
    payload = b"x" * size

    def ping():
        world.send(payload, 1)
        return world.recv(source=1)

    seconds, answer = each(ping if first else lambda: world.send(world.recv(source=0), 0), n)
    return (seconds, len(answer)) if first else None


def allreduce_memory(ranks, length):
    """Of the ranks, without their launcher."""
    from benchmarks.common.usage import peak_memory

    assert world.size == ranks
    value, out = np.arange(length) + float(world.rank), np.zeros(length)
    for _ in range(3):
        world.Allreduce(value, out)
    peak = world.allreduce(peak_memory())
    return (peak, float(out.sum())) if first else None


def stream(n):
    world.Barrier()
    if not first:
        for batch in batches(n):
            world.send(batch, 0)
        return None
    start, count = perf_counter(), 0
    while count < n:
        count += count_each(world.recv(source=1))
    return (perf_counter() - start) / n, count


def stream_singly(n):
    world.Barrier()
    if not first:
        for message in messages(n):
            world.send(message, 0)
        return None
    start, count = perf_counter(), 0
    for _ in range(n):
        world.recv(source=1)
        count += 1
    return (perf_counter() - start) / n, count


def kmeans(count, n):
    from benchmarks.common.lloyd import iterate

    def total(part):
        world.Allreduce(MPI.IN_PLACE, part)
        return part

    outcome = iterate(count, n, world.rank, world.size, total)
    return outcome if first else None


if __name__ == "__main__":
    main(globals())
