"""Searching on threads of this process, for as long as nodes would not be quicker."""

from __future__ import annotations

import math
import os
import threading
from collections import deque
from collections.abc import Generator, Iterator
from queue import SimpleQueue

from granules.plugin import system
from granules_apps.grep.pieces import Piece
from granules_apps.grep.search import AHEAD, Found, Search

MOST_THREADS = 8  # more would only wait for the GIL
CROWDED = 1000  # effort in a batch, above which threads slow each other down
PATIENCE = 0.5  # seconds to wait for a thread whose answer nobody wants
WORTH_NODES = 1_500_000  # effort in all, which takes about twice as long as starting nodes


class Worker:
    """Answers batches in order. It spares a short command the import of `concurrent.futures`.

    A search that backtracks runs in the caller's thread, since only there does Ctrl-C reach `re`.
    """

    def __init__(self, search: Search) -> None:
        self._search, self._open = search, True
        self._batches: SimpleQueue[list[Piece]] = SimpleQueue()
        self._answers: SimpleQueue[list[Found] | Exception] = SimpleQueue()
        self._thread = None
        if not search.pattern.backtracks:
            self._thread = threading.Thread(target=self._run, name="granules-grep", daemon=True)
            self._thread.start()

    def ask(self, batch: list[Piece]) -> None:
        self._batches.put(batch)

    def answer(self) -> list[Found]:
        if self._thread is None:
            return self._search(self._batches.get())
        if isinstance(answer := self._answers.get(), Exception):
            raise answer
        return answer

    def close(self) -> None:
        self._open = False
        self._batches.put([])
        if self._thread is not None:
            self._thread.join(PATIENCE)

    def _run(self) -> None:
        while (batch := self._batches.get()) and self._open:
            try:
                self._answers.put(self._search(batch))
            except Exception as error:
                self._answers.put(error)


def on_threads(
    search: Search, batches: Iterator[list[Piece]]
) -> Generator[list[Found], None, bool]:
    """The answer to each batch, in order. Returns True if it leaves the rest to nodes.

    Each matching line takes the GIL. So while many match, one thread does all the work, and if that
    is going to be much, nodes take over.
    """
    # `granules.usable_cores` would say the same, but its imports cost more than a small search.
    most = math.ceil(min(os.cpu_count() or 1, MOST_THREADS, *system.core_limits()))
    workers = [Worker(search)]
    asked: deque[tuple[Worker, list[Piece]]] = deque()
    turn = total = 0
    sharing, leaving = 1, False
    try:
        while True:
            while not leaving and len(asked) < AHEAD * sharing and (batch := next(batches, None)):
                if (turn := (turn + 1) % sharing) == len(workers):
                    workers.append(Worker(search))
                workers[turn].ask(batch)
                asked.append((workers[turn], batch))
            if not asked:
                return leaving
            worker, batch = asked.popleft()
            yield (answer := worker.answer())
            total += (effort := sum(found.effort for found in answer))
            size = 1 + sum(piece.end - piece.start for piece in batch)
            sharing = 1 if effort > CROWDED else most
            leaving |= sharing < most and total + effort * batch[-1].left // size > WORTH_NODES
    finally:
        for worker in workers:
            worker.close()
