"""What a node tells the host in passing: prints, log records and events for observers."""

import io
import logging
import os
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Final

from granules.kernel.credit import UNBOUNDED, Outlet, Sender
from granules.node.links import Links
from granules.wire.protocol.frames import CONSOLE, EVENT, HOST, PRINTED, RECORD

_WINDOW: Final = 4 << 20
_PLAIN: Final = (str, int, float, bool, type(None))


class Console:
    def __init__(self, links: Links) -> None:
        self.links = links
        self.outlet = links.outlets[CONSOLE] = Outlet(
            CONSOLE, HOST, UNBOUNDED, Sender(), links.unsent
        )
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
            logger, level = logging.getLogger(name), levels.get(name, logging.NOTSET)
            if logger.level != level:  # setting one walks all the loggers
                logger.setLevel(level)
        self.levels = levels

    def event(self, *fields: Any) -> None:
        """It is called with the node's lock held."""
        self.outlet.push((EVENT, *fields), 100, True)

    def say(self, entry: tuple[Any, ...], size: int) -> bool:
        """Sends at once, so that the last words before a crash arrive. False with no host."""
        links, outlet = self.links, self.outlet
        if links.pool.closing or os.getpid() != self.pid:
            return False
        self.outlet.push(entry, size, True)
        # A finalizer may print while its own thread holds the lock. That goes with the next flush.
        if not links.lock._is_owned() and links.lock.acquire(timeout=0.01):  # type: ignore[attr-defined]
            try:
                links.flush_outlet(outlet)
            finally:
                links.lock.release()
            while outlet.flushed - outlet.returned > _WINDOW and not links.pool.closing:
                time.sleep(0.005)
        return True


class _Pipe(io.BufferedIOBase):
    def __init__(self, console: Console, fd: int) -> None:
        self.console, self.fd = console, fd
        self.name = "<stdout>" if fd == 1 else "<stderr>"

    def write(self, data: Any) -> int:
        data = bytes(data)
        if not self.console.say((PRINTED, self.fd, data), len(data) + 50):
            with open(self.fd, "wb", closefd=False) as own:
                own.write(data)
        return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self.fd


class _Handler(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self.console = console

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # fills in the message and the text of its exception
            fields = {k: v if type(v) in _PLAIN else str(v) for k, v in vars(record).items()}
            fields.update(
                msg=record.message, args=None, exc_info=None, node=self.console.links.number
            )
            del fields["message"]
            self.console.say((RECORD, fields), 500 + len(record.message))
        except Exception:
            self.handleError(record)
