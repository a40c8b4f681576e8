"""Sending each node its part of a plan, and starting the job once they all have built it.

No instance may start before every node can take its messages. A job on one node has no such wait,
so that node starts it at once, and forgets it at its end without being told.
"""

import pickle
import threading
from collections.abc import Sequence
from functools import partial
from time import time
from typing import Any

from granules.host.cluster.interrupts import await_gate, on_interrupt
from granules.host.jobs.run import Run
from granules.model.errors import Cancelled, GranulesError
from granules.wire.bundle import large_to
from granules.wire.code import Pickler
from granules.wire.codec import LARGE
from granules.wire.protocol.failure import Failure, revive
from granules.wire.protocol.frames import DEPLOY
from granules.wire.protocol.plan import JobPlan


class Loading:
    def __init__(self, run: Run, starts: bool) -> None:
        self.run, self.starts = run, starts
        self.errors: dict[int, GranulesError | Failure | None] = {}  # by rank, as each answers
        self.over = threading.Lock()
        self.over.acquire()

    def send(self, parts: Sequence[tuple[int, bytes, bytes | None, list[Any]]]) -> None:
        """Each has a rank, its surroundings and its `dump`. It is called with the lock."""
        run, cluster = self.run, self.run.cluster
        run.alone = self.starts and len(parts) == 1
        if run.alone:
            run.started = time()
        for rank, surroundings, plan, buffers in parts:
            cluster.expect(rank, partial(self._answered, rank), ticket := next(cluster.tickets))
            cluster.send(rank, (DEPLOY, ticket, run.id, run.alone, surroundings, plan), buffers)

    def wait(self) -> None:
        """Waits for all the answers, even if one is an error."""
        if self.starts:  # or it would run though nobody has it
            on_interrupt(partial(self.run.cluster.do, self._cancel))
        await_gate(self.over)
        for error in filter(None, map(self.errors.get, self.run.ranks)):
            raise error if isinstance(error, GranulesError) else revive(error)

    def _cancel(self) -> None:
        if self.run.attached:
            self.run.fail(Cancelled("the job was cancelled"))

    def _answered(self, rank: int, _: object, error: GranulesError | Failure | None) -> None:
        self.errors[rank] = error
        if len(self.errors) == len(self.run.ranks):
            if self.starts and not any(self.errors.values()):
                self.run.start()
            self.over.release()


def dump(plan: JobPlan, rank: int) -> tuple[bytes | None, list[Any]]:
    """The pickle of a node's part, and its buffers. A large pickle is the first of those."""
    buffers: list[Any] = []
    is_small, part = large_to(buffers), part_for(rank, plan)
    if plan.position is not None or any(stage.datasets or stage.saved for stage in part.stages):
        data = Pickler((), None, is_small).dumps(part)  # a plugin's classes may be the script's
    else:
        data = pickle.dumps(part, 5, buffer_callback=is_small)
    return (None, [data, *buffers]) if len(data) >= LARGE else (data, buffers)


def part_for(rank: int | None, plan: JobPlan) -> JobPlan:
    """The plan without the tasks and data that belong to other nodes."""
    stages = []
    for stage in plan.stages:
        bound = {
            name: data._replace(
                shares={i: share for i, share in data.shares.items() if stage.ranks[i] == rank}
            )
            for name, data in stage.datasets.items()
        }
        saved = {i: record for i, record in stage.saved.items() if stage.ranks[i] == rank}
        task = stage.task if rank in stage.ranks else ()
        if sum(map(len, task)) >= LARGE:
            task = list(map(pickle.PickleBuffer, task))
        if bound or stage.saved or task is not stage.task:
            stage = stage._replace(task=task, datasets=bound, saved=saved)
        stages.append(stage)
    return plan._replace(stages=stages)
