"""The host's end of the transport.

One thread, the pump, receives every frame and keeps the time. One lock guards it all. The pump
neither waits nor runs the user's code under that lock, and leaves both to its `chores`.

Other threads act under the lock for themselves, but for the main thread, where an interrupt could
leave a change half made. That one has the shield or the pump act for it: see `do` and `soon`.
"""

from __future__ import annotations

import logging
import os
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from functools import partial
from math import inf
from queue import SimpleQueue
from time import monotonic
from typing import TypeVar

from granules.host.cluster.environment import check_process
from granules.host.cluster.interrupts import Monitor, Shield, is_interruptible
from granules.kernel.timers import Timers
from granules.model.errors import GranulesError
from granules.plugin.transport import Transport
from granules.wire.threads import start_afresh

T = TypeVar("T")


class Pump(ABC):
    def __init__(self, transport: Transport) -> None:
        self.transport, self.pid = transport, os.getpid()
        self.lock, self.timers, self.shield = Monitor(), Timers(), Shield()
        self.acts: deque[Callable[[], object]] = deque()  # to do in order, with the lock
        self.chores: deque[Callable[[], object]] = deque()  # for the pump, without the lock
        self.closed = False
        self._callbacks: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._pump = threading.Thread(target=self._run, name="granules-host", daemon=True)
        self._caller = threading.Thread(target=self._call, name="granules-callbacks", daemon=True)

    @abstractmethod
    def receive(self) -> None:
        """Handles what has arrived."""

    @abstractmethod
    def break_down(self, error: BaseException) -> None:
        """The pump has failed, and nobody may be left waiting for it."""

    def start(self) -> None:
        start_afresh(self._pump)

    def is_current(self) -> bool:
        return threading.get_ident() == self._pump.ident

    def check(self) -> None:
        """Raises unless the runtime can be used. It comes before the lock, which a fork copies."""
        check_process(self.pid)

    def check_may_wait(self) -> None:
        self.check()
        if self.is_current():
            raise GranulesError(
                "a log handler, or a value that is being unpickled, cannot wait for the Runtime, "
                "whose own thread runs it: hand the work to another thread"
            )

    def check_open(self) -> None:
        if self.closed:
            raise GranulesError("the Runtime is closed")

    def do(self, act: Callable[[], T]) -> T:
        """Calls `act` with the lock, after all that was to be done `soon`, and never by halves."""
        self.check()
        if is_interruptible() and not self.lock.is_mine():  # a signal's handler may find it held
            return self.shield.run(partial(self._do, act))
        return self._do(act)

    def soon(self, act: Callable[[], object]) -> None:
        """As `do`, without waiting. The caller holds the lock, and has found the runtime open."""
        if not self.acts:
            self.transport.wake()  # first, so that no interrupt leaves the pump asleep
        self.acts.append(act)

    def catch_up(self) -> None:
        """Does what was to be done `soon`. The caller holds the lock."""
        while self.acts:
            self.acts.popleft()()

    def at(self, when: float, call: Callable[[], None], owner: object = None) -> None:
        if when < self.timers.next and not self.is_current():
            self.transport.wake()
        self.timers.add(when, call, owner)

    def later(self, chore: Callable[[], object]) -> None:
        """Has the pump call `chore` without the lock. Any thread may ask, a finalizer too."""
        self.chores.append(chore)
        if not self.is_current():
            self.transport.wake()

    def call_back(self, callback: Callable[[T], object], value: T) -> None:
        """The pump passes the user's callbacks on to another thread, where they may wait for it."""
        if self.is_current():
            self._callbacks.put(partial(callback, value))
        else:
            callback(value)

    def join(self) -> None:
        """Once it is closed, waits for the pump's end."""
        if self._pump.is_alive() and not self.is_current():
            self._pump.join()

    def join_callbacks(self) -> None:
        """Waits for the callbacks that are due, unless it is called by one."""
        if self.is_current() or threading.get_ident() == self._caller.ident:
            return
        reached = threading.Lock()
        reached.acquire()
        self._callbacks.put(reached.release)
        while not self.closed:
            if reached.acquire(timeout=0.1):
                return
        self.join()
        if self._caller.is_alive():
            self._caller.join()

    def _do(self, act: Callable[[], T]) -> T:
        with self.lock:
            self.catch_up()
            return act()

    def _run(self) -> None:
        try:
            self.shield.open()
            self._caller.start()
            while not self.closed:
                wait = self.timers.next - monotonic()
                if not self.chores:
                    self.transport.wait(None if wait == inf else min(max(wait, 0), 86_400))
                with self.lock:
                    self.catch_up()
                    self.receive()
                    if not self.closed:
                        self.timers.fire(monotonic())
                self._do_chores()
        except BaseException as error:
            with self.lock:
                self.break_down(error)
            raise
        finally:
            self._do_chores()
            self._do(self.transport.close)
            self._do_chores()  # `close` may have held the lock, and been adding its last ones
            self._callbacks.put(None)
            self.shield.close()

    def _do_chores(self) -> None:
        while self.chores:
            self.chores.popleft()()

    def _call(self) -> None:
        while callback := self._callbacks.get():
            try:
                callback()
            except BaseException:
                logging.getLogger("concurrent.futures").exception("a future's callback failed")
            del callback
