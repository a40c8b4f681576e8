"""What a node tells the host in passing: prints, log records and events for observers."""

from __future__ import annotations

import io
import logging
import os
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Final

from granules.kernel.credit import UNBOUNDED, Outlet
from granules.wire.frames import CHATTER, EVENT, HOST, PRINTED, RECORD

if TYPE_CHECKING:
    from granules.node.node import Node

_WINDOW: Final = 4 << 20
_PLAIN: Final = (str, int, float, bool, type(None))


class Chatter:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.outlet = node.outlets[CHATTER] = Outlet(CHATTER, HOST, UNBOUNDED)
        self.levels: Mapping[str, int] = {}
        self.streams: list[io.TextIOWrapper] = []
        self.pid = os.getpid()

    def take_over(self) -> None:
        """Sends this process's prints and log records to the host."""
        sys.stdout, sys.stderr = self.streams = [
            io.TextIOWrapper(_Pipe(self, fd), "utf-8", "backslashreplace", line_buffering=True)
            for fd in (1, 2)
        ]
        logging.root.addHandler(_Handler(self))

    def flush(self) -> None:
        """Sends a line that was printed without its end."""
        for stream in self.streams:
            with suppress(ValueError):  # a task closed it
                stream.flush()

    def set_levels(self, levels: Mapping[str, int]) -> None:
        for name in {**self.levels, **levels}:
            logging.getLogger(name).setLevel(levels.get(name, logging.NOTSET))
        self.levels = levels

    def event(self, *fields: Any) -> None:
        """It is called with the node's lock held."""
        self._add((EVENT, *fields), 100)

    def say(self, entry: tuple[Any, ...], size: int) -> bool:
        """Sends at once, so that the last words before a crash arrive. False with no host."""
        node, outlet = self.node, self.outlet
        if node.pool.closing or os.getpid() != self.pid:
            return False
        self._add(entry, size)
        # A finalizer may print while its own thread holds the lock. That goes with the next flush.
        if node.lock.acquire(timeout=0.01):
            try:
                node.flush_outlet(outlet)
            finally:
                node.lock.release()
            while outlet.flushed - outlet.returned > _WINDOW and not node.pool.closing:
                time.sleep(0.005)
        return True

    def _add(self, entry: tuple[Any, ...], size: int) -> None:
        outlet = self.outlet
        outlet.emitted += size
        outlet.pending.append(entry)
        if not outlet.dirty:
            outlet.dirty = True
            self.node.dirty.append(outlet)


class _Pipe(io.BufferedIOBase):
    def __init__(self, chatter: Chatter, fd: int) -> None:
        self.chatter, self.fd = chatter, fd
        self.name = "<stdout>" if fd == 1 else "<stderr>"

    def write(self, data: Any) -> int:
        data = bytes(data)
        if not self.chatter.say((PRINTED, self.fd, data), len(data) + 50):
            with open(self.fd, "wb", closefd=False) as own:
                own.write(data)
        return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self.fd


class _Handler(logging.Handler):
    def __init__(self, chatter: Chatter) -> None:
        super().__init__()
        self.chatter = chatter

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # fills in the message and the text of its exception
            fields = {k: v if type(v) in _PLAIN else str(v) for k, v in vars(record).items()}
            fields.update(
                msg=record.message, args=None, exc_info=None, node=self.chatter.node.number
            )
            del fields["message"]
            self.chatter.say((RECORD, fields), 500 + len(record.message))
        except Exception:
            self.handleError(record)
