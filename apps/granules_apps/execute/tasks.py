"""The tasks of `granules exec`: `Deal` gives a file to each `Work` that says it is free."""

from __future__ import annotations

import marshal
import os
import select
import subprocess
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from granules import GranulesError, Graph, Schedule, Task
from granules_apps.execute.template import fill

if TYPE_CHECKING:
    from granules import Context

REAPER = os.path.join(os.path.dirname(__file__), "reaper.py")
ROUND_MS = 100


class Outcome(NamedTuple):
    """The last attempt at a file. `failure` says what went wrong, and is None after a success."""

    file: str
    failure: str | None
    attempts: int
    stdout: bytes
    stderr: bytes


class Order(NamedTuple):
    number: int
    file: str
    attempt: int


class Deal(Task):
    """Hands out files. Its last round reports those that failed, as `(file, failure)` pairs."""

    schedule = Schedule(on_data=True, at_start=True)

    def __init__(self, files: list[str], workers: int) -> None:
        self.files = files
        self.free = list(range(workers))
        self.dealt = 0
        self.failed: dict[int, str] = {}

    def run(self, ctx: Context) -> None:
        for worker, number, failure in ctx.receive():
            self.free.append(worker)
            if failure:
                self.failed[number] = failure
        while self.free and self.dealt < len(self.files):
            ctx.emit(Order(self.dealt, self.files[self.dealt], 1), key=self.free.pop())
            self.dealt += 1
        if ctx.inputs_ended:
            ctx.report([(self.files[n], failure) for n, failure in sorted(self.failed.items())])


class Work(Task):
    """Waits for its command in short rounds, so that a checkpoint or a cancel need not.

    Between rounds the order is in its own mailbox. So a checkpoint holds it, and after a recovery
    the command starts again. The limits are transient so that a resumed run may have others.
    """

    transient = ("reaper", "busy", "timeout", "retries")

    def __init__(self, words: list[str], folder: str, timeout: float | None, retries: int) -> None:
        self.words, self.folder = words, folder
        self.timeout, self.retries = timeout, retries

    def setup(self, ctx: Context) -> None:
        self.busy = False
        self.reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", REAPER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )

    def run(self, ctx: Context) -> None:
        for order in ctx.receive():
            if (answer := self.attend(order)) is None:
                ctx.emit(order, to="again")
                continue
            failure, stdout, stderr = answer
            if failure and order.attempt <= self.retries:
                ctx.emit(order._replace(attempt=order.attempt + 1), to="again")
            else:
                ctx.emit((ctx.index, order.number, failure), to="free")
                ctx.report(Outcome(order.file, failure or None, order.attempt, stdout, stderr))

    def attend(self, order: Order) -> tuple[str, bytes, bytes] | None:
        """Starts the command unless it runs, and gives the reaper's answer if that comes soon."""
        requests, answers = self.reaper.stdin, self.reaper.stdout
        assert requests is not None and answers is not None
        try:
            if not self.busy:
                marshal.dump((fill(self.words, order.file), self.folder, self.timeout), requests)
                requests.flush()
                self.busy = True
            waiting = select.poll()
            waiting.register(answers, select.POLLIN)
            if not waiting.poll(ROUND_MS):
                return None
            answer: tuple[str, bytes, bytes] = marshal.load(answers)
        except (EOFError, BrokenPipeError):
            raise GranulesError(f"{order.file}: the process that ran its command died") from None
        self.busy = False
        return answer

    def teardown(self, ctx: Context) -> None:
        with suppress(BrokenPipeError), self.reaper:  # closes its pipes, and waits for it
            pass


def graph_of(files: list[str], work: Work, jobs: int) -> Graph:
    graph, workers = Graph(), min(jobs, len(files))
    dealer = graph.add(Deal(files, workers))
    working = graph.add(work, instances=workers)
    graph.connect(dealer, working, route=_to_worker, name="orders")
    graph.connect(working, working, route="same", feedback=True, name="again")
    graph.connect(working, dealer, feedback=True, name="free")
    return graph


def _to_worker(key: int, size: int) -> int:
    return key
