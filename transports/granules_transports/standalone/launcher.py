"""The `standalone` launcher: has running servers start nodes on their machines.

The host makes every connection, so it may be behind a firewall or a NAT. A thread for each server
passes on orders and asks after the nodes; nothing here keeps the runtime waiting for the network.
"""

import os
import queue
import socket
import ssl
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO, Any, Final, cast

from granules import GranulesError, NodeLost
from granules.plugin import Launcher, NodeHandle, NodeOrder, Place, system
from granules_transports.standalone.protocol import ROUTE_SIZE, SERVER, hear, say, split_address
from granules_transports.tcp.link import tune
from granules_transports.tcp.tls import derive, find_secret
from granules_transports.tcp.transport import Address
from granules_transports.versions import require_same

CONNECT_TIMEOUT: Final = 4.0

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _let_go_in_child() -> None:
    """A server keeps the nodes until its connection closes, which a fork must not put off."""
    for sock in _sockets:
        if sock.fileno() >= 0:  # its object still owns the number, so that must stay taken
            with open(os.devnull) as nothing:
                os.dup2(nothing.fileno(), sock.fileno(), inheritable=False)
    _sockets.clear()


system.after_fork(_let_go_in_child)


class StandaloneLauncher(Launcher):
    transport = "tcp"

    def __init__(self) -> None:
        self._machines: list[_Machine] = []
        self._homes: list[_Machine] = []  # by node

    def open(
        self, nodes: int | Sequence[str] | None, secret: Any, timeout: float
    ) -> Sequence[Place]:
        if nodes is None or isinstance(nodes, int):
            raise GranulesError("standalone nodes are given by address: nodes=['a:7400', ...]")
        context = derive(find_secret(secret)).context(server=False)
        self._machines = [_Machine(address, context, timeout) for address in nodes]
        with ThreadPoolExecutor(min(len(nodes), 64), "granules-connect") as pool:
            hellos = list(pool.map(_Machine.connect, self._machines))
        places, seen = [], dict[str, str]()
        for machine, hello in zip(self._machines, hellos, strict=True):
            if hello["id"] in seen:
                raise GranulesError(f"{seen[hello['id']]} and {machine.name} are the same server")
            seen[hello["id"]] = machine.name
            share = max(1, hello["cores"] // hello["nodes"])
            place = Place(machine.name, share, hello["nodes"] <= hello["cores"], remote=True)
            places += [place] * hello["nodes"]
            self._homes += [machine] * hello["nodes"]
            machine.thread.start()
        return places

    def launch(self, order: NodeOrder) -> NodeHandle:
        return self._homes[order.number].launch(order)

    def close(self) -> None:
        for machine in self._machines:
            machine.close()


class _Node(NodeHandle):
    def __init__(self, machine: "_Machine") -> None:
        self.machine, self.route = machine, os.urandom(ROUTE_SIZE)
        self.how: str | None = None
        self.cpu = 0.0

    def ended(self) -> str | None:
        self.machine.orders.put(None)  # for the next time that it is asked
        return self.how

    def end(self, patience: float) -> None:
        self.machine.orders.put((self, {"end": self.route.hex(), "patience": patience}))

    def cpu_time(self) -> float:
        return self.cpu


class _Machine:
    def __init__(self, name: str, context: ssl.SSLContext, timeout: float) -> None:
        self.name, self.where = name, split_address(name)
        self.context, self.timeout = context, timeout
        self.orders: queue.SimpleQueue[tuple[_Node, dict[str, Any]] | None] = queue.SimpleQueue()
        self.nodes: dict[str, _Node] = {}
        self.sock: socket.socket | None = None
        self.stream: IO[bytes] | None = None
        self.closing = False
        self.thread = threading.Thread(target=self._talk, name="granules-machine", daemon=True)

    def connect(self) -> dict[str, Any]:
        doing = "cannot be reached"
        try:
            self.sock = socket.create_connection(self.where, CONNECT_TIMEOUT)
            tune(self.sock, self.timeout)
            self.reached = self.sock.getpeername()[:2]
            doing = "does not answer as `granules node` would"
            self.sock.sendall(SERVER)
            self.sock = self.context.wrap_socket(self.sock)
            _sockets.add(self.sock)
            self.stream = cast(IO[bytes], self.sock.makefile("rwb"))
            hello = hear(self.stream)
        except (OSError, ValueError) as error:
            self._hang_up()
            if isinstance(error, ssl.SSLCertVerificationError):
                raise GranulesError(f"the node at {self.name} has another secret") from None
            cause = getattr(error, "strerror", None) or error
            raise NodeLost(f"the node at {self.name} {doing}: {cause}") from None
        self.sock.settimeout(self.timeout)
        try:
            require_same(f"the node at {self.name}", hello["versions"])
        except GranulesError:
            self._hang_up()
            raise
        return hello

    def launch(self, order: NodeOrder) -> _Node:
        node = _Node(self)
        fields = order._asdict() | {"settings": order.settings.hex(), "launch": node.route.hex()}
        self.orders.put((node, fields))
        return node

    def close(self) -> None:
        self.closing = True
        self.orders.put(None)
        if self.thread.ident:
            self.thread.join(2)
            if sock := self.sock:  # its machine has fallen silent
                with suppress(OSError):
                    socket.socket.shutdown(sock, socket.SHUT_RDWR)
        else:
            self._hang_up()

    def _talk(self) -> None:
        while not self.closing or not self.orders.empty():
            orders = [self.orders.get()]
            while not self.orders.empty():
                orders.append(self.orders.get())
            real = [order for order in orders if order is not None]
            self.nodes.update({m["launch"]: node for node, m in real if "launch" in m})
            try:
                if self.stream is None and self.nodes and not self.closing:
                    self.connect()
                if self.stream is not None:
                    self._exchange(self.stream, [message for _, message in real])
            except (OSError, ValueError, GranulesError) as error:
                self._hang_up()
                for node in self.nodes.values():
                    node.how = node.how or f"was lost with its machine ({error})"
                self.nodes.clear()
        self._hang_up()

    def _exchange(self, stream: IO[bytes], orders: list[dict[str, Any]]) -> None:
        say(stream, {"orders": orders, "reached": self.reached})
        for route, (pid, ready, how, cpu) in hear(stream)["nodes"].items():
            if node := self.nodes.get(route):
                node.pid, node.how, node.cpu = pid, how, cpu
                if ready:
                    node.address = Address(self.reached[0], self.reached[1], node.route)
        for order in orders:
            self.nodes.pop(order.get("end", ""), None)

    def _hang_up(self) -> None:
        for end in self.stream, self.sock:
            if end is not None:
                with suppress(OSError):
                    end.close()
        self.sock = self.stream = None
