"""The `mpi` launcher: rank 0 gives orders, and each other rank is one node at a time."""

import ctypes
import logging
import os
import pickle
import signal
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from math import inf
from time import monotonic, sleep
from typing import Any, Final, NoReturn

from granules import GranulesError
from granules.plugin import Launcher, NodeHandle, NodeOrder, Place
from granules_transports.mpi import world
from granules_transports.mpi.post import Address
from granules_transports.mpi.transport import MpiTransport
from granules_transports.versions import require_same

PATIENCE: Final = 10.0
_DISMISSED: Final = b""


class _Ranks:
    """Rank 0's account of the others. Orders use the first box of each process."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.line = MpiTransport(0)
        self.others = range(1, len(world.current().seats))
        self.free = set(self.others)
        self.given, self.served = Counter[int](), Counter[int]()
        for process in self.others:
            self.line.connect(process, Address(process, 0))

    def give(self, process: int, order: bytes) -> int:
        with self.lock:
            self.line.send(process, order)
            self.given[process] += 1
            return self.given[process]

    def has_served(self, process: int, turn: int) -> bool:
        with self.lock:
            self.served.update(sender for sender, _, _ in self.line.poll())
            return self.served[process] >= turn


_ranks = cache(_Ranks)


class MpiLauncher(Launcher):
    transport = "mpi"

    def __init__(self) -> None:
        self._processes: list[int] = []

    def open(
        self, nodes: int | Sequence[str] | None, secret: Any, timeout: float
    ) -> Sequence[Place]:
        seats = world.current().seats
        if not world.is_host():
            raise GranulesError("only the script on rank 0 can have nodes on MPI")
        if isinstance(nodes, Sequence):
            raise GranulesError("nodes on MPI are given as a count, and not by address")
        for process, seat in enumerate(seats):
            require_same(f"MPI rank {process} on {seat.machine}", seat.versions)
        ranks = _ranks()
        with ranks.lock:
            free, wanted = sorted(ranks.free), nodes or len(ranks.free) or 1
            if wanted > len(free):
                taken = len(ranks.others) - len(free)
                advice = "close the Runtime that has the others, or " if taken else ""
                raise GranulesError(
                    f"{wanted} nodes are wanted, and the MPI job has ranks free for {len(free)}: "
                    f"{advice}start it with -n {wanted + taken + 1}"
                )
            self._processes = free[:wanted]
            ranks.free -= set(self._processes)
        places, chosen = [], [seats[process] for process in self._processes]
        for machine, cpus, cores, _ in chosen:
            rivals = sum(s.machine == machine and not cpus.isdisjoint(s.cpus) for s in chosen)
            places.append(Place(machine, max(1, cores // rivals), rivals <= cores))
        return places

    def launch(self, order: NodeOrder) -> NodeHandle:
        process = self._processes[order.number]
        return _Turn(process, _ranks().give(process, pickle.dumps(order)))

    def close(self) -> None:
        processes, self._processes = self._processes, []
        if processes:
            with _ranks().lock:
                _ranks().free.update(processes)


class _Turn(NodeHandle):
    """A rank cannot be ended alone. If it is late, its next order waits for it."""

    def __init__(self, process: int, turn: int) -> None:
        self._process, self._turn = process, turn

    def ended(self) -> str | None:
        served = _ranks().has_served(self._process, self._turn)
        return f"stopped on MPI rank {self._process}" if served else None

    def end(self, patience: float) -> None:
        deadline = monotonic() + patience
        while not self.ended() and monotonic() < deadline:
            sleep(0.001)


def begin() -> None:
    """Joins the MPI job. It returns on rank 0 alone, which must call `finish` as its last act."""
    job = world.World()
    if job.post.process:
        _serve(job)
    _ranks()
    if len(job.seats) < 2:
        raise GranulesError(
            "the MPI job has one rank, and so none for nodes: start it with the `mpiexec -n 5` "
            "of the MPI that mpi4py uses"
        )


def finish() -> None:
    if not world.is_host():  # a fork of it
        return
    job, ranks = world.current(), _ranks()
    for process in ranks.others:
        ranks.give(process, _DISMISSED)
    if not job.leave(PATIENCE):
        sys.stdout.flush()
        print(f"Error: a rank was still busy {PATIENCE:g} s after the script", file=sys.stderr)
        job.comm.Abort(1)


def _serve(job: world.World) -> NoReturn:
    for number in signal.SIGINT, signal.SIGTERM:  # they reach every rank, and the host decides
        signal.signal(number, lambda *_: None)
    # `mpiexec` kills a job that a rank has walked out of, but reports that rank's status, even 0.
    leave = os._exit
    os._exit = lambda status: leave(status or int(os.getpid() == job.pid))
    try:
        line = MpiTransport(job.post.process)
        for order in _orders(line):
            _be_node(order)
            line.send(0, b"served")
        job.leave(inf)
    except BaseException:
        traceback.print_exc()
        job.comm.Abort(1)
    # A thread that a task left behind must not hold up the job. MPICH reports to `mpiexec` from
    # C's `exit`: after `os._exit` the other ranks are killed, and the status may be 0.
    impatience = threading.Timer(1, ctypes.PyDLL(None).exit, [0])
    impatience.daemon = True
    impatience.start()
    sys.exit(0)


def _orders(line: MpiTransport) -> Iterator[NodeOrder]:
    while True:
        line.wait(None)
        for _, order, _ in line.poll():
            if not order:
                return
            yield pickle.loads(order)


def _be_node(order: NodeOrder) -> None:
    """Serves an order, and takes back what the node has tied to its host."""
    variables = dict(os.environ)
    os.environ.update(order.variables(variables))
    sys.path[:] = order.path
    streams, finders = (sys.stdout, sys.stderr), list(sys.meta_path)
    handlers = list(logging.root.handlers)
    try:
        order.serve()
    finally:
        sys.stdout, sys.stderr = streams
        os.environ.clear()
        os.environ.update(variables)
        logging.root.handlers[:] = handlers
        sys.meta_path[:] = [
            finder
            for finder in sys.meta_path
            if finder in finders or not type(finder).__module__.startswith("granules.")
        ]
