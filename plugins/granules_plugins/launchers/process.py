"""The `process` launcher: a node is a new Python process on this machine.

It is a plain subprocess, since `multiprocessing` would run the host's script again. The system
layer ties its life to the host's, and keeps Ctrl-C from it. A frozen program has no Python to
start, so there a node is the program itself, which `freeze_support` takes over.
"""

import os
import pickle
import sys
import time
from contextlib import suppress
from functools import cached_property

from granules import GranulesError
from granules.plugin import Launcher, NodeHandle, NodeOrder, system

_Child = system.child_class()
_BOOT = f"""{_Child.prelude}\
import gc, pickle, sys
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
_AS_NODE = "--granules-node"

_supported = False


def freeze_support() -> None:
    """In a frozen program that was started as a node, runs the node and exits.

    PyInstaller's hook calls it. With another freezer, call it first thing in the program.
    """
    global _supported
    _supported = True
    if getattr(sys, "frozen", False) and sys.argv[1:2] == [_AS_NODE]:
        if sys.stdin is None:  # a program without a console, though the host gave it a pipe
            sys.stdin = open(0)  # noqa: SIM115
        exec(_BOOT, {})
        sys.exit()


def _command() -> list[str]:
    if not getattr(sys, "frozen", False):
        # -P: a file in the current directory must not stand in for a module of the boot.
        return [sys.executable, "-P", "-c", _BOOT]
    if not _supported:
        raise GranulesError(
            "this frozen program would run again in place of each node: build it with "
            f"PyInstaller, or have it call {__name__}.freeze_support() first"
        )
    return [sys.executable, _AS_NODE]


class ProcessLauncher(Launcher):
    @cached_property
    def _warm(self) -> dict[int, "_Process"]:
        return {}

    def warm_up(self, order: NodeOrder) -> None:
        with suppress(OSError, GranulesError):  # `launch` will meet it again, and report it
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
        self._child = _Child(_command(), "granules-node", order.variables(os.environ))
        self._process = self._child.process
        self.pid = self._process.pid
        self.tell((order.path, order.entry))

    def tell(self, value: object, last: bool = False) -> None:
        pipe = self._process.stdin
        assert pipe is not None
        with suppress(OSError):  # the pipe is broken, and `ended` will tell why
            pipe.write(pickle.dumps(value))
            pipe.flush()
        if last:
            self._close_input()

    def ended(self) -> str | None:
        if self._process.returncode is None and (status := self._process.poll()) is not None:
            self._child.kill()  # now, while the number cannot have been given to another
        status = self._process.returncode
        return None if status is None else self._child.describe(status)

    def end(self, patience: float) -> None:
        deadline = time.monotonic() + patience
        while self.ended() is None:
            if time.monotonic() >= deadline:
                self._child.kill()
                self._process.wait()
            else:
                time.sleep(0.001)
        self._close_input()
        self._child.close()

    def cpu_time(self) -> float | None:
        import psutil

        try:
            return float(sum(psutil.Process(self.pid).cpu_times()[:2]))
        except psutil.Error:
            return 0.0

    def stacks(self) -> str | None:
        return None if self.ended() else self._child.stacks()

    def _close_input(self) -> None:
        if self._process.stdin is not None:
            with suppress(OSError):
                self._process.stdin.close()
