"""What threads and the event loop share: a queue of calls, their outcomes, and their own end."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable
from contextvars import Context
from threading import Thread
from time import monotonic
from typing import Any, Final

from granules import Cancelled
from granules.plugin.system import current_frames

GRACE: Final = 0.1  # seconds that a teardown waits for calls, before and after it interrupts them


class Calls(ABC):
    """The round adds numbered records to `todo`, and takes from `results` and `failures`.

    The first outcome while it is `listening` wakes the instance, and the rest share its round.
    """

    def __init__(
        self,
        fn: Callable[[Any], Any],
        concurrency: int,
        timeout: float | None,
        wake: Callable[[], None],
    ) -> None:
        self.fn, self.concurrency, self.timeout, self._wake = fn, concurrency, timeout, wake
        self.todo: deque[tuple[int, Any]] = deque()
        self.results: dict[int, Any] = {}
        self.failures: deque[tuple[int, BaseException]] = deque()
        self.begun: dict[Any, tuple[float, Any]] = {}  # as `ctx.hold` takes its `calls`
        self.listening = self.closed = False
        self.fault: Exception | None = None  # that is no record's, and ends the job

    @abstractmethod
    def start(self) -> None:
        """Calls have been added to `todo`."""

    @abstractmethod
    def linger(self) -> None:
        """May wait a moment for those calls, if that is likely to save a round."""

    @abstractmethod
    def close(self) -> None:
        """Gives up the calls that are left."""

    def tell(self) -> None:
        if self.listening and not self.closed:
            self.listening = False
            self._wake()

    def timed_out(self) -> TimeoutError:
        return TimeoutError(f"the call took more than {self.timeout:g} s")


def start_thread(target: Callable[[], None]) -> Thread:
    """With no context variables set, whichever Python this is."""
    thread = Thread(target=target, name="granules-map", daemon=True)
    Context().run(thread.start)
    return thread


def end_threads(threads: Iterable[Thread], patience: float = GRACE) -> None:
    """Waits for threads that have been told to end, and interrupts those that are in a call."""
    left = _join(threads, patience)
    for thread in left:
        _interrupt(thread)
    _join(left, GRACE)


def _join(threads: Iterable[Thread], patience: float) -> list[Thread]:
    deadline, threads = monotonic() + patience, list(threads)
    for thread in threads:
        thread.join(max(deadline - monotonic(), 0))
    return [thread for thread in threads if thread.is_alive()]


def _interrupt(thread: Thread) -> None:
    """Raises `Cancelled` at its next line, unless it may hold a lock of the node, as in a print."""
    import ctypes
    from traceback import walk_stack

    frame = current_frames().get(thread.ident or 0)
    modules = [str(one.f_globals.get("__name__")) for one, _ in walk_stack(frame)] if frame else []
    calling = not all(name.startswith(("threading", str(__package__))) for name in modules)
    if calling and not any(name.startswith(("granules.node", "logging")) for name in modules):
        ident, error = ctypes.c_ulong(thread.ident or 0), ctypes.py_object(Cancelled)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, error)
