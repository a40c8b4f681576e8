"""Sends and receives one process's MPI messages, for all the transports in that process.

Every message starts with a head, and all heads come through one standing receive:

    | kind | to: box, rank | from: box, rank | size | the body, if it is short |

A longer body follows in pieces under a tag of its own. MPI keeps the order within a tag, so the
pieces meet the receives that their head has posted. A `Box` is one transport's place here. Its
number is never used again, so what is late for one runtime cannot reach the next.
"""

import struct
import threading
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from time import monotonic
from typing import Any, Final, NamedTuple

from granules.plugin import Arrival, Segment
from granules_transports.framing import Spares
from granules_transports.mpi.parcel import unwrap, wrap

FRAME, PARCEL, CLOSED, TAKEN = range(4)
_HEAD: Final = struct.Struct("<6q")
_HEADS, _BODIES = 0, 1
_SHORT: Final = 8000
_PIECE: Final = 1 << 30  # MPI counts in 32 bits
_MOST_SENDS: Final = 256  # to one process: MPI aborts when it runs out of requests
_SLOWEST: Final = 5e8  # bytes a second


class Address(NamedTuple):
    process: int
    box: int


class Box:
    def __init__(self, number: int, rank: int) -> None:
        self.number, self.rank = number, rank
        self.arrivals: list[Arrival] = []
        self.addresses: dict[int, Address] = {}
        self.met: set[int] = set()
        self.lost: set[int] = set()
        # Rung by releasing it. An Event would deadlock if a finalizer rang it from inside itself.
        self.bell = threading.Lock()
        self.bell.acquire()
        self.asleep = False

    def ring(self) -> None:
        if self.bell.locked():
            with suppress(RuntimeError):  # another thread has just rung it
                self.bell.release()


class Post:
    """Its methods are called with `lock` held. `near` are the processes that can map its memory."""

    def __init__(self, mpi: Any, comm: Any, near: set[int]) -> None:
        self.lock = threading.Lock()
        self.process: int = comm.rank
        self.stirred = monotonic()  # when something last moved
        self.hurry_until = 0.0  # a long body moves only while both ends keep calling MPI
        self._comm, self._near, self._status = comm, near, mpi.Status()
        self._boxes: dict[int, Box] = {}
        self._numbers = count()
        self._spares = Spares()
        self._lent: dict[int, deque[list[Segment]]] = defaultdict(deque)
        self._sending: dict[int, tuple[deque[Any], deque[tuple[Any, int]]]] = {}
        self._coming: dict[int, deque[tuple[tuple[int, ...], Any, list[Any]]]] = {}
        self._answers = True
        self._landing = memoryview(bytearray(_HEAD.size + _SHORT))
        self._listening = comm.Recv_init(self._landing, mpi.ANY_SOURCE, _HEADS)
        self._listening.Start()

    @property
    def under_way(self) -> bool:
        return bool(self._sending or self._coming)

    def open(self, rank: int) -> Box:
        box = Box(next(self._numbers), rank)
        self._boxes[box.number] = box
        return box

    def shut(self, box: Box) -> None:
        if self._boxes.pop(box.number, None):
            for rank in box.met - box.lost:
                process, number = box.addresses[rank]
                self._put(process, _HEAD.pack(CLOSED, number, rank, box.number, box.rank, 0))
            box.arrivals = []

    def send(self, box: Box, rank: int, frame: bytes, buffers: Sequence[Any]) -> None:
        process, number = box.addresses[rank]
        box.met.add(rank)
        self.stirred = monotonic()
        kind, body = FRAME, frame
        if buffers:
            kind, (body, lent) = PARCEL, wrap(frame, buffers, self._spares, process in self._near)
            if lent:
                self._lent[process].append(lent)
        head = _HEAD.pack(kind, number, rank, box.number, box.rank, len(body))
        if len(body) <= _SHORT:
            self._put(process, head + body)
        else:
            self._put(process, head)
            for piece in self._pieces(memoryview(body)):
                self._put(process, piece, _BODIES)

    def move(self) -> None:
        """Moves on what is being sent, and sorts what has come into the boxes."""
        for _ in range(1000):
            if not self._listening.Test(self._status):
                break
            self._take_head(self._status.source)
        if self._sending:
            self._move_out()
        if self._coming:
            self._move_in()

    def tidy(self) -> None:
        self._spares.trim(monotonic())

    def fall_silent(self) -> None:
        """From now on it only receives, so that the job can end with nothing in flight."""
        self._answers = False
        self._boxes.clear()

    def close(self) -> None:
        self._listening.Cancel()
        self._listening.Wait()
        self._listening.Free()

    def _pieces(self, body: memoryview) -> list[memoryview]:
        self.hurry_until = max(self.hurry_until, monotonic() + len(body) / _SLOWEST)
        return [body[at : at + _PIECE] for at in range(0, len(body), _PIECE)]

    def _put(self, process: int, data: Any, tag: int = _HEADS) -> None:
        if queues := self._sending.get(process):
            requests, backlog = queues
            if backlog or len(requests) >= _MOST_SENDS:
                backlog.append((data, tag))
            else:
                requests.append(self._comm.Isend(data, process, tag))
        elif not (request := self._comm.Isend(data, process, tag)).Test():
            self._sending[process] = deque([request]), deque()  # the request holds on to `data`

    def _move_out(self) -> None:
        for process, (requests, backlog) in list(self._sending.items()):
            while requests and requests[0].Test():
                requests.popleft()
                self.stirred = monotonic()
                if backlog:
                    data, tag = backlog.popleft()
                    requests.append(self._comm.Isend(data, process, tag))
            if not requests:
                del self._sending[process]

    def _take_head(self, process: int) -> None:
        head = _HEAD.unpack_from(self._landing)
        size, requests = head[-1], []
        body: Any
        if size <= _SHORT:
            body = self._landing[_HEAD.size : _HEAD.size + size].tobytes()
        else:
            body = self._spares.take(size)
            requests = [self._comm.Irecv(piece, process, _BODIES) for piece in self._pieces(body)]
        self._listening.Start()
        if requests or process in self._coming:
            self._coming.setdefault(process, deque()).append((head, body, requests))
        else:
            self._deliver(process, head, body)

    def _move_in(self) -> None:
        for process, queue in list(self._coming.items()):
            while queue and all(request.Test() for request in queue[0][2]):
                self._deliver(process, *queue.popleft()[:2])
            if not queue:
                del self._coming[process]

    def _deliver(self, process: int, head: tuple[int, ...], body: Any) -> None:
        kind, number, rank, their_number, their_rank, _ = head
        self.stirred = monotonic()
        if kind == TAKEN:
            self._lent[process].popleft()
            return
        frame: bytes | None = None
        buffers: Sequence[Any] = ()
        if kind == FRAME:
            frame = bytes(body)
        elif kind == PARCEL and self._answers:
            frame, buffers = unwrap(body)
            if any(isinstance(buffer, Segment) for buffer in buffers):
                self._put(process, _HEAD.pack(TAKEN, 0, 0, 0, 0, 0))
        if (box := self._boxes.get(number)) is None:
            if kind != CLOSED and self._answers:
                self._put(process, _HEAD.pack(CLOSED, their_number, their_rank, number, rank, 0))
        elif their_rank not in box.lost:
            if kind == CLOSED:
                box.lost.add(their_rank)
            elif their_rank not in box.met:
                box.met.add(their_rank)
                box.addresses[their_rank] = Address(process, their_number)
            box.arrivals.append((their_rank, frame, buffers))
            if box.asleep:
                box.ring()
