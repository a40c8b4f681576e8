"""The jobs that have not finished, and which of them each frame is for."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from granules.host.cluster import console
from granules.host.cluster.broker import HostBroker
from granules.host.cluster.members import Cluster
from granules.host.cluster.terminal import Terminal
from granules.host.jobs.run import Run
from granules.model.errors import NodeLost
from granules.plugin.topics import matcher
from granules.wire.protocol import frames
from granules.wire.protocol.frames import Frame
from granules.wire.protocol.plan import JobPlan


class Runs:
    """Its methods are called with the cluster's lock held, but for those that say otherwise."""

    def __init__(self, cluster: Cluster, broker: HostBroker) -> None:
        self.cluster, self.broker = cluster, broker
        self.by_id: dict[int, Run] = {}
        self.jobs: dict[str, Any] = {}  # each running `Job`, by its id
        self.channels: dict[int, tuple[Run, bool]] = {}  # and whether each is for publishes
        self.load = Counter[int]()  # by rank, the instances of them all
        self.unused = 0
        self.terminal = Terminal(cluster)
        cluster.has_work = lambda: bool(self.by_id)
        cluster.on_lost.append(self._on_lost)
        cluster.handlers[frames.DATA] = self._on_data
        cluster.handlers[frames.PONG] = self._on_pong
        for kind, method in [
            (frames.COUNTS, "on_counts"),
            (frames.FAILED, "on_failed"),
            (frames.STALLED, "on_stalled"),
            (frames.STANDING, "on_standing"),
            (frames.PUBLISHES, "on_publishes"),
            (frames.HURRY, "on_hurry"),
            (frames.DRAINING, "on_draining"),
            (frames.DONE, "on_done"),
        ]:
            cluster.handlers[kind] = partial(self._on_job_frame, method)

    def reserve(self, count: int) -> int:
        """The first of `count` numbers for channels. No two jobs ever share one."""
        self.unused += count
        return self.unused - count

    def add(self, run: Run) -> None:
        self.by_id[run.id] = run
        for rank, count in run.load.items():
            self.load[rank] += count
        self.channels.update({id: (run, kind) for id, kind in _channels(run.plan)})
        self.cluster.keep_watch()

    def remove(self, run: Run) -> None:
        del self.by_id[run.id]
        for rank, count in run.load.items():
            self.load[rank] -= count
        for channel, _ in _channels(run.plan):
            self.channels.pop(channel, None)

    def release_publishes(self, closing: str) -> None:
        """A topic or pattern is about to be closed. It is called without the lock."""
        with self.cluster.lock:
            for run in [run for run in self.by_id.values() if run.topics]:
                fits = matcher(closing).fullmatch
                if "*" in run.topics or any(map(fits, run.topics)):
                    run.release_publishes()

    def _on_job_frame(self, method: str, rank: int, frame: Frame, _: Sequence[Any]) -> None:
        if run := self.by_id.get(frame[1]):
            getattr(run, method)(rank, *frame[2:])

    def _on_data(self, rank: int, frame: Frame, buffers: Sequence[Any]) -> None:
        if found := self.channels.get(frame[1]):
            found[0].on_report(rank, found[1], frame, buffers)
        elif type(frame[1]) is not int:
            self.broker.on_frame(rank, frame, buffers)
        elif frame[1] == frames.CONSOLE:
            for entry in frame[2]:
                if entry[0] == frames.EVENT and (run := self.by_id.get(entry[1])):
                    run.on_event(*entry[2:])
            console.hear(self.cluster, rank, frame[2], frame[3])

    def _on_pong(self, rank: int, frame: Frame, _: Sequence[Any]) -> None:
        for id, answer in frame[1].items():
            if run := self.by_id.get(id):
                run.on_pong(rank, *answer)

    def _on_lost(self, rank: int, error: NodeLost) -> None:
        if not any(rank in run.working for run in self.by_id.values()):
            self.cluster.later(partial(logging.getLogger("granules").warning, "%s", error))
        for run in list(self.by_id.values()):
            run.lost(rank, error)


def _channels(plan: JobPlan) -> Iterator[tuple[int, bool]]:
    for stage in plan.stages:
        size = len(stage.ranks)
        yield from ((stage.first + n, n >= size) for n in range(size * (1 + plan.checkpointed)))
