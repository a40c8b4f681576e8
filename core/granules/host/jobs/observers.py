"""Telling a job's observers, each at its own pace."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final

from granules.kernel.schedule import seconds
from granules.kernel.state import NEXT
from granules.plugin.observer import Event, Observer, check_observer, check_states
from granules.wire.threads import start_afresh

MOST_WAITING: Final = 100_000
SHORTEST_PERIOD: Final = 0.01
PATIENCE: Final = 1.0
"""Seconds for which a job's result waits for its observers to hear of the end."""


class _Listener:
    def __init__(self, observer: Observer | Callable[[Event], object]) -> None:
        check_observer(observer)
        self.hear: Callable[[Event], object] = getattr(observer, "on_event", observer)  # type: ignore[arg-type]
        self.transitions = check_states(getattr(observer, "transitions", ()))
        self.traces = bool(getattr(observer, "trace", False))
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.missed = 0
        every = getattr(observer, "stats_every", None)
        self.every = None if every is None else max(seconds(every), SHORTEST_PERIOD)
        self.thread = threading.Thread(target=self._listen, name="granules-observer", daemon=True)

    def tell(self, event: Event) -> None:
        if self.events.qsize() >= MOST_WAITING and event.kind != "ended":
            self.missed += 1
            return
        if self.missed:
            self.events.put(Event("missed", event.time, event.job, None, None, self.missed))
            self.missed = 0
        self.events.put(event)

    def _listen(self) -> None:
        failed = False
        for event in self._events():
            try:
                self.hear(event)
            except Exception:
                if not failed:
                    logging.getLogger("granules").exception("the observer %r failed", self.hear)
                failed = True

    def _events(self) -> Iterator[Event]:
        yield (event := self.events.get())
        job, last = event.detail, time.monotonic()
        while event.kind != "ended":
            left = None if self.every is None else last + self.every - time.monotonic()
            if left is not None and left <= 0:
                if not job.done():
                    yield Event("stats", time.time(), job.id, None, None, job.stats())
                last = time.monotonic()
                continue
            try:
                event = self.events.get(timeout=left)
            except queue.Empty:
                continue
            yield event


class Audience:
    def __init__(self, observers: Iterable[Observer | Callable[[Event], object]]) -> None:
        self.listeners = [_Listener(observer) for observer in observers]
        self.transitions = frozenset().union(*(one.transitions for one in self.listeners))
        self.traces = any(one.traces for one in self.listeners)
        self.job: Any = None  # held from its start to its end
        self.deadline = 0.0
        self.history: deque[tuple[float, str, Any]] | None = None  # for the dashboard

    def start(self, job: Any) -> None:
        if self.listeners:
            self.job = job
            for listener in self.listeners:
                start_afresh(listener.thread)
            self.tell("started", job)

    def tell(
        self,
        kind: str,
        detail: Any,
        stage: str | None = None,
        index: int | None = None,
        when: float | None = None,
        asked: bool = False,
    ) -> None:
        """`asked` says that the task wants this transition told."""
        if self.history is not None and stage is None and kind not in ("started", "ended"):
            self.history.append((time.time(), kind, detail))
        if self.job is not None:
            event = Event(kind, when or time.time(), self.job.id, stage, index, detail)
            for listener in self.listeners:
                if asked or kind not in NEXT or kind in listener.transitions:
                    listener.tell(event)

    def end(self) -> None:
        self.tell("ended", self.job)
        self.job, self.deadline = None, time.monotonic() + PATIENCE

    def wait(self) -> None:
        for listener in self.listeners:
            if listener.thread.ident not in (None, threading.get_ident()):
                listener.thread.join(max(self.deadline - time.monotonic(), 0))
