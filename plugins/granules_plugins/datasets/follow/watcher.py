"""The one thread of a process that looks for news of everything followed.

It polls, which works on every file system and can miss no event. Readers of the same thing share a
probe. The pause grows when the probes are so many that they would pass their share of a core.
"""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from math import inf

from granules.plugin import system

PERIOD = 0.02
SHARE_OF_A_CORE = 0.012
LONGEST_PAUSE = 1.0
CHEAP_SCAN = 0.1  # seconds of work

_UNKNOWN = object()


class Probe(ABC):
    """Only the watcher's thread uses a probe."""

    @abstractmethod
    def look(self) -> object:
        """A value that changes when there is news, or None if it cannot tell now."""

    def close(self) -> None:  # noqa: B027 (most hold nothing)
        """Frees what it holds."""


class Pace:
    """Keeps the scans of a large folder to a share of the time, however often files arrive."""

    def __init__(self) -> None:
        self._due = 0.0

    def run(self, scan: Callable[[], None]) -> float:
        """Scans and returns infinity or, if it is too soon, returns the seconds to wait."""
        if (wait := self._due - time.monotonic()) > 0:
            return wait
        began = time.thread_time()
        scan()
        cost = time.thread_time() - began
        self._due = time.monotonic() + 4 * cost if cost > CHEAP_SCAN else 0
        return inf


class Watch:
    """Calls `notify` when the probe of `key` sees a change, and once when it first looks."""

    def __init__(
        self, key: Hashable, probe: Callable[[], Probe], notify: Callable[[], None]
    ) -> None:
        self.key, self.probe, self.notify = key, probe, notify
        self.seen: object = _UNKNOWN
        self.due = inf
        self._watcher = _watcher
        self._watcher.add(self)

    def again(self, delay: float = 0) -> None:
        """Asks for a `notify` after a delay, which may be infinite, once the probe can tell."""
        with self._watcher.changed:
            self.due = min(self.due, time.monotonic() + delay)

    def close(self) -> None:
        self._watcher.remove(self)


class _Watcher:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self._watches: dict[Hashable, set[Watch]] = {}
        self._thread: threading.Thread | None = None
        self._calling: Watch | None = None

    def add(self, watch: Watch) -> None:
        with self.changed:
            self._watches.setdefault(watch.key, set()).add(watch)
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._run, name="granules-watcher", daemon=True
                )
                self._thread.start()

    def remove(self, watch: Watch) -> None:
        # The waits are bounded, in case the caller holds a lock that a `notify` is waiting for.
        with self.changed:
            thread = self._thread
            watches = self._watches.get(watch.key, set())
            watches.discard(watch)
            if not watches:
                self._watches.pop(watch.key, None)
            if last := not self._watches:
                self._thread = None
                self.changed.notify_all()
            if thread is None or thread is threading.current_thread():
                return
            self.changed.wait_for(lambda: self._calling is not watch, 1)
        if last:
            thread.join(1)

    def _run(self) -> None:
        me = threading.current_thread()
        probes: dict[Hashable, Probe] = {}
        pause = PERIOD
        try:
            while True:
                began = time.thread_time()
                with self.changed:
                    if self.changed.wait_for(lambda: self._thread is not me, pause):
                        return
                    groups = {key: tuple(watches) for key, watches in self._watches.items()}
                for key in probes.keys() - groups.keys():
                    probes.pop(key).close()
                news = False
                for key, watches in groups.items():
                    if key not in probes:
                        probes[key] = watches[0].probe()
                    news |= self._ask(probes[key], watches)
                if not news:  # only the cost of being idle is rationed, and a lone spike is not
                    fair = (time.thread_time() - began) / SHARE_OF_A_CORE
                    pause = max(PERIOD, min(fair, pause * 1.1, LONGEST_PAUSE))
        finally:
            for probe in probes.values():
                probe.close()

    def _ask(self, probe: Probe, watches: tuple[Watch, ...]) -> bool:
        try:
            state = probe.look()
        except Exception as error:  # the reader meets it too, and reports it
            state = repr(error)
        now, news = time.monotonic(), False
        for watch in watches if state is not None else ():
            if watch.seen != state or watch.due <= now:
                watch.seen, news = state, True
                self._tell(watch)
        return news

    def _tell(self, watch: Watch) -> None:
        with self.changed:
            if watch not in self._watches.get(watch.key, ()):
                return
            self._calling, watch.due = watch, inf
        try:
            watch.notify()
        except Exception as error:  # one reader's fault must not deafen the others
            threading.excepthook(
                threading.ExceptHookArgs((type(error), error, error.__traceback__, self._thread))
            )
        finally:
            with self.changed:
                self._calling = None
                self.changed.notify_all()


_watcher = _Watcher()
system.after_fork(lambda: globals().update(_watcher=_Watcher()))
