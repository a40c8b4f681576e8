"""`breakpoint()` in a task: pdb runs on the node, and its prompt is in the host's terminal."""

from __future__ import annotations

import logging
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from math import inf
from queue import Empty, SimpleQueue
from time import monotonic
from types import FrameType
from typing import Any, ClassVar

from granules.node.links import Links
from granules.plugin import system
from granules.wire import script
from granules.wire.protocol.frames import DEBUGGING, HOST, PROMPT, TYPED, Frame


class Debugger:
    """One for each node. Nodes that are threads of the host share its `sys.breakpointhook`."""

    _open: ClassVar[list[Debugger]] = []
    _changing: ClassVar[threading.Lock] = threading.Lock()
    _earlier: ClassVar[list[Any]] = []  # the hook that was there before

    def __init__(self, links: Links) -> None:
        self.links, self.pid = links, os.getpid()
        self.lines: dict[int, SimpleQueue[str | None]] = {}  # by ticket
        self.tickets = count()
        self.ended = -inf  # when the last prompt of any node did, or infinity while one is open
        self.has_terminal = True
        self.passed: set[tuple[str, int]] = set()
        links.on(TYPED, self._on_typed)
        links.on(DEBUGGING, self._on_debugging)
        with self._changing:
            if not self._open:
                self._earlier[:], sys.breakpointhook = [sys.breakpointhook], Debugger._hook
            self._open.append(self)

    def close(self) -> None:
        with self._changing:
            self._open.remove(self)
            if not self._open and sys.breakpointhook is Debugger._hook:
                sys.breakpointhook = self._earlier[0]

    def quiet_for(self) -> float:
        """The seconds since any task was last stopped at a prompt."""
        return max(monotonic() - self.ended, 0.0)

    @staticmethod
    def _hook(*args: Any, **options: Any) -> None:
        worker, frame = script.running.worker, sys._getframe(1)
        for node in list(Debugger._open):
            mine = worker in node.links.pool.workers or not node.links.settings.in_host
            if mine and node.pid == os.getpid():
                return node._stop(frame, getattr(worker, "item", None))
        if Debugger._earlier[0] is not sys.__breakpointhook__ or os.getenv("PYTHONBREAKPOINT"):
            Debugger._earlier[0](*args, **options)
        else:  # Python's own hook would stop in this frame
            import pdb

            pdb.Pdb().set_trace(frame)
        return None

    def _stop(self, frame: FrameType, item: Any) -> None:
        if os.getenv("PYTHONBREAKPOINT") == "0":
            return
        job, node = getattr(item, "job", None), self.links.settings.name
        who = f"{item} on {node}" if job else node
        if self.has_terminal:
            self.ended = inf
            self.has_terminal = self._ask(job, who, None) is not None
        place = frame.f_code.co_filename, frame.f_lineno
        if self.has_terminal:
            from granules.node.watch.prompt import Prompt

            Prompt(partial(self._ask, job, who), frame).set_trace(frame)
        elif place not in self.passed:
            self.passed.add(place)
            why = system.lacks("a task's prompt") or (
                "the program's standard input is no terminal: run it in one to get a prompt"
            )
            logging.getLogger("granules").warning(
                "%s goes on past breakpoint() at %s:%d, as %s", who, *place, why
            )

    def _ask(self, job: Any, who: str, text: str | None) -> str | None:
        """Shows `text`, and gives the line that is typed: empty at the end, None with no terminal.

        Without `text` it only learns whether there is a terminal.
        """
        links, ticket, line = self.links, next(self.tickets), SimpleQueue[str | None]()
        self.lines[ticket] = line
        try:
            self._post(PROMPT, ticket, threading.get_ident(), who, text)
            while not links.pool.closing and not (job and job.cancelled):
                with suppress(Empty):
                    return line.get(timeout=0.05)
            self._post(PROMPT, ticket)
            return ""
        finally:
            del self.lines[ticket]

    def _post(self, *frame: Any) -> None:
        with self.links.lock:
            if not self.links.pool.closing:
                self.links.flush()
                self.links.post(HOST, frame)

    def _on_typed(self, frame: Frame, _: Sequence[Any]) -> None:
        if line := self.lines.get(frame[1]):
            line.put(frame[2])

    def _on_debugging(self, frame: Frame, _: Sequence[Any]) -> None:
        self.ended = inf if frame[1] else monotonic()
