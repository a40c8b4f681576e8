"""What the host knows of one job's running rounds: their counters and stacks, and the overdue."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any

from granules.diagnostics.counters import JobCounters
from granules.host.cluster.members import Cluster, Peer
from granules.host.cluster.terminal import Terminal
from granules.host.jobs.looking import SILENCE, inquire, overdue_round, silent_rounds
from granules.model.errors import GranulesError
from granules.wire.protocol import orders
from granules.wire.protocol.failure import Failure
from granules.wire.protocol.plan import JobPlan
from granules.wire.protocol.stacks import Place, Running, round_stack

if TYPE_CHECKING:
    from granules.model.stats import RoundStack

STALL = 10.0  # not `Final`: tests lower it
"""Seconds of a partition's silence, after which the windows that it keeps open are logged."""


class Lookout:
    """`counters`, `stacks` and `silent_on` are called without the cluster's lock."""

    def __init__(self, cluster: Cluster, busy: Callable[[], list[int]]) -> None:
        """`busy` gives the ranks on which the job still runs."""
        self.cluster, self.busy = cluster, busy
        self.cut: list[RoundStack] = []  # the rounds that ran when it was cancelled
        self.silent: list[Running] = []  # what runs on the nodes that do not answer
        self.code: dict[str, set[Place]] = {}  # by stage, where its task is entered
        self.stalled = False  # whether a watermark that stands still has been logged

    def attach(self, plan: JobPlan) -> None:
        self.plan = plan
        self.latest: dict[int, dict[str, Any]] = {}  # the counters that stand for a silent node

    def counters(self, spans: bool) -> dict[int, dict[str, Any]]:
        """By rank, of the busy nodes. It brings `silent` up to date."""
        with self.cluster.lock:
            ranks, plan, latest = self.busy(), self.plan, self.latest
        live, silent = inquire(self.cluster, ranks, orders.Count(plan.id, spans))
        self.silent = self.silent_on(silent, plan)
        with self.cluster.lock:
            latest.update({rank: one | {"running": [], "spans": []} for rank, one in live.items()})
            return {peer.rank: latest[peer.rank] for peer in silent if peer.rank in latest} | live

    def stacks(self, patience: float = SILENCE) -> list[RoundStack]:
        with self.cluster.lock:
            ranks, plan = self.busy(), self.plan
        live, silent = inquire(self.cluster, ranks, orders.Look(plan.id), patience)
        rows = [row for rows in live.values() for row in rows]
        return _named(rows + self.silent_on(silent, plan), plan)

    def silent_on(self, peers: Sequence[Peer], plan: JobPlan) -> list[Running]:
        return [row for peer in peers for row in silent_rounds(peer, plan, self.code)]

    def note_cut(self, rows: Sequence[Running]) -> None:
        self.cut += _named(rows, self.plan)

    def peers(self) -> list[Peer]:
        return [self.cluster.peers[rank] for rank in self.busy() if rank in self.cluster.peers]

    def watch(self, terminal: Terminal, fail: Callable[[Peer, Failure], None]) -> None:
        """Enforces the stages' timeouts on a node that cannot, as C code holds its GIL."""
        cluster, plan = self.cluster, self.plan
        timeouts = [stage.timeout for stage in plan.stages if stage.timeout is not None]

        def look(peer: Peer) -> None:
            if failure := overdue_round(peer, plan, self.code):
                with cluster.lock:
                    fail(peer, failure)

        def again() -> None:
            for peer in self.peers():
                if peer.silence() > max(min(timeouts), SILENCE) and not terminal.in_use:
                    cluster.later(partial(look, peer))
            cluster.at(monotonic() + SILENCE / 3, again, plan.id)

        if timeouts:
            again()
        if any(data.listing.may_stall for stage in plan.stages for data in stage.inputs):
            self._await_stall(plan)

    def _await_stall(self, plan: JobPlan) -> None:
        """It is called with the lock held. Asking the nodes is left to a thread that may wait."""
        if not self.stalled and plan is self.plan and self.busy():
            look = partial(self.cluster.call_back, self._look_for_stall, plan)
            self.cluster.at(monotonic() + STALL / 2, look, plan.id)

    def _look_for_stall(self, plan: JobPlan) -> None:
        nodes = self.counters(spans=False)
        if nodes and plan is self.plan and (message := _stall(plan, nodes)):
            self.stalled = True
            logging.getLogger("granules").warning("%s", message)
        with suppress(GranulesError):  # the runtime has closed
            self.cluster.do(partial(self._await_stall, plan))


def _stall(plan: JobPlan, nodes: dict[int, dict[str, Any]]) -> str | None:
    """Names a silent partition that keeps timers waiting which other input has passed."""
    from granules.diagnostics.collect import gather

    furthest = max((row[3] for node in nodes.values() for row in node["watermarks"]), default=-inf)
    alarms = (alarm for node in nodes.values() for alarm in node["alarms"])
    overdue = {plan.stages[stage].name for stage, time in alarms if time <= furthest}
    stages = gather(JobCounters("", "running", {}, 1, plan, 0, 0, None, nodes)).stages
    for name in sorted(overdue):
        if (held := stages[name].holdback) and held.behind and (held.silent or 0) >= STALL:
            return (
                f"the windows or timers of {name!r} wait for {held.input}, which has had no record "
                f"for {held.silent:,.0f} s. If it may stay silent, give that dataset idle=, the "
                "seconds after which the watermark passes a silent partition"
            )
    return None


def _named(rows: Sequence[Running], plan: JobPlan) -> list[RoundStack]:
    return [round_stack(row, [stage.name for stage in plan.stages]) for row in rows]
