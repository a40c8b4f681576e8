"""The host's terminal, lent to one task's debugger at a time."""

import os
import select
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic, sleep
from typing import Any, Final, NamedTuple

from granules.host.cluster.members import Cluster
from granules.plugin import system
from granules.wire.protocol.frames import DEBUGGING, PROMPT, TYPED, Frame
from granules.wire.threads import start_afresh

TURN: Final = 1.0
"""Seconds for which a task that steps keeps the terminal. It may wait for the next in line."""

LOOK: Final = 0.02
GOES_ON: Final = ("c", "cont", "continue", "q", "quit", "exit")


class _Request(NamedTuple):
    thread: tuple[int, int]  # with its node's rank
    who: str
    text: str


class Terminal:
    """Its thread exists only while tasks are being debugged."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.requests: dict[tuple[int, int], _Request] = {}  # by rank and ticket, oldest first
        self.in_use = False
        self._thread: threading.Thread | None = None
        cluster.handlers[PROMPT] = self._on_prompt

    def join(self) -> None:
        """Once the cluster has closed."""
        if self._thread is not None:
            self._thread.join()

    def _on_prompt(self, rank: int, frame: Frame, _: Sequence[Any]) -> None:
        ticket, *rest = frame[1:]
        if not rest:  # its job was cancelled
            self.requests.pop((rank, ticket), None)
        elif (fd := _terminal()) is None:
            self.cluster.send(rank, (DEBUGGING, self.in_use))
            self.cluster.send(rank, (TYPED, ticket, None))
        else:
            thread, who, text = rest
            if text is None:
                self.cluster.send(rank, (TYPED, ticket, ""))
            else:
                self.requests[rank, ticket] = _Request((rank, thread), who, text)
            if not self.in_use:
                self._thread = threading.Thread(
                    target=self._serve, args=(fd,), name="granules-debugger", daemon=True
                )
                start_afresh(self._thread)
            self._tell_nodes(True)

    def _tell_nodes(self, in_use: bool) -> None:
        self.in_use = in_use
        for rank in self.cluster.peers:
            self.cluster.send(rank, (DEBUGGING, in_use))

    def _serve(self, fd: int) -> None:
        cluster, holder, until = self.cluster, None, monotonic() + TURN
        while not cluster.closed:
            with cluster.lock:
                kept = monotonic() < until
                asking = self.requests.items()
                found = next((r for r in asking if not kept or holder in (None, r[1].thread)), None)
                if found is None and not kept:
                    self._tell_nodes(False)
                    return
            if found is None:
                sleep(LOOK)
                continue
            key, request = found
            title = "" if request.thread == holder else f"\n{request.who} has stopped\n"
            line = self._converse(fd, key, title + request.text)
            holder, until = None if line.strip() in GOES_ON else request.thread, monotonic() + TURN
            with cluster.lock:
                self.requests.pop(key, None)
                cluster.send(key[0], (TYPED, key[1], line))

    def _converse(self, fd: int, key: tuple[int, int], text: str) -> str:
        """A line, or nothing at the end of the input or if its task no longer waits."""
        line = b""
        with suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()
        # Standard output may be a file. The terminal gives a line at a time, and edits it.
        with (
            suppress(OSError),
            open(os.open(os.ttyname(fd), os.O_WRONLY | os.O_NOCTTY), "w") as out,
        ):
            print(text.encode(errors="backslashreplace").decode(), end="", file=out, flush=True)
            while key in self.requests and key[0] in self.cluster.peers:
                if select.select([fd], [], [], LOOK)[0]:
                    line += (more := os.read(fd, 1))
                    if more in (b"", b"\n"):
                        return line.decode(errors="replace")
        return ""


def _terminal() -> int | None:
    """Standard input, if it is a terminal that this process may read without being stopped."""
    try:
        fd = sys.stdin.fileno()
    except (AttributeError, OSError, ValueError):
        return None
    return fd if system.may_prompt(fd) else None
