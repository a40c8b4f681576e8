"""What the dashboard answers, whichever server a request came through."""

import re
import secrets
from collections.abc import Collection
from importlib.resources import files
from time import monotonic
from typing import Final, NamedTuple
from urllib.parse import parse_qs

from granules.host.dashboard.sampler import INTERVAL, Sampler
from granules.plugin.system import MainLock

LOOPBACK: Final = frozenset({"127.0.0.1", "localhost", "[::1]"})
SLOT: Final = 0.2
"""Seconds between the requests of all tabs together. Each is told when to ask again."""

LONGEST_PAUSE: Final = 30.0
TYPES: Final = {
    "html": "text/html; charset=utf-8",
    "css": "text/css; charset=utf-8",
    "js": "text/javascript; charset=utf-8",
    "svg": "image/svg+xml",
}
HEADERS: Final = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
}


class Response(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


def response(status: int, body: bytes, kind: str = "text/plain", **more: str) -> Response:
    headers = {"Content-Type": kind, "Content-Length": str(len(body)), **HEADERS}
    return Response(status, headers | {k.replace("_", "-"): v for k, v in more.items()}, body)


NO_TOKEN: Final = response(403, b"This address lacks the runtime's token.\n")
CLOSED: Final = response(503, b"The runtime has closed.\n")


def host_name(header: str) -> str:
    """Without the port, which a tunnel or a proxy may have changed."""
    return re.sub(r":\d*\Z", "", header).lower()


def refusal(method: str, host: str, hosts: Collection[str] = LOOPBACK) -> Response | None:
    """A foreign `Host` means that another site's name has been pointed at this machine."""
    if host_name(host) not in hosts:
        return response(403, b"The dashboard is not served under this host name.\n")
    if method not in ("GET", "HEAD"):
        return response(405, b"The dashboard only reads.\n", Allow="GET, HEAD")
    return None


class Site:
    def __init__(self, sampler: Sampler) -> None:
        self.sampler, self.token = sampler, secrets.token_hex(16)
        self._files = {
            file.name: response(200, file.read_bytes(), TYPES[suffix])
            for file in (files(__package__) / "page").iterdir()
            if (suffix := file.name.rpartition(".")[2]) in TYPES
        }
        self._lock, self._slot = MainLock(), 0.0

    def admits(self, token: str) -> bool:
        return secrets.compare_digest(token.encode(errors="replace"), self.token.encode())

    def answer(self, name: str, query: str) -> Response:
        """The status may wait a moment for a sample."""
        if name == "healthz":
            return self._health()
        if name != "status.json":
            return self._files.get(name or "index.html") or response(404, b"No such page.\n")
        options = parse_qs(query)
        status = self.sampler.status(options.get("job", [""])[0], "fresh" in options)
        if status is None:
            return CLOSED
        return response(200, status, "application/json", Granules_Pause=f"{self._pause():.2f}")

    def _health(self) -> Response:
        if self.sampler.has_ended():
            return CLOSED
        if not self.sampler.has_nodes():
            return response(503, b"No node is up.\n")
        return response(200, b"ok\n")

    def _pause(self) -> float:
        with self._lock:
            now = monotonic()
            self._slot = min(max(self._slot + SLOT, now + INTERVAL), now + LONGEST_PAUSE)
            return self._slot - now
