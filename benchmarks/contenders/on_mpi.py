"""mpi4py on two ranks, unless a workload has `ranks`. Rank 0 gives the outcome."""

from time import perf_counter

import numpy as np
from mpi4py import MPI

from benchmarks.contenders import batches, count_each, each, main, messages
from benchmarks.contenders.collectives import operands, time_cases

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


def _step(kind, value, out):
    me, other = world.rank, 1 - world.rank

    def halo(_):
        world.Sendrecv(value[1], other, 0, out[-1], other, 0)
        world.Sendrecv(value[-2], other, 1, out[0], other, 1)
        return out

    def broadcast(root):
        mine = value if root == me else out
        return world.Bcast(mine, root) or mine

    return {
        "allreduce": lambda _: world.Allreduce(value, out) or out,
        "broadcast": broadcast,
        "allgather": lambda _: world.Allgather(value, out) or out,
        "alltoall": lambda _: world.Alltoall(value, out) or out,
        "halo": halo,
    }[kind]


def collectives(cases, batch):
    outcome = time_cases(cases, batch, world.rank, _step, lambda t: world.allreduce(t, MPI.MAX))
    return outcome if first else None


def allreduce_memory(ranks):
    """Of the ranks, without their launcher."""
    from benchmarks.contenders.usage import peak_memory

    assert world.size == ranks
    value, out = operands("allreduce", "16MB", world.rank)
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
    from benchmarks.contenders.lloyd import iterate

    def total(part):
        world.Allreduce(MPI.IN_PLACE, part)
        return part

    outcome = iterate(count, n, world.rank, world.size, total)
    return outcome if first else None


if __name__ == "__main__":
    main(globals())
