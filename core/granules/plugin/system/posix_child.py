"""A child process that dies with this one, and takes its own children along.

It leads a group of its own, so that Ctrl-C does not reach it, and the group can be ended as one.

This process holds the only writing end of a pipe, the lifeline, which closes however it ends. Linux
then kills the group. macOS cannot be told to, so there a shell waits on the pipe and does it. No
thread of the child has to notice, so this works while C code holds the GIL. So does SIGURG, on
which the child writes its stacks to a second pipe.
"""

import fcntl
import os
import select
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Final

from granules.plugin.system.locks import MainLock

_PRELUDE: Final = """\
import faulthandler, fcntl, os, signal, sys
line, dump = map(int, sys.argv[-3:-1])
os.set_inheritable(dump, False)
faulthandler.register(signal.SIGURG, dump)
os.set_inheritable(line, False)
if hasattr(fcntl, "F_SETSIG"):
    fcntl.fcntl(line, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(line, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(line, fcntl.F_SETFL, os.O_ASYNC)
"""
_GUARD: Final = 'read line; kill -s KILL -- "-$1"'

_lifelines: set[int] = set()
_launching = MainLock()


def _let_go_in_fork() -> None:
    while _lifelines:
        os.close(_lifelines.pop())
    _launching.release()


os.register_at_fork(
    before=_launching.acquire, after_in_parent=_launching.release, after_in_child=_let_go_in_fork
)


class Child:
    """It must run `prelude` first, and then wait for its standard input, or exit if that ends.

    `title` is its last argument, for `ps` to show.
    """

    prelude = _PRELUDE

    def __init__(self, command: Sequence[str], title: str, variables: Mapping[str, str]) -> None:
        self._guard: subprocess.Popen[bytes] | None = None
        self._dump = writer = -1
        self._dumping = MainLock()
        with _launching:
            reader, self._lifeline = os.pipe()
            _lifelines.add(self._lifeline)
            try:
                self._dump, writer = os.pipe()
                os.set_blocking(writer, False)
                self.process = subprocess.Popen(
                    [*command, str(reader), str(writer), title],
                    stdin=subprocess.PIPE,
                    pass_fds=[reader, writer],
                    env=variables,
                    start_new_session=True,
                )
                if not hasattr(fcntl, "F_SETSIG"):
                    self._post_guard(reader)
            except BaseException:
                self.close()
                raise
            finally:
                os.close(reader)
                if writer >= 0:
                    os.close(writer)

    def kill(self) -> None:
        """Kills it and its children, or what is left of them."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        if self._guard is not None:  # the group's number may now go to another
            self._guard.kill()
            self._guard.wait()

    @staticmethod
    def describe(status: int) -> str:
        if status >= 0:
            return f"exited with status {status}"
        with suppress(ValueError):
            return f"was killed by {signal.Signals(-status).name}"
        return f"was killed by signal {-status}"

    def stacks(self) -> str | None:
        with self._dumping:
            if self._dump < 0:
                return None
            self._read_dump(0)  # what came too late the last time
            with suppress(ProcessLookupError):  # `send_signal` might reap it, unknown to the owner
                os.kill(self.process.pid, signal.SIGURG)
            return self._read_dump(0.25).decode(errors="replace")

    def close(self) -> None:
        """Once it has ended."""
        with self._dumping:
            dump, self._dump = self._dump, -1
            if dump >= 0:
                os.close(dump)
        with _launching:
            lifeline, self._lifeline = self._lifeline, -1
            if lifeline in _lifelines:
                _lifelines.remove(lifeline)
                os.close(lifeline)

    def _post_guard(self, lifeline: int) -> None:
        try:
            self._guard = subprocess.Popen(
                ["/bin/sh", "-c", _GUARD, "granules-guard", str(self.process.pid)],
                stdin=lifeline,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={},
                start_new_session=True,
            )
        except BaseException:
            with self.process:
                self.kill()
            raise

    def _read_dump(self, patience: float) -> bytes:
        """Nothing marks the end of the text but a pause."""
        poll, text = select.poll(), b""
        poll.register(self._dump, select.POLLIN)
        while poll.poll(50 if text else 1000 * patience) and (more := os.read(self._dump, 1 << 16)):
            text += more
        return text
