"""The dashboard's own server, on loopback. The token is the first part of each path.

`http.server` parses the requests. Its accept loop is not used: that polls, looks up this machine's
name, and cannot end the connections that a browser leaves open.
"""

import selectors
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from typing import Any, Final

from granules.host.dashboard.site import NO_TOKEN, Response, Site, refusal, response
from granules.model.errors import GranulesError

MOST_CONNECTIONS: Final = 128  # past which the oldest is dropped
IDLE: Final = 40.0  # seconds that a connection may send nothing


class Server:
    def __init__(self, site: Site, port: int) -> None:
        try:
            self._listener = socket.create_server(("127.0.0.1", port))
        except OSError as error:
            raise GranulesError(
                f"the dashboard cannot listen on port {port}: choose another, or 0 for any free "
                f"one ({error.strerror})"
            ) from None
        self._listener.setblocking(False)
        self.site, self.port = site, int(self._listener.getsockname()[1])
        self.address = f"http://127.0.0.1:{self.port}/{site.token}/"
        self._bell, self._ear = socket.socketpair()
        self._closed = threading.Event()
        self._thread = _start(self._accept)

    def close(self) -> None:
        self._closed.set()
        self._bell.send(b"!")
        self._thread.join()
        for one in self._listener, self._bell, self._ear:
            one.close()

    def answer(self, method: str, target: str, host: str) -> Response:
        if refused := refusal(method, host):
            return refused
        path, _, query = target.partition("?")
        if path == "/healthz":
            return self.site.answer("healthz", "")
        token, slash, name = path[1:].partition("/")
        if not self.site.admits(token):
            return NO_TOKEN
        return self.site.answer(name, query) if slash else response(307, b"", Location=f"{path}/")

    def _accept(self) -> None:
        served: list[tuple[socket.socket, threading.Thread]] = []
        with selectors.DefaultSelector() as selector:
            for one in self._listener, self._ear:
                selector.register(one, selectors.EVENT_READ)
            while selector.select() and not self._closed.is_set():
                try:
                    connection, _ = self._listener.accept()
                except OSError:  # the client has left, or no descriptor is free
                    self._closed.wait(0.1)
                    continue
                served = [one for one in served if one[1].is_alive()]
                if len(served) >= MOST_CONNECTIONS:
                    _drop(*served.pop(0))
                served.append((connection, _start(self._serve, connection)))
        for connection, thread in served:
            _drop(connection, thread)

    def _serve(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            _Handler(connection, ("127.0.0.1", 0), self)  # type: ignore[arg-type]


class _Handler(BaseHTTPRequestHandler):
    server: Any
    protocol_version, timeout, disable_nagle_algorithm = "HTTP/1.1", IDLE, True

    def do_GET(self) -> None:
        hosts = self.headers.get_all("Host", [])
        status, headers, body = self.server.answer(self.command, self.path, ",".join(hosts))
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        if status != 200 or "Content-Length" in self.headers:  # a body is never read
            self.send_header("Connection", "close")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """Nothing is logged, as each path holds the token."""


def _start(target: Any, *args: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, name="granules-dashboard", daemon=True)
    thread.start()
    return thread


def _drop(connection: socket.socket, thread: threading.Thread) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    thread.join()
