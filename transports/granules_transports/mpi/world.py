"""Joins and leaves the MPI job, and finds out where its processes are."""

import os
from contextlib import suppress
from importlib.util import find_spec
from time import monotonic, sleep
from typing import Any, Final, NamedTuple

from granules import GranulesError, usable_cores
from granules.plugin import Segment, system
from granules_transports.mpi.parcel import borrow, lend
from granules_transports.mpi.post import Post
from granules_transports.versions import versions

_MISSING: Final = 'MPI needs mpi4py: run `pip install ".[mpi]"` in a clone of Granules'

_joined: "World | None" = None


class Seat(NamedTuple):
    """Where a process is. `cpus` are those that it is bound to."""

    machine: str
    cpus: frozenset[int]
    cores: int
    versions: dict[str, str]


class World:
    """Every process of the job makes one, at the same time."""

    def __init__(self) -> None:
        global _joined
        self.mpi = mpi = _load()
        self.pid = os.getpid()
        self.comm = mpi.COMM_WORLD.Dup()
        cores = usable_cores()
        cpus = system.allowed_cores() or range(cores)
        self.seats: list[Seat] = self.comm.gather(
            Seat(mpi.Get_processor_name(), frozenset(cpus), cores, versions())
        )
        self.post = Post(mpi, self.comm, self._find_near())
        _joined = self

    def leave(self, patience: float) -> bool:
        """Waits for every process to do the same and ends MPI, or says that some have not."""
        post, barrier, deadline = self.post, None, monotonic() + patience
        with post.lock:
            post.fall_silent()
            while barrier is None or not barrier.Test() or post.under_way:
                if monotonic() > deadline:
                    return False
                post.move()
                if barrier is None and not post.under_way:
                    barrier = self.comm.Ibarrier()
                sleep(0.001)
            post.close()
            self.comm.Free()
            self.mpi.Finalize()
        return True

    def _find_near(self) -> set[int]:
        """The processes that can map this one's segments. A container may keep them from it."""
        local = self.comm.Split_type(self.mpi.COMM_TYPE_SHARED)
        probe = Segment.create(16)
        probe[:] = token = os.urandom(16)
        offers = local.allgather((self.comm.rank, lend(probe), token))
        verdicts = local.alltoall([_can_map(loan, token) for _, loan, token in offers])
        local.Free()
        return {offer[0] for offer, can in zip(offers, verdicts, strict=True) if can}


def is_host() -> bool:
    return _joined is not None and _joined.pid == os.getpid() and _joined.post.process == 0


def current() -> World:
    if _joined is not None and _joined.pid == os.getpid():
        return _joined
    _require_mpi()
    raise GranulesError("nodes on MPI need a start by `mpiexec -n 5 granules mpi script.py`")


def _can_map(loan: bytes, token: bytes) -> bool:
    with suppress(OSError, ValueError):
        return borrow(loan)[:16] == token
    return False


def _require_mpi() -> None:
    if why := system.lacks("MPI"):
        raise GranulesError(why)
    if find_spec("mpi4py") is None:
        raise GranulesError(_MISSING)


def _load() -> Any:
    _require_mpi()
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise GranulesError(
            f"mpi4py finds no MPI ({str(error).splitlines()[0]}): load your cluster's, "
            "or run `pip install mpich`"
        ) from None
    if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
        raise GranulesError("this MPI does not allow threads: MPI_THREAD_SERIALIZED is needed")
    return MPI
