"""The `process` launcher: a node is a new Python process on this machine.

It is a plain subprocess, since `multiprocessing` would run the host's script again. It leads a
group of its own, so that Ctrl-C reaches only the host, and its children can be ended with it.

The host holds the only writing end of a pipe, the lifeline. When that closes, however the host
ended, the system signals the node's whole group. No thread of the node has to notice, so this works
while C code holds the GIL. So does SIGURG, on which the node writes its stacks to a second pipe.
"""

import os
import pickle
import select
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import cached_property

from granules.plugin import Launcher, NodeHandle, NodeOrder

_BOOT = """\
import faulthandler, fcntl, gc, os, pickle, signal, sys
line, dump = map(int, sys.argv[1:3])
os.set_inheritable(dump, False)
faulthandler.register(signal.SIGURG, dump)
os.set_inheritable(line, False)
fcntl.fcntl(line, fcntl.F_SETOWN, -os.getpid())
signal.signal(signal.SIGIO, signal.SIG_DFL)
if hasattr(fcntl, "F_SETSIG"):
    fcntl.fcntl(line, fcntl.F_SETSIG, signal.SIGKILL)
fcntl.fcntl(line, fcntl.F_SETFL, os.O_ASYNC)
gc.disable()  # imports make little garbage, and what they load need not be walked again
try:
    sys.path[:], entry = pickle.load(sys.stdin.buffer)
    __import__(entry.partition(":")[0])
    gc.freeze()
    gc.enable()
    order = pickle.load(sys.stdin.buffer)
except EOFError:
    sys.exit()
order.serve()
"""

_lifelines: set[int] = set()
_launching = threading.RLock()


def _let_go_in_child() -> None:
    while _lifelines:
        os.close(_lifelines.pop())
    _launching.release()


os.register_at_fork(
    before=_launching.acquire, after_in_parent=_launching.release, after_in_child=_let_go_in_child
)


class ProcessLauncher(Launcher):
    @cached_property
    def _warm(self) -> dict[int, "_Process"]:
        return {}

    def warm_up(self, order: NodeOrder) -> None:
        with suppress(OSError):  # `launch` will meet it again, and report it
            process = _Process(order)
            if self._warm.setdefault(order.number, process) is not process:  # another runtime's
                process.end(0)

    def launch(self, order: NodeOrder) -> NodeHandle:
        process = self._warm.pop(order.number, None)
        if process is not None and process.start != _start_of(order):
            process.end(0)
            process = None
        process = process or _Process(order)
        process.tell(order, last=True)
        return process

    def close(self) -> None:
        while self._warm:
            self._warm.popitem()[1].end(0)


def _start_of(order: NodeOrder) -> object:
    return order.path, order.entry, order.variables(os.environ)


class _Process(NodeHandle):
    pid: int

    def __init__(self, order: NodeOrder) -> None:
        self.start = _start_of(order)
        with _launching:
            reader, self._lifeline = os.pipe()
            _lifelines.add(self._lifeline)
            self._dump = writer = -1
            self._dumping = threading.Lock()
            try:
                self._dump, writer = os.pipe()
                os.set_blocking(writer, False)
                # -P: a file in the current directory must not stand in for a module of the boot.
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _BOOT, str(reader), str(writer), "granules-node"],
                    stdin=subprocess.PIPE,
                    pass_fds=[reader, writer],
                    env=order.variables(os.environ),
                    start_new_session=True,
                )
            except BaseException:
                self._let_go()
                raise
            finally:
                os.close(reader)
                if writer >= 0:
                    os.close(writer)
            self.pid = self._process.pid
        self.tell((order.path, order.entry))

    def tell(self, value: object, last: bool = False) -> None:
        pipe = self._process.stdin
        assert pipe is not None
        with suppress(BrokenPipeError):  # `ended` will tell
            pipe.write(pickle.dumps(value))
            pipe.flush()
        if last:
            self._close_input()

    def ended(self) -> str | None:
        if self._process.returncode is None and (status := self._process.poll()) is not None:
            self._kill_group()  # now, while the number cannot have been given to another
        status = self._process.returncode
        if status is None:
            return None
        if status >= 0:
            return f"exited with status {status}"
        with suppress(ValueError):
            return f"was killed by {signal.Signals(-status).name}"
        return f"was killed by signal {-status}"

    def end(self, patience: float) -> None:
        deadline = time.monotonic() + patience
        while self.ended() is None:
            if time.monotonic() >= deadline:
                self._kill_group()
                self._process.wait()
            else:
                time.sleep(0.001)
        self._close_input()
        self._let_go()

    def cpu_time(self) -> float | None:
        import psutil

        try:
            return float(sum(psutil.Process(self.pid).cpu_times()[:2]))
        except psutil.Error:
            return 0.0

    def stacks(self) -> str | None:
        with self._dumping:
            if self._dump < 0 or self.ended():
                return None
            self._read_dump(0)  # what came too late the last time
            self._process.send_signal(signal.SIGURG)
            return self._read_dump(0.25).decode(errors="replace")

    def _read_dump(self, patience: float) -> bytes:
        """Nothing marks the end of the text but a pause."""
        poll, text = select.poll(), b""
        poll.register(self._dump, select.POLLIN)
        while poll.poll(50 if text else 1000 * patience) and (more := os.read(self._dump, 1 << 16)):
            text += more
        return text

    def _close_input(self) -> None:
        if self._process.stdin is not None:
            with suppress(BrokenPipeError):
                self._process.stdin.close()

    def _kill_group(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def _let_go(self) -> None:
        with self._dumping:
            dump, self._dump = self._dump, -1
            if dump >= 0:
                os.close(dump)
        with _launching:
            lifeline, self._lifeline = self._lifeline, -1
            if lifeline in _lifelines:
                _lifelines.remove(lifeline)
                os.close(lifeline)
