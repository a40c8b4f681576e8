"""A server's session with one host: starts nodes for it, and ends them when it disconnects."""

import logging
import os
import socket
import sys
import threading
from contextlib import suppress
from typing import IO, Any, Final, cast

from granules.plugin import NodeHandle, NodeOrder, Plugins
from granules_transports.standalone.protocol import hear, say
from granules_transports.tcp.link import tune
from granules_transports.tcp.transport import Address

VANISHED: Final = 15
"""Seconds after which a host whose machine does not answer is given up. A paused one is not."""

log = logging.getLogger("granules.node")


class Doors:
    """The ways in to the nodes, by route."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._lock = threading.Lock()
        self._doors: dict[bytes, socket.socket | None] = {}

    def expect(self, route: bytes) -> None:
        with self._lock:
            self._doors[route] = None

    def open(self, route: bytes, door: socket.socket) -> None:
        """A node has come to the doorway. Until then, only it and its host know its route."""
        with self._lock:
            if route in self._doors and self._doors[route] is None:
                self._doors[route] = door
            else:
                door.close()

    def is_open(self, route: bytes) -> bool:
        return self._doors.get(route) is not None

    def pass_in(self, route: bytes, caller: socket.socket) -> None:
        with self._lock, caller, suppress(OSError):
            if door := self._doors.get(route):
                socket.send_fds(door, [b"."], [caller.fileno()])

    def shut(self, route: bytes) -> None:
        with self._lock:
            if door := self._doors.pop(route, None):
                door.close()


class Session:
    def __init__(self, sock: socket.socket, hello: dict[str, Any], doors: Doors) -> None:
        self._sock, self._hello, self._doors = sock, hello, doors
        self._nodes: dict[bytes, NodeHandle] = {}
        self.thread = threading.Thread(target=self._serve, name="granules-session", daemon=True)

    def interrupt(self) -> None:
        with suppress(OSError):
            socket.socket.shutdown(self._sock, socket.SHUT_RDWR)

    def _serve(self) -> None:
        sock, host = self._sock, "a host"
        try:
            host = f"the host at {sock.getpeername()[0]}"
            log.info("%s has connected", host)
            sock.setblocking(True)
            tune(sock, VANISHED)
            with suppress(AttributeError):  # only Linux has it
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * VANISHED)
            self._launcher = Plugins().load("launcher", "process")()
            with cast(IO[bytes], sock.makefile("rwb")) as stream:
                say(stream, self._hello)
                while True:
                    say(stream, self._obey(hear(stream)))
        except OSError:
            log.info("%s has gone", host)
        except Exception as error:
            log.warning("%s is dropped: %s", host, type(error).__name__)
        finally:
            sock.close()
            for route in list(self._nodes):
                self._end(route, 0)

    def _obey(self, message: dict[str, Any]) -> dict[str, Any]:
        for order in message["orders"]:
            if "launch" in order:
                self._launch(bytes.fromhex(order["launch"]), order, message["reached"])
            else:
                self._end(bytes.fromhex(order["end"]), order["patience"])
        return {
            "nodes": {
                route.hex(): (node.pid, self._doors.is_open(route), node.ended(), node.cpu_time())
                for route, node in self._nodes.items()
            }
        }

    def _launch(self, route: bytes, order: dict[str, Any], reached: list[Any]) -> None:
        public = Address(reached[0], reached[1], route, self._hello["machine"] or self._hello["id"])
        self._doors.expect(route)
        self._nodes[route] = self._launcher.launch(
            NodeOrder(
                order["number"],
                [os.path.abspath(entry) for entry in sys.path],
                order["environment"],
                bytes.fromhex(order["settings"]),
                order["entry"],
                {"public": public, "doorway": self._doors.name},
            )
        )

    def _end(self, route: bytes, patience: float) -> None:
        self._doors.shut(route)
        if node := self._nodes.pop(route, None):
            node.end(patience)
