"""All the executors of a runtime: making them, passing on their results, and waiting for them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

from granules.host.calls.blocks import Blocks
from granules.host.calls.executor import NodeExecutor, Parts
from granules.host.calls.maps import Batch
from granules.host.cluster.answers import own
from granules.host.cluster.members import Cluster
from granules.host.cluster.modules import Modules
from granules.host.cluster.shared import Shares
from granules.wire.codec import attach
from granules.wire.protocol.frames import RESULTS, Frame


class Executors:
    """Makes a runtime's executors, and knows those that have calls to finish."""

    def __init__(self, cluster: Cluster, shares: Shares, modules: Modules) -> None:
        self.cluster, self.blocks = cluster, Blocks(cluster)
        self.busy: dict[NodeExecutor, int] = {}
        self.batches: dict[int, tuple[NodeExecutor, Batch]] = {}
        self.parts = Parts(cluster, shares, modules, self.blocks, self.busy, self.batches)
        cluster.handlers[RESULTS] = self._on_results

    def make(self, initializer: Callable[..., object] | None, initargs: Sequence[Any]) -> Executor:
        return NodeExecutor(self.parts, initializer, initargs)

    def _on_results(self, rank: int, frame: Frame, buffers: Sequence[Any]) -> None:
        _, ticket, values, spare, end = frame
        executor, batch = self.batches[ticket]
        if buffers:
            values[-1] = attach(values[-1], own(buffers))
        seconds, ideal, failure = end or (0.0, 0.0, None)
        batch.give(values, failure)
        if end is not None:
            batch.map.took(batch.answered, seconds, ideal)
            self.cluster.answer(ticket, seconds, None)
        elif spare:
            executor.take_back(batch, spare)

    def wait(self) -> None:
        """Returns when no call is left, nor a callback that could submit one."""
        while True:
            with self.cluster.lock:
                self.cluster.lock.wait_for(lambda: not self.busy)
            self.cluster.join_callbacks()
            if not self.busy:
                return

    def warn_of_unfinished(self) -> None:
        with self.cluster.lock:
            count = sum(executor.unanswered() for executor in self.busy)
        if count:
            message = "the Runtime was closed before %d of its executors' calls had finished"
            logging.getLogger("granules").warning(message, count)
