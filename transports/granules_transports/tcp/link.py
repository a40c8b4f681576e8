"""One TLS connection that carries frames both ways, and never waits."""

import errno
import os
import socket
import ssl
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Final

from granules.plugin import Segment, system
from granules_transports.framing import HEAD, Parser, Spares, heading

RECORD: Final = 16384  # the most that TLS hands over at once
BLOCKED: Final = (ssl.SSLWantReadError, ssl.SSLWantWriteError)
_READS: Final = 256  # in one go, so that a fast peer cannot keep a node to itself


def tune(sock: socket.socket, timeout: float) -> None:
    """No delay for small frames, and probes that find a peer which has vanished in silence."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    system.keep_alive(sock, pause=min(max(1, round(timeout / 5)), 3600), probes=4)


class Link:
    """`sock` is plain while it connects, and a TLS socket from the handshake on."""

    def __init__(self, sock: socket.socket, spares: Spares, deadline: float) -> None:
        self.sock: Any = sock
        self.rank: int | None = None  # of a caller, unknown until its first frame
        self.deadline = deadline  # for connecting, or for a caller to prove itself
        self.spares, self.parser = spares, Parser(spares)
        self.backlog: deque[memoryview] = deque()
        self.secure = self.wants_write = self.watched_for_room = False
        self.dialling: tuple[bytes, ssl.SSLContext] | None = None

    def start_tls(self, context: ssl.SSLContext, server: bool) -> None:
        self.sock = context.wrap_socket(self.sock, server, do_handshake_on_connect=False)

    def is_connected(self) -> bool:
        if code := self.sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(code, os.strerror(code))
        try:
            self.sock.getpeername()
        except OSError:
            return False
        return True

    def finish_dialling(self) -> None:
        assert self.dialling is not None
        (route, context), self.dialling = self.dialling, None
        if route and self.sock.send(route) != len(route):
            raise OSError(errno.EPIPE, "the connection closed")
        self.start_tls(context, server=False)

    def handshake(self) -> None:
        try:
            self.sock.do_handshake()
        except BLOCKED as blocked:
            self.wants_write = isinstance(blocked, ssl.SSLWantWriteError)
        else:
            self.secure, self.wants_write = True, False

    def put(self, frame: bytes, buffers: Sequence[Any]) -> None:
        if not buffers and len(frame) <= 4 * RECORD:
            self._write(HEAD.pack(len(frame), 0) + frame, True)
            return
        views = [memoryview(buffer) for buffer in buffers]
        self._write(heading(frame, views) + frame, True)
        for buffer, view in zip(buffers, views, strict=True):
            self._write(view, isinstance(buffer, bytes | Segment))

    def move_on(self) -> None:
        backlog = self.backlog
        while backlog:
            if rest := self._send(backlog[0]):
                backlog[0] = rest
                return
            backlog.popleft()

    def read(self) -> None:
        """Parses what has arrived. It leaves nothing inside TLS, where a selector cannot see it."""
        sock, parser = self.sock, self.parser
        try:
            for _ in range(_READS):
                if (target := parser.target) is not None and len(target) >= RECORD:
                    count = sock.read(len(target), target)
                    parser.filled(count)
                else:
                    data = sock.read(RECORD)
                    count = len(data)
                    parser.feed(data)
                if not count:
                    raise ConnectionResetError
                if count < RECORD and parser.target is None:  # asking again costs an exception
                    return
        except BLOCKED:
            return

    def is_cut(self, timeout: float) -> bool:
        """Whether data has gone unacknowledged for that long.

        A socket option could tell that too, but it also ends a link whose reader is merely busy.
        """
        return system.unanswered(self.sock) > timeout

    def _write(self, data: bytes | memoryview, constant: bool) -> None:
        rest = self._send(data) if self.secure and not self.backlog else memoryview(data)
        if rest:
            if not constant:
                kept = self.spares.take(len(rest))
                kept[:] = rest
                rest = kept
            self.backlog.append(rest)
            self.wants_write |= self.secure

    def _send(self, data: bytes | memoryview) -> memoryview | None:
        """Sends what fits, and returns the rest."""
        try:
            while data and (sent := self.sock.send(data)) < len(data):
                data = memoryview(data)[sent:]
        except BLOCKED:
            return memoryview(data)
        except OSError:  # reading will show the loss, after what the peer had sent
            with suppress(OSError):
                socket.socket.shutdown(self.sock, socket.SHUT_RDWR)
        return None
