"""The `tcp` transport: mutual TLS between machines, and shared memory within each.

A link opens on first use and carries frames both ways. If two ranks call each other at once there
are two links; each sends on the first that it had, so frames stay in order. A caller's first frame
names both ranks, and until its handshake is done it is a stranger, of which only so many are kept.

A node of `granules node` has no port of its own. The server reads a route from each caller, and
passes the connection in through a doorway.
"""

import errno
import selectors
import socket
import ssl
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from math import inf
from time import monotonic
from typing import Any, Final, NamedTuple

from granules.plugin import system
from granules_transports.framing import Spares
from granules_transports.shm.transport import ShmTransport
from granules_transports.tcp.link import Link, tune
from granules_transports.tcp.tls import Credentials, random_credentials

MOST_STRANGERS: Final = 256
_HELLO: Final = struct.Struct("<qq")
_CHECK: Final = 1.0


class Address(NamedTuple):
    """`shm` serves those on the same `machine`, if that is known."""

    host: str
    port: int
    route: bytes = b""
    machine: str | None = None
    shm: Any = None


class TcpTransport(ShmTransport):
    """`public` and `doorway` come from a launcher. Without them it listens on loopback."""

    level = "network"

    @classmethod
    def prepare(cls, timeout: float) -> dict[str, Any]:
        return {"credentials": random_credentials(), "timeout": timeout}

    @staticmethod
    def board(address: Address) -> str | None:
        return address.machine

    def __init__(
        self,
        rank: int,
        credentials: Credentials,
        timeout: float,
        public: Address | None = None,
        doorway: str | None = None,
    ) -> None:
        super().__init__(rank)
        self._credentials, self._timeout = credentials, timeout
        self._spares = Spares()
        self._remote: dict[int, Address] = {}
        self._links: set[Link] = set()
        self._senders: dict[int, Link] = {}
        self._callers: dict[Link, None] = {}  # strangers, oldest first
        self._check_at = inf
        if public is None or doorway is None:
            self._port = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
            public = Address(*self._port.getsockname())
            self.watch(self._port, self._take_callers)
        else:
            self._port = system.local_socket()
            self._port.connect(doorway)
            self._port.sendall(public.route)
            self.watch(self._port, self._take_passed)
        self.address = public._replace(shm=self.address)

    def connect(self, rank: int, address: Address) -> None:
        if address.machine is not None and address.machine == self.address.machine:
            super().connect(rank, address.shm)
        else:
            self._remote[rank] = address

    def send(self, rank: int, frame: bytes, buffers: Sequence[Any] = ()) -> None:
        if (link := self._senders.get(rank)) is None:
            if rank not in self._remote:
                super().send(rank, frame, buffers)
                return
            if (link := self._dial(rank)) is None:
                return
        link.put(frame, buffers)
        if link.wants_write != link.watched_for_room:
            self._aim(link)

    def wait(self, timeout: float | None) -> None:
        super().wait(_CHECK if self._links and (timeout is None or timeout > _CHECK) else timeout)

    def close(self) -> None:
        for link in self._links:
            with suppress(OSError):  # unread bytes would turn the close into a reset
                while socket.socket.recv(link.sock, 1 << 20):
                    pass
        super().close()
        self._links, self._senders, self._callers = set(), {}, {}

    @cached_property
    def _client(self) -> ssl.SSLContext:
        return self._credentials.context(server=False)

    @cached_property
    def _server(self) -> ssl.SSLContext:
        return self._credentials.context(server=True)

    def glance(self) -> None:
        super().glance()
        if self._links:  # their frames show only in the selector
            self.glance_at = 0.0
            if (now := monotonic()) >= self._check_at:
                self._check(now)

    def _check(self, now: float) -> None:
        self._check_at = now + _CHECK
        self._spares.trim(now)
        for link in list(self._links):
            if link in self._links:
                with suppress(OSError):
                    if link.deadline < now:
                        self._serve(link)  # this process may have been too busy to look
                    if link in self._links and (link.deadline < now or link.is_cut(self._timeout)):
                        self._fail(link)

    def _dial(self, rank: int) -> Link | None:
        if rank in self.lost:
            return None
        host, port, route, *_ = self._remote[rank]
        try:
            sock = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError:
            self.lose(rank)
            return None
        sock.setblocking(False)
        link = self._senders[rank] = Link(sock, self._spares, monotonic() + self._timeout)
        link.rank, link.dialling, link.wants_write = rank, (route, self._client), True
        link.put(_HELLO.pack(self.rank, rank), ())
        self._add(link)
        if sock.connect_ex((host, port)) not in (0, errno.EINPROGRESS, errno.EWOULDBLOCK):
            self._fail(link)
            return None
        self._aim(link)
        return link

    def _add(self, link: Link) -> None:
        tune(link.sock, self._timeout)
        self._links.add(link)
        self.watch(link.sock, partial(self._serve, link))
        self.glance_at, self._check_at = 0.0, min(self._check_at, monotonic() + _CHECK)
        self.stir()

    def _aim(self, link: Link) -> None:
        link.watched_for_room = link.wants_write
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if link.wants_write else 0)
        self.selector.modify(link.sock, events, self.selector.get_key(link.sock).data)
        if link.wants_write:
            self.stir()  # not every selector shows a change to a thread that waits in it

    def _take_callers(self) -> None:
        with suppress(OSError):
            for _ in range(MOST_STRANGERS // 4):
                self._admit(self._port.accept()[0])

    def _take_passed(self) -> None:
        """Only a node server passes connections, and none runs on Windows."""
        with suppress(BlockingIOError):
            for _ in range(MOST_STRANGERS // 4):
                data, fds, _, _ = socket.recv_fds(self._port, 1, 1)  # type: ignore[attr-defined,unused-ignore]
                if not data:
                    self.drop(self._port)
                    return
                for fd in fds:
                    self._admit(socket.socket(fileno=fd))

    def _admit(self, sock: socket.socket) -> None:
        if len(self._callers) >= MOST_STRANGERS:
            self._fail(next(iter(self._callers)))
        sock.set_inheritable(False)
        sock.setblocking(False)
        # A real caller may be busy in C for long, so only other strangers push a stranger out.
        link = Link(sock, self._spares, inf)
        try:
            link.start_tls(self._server, server=True)
            self._add(link)
        except OSError:
            link.sock.close()
        else:
            self._callers[link] = None

    def _serve(self, link: Link) -> None:
        if link not in self._links:
            return
        try:
            if not link.secure:
                self._open_up(link)
            if link.secure:
                if link.backlog:
                    link.move_on()
                link.wants_write = bool(link.backlog)
                link.read()
            broken = False
        except (OSError, MemoryError):
            broken = True
        if frames := link.parser.frames:
            if link.rank is None and not self._identify(link, frames.pop(0)[0]):
                broken = True
            elif link.rank is not None:
                self._arrivals += [(link.rank, *frame) for frame in frames]
            frames.clear()
        if broken:
            self._fail(link)
        elif link.wants_write != link.watched_for_room:
            self._aim(link)

    def _open_up(self, link: Link) -> None:
        if link.dialling is not None:
            if not link.is_connected():
                return
            link.deadline = inf  # the machine answers, though its node may be busy
            serve: Callable[[], None] = self.selector.unregister(link.sock).data
            try:
                link.finish_dialling()
            finally:
                if link.sock.fileno() >= 0:
                    self.watch(link.sock, serve)
                    link.watched_for_room = False
        link.handshake()

    def _identify(self, link: Link, hello: bytes) -> bool:
        caller, called = _HELLO.unpack(hello) if len(hello) == _HELLO.size else (-1, -1)
        if called != self.rank or caller in self.lost:
            return False
        del self._callers[link]
        link.rank = caller
        self._senders.setdefault(caller, link)
        return True

    def _fail(self, link: Link) -> None:
        if link in self._links:
            self._links.remove(link)
            self._callers.pop(link, None)
            if link.sock.fileno() >= 0:
                self.drop(link.sock)
            if link.rank is not None:
                self.lose(link.rank)

    def lose(self, rank: int) -> None:
        self._senders.pop(rank, None)
        for link in [link for link in self._links if link.rank == rank]:
            self._serve(link)
            self._fail(link)
        super().lose(rank)
