"""Keeping Ctrl-C from harming the runtime, with no signal handler.

Python raises `KeyboardInterrupt`, or whatever else a handler raises, in the main thread alone: on
entering a function, after a call into C, or at the end of a loop. So that thread changes shared
state only in lines that have none of those between them, and leaves all else to a `Shield`. It
waits on a `Monitor`, as `threading.Condition` can be left locked.
"""

from __future__ import annotations

import _thread
import threading
from collections.abc import Callable
from contextlib import suppress
from math import inf
from queue import SimpleQueue
from time import monotonic
from typing import Any, Final, TypeVar

from granules.plugin.system import MainLock
from granules.wire.threads import start_afresh

T = TypeVar("T")

PATIENCE: Final = 1.0
"""Seconds for which an interrupt is held back, so that what it cut short ends before the next."""


def is_interruptible() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def await_gate(gate: threading.Lock, timeout: float = inf) -> None:
    """A signal that comes just before a wait does not end it, so the main thread looks up often."""
    deadline, longest = monotonic() + timeout, 0.25 if is_interruptible() else 86_400
    while not gate.acquire(True, min(max(timeout, 0), longest)) and timeout > longest:
        timeout = deadline - monotonic()


class Monitor(MainLock):  # type: ignore[misc]
    """A lock and its condition, which no interrupt leaves held."""

    _acquire_restore: Callable[[tuple[int, int]], None]

    def __init__(self) -> None:
        self._gates: list[threading.Lock] = []

    def is_mine(self) -> bool:
        return self._is_owned()

    def wait(self, timeout: float | None = None) -> None:
        """The caller holds it once, and holds it again however this ends."""
        gate, held = threading.Lock(), (1, threading.get_ident())
        gate.acquire()
        gates = self._gates
        gates.append(gate)
        try:
            self.release()
            await_gate(gate, inf if timeout is None else timeout)
        finally:
            self._acquire_restore(held)  # unlike `acquire`, it takes no signal
            if gates is self._gates:
                gates.remove(gate)

    def wait_for(self, holds: Callable[[], object], timeout: float = inf) -> bool:
        deadline = monotonic() + timeout
        while not holds():
            if (left := deadline - monotonic()) <= 0:
                return False
            self.wait(left)
        return True

    def notify_all(self) -> None:
        if self._gates:
            opening, self._gates = map(_thread.LockType.release, self._gates), []
            list(opening)  # one call, so that all are woken


class _Errand:
    """One piece of work that the main thread has handed over."""

    def __init__(self, work: Callable[[], Any]) -> None:
        self.work, self.state = work, Monitor()
        self.outcome: tuple[Any, BaseException | None] | None = None
        self.undos: list[Callable[[], object]] = []
        self.begun = self.interrupted = self.undone = False

    def perform(self) -> None:
        with self.state:
            if self.interrupted:
                return
            self.begun = True
        _current.errand = self
        outcome: tuple[Any, BaseException | None]
        try:
            outcome = self.work(), None
        except BaseException as error:
            outcome = None, error
        del _current.errand
        with self.state:
            self.outcome = outcome
            self.state.notify_all()

    def undo(self) -> None:
        with self.state:
            self.interrupted = True
        for undo in self.undos:
            undo()
        with self.state:
            self.undone = True
            self.state.notify_all()

    def is_over(self) -> bool:
        return self.undone and (self.outcome is not None or not self.begun)


_current = threading.local()


def on_interrupt(undo: Callable[[], object]) -> None:
    """In shielded work: has `undo` called when the caller is interrupted, or has been."""
    if errand := getattr(_current, "errand", None):
        with errand.state:
            if not errand.interrupted:
                errand.undos.append(undo)
                return
        undo()


class Shield:
    """Threads that work for the main thread. One is always free, as work may outlast its caller."""

    def __init__(self) -> None:
        self._lock = Monitor()
        self._queue: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._free = 0
        self._open = False

    def open(self) -> None:
        with self._lock:
            self._open = True
            self._add_thread()
            self._add_thread()

    def run(self, work: Callable[[], T]) -> T:
        """Calls `work` where no interrupt can reach it. The wait for it can be interrupted."""
        if not is_interruptible() or self._lock.is_mine():  # a signal's handler may find it held
            return work()
        errand = _Errand(work)
        try:
            if not self._hand_over(errand.perform):
                errand.perform()
            with errand.state:
                errand.state.wait_for(lambda: errand.outcome)
        except BaseException:
            if self._hand_over(errand.undo):
                with errand.state:
                    errand.state.wait_for(errand.is_over, PATIENCE)
            raise
        assert errand.outcome is not None
        (result, error), errand.outcome = errand.outcome, None
        if error is None:
            return result  # type: ignore[no-any-return]
        try:
            raise error
        finally:
            del error  # or its traceback and this frame would keep each other

    def close(self) -> None:
        """Its threads end after their work. Later work is done by its caller."""
        with self._lock:
            self._open = False
            self._queue.put(None)

    def join(self) -> None:
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(PATIENCE)

    def _hand_over(self, work: Callable[[], None]) -> bool:
        with self._lock:
            if self._open:
                self._queue.put(work)
            return self._open

    def _add_thread(self) -> None:
        with suppress(RuntimeError):  # Python is exiting
            thread = threading.Thread(target=self._serve, name="granules-shield", daemon=True)
            start_afresh(thread)
            self._threads.append(thread)
            self._free += 1

    def _serve(self) -> None:
        while work := self._queue.get():
            with self._lock:
                self._free -= 1
                if not self._free:
                    self._add_thread()
            work()
            del work
            with self._lock:
                self._free += 1
        self._queue.put(None)
