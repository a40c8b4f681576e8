"""The executor's work on a node: single calls, batches of a `map`, and the blocks they use."""

import mmap
import pickle
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf
from typing import Any, Final
from weakref import WeakSet

from granules.node.links import Links
from granules.node.pool import Worker
from granules.node.services.calls import answer, invoke
from granules.node.services.console import Console
from granules.node.services.process import end_if_child
from granules.plugin import system
from granules.plugin.system import monotonic
from granules.plugin.transport import Segment
from granules.wire.bundle import BATCH_SECONDS, Initialized, Loader, run_batch
from granules.wire.codec import copy
from granules.wire.protocol import frames
from granules.wire.protocol.failure import Failure, describe
from granules.wire.protocol.frames import ANSWER, HOST, RESULTS, RETURNED, Frame
from granules.wire.script import Script

OVERDUE: Final = 0.02
"""Seconds after which a batch sends the results that it has, and gives back its other calls."""

LONGEST_BATCH: Final = 0.5
"""Seconds. A batch whose function is slow to load should take longer, but not longer than this."""


class Block:
    """A buffer that the host has sent once, for any number of calls."""

    def __init__(self, memory: Any, size: int) -> None:
        self.memory, self.size = memory, size
        self.mappings: WeakSet[mmap.mmap] = WeakSet()
        # For the block that holds an executor's initializer:
        self.lock = threading.Lock()
        self.outcome: Initialized | Failure | None = None
        self.by_thread = threading.local()

    def open(self) -> Any:
        """The caller's own copy. Of shared memory, only the pages that it writes are copied."""
        if isinstance(self.memory, Segment):
            with suppress(OSError):  # out of descriptors or mappings, or on macOS
                mapping = system.map_memory(mmap.mmap, self.memory.fd, self.size, mmap.ACCESS_COPY)
                self.mappings.add(mapping)
                return memoryview(mapping)
        return copy(memoryview(self.memory)[: self.size])


class Errands:
    def __init__(
        self, links: Links, console: Console, is_thread_bound: Callable[[object, object], bool]
    ) -> None:
        self.links, self.console, self.is_thread_bound = links, console, is_thread_bound
        self.blocks: dict[int, Block] = {}
        links.on(frames.RUN, self._on_run)
        links.on(frames.RECALL, self._on_recall)
        links.on(frames.KEEP, self._on_keep)
        links.on(frames.DROP, self._on_drop)

    def open(self, number: int) -> Any:
        return self.blocks[number].open()

    def initialized(self, number: int | None) -> Initialized | None:
        """Runs an executor's initializer, the first time. It is called without the lock.

        One that makes what may work on no other thread, such as a connection, runs on each.
        """
        if number is None:
            return None
        block = self.blocks[number]
        with block.lock:
            outcome = block.outcome or getattr(block.by_thread, "outcome", None)
            if outcome is None:
                outcome = self._initialize(block)
                if isinstance(outcome, Initialized) and self.is_thread_bound(
                    outcome.values(), None
                ):
                    block.by_thread.outcome = outcome
                else:
                    block.outcome = outcome
        if isinstance(outcome, Initialized):
            return outcome
        from concurrent.futures.process import BrokenProcessPool

        raise BrokenProcessPool(outcome[0]) from RuntimeError(outcome[4])

    def _initialize(self, block: Block) -> Initialized | Failure:
        try:
            definitions, packed = pickle.loads(block.open())
            loader = Loader(definitions, self.open)
            script = loader.begin()
            function, args = loader.unpack(packed)
            return Initialized(script, function, args)
        except BaseException as error:
            end_if_child(self.console.pid, error)
            return describe(error, "the executor's initializer")

    def _on_run(self, frame: Frame, _: Sequence[Any]) -> None:
        self.links.ready.append(Errand(self, frame[1], frame[2], frame[3]))

    def _on_recall(self, frame: Frame, _: Sequence[Any]) -> None:
        """Gives back those of the errands that have not started, and then any receipt."""
        ready, wanted = self.links.ready, set(frame[1])
        back = [item for item in ready if type(item) is Errand and item.ticket in wanted]
        for errand in reversed(back):  # the host puts each at the head of its queue
            ready.remove(errand)
            self.links.post(HOST, (RETURNED, errand.ticket))
        if frame[2] is not None:
            self.links.post(HOST, (RETURNED, frame[2]))

    def _on_keep(self, frame: Frame, buffers: Sequence[Any]) -> None:
        self.blocks[frame[1]] = Block(buffers[0], frame[2])

    def _on_drop(self, frame: Frame, _: Sequence[Any]) -> None:
        block = self.blocks.pop(frame[1])
        if frame[2] is not None:
            self.links.post(HOST, (ANSWER, frame[2], True, not block.mappings))


