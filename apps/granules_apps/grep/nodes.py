"""Searching on the nodes of a runtime."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterable
from itertools import count, islice
from typing import TYPE_CHECKING

from granules import NoSubscriber, Task, dataset
from granules_apps.grep.search import AHEAD, Found, Search
from granules_apps.jobs import attending

if TYPE_CHECKING:
    from granules import Context, Runtime
    from granules_apps.grep.pieces import Piece


class Grep(Task):
    """Answers each numbered batch of pieces."""

    def __init__(self, search: Search) -> None:
        self.search = search

    def run(self, ctx: Context) -> None:
        for number, pieces in ctx.read("pieces", 1):
            ctx.report((number, self.search(pieces)))


def on_nodes(
    runtime: Runtime, search: Search, batches: Iterable[list[Piece]]
) -> Generator[list[Found], None, None]:
    """The answer to each batch, in order."""
    topic, size = f"grep-{os.urandom(8).hex()}", runtime.cores
    pieces = dataset("stream", topic + "-{index}")
    job = runtime.submit(Grep(search), instances=size, datasets={"pieces": pieces})
    with attending(job, None):
        streams = [runtime.stream(f"{topic}-{index}") for index in range(size)]
        reports, numbered = iter(job), enumerate(batches)
        early: dict[int, list[Found]] = {}
        asked = 0
        for due in count():
            for number, batch in islice(numbered, due + AHEAD * size - asked):
                try:
                    streams[number % size].publish((number, batch))
                except NoSubscriber:
                    job.result()  # raises the cause
                    raise
                asked += 1
            if due == asked:
                break
            while due not in early:
                early.update([next(reports)])
            yield early.pop(due)
        job.stop()
        job.result()
