"""Tests that `test_mpi_jobs.py` runs on rank 0 of an MPI job."""

import os
import time

import numpy as np
import psutil
import pytest

from granules import GranulesError, Runtime
from granules.testing import TransportSuite
from granules_transports.mpi.transport import MpiTransport

pytestmark = pytest.mark.usefixtures("loopback_only")


class TestMpi(TransportSuite):
    transport = MpiTransport


def pids(rt):
    return rt.bsp(lambda ctx: os.getpid(), size=rt.nodes)


def test_runtimes_that_are_open_together_have_ranks_of_their_own():
    with Runtime(nodes=1) as first, Runtime() as rest:
        assert len({os.getpid(), *pids(first), *pids(rest)}) == 2 + rest.nodes
        with pytest.raises(GranulesError, match="close the Runtime that has the others"):
            Runtime()


def test_a_runtime_may_still_ask_for_plain_processes():
    with Runtime(nodes=1, launcher="process") as rt:
        assert psutil.Process(pids(rt)[0]).ppid() == os.getpid()


def test_idle_ranks_sleep_with_a_runtime_and_without():
    def busiest():
        time.sleep(0.2)
        before = [sum(rank.cpu_times()[:2]) for rank in ranks]
        time.sleep(1)
        return max(sum(r.cpu_times()[:2]) - was for r, was in zip(ranks, before, strict=True))

    with Runtime() as rt:
        ranks = [psutil.Process(pid) for pid in (os.getpid(), *pids(rt))]
        assert busiest() < 0.1
    assert busiest() < 0.1


def test_large_arrays_cross_between_all_ranks_at_once():
    def swap(ctx):
        parts = [np.full(1 << 19, 10.0 * ctx.index + to) for to in range(ctx.size)]
        return [part.mean() for part in ctx.alltoall(parts)]

    with Runtime(nodes=3) as rt:
        assert rt.bsp(swap, size=3) == [[0, 10, 20], [1, 11, 21], [2, 12, 22]]
