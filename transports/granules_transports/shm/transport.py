"""The `shm` and `shared_memory` transports: rings between the processes of one machine.

Each rank listens on a Unix socket, or on Windows a loopback port. A link opens on first use: the
sender connects, proves that it knows the random token in the receiver's address, and passes it a
ring. Polling reads memory only. Sockets are looked at once a millisecond, and are what a rank
sleeps on, so others can join them in the selector.
"""

import errno
import os
import selectors
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from math import inf
from typing import Any, Final

from granules.plugin import Arrival, Segment, Transport, system
from granules.plugin.system import monotonic
from granules_transports.shm.link import GREETING, Inbound, Outbound
from granules_transports.shm.ring import ASLEEP, FRAME, LONGEST, SIZE, fence

_GLANCE: Final = 0.001


class ShmTransport(Transport):
    level = "shared memory"

    @staticmethod
    def board(address: Any) -> str | None:
        return "this machine"

    def __init__(self, rank: int) -> None:
        super().__init__(rank)
        self._token = os.urandom(32)
        self._listener, self._name = system.listen_locally()
        self.address: Any = (self._name, self._token)
        self._alarm, self._button = socket.socketpair()
        self._button.setblocking(False)
        self.selector = system.selector(self.stir)
        self._addresses: dict[int, Any] = {}
        self._out: dict[int, Outbound] = {}
        self._in: tuple[Inbound, ...] = ()
        self._strangers: dict[socket.socket, None] = {}  # connected, and yet to greet
        self._behind: set[Outbound] = set()
        self.lost: set[int] = set()
        self._arrivals: list[Arrival] = []
        self._events: list[tuple[selectors.SelectorKey, int]] | None = None
        self.glance_at = 0.0
        self._trim_at = inf
        self._asleep = False
        self.watch(self._listener, self._accept)
        self.watch(self._alarm, None)

    def connect(self, rank: int, address: Any) -> None:
        self._addresses[rank] = address

    def send(self, rank: int, frame: bytes, buffers: Sequence[Any] = ()) -> None:
        link = self._out.get(rank) or self._open(rank)
        if link is None:
            return
        if buffers or len(frame) > LONGEST:
            link.put_large(frame, buffers)
            if link.trim_at < self._trim_at:
                self._trim_at = link.trim_at
                self.stir()
        elif link.backlog or not link.ring.write(FRAME, frame):
            link.backlog.append((FRAME, frame))
        elif link.ring.words[ASLEEP]:
            link.ring_bell()
        if link.backlog and link not in self._behind:
            self._behind.add(link)
            self.stir()

    def poll(self) -> Sequence[Arrival]:
        arrivals = self._arrivals
        for link in self._in:
            ring = link.ring
            if ring.words[ring.at]:
                # A lone small frame is what latency is about, and this saves it three calls.
                if (frame := ring.read_frame()) is not None:
                    arrivals.append((link.rank, frame, ()))
                if ring.words[ring.at]:
                    self._drain(link)
        if self._behind:
            self._move_on()
        if monotonic() >= self.glance_at:
            self.glance()
        if not arrivals:
            return ()
        self._arrivals = []
        return arrivals

    def wait(self, timeout: float | None) -> None:
        self._asleep = True
        links = self._in
        for link in links:
            link.ring.words[ASLEEP] = 1
        fence()  # see `Ring.write`
        if not self._arrivals and not any(link.ring.words[link.ring.at] for link in links):
            # A writer that is behind looks again soon, which spares the reader a bell of its own.
            soon = _GLANCE if self._behind else self._trim_at - monotonic()
            soon = min(soon, inf if timeout is None else timeout, 86_400)
            self._events = events = self.selector.select(max(soon, 0))
            if any(key.data is None for key, _ in events):
                self._alarm.recv(4096)
            self.glance_at = 0.0
        for link in links:
            link.ring.words[ASLEEP] = 0
        self._asleep = False

    def wake(self) -> None:
        with suppress(OSError):  # pressed often enough already, or closed
            self._button.send(b".")

    def close(self) -> None:
        self._button.close()
        for key in list(self.selector.get_map().values()):
            key.fileobj.close()  # type: ignore[union-attr]
        self.selector.close()
        for link in self._in:
            link.close()
        self._in, self._out, self._behind, self._events = (), {}, set(), None
        self._arrivals.clear()
        system.forget_listener(self._name)

    def stir(self) -> None:
        """Makes a thread in `wait` look again, as what it waits for has changed."""
        if self._asleep:
            self.wake()

    def watch(self, sock: socket.socket, on_ready: Callable[[], None] | None) -> None:
        sock.setblocking(False)
        self.selector.register(sock, selectors.EVENT_READ, on_ready)

    def drop(self, sock: socket.socket) -> None:
        self.selector.unregister(sock)
        sock.close()

    def glance(self) -> None:
        now = monotonic()
        self.glance_at = now + _GLANCE
        events, self._events = self._events, None
        if events is None:
            if self._asleep:  # the sleeper watches the sockets, and must get its own bells
                return
            events = self.selector.select(0)
        for key, _ in events:
            if key.data is not None and key.fileobj.fileno() >= 0:  # type: ignore[union-attr]
                key.data()
        if events:
            self.stir()
        if now >= self._trim_at:
            for link in self._out.values():
                if now >= link.trim_at:
                    link.trim()
                    if link.backlog:
                        self._behind.add(link)
            self._trim_at = min((link.trim_at for link in self._out.values()), default=inf)

    def _move_on(self) -> None:
        for link in list(self._behind):
            link.move_on()
            if not link.backlog:
                self._behind.remove(link)

    def _drain(self, link: Inbound) -> None:
        try:
            link.drain(self._arrivals)
        except OSError:
            self._in = tuple(other for other in self._in if other is not link)
            self.drop(link.sock)
            link.close()
            self.lose(link.rank)
        if link.took_bells:
            link.took_bells = False
            self.stir()

    def _open(self, rank: int) -> Outbound | None:
        if rank in self.lost:
            return None
        name, token = self._addresses[rank][:2]
        sock = system.local_socket()
        try:
            sock.settimeout(5)
            sock.connect(name)
            link = self._out[rank] = Outbound(sock, token, self.rank, self.segment)
        except OSError as error:
            if error.errno == errno.ENOSPC:  # the peer is not to blame, though it is lost to us
                import logging

                logging.getLogger("granules").error("%s", error.strerror)
            sock.close()
            self.lose(rank)
            return None
        self.watch(sock, partial(self.lose, rank))  # the reader never writes, so this is its end
        return link

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                sock, _ = self._listener.accept()
                if len(self._strangers) >= system.MOST_UNGREETED:
                    oldest = next(iter(self._strangers))
                    del self._strangers[oldest]
                    self.drop(oldest)
                self._strangers[sock] = None
                self.watch(sock, partial(self._greet, sock))
                self._greet(sock)

    def _greet(self, sock: socket.socket) -> None:
        if sock not in self._strangers:  # `_lose` has greeted it since its event was collected
            return
        try:
            data, fds = system.receive_memory(sock, GREETING.size)
        except BlockingIOError:
            return
        except OSError:
            data, fds = b"", []
        del self._strangers[sock]
        token, rank, name = GREETING.unpack(data.ljust(GREETING.size, b"\0"))
        # A wrong guess gets one try for each connection, and no answer to time.
        if token == self._token and rank not in self.lost:
            self._admit_ring(sock, rank, fds.pop() if fds else name.rstrip(b"\0").decode())
        else:
            self.drop(sock)
        for fd in fds:
            os.close(fd)

    def _admit_ring(self, sock: socket.socket, rank: int, handle: Any) -> None:
        try:
            link = Inbound(sock, rank, Segment(handle, SIZE))
        except OSError:  # a ring that goes by name has gone with its writer
            self.drop(sock)
            self.lose(rank)
            return
        self._in += (link,)
        self.selector.modify(sock, selectors.EVENT_READ, partial(self._listen, link))
        self.stir()

    def _listen(self, link: Inbound) -> None:
        if not link.listen():
            self.lose(link.rank)

    def lose(self, rank: int) -> None:
        """Reports a peer lost, after all that it managed to send."""
        self._accept()
        for sock in list(self._strangers):
            self._greet(sock)
        if rank in self.lost:
            return
        self.lost.add(rank)
        for link in self._in:
            if link.rank == rank:
                with suppress(OSError):
                    link.drain(self._arrivals)
                self.drop(link.sock)
                link.close()
        self._in = tuple(link for link in self._in if link.rank != rank)
        if out := self._out.pop(rank, None):
            self._behind.discard(out)
            self.drop(out.sock)
        self._arrivals.append((rank, None, ()))
        self.stir()


class SharedMemoryTransport(ShmTransport):
    """The same, over segments from `multiprocessing.shared_memory`."""

    def __init__(self, rank: int) -> None:
        super().__init__(rank)
        system.sweep_memory()

    def segment(self, size: int) -> Segment:
        return Segment.create(size, portable=True)

    def lose(self, rank: int) -> None:
        super().lose(rank)
        system.sweep_memory()

    def close(self) -> None:
        super().close()
        system.sweep_memory()
