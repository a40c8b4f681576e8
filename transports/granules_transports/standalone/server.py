"""The server behind `granules node`: starts fresh nodes for each host, and passes callers to them.

One thread meets all strangers, and never waits for any. Each costs a socket and a handshake's
buffers, and is pushed out by newer ones. None has a deadline, since a real node may call and then
be busy in C for long. A host that has proved itself gets a thread.
"""

import os
import selectors
import socket
import ssl
import threading
from contextlib import suppress
from typing import Any, Final

from granules import GranulesError, usable_cores
from granules.plugin import system
from granules_transports.standalone.protocol import ROUTE_SIZE, SERVER, split_address
from granules_transports.standalone.session import Doors, Session
from granules_transports.tcp.tls import derive, find_secret
from granules_transports.versions import versions

MOST_STRANGERS: Final = 512


class _Stranger:
    def __init__(self, sock: socket.socket) -> None:
        self.sock: Any = sock
        self.route = b""


class Server:
    """Listens once it is made. `serve` runs it until `stop`, which a signal handler may call."""

    def __init__(
        self,
        listen: str = "127.0.0.1:7400",
        secret: str | os.PathLike[str] | None = None,
        nodes: int | None = None,
        machine: str | None = None,
    ) -> None:
        if why := system.lacks("`granules node`"):
            raise GranulesError(why)
        self._context = derive(find_secret(secret)).context(server=True)
        host, port = split_address(listen, "127.0.0.1")
        cores = usable_cores()
        self.nodes = nodes or cores
        self._hello = {
            "id": os.urandom(8).hex(),
            "machine": machine,  # servers that name the same one join their nodes by memory
            "versions": versions(),
            "cores": cores,
            "nodes": self.nodes,
        }
        try:
            family, *_, where = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            self._port = socket.create_server(where, family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            raise GranulesError(f"cannot listen on {listen}: {error.strerror}") from None
        host, port = self._port.getsockname()[:2]
        self.address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self._doorway, name = system.listen_locally()
        self._doors = Doors(name)
        self._alarm, self._button = socket.socketpair()
        self._selector = selectors.DefaultSelector()
        self._strangers: dict[_Stranger, None] = {}
        self._most_strangers = min(MOST_STRANGERS, system.file_limit() // 2)  # hosts need some too
        self._sessions: list[Session] = []

    def serve(self) -> None:
        for sock in self._port, self._doorway, self._alarm:
            sock.setblocking(False)
            self._selector.register(sock, selectors.EVENT_READ)
        try:
            while self._turn():
                pass
        finally:
            for key in list(self._selector.get_map().values()):
                key.fileobj.close()  # type: ignore[union-attr]
            self._selector.close()
            self._button.close()
            for session in self._sessions:
                session.interrupt()
            for session in self._sessions:
                session.thread.join()
            system.forget_listener(self._doors.name)

    def stop(self) -> None:
        with suppress(OSError):
            self._button.send(b".")

    def _turn(self) -> bool:
        for key, _ in self._selector.select():
            if key.fileobj is self._alarm:
                return False
            if key.data is None:
                self._accept(self._port if key.fileobj is self._port else self._doorway)
            elif key.data in self._strangers:
                try:
                    self._meet(key.data)
                except OSError:
                    self._dismiss(key.data)
        return True

    def _accept(self, listener: socket.socket) -> None:
        if len(self._strangers) >= self._most_strangers:
            self._dismiss(next(iter(self._strangers)))
        try:
            stranger = _Stranger(listener.accept()[0])
        except BlockingIOError:
            return
        except OSError:  # out of descriptors
            if self._strangers:
                self._dismiss(next(iter(self._strangers)))
            else:
                threading.Event().wait(0.05)
            return
        stranger.sock.setblocking(False)
        self._strangers[stranger] = None
        self._selector.register(stranger.sock, selectors.EVENT_READ, stranger)

    def _meet(self, stranger: _Stranger) -> None:
        if len(stranger.route) < ROUTE_SIZE:
            if not (data := stranger.sock.recv(ROUTE_SIZE - len(stranger.route))):
                raise ConnectionResetError
            stranger.route += data
            if len(stranger.route) < ROUTE_SIZE:
                return
            if stranger.sock.family == socket.AF_UNIX:
                self._doors.open(stranger.route, self._release(stranger))
                return
            if stranger.route != SERVER:
                self._doors.pass_in(stranger.route, self._release(stranger))
                return
            self._selector.unregister(stranger.sock)
            stranger.sock = self._context.wrap_socket(stranger.sock, True, False)
            self._selector.register(stranger.sock, selectors.EVENT_READ, stranger)
        try:
            stranger.sock.do_handshake()
        except ssl.SSLWantReadError:
            self._selector.modify(stranger.sock, selectors.EVENT_READ, stranger)
        except ssl.SSLWantWriteError:
            self._selector.modify(stranger.sock, selectors.EVENT_WRITE, stranger)
        else:
            session = Session(self._release(stranger), self._hello, self._doors)
            self._sessions = [*(s for s in self._sessions if s.thread.is_alive()), session]
            session.thread.start()

    def _release(self, stranger: _Stranger) -> Any:
        del self._strangers[stranger]
        with suppress(KeyError, ValueError):  # its socket failed while it was being wrapped
            self._selector.unregister(stranger.sock)
        return stranger.sock

    def _dismiss(self, stranger: _Stranger) -> None:
        self._release(stranger).close()
