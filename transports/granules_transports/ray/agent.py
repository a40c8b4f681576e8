"""Starts the Ray driver as a child process of the host, and talks to it.

Ray changes the logging, signal handlers and exception hook of a process that uses it, allows it one
cluster, and ends it when that cluster is lost. None of that may happen to the host.
"""

import json
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import count
from time import monotonic
from typing import Any, Final, NamedTuple

from granules import GranulesError
from granules.plugin import system

CONNECT_TIMEOUT: Final = 30.0

_BOOT: Final = """\
import json, sys
sys.path[:] = json.loads(sys.argv[2])
from granules_transports.ray.driver import main
main(int(sys.argv[1]))
"""


class Placement(NamedTuple):
    """An actor that Ray has placed, and the address of its server."""

    key: int
    address: str
    machine: str


class Agent:
    def __init__(
        self, address: str, runtime_env: Mapping[str, Any], needs: Mapping[str, float]
    ) -> None:
        if address == "local":
            raise GranulesError("the Ray address 'local' would start a cluster: name a running one")
        try:
            terms = json.dumps({"address": address, "runtime_env": runtime_env, "needs": needs})
        except TypeError as error:
            raise GranulesError(f"runtime_env must be plain data: {error}") from None
        self.address, self._needs = address, needs
        self.gone = False
        self._keys = count()
        self._news: dict[int | str, dict[str, Any]] = {}  # about each actor, and the cluster
        self._changed, self._saying = threading.Condition(), threading.Lock()
        self._sock, theirs = socket.socketpair()
        with theirs:
            path = json.dumps([str(entry) for entry in sys.path])
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, str(theirs.fileno()), path, "granules-ray"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._thread = threading.Thread(target=self._listen, name="granules-ray", daemon=True)
        self._thread.start()
        self._say(terms)

    def connect(self) -> int:
        """Waits for the cluster, and says for how many nodes it has room."""
        if (news := self._hear("cluster", monotonic() + CONNECT_TIMEOUT)) is None:
            self._process.kill()
            raise GranulesError(
                f"no Ray cluster answered at {self.address!r} in {CONNECT_TIMEOUT:g} s"
            )
        return int(news["room"])

    def place(self, secret: str) -> int:
        key = next(self._keys)
        self._say(json.dumps({"place": key, "secret": secret}))
        return key

    def wait(self, key: int, deadline: float) -> Placement | None:
        news = self._hear(key, deadline)
        return None if news is None else Placement(key, news["address"], news["machine"])

    def placed(self, keys: Iterable[int]) -> int:
        return sum("address" in self._news.get(key, ()) for key in keys)

    def shortage(self) -> str:
        """What a node needs, beside what the cluster had when it was joined."""
        free = self._news["cluster"]["free"]
        needs = ", ".join(f"{amount:g} {name}" for name, amount in self._needs.items())
        had = ", ".join(f"{free.get(name, 0):g} {name}" for name in self._needs)
        return f"A node needs {needs} on one machine, and the cluster began with {had} free"

    def release(self, key: int) -> None:
        self._news.pop(key, None)
        self._say(json.dumps({"release": key}))

    def close(self) -> None:
        with suppress(OSError):
            self._sock.shutdown(socket.SHUT_WR)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5 if "room" in self._news.get("cluster", ()) else 0)
        self._process.kill()  # Ray frees the actors of a driver that is gone
        self._process.wait()
        with suppress(OSError):
            self._sock.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        with self._saying:
            self._sock.close()

    def _say(self, line: str) -> None:
        with self._saying, suppress(OSError):  # `_listen` will find it gone
            self._sock.sendall(line.encode() + b"\n", system.quiet_flag())

    def _hear(self, about: int | str, deadline: float) -> dict[str, Any] | None:
        with self._changed:
            self._changed.wait_for(lambda: about in self._news or self.gone, deadline - monotonic())
            news = self._news.get(about)
        if news is None and self.gone:
            raise GranulesError(f"the connection to the Ray cluster at {self.address!r} ended")
        if news is not None and "error" in news:
            raise GranulesError(news["error"])
        return news

    def _listen(self) -> None:
        with suppress(OSError, ValueError), self._sock.makefile("rb") as lines:
            for news in map(json.loads, lines):
                with self._changed:
                    self._news[news["about"]] = news
                    self._changed.notify_all()
        with self._changed:
            self.gone = True
            self._changed.notify_all()
