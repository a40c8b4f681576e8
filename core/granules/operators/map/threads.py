"""Calls of a plain function, on threads of the instance's own.

A pool from `concurrent.futures` would cost a future and a hand-over for each call, could not
replace a thread whose call has timed out, and would keep the process from ending while one hangs.
"""

from collections.abc import Callable
from contextlib import suppress
from threading import Condition, Event, Lock, Thread, current_thread
from time import monotonic
from types import CoroutineType
from typing import TYPE_CHECKING, Any, Final

from granules import Cancelled, GranulesError
from granules.operators.map.calls import Calls, end_threads, start_thread

if TYPE_CHECKING:
    from granules.operators.map.loop import EventLoop

LINGER: Final = 0.01  # seconds that a round waits for a lone thread to finish its batch
MOST_ABANDONED: Final = 1000  # threads whose calls have timed out, and still run


class Threads(Calls):
    def __init__(
        self,
        fn: Callable[[Any], Any],
        concurrency: int,
        timeout: float | None,
        wake: Callable[[], None],
    ) -> None:
        super().__init__(fn, concurrency, timeout, wake)
        self._lock = Lock()
        self._work, self._deadline = Condition(self._lock), Condition(self._lock)
        self._rested, self._idle = Event(), 0
        self._workers: set[Thread] = set()
        self._abandoned: list[Thread] = []
        self._running: dict[Thread, tuple[int, float]] = {}  # with deadlines, the soonest first
        self._watching = False  # whether the watcher will look again by itself
        self._watchers = [] if timeout is None else [start_thread(self._watch)]
        self._loop: EventLoop | None = None

    def start(self) -> None:
        with self._lock:
            self._rested.clear()
            self._work.notify(len(self.todo))
            self._hire()

    def linger(self) -> None:
        if self.concurrency == 1:
            self._rested.wait(LINGER)

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self.todo.clear()
            self._work.notify_all()
            self._deadline.notify()
        if self._loop is not None:
            self._loop.close()
        end_threads([*self._watchers, *self._workers, *self._abandoned])

    def _hire(self) -> None:
        for _ in range(min(len(self.todo) - self._idle, self.concurrency - len(self._workers))):
            self._workers.add(start_thread(self._serve))

    def _serve(self) -> None:
        me = current_thread()
        with suppress(Cancelled):  # the teardown's interrupt
            while self._await_work():
                in_time = self._drain(me)
                self.begun.pop(me, None)
                if not in_time:
                    return

    def _await_work(self) -> bool:
        with self._lock:
            self._idle += 1
            while not self.todo and not self.closed:
                self._rested.set()
                self._work.wait()
            self._idle -= 1
            return not self.closed

    def _drain(self, me: Thread) -> bool:
        """Makes the calls that wait. False if one has timed out, so that this thread is to end."""
        fn, take, results, timeout = self.fn, self.todo.popleft, self.results, self.timeout
        while True:
            try:
                number, record = take()
            except IndexError:
                return True
            self.begun[me] = (since := monotonic()), me
            if timeout is not None:
                self._begin(me, number, timeout)
            try:
                result = fn(record)
                if type(result) is CoroutineType:  # as from a lambda around an async function
                    self.begun[me] = since, result
                    result = self._event_loop(result).run(result, timeout and 2 * timeout)
            except BaseException as error:
                if timeout is not None and not self._is_in_time(me):
                    return False
                self.failures.append((number, error))
            else:
                if timeout is not None and not self._is_in_time(me):
                    return False
                results[number] = result
            if self.listening:
                self.tell()

    def _event_loop(self, call: "CoroutineType[Any, Any, Any]") -> "EventLoop":
        from granules.operators.map.loop import EventLoop

        with self._lock:
            if self.closed:
                call.close()
                raise Cancelled("the instance has ended")
            self._loop = self._loop or EventLoop(None)
            return self._loop

    def _begin(self, me: Thread, number: int, timeout: float) -> None:
        with self._lock:
            self._running[me] = number, monotonic() + timeout
            if not self._watching:
                self._watching = True
                self._deadline.notify()

    def _is_in_time(self, me: Thread) -> bool:
        with self._lock:
            return self._running.pop(me, None) is not None

    def _watch(self) -> None:
        while self._await_timeout():
            self.tell()

    def _await_timeout(self) -> bool:
        with self._lock:
            while not self.closed:
                self._watching = bool(self._running)
                if not self._running:
                    self._deadline.wait()
                    if not self._running and not self.closed:  # quick calls must not each wake it
                        self._deadline.wait(self.timeout)
                    continue
                thread, (number, deadline) = next(iter(self._running.items()))
                if (left := deadline - monotonic()) <= 0:
                    self._abandon(thread, number)
                    return True
                self._deadline.wait(left)
            return False

    def _abandon(self, thread: Thread, number: int) -> None:
        del self._running[thread]
        self.begun.pop(thread, None)
        self._workers.remove(thread)
        self._abandoned = [*filter(Thread.is_alive, self._abandoned), thread]
        try:
            if len(self._abandoned) > MOST_ABANDONED + self.concurrency:
                raise RuntimeError(f"over {MOST_ABANDONED:,} calls have timed out and still run")
            self._hire()
        except RuntimeError as error:  # or the system has no more threads
            cure = "give the function a timeout of its own, or make it async"
            self.fault = GranulesError(f"{error}: {cure}")
        self.failures.append((number, self.timed_out()))
