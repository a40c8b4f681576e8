"""The tasks of `granules exec`: `Deal` gives a file to each `Work` that says it is free."""

from __future__ import annotations

import select
from typing import TYPE_CHECKING, NamedTuple

from granules import Graph, Schedule, Task
from granules_apps.execute.runner import Command, Outcome, Runner

__all__ = ["Outcome", "Work", "graph_of"]  # checkpoints may name `Outcome` by this module

if TYPE_CHECKING:
    from granules import Context

ROUND_MS = 100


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

    transient = ("runner", "timeout", "retries")

    def __init__(self, words: list[str], folder: str, timeout: float | None, retries: int) -> None:
        self.words, self.folder = words, folder
        self.timeout, self.retries = timeout, retries

    def setup(self, ctx: Context) -> None:
        self.runner = Runner(Command(self.words, self.folder, self.timeout, self.retries))

    def run(self, ctx: Context) -> None:
        for order in ctx.receive():
            if self.runner.running is None:
                self.runner.start(order.file, order.attempt)
            waiting = select.poll()
            waiting.register(self.runner, select.POLLIN)
            if not waiting.poll(ROUND_MS):
                ctx.emit(order, to="again")
            elif self.runner.command.is_final(outcome := self.runner.outcome()):
                ctx.emit((ctx.index, order.number, outcome.failure), to="free")
                ctx.report(outcome)
            else:
                ctx.emit(order._replace(attempt=order.attempt + 1), to="again")

    def teardown(self, ctx: Context) -> None:
        self.runner.close()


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
