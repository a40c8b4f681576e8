"""What belongs to a node's process: its path, directory, variables, signals and forked children."""

import inspect
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from granules.plugin import system
from granules.wire.protocol.plan import Settings, Surroundings

forked = False
"""Whether this process is a fork of the one that imported Granules. It is quicker than a pid."""


def _note_fork() -> None:
    global forked
    forked = True


system.after_fork(_note_fork)


def end_if_child(pid: int, error: BaseException | None = None) -> None:
    """Ends a forked child that has left the user's code, and would go on as the node `pid`."""
    if not forked or os.getpid() == pid:
        return
    status: object = 0
    try:
        if isinstance(error, SystemExit):
            status = error.code or 0
            if not isinstance(status, int):
                print(status, file=sys.stderr)
        elif error is not None:
            status = 1
            traceback.print_exception(error)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status & 0xFF if isinstance(status, int) else 1)


class Process:
    """Keeps a node's process like the host's."""

    def __init__(self, settings: Settings) -> None:
        self.remote = settings.remote
        self.path = set(sys.path)  # the entries that are the host's, and not a task's

    def follow(self, host: Surroundings) -> None:
        if not self.remote:
            added = [entry for entry in sys.path if entry not in self.path]
            sys.path[:] = host.path + [entry for entry in added if entry not in host.path]
            self.path = set(host.path)
        for name, value in host.environment.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        if "TZ" in host.environment:
            system.apply_time_zone()
        if host.directory:
            with suppress(OSError):  # on another machine it may not exist
                os.chdir(host.directory)


@contextmanager
def imports_may_set_signals() -> Iterator[None]:
    """Lets a module that sets a signal handler be imported by any thread. The handler is not set.

    Python refuses that outside the main thread, where a node imports nothing of the user's.
    """
    real = signal.signal

    def lenient(signalnum: Any, handler: Any) -> Any:
        if threading.current_thread() is not threading.main_thread() and any(
            frame.f_code.co_name == "<module>"
            for frame, _ in traceback.walk_stack(inspect.currentframe())
        ):
            return signal.getsignal(signalnum)
        return real(signalnum, handler)

    signal.signal = lenient
    try:
        yield
    finally:
        signal.signal = real