class Errand:
    """One call, or a batch of them. It queues as an instance does."""

    __slots__ = (
        "began", "data", "due", "errands", "fixed", "home", "ideal", "results", "rows", "script",
        "size", "stage", "ticket", "worker",
    )  # fmt: skip

    worker: Worker

    def __init__(self, errands: Errands, ticket: int, data: bytes, size: int | None) -> None:
        """`size` is the number of calls in a batch."""
        self.errands, self.ticket, self.data, self.size = errands, ticket, data, size
        self.stage = -1
        self.home: Worker | None = None
        self.script: Script | None = None
        self.rows: deque[Any] = deque()
        self.results: list[Any] = []
        self.fixed = False  # whether the batch must stay whole
        self.began, self.ideal, self.due = 0.0, BATCH_SECONDS, inf

    def work(self) -> None:
        if self.size is None:
            answer(self.errands.console, self.ticket, self._call, "the function")
        else:
            self._run_batch(self.size)
        self.script = None

    def _call(self) -> Any:
        setup, definitions, packed = pickle.loads(self.data)
        loader = Loader(definitions, self.errands.open, self.errands.initialized(setup))
        loader.begin()
        try:
            function, arguments = loader.unpack(packed)
            return invoke(function, arguments)
        finally:
            loader.end()

    def _run_batch(self, size: int) -> None:
        links, console = self.errands.links, self.errands.console
        self.began, failure = monotonic(), None
        if size > 1:
            links.pool.at(self.began + OVERDUE, self._overdue, None)
        links.lock.release()
        try:
            self._call_each()
            end_if_child(console.pid)
        except BaseException as error:
            end_if_child(console.pid, error)
            failure = describe(error, "the function")
        console.flush()
        seconds = monotonic() - self.began
        links.lock.acquire()
        self.size, self.data = None, b""
        self.rows.clear()
        self._send(0, (seconds, self.ideal, failure))

    def _call_each(self) -> None:
        errands = self.errands
        setup, definitions, work, self.fixed, rows = pickle.loads(self.data)
        loader = Loader(definitions, errands.open, errands.initialized(setup))
        self.rows = deque(rows)
        try:
            for encoded, _, buffers in run_batch(loader, work, self.rows, self.results, self._time):
                end_if_child(errands.console.pid)
                with errands.links.lock:
                    self.results.append(encoded)
                    self._send(0, None, buffers)
        finally:
            loader.end()

    def _time(self) -> None:
        """The calls begin. If loading counted as their time, each batch would be the smaller."""
        now = monotonic()
        self.ideal = min(max(BATCH_SECONDS, 4 * (now - self.began)), LONGEST_BATCH)
        self.began, self.due = now, now + max(OVERDUE, 2 * self.ideal)

    def _overdue(self) -> None:
        """A slow call must hold up neither the results before it nor the calls after it."""
        if self.size is None:
            return
        now, pool = monotonic(), self.errands.links.pool
        if now < self.due:
            pool.at(min(self.due, now + OVERDUE), self._overdue, None)
            return
        spare = 0
        with suppress(IndexError):
            while not self.fixed:
                self.rows.pop()
                spare += 1
        if spare or self.results:
            self._send(spare, None)
        if not spare:
            pool.at(now + OVERDUE, self._overdue, None)

    def _send(self, spare: int, end: Any, buffers: Sequence[Any] = ()) -> None:
        links, values = self.errands.links, self.results[:]
        del self.results[: len(values)]
        links.flush()
        links.post(HOST, (RESULTS, self.ticket, values, spare, end), buffers)
