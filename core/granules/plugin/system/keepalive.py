"""TCP's keepalive options. Which of them there are depends on the system and on its version."""

from contextlib import suppress
from typing import Any


def keep_alive(sock: Any, pause: int, probes: int) -> None:
    """Has a silent peer probed every `pause` seconds, and given up after that many `probes`."""
    import socket

    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    waits = dict.fromkeys(("TCP_KEEPIDLE", "TCP_KEEPALIVE", "TCP_KEEPINTVL"), pause)
    for name, value in {**waits, "TCP_KEEPCNT": probes}.items():
        with suppress(AttributeError, OSError):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
