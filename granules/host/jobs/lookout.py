"""What the host knows of one job's running rounds: their counters and stacks, and the overdue."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from granules.host.cluster.members import Cluster, Peer
from granules.host.cluster.terminal import Terminal
from granules.host.jobs.looking import SILENCE, inquire, overdue_round, silent_rounds
from granules.wire.protocol import orders
from granules.wire.protocol.failure import Failure
from granules.wire.protocol.plan import JobPlan
from granules.wire.protocol.stacks import Place, Running, round_stack

if TYPE_CHECKING:
    from granules.model.stats import RoundStack


class Lookout:
    """`counters`, `stacks` and `silent_on` are called without the cluster's lock."""

    def __init__(self, cluster: Cluster, busy: Callable[[], list[int]]) -> None:
        """`busy` gives the ranks on which the job still runs."""
        self.cluster, self.busy = cluster, busy
        self.cut: list[RoundStack] = []  # the rounds that ran when it was cancelled
        self.silent: list[Running] = []  # what runs on the nodes that do not answer
        self.code: dict[str, set[Place]] = {}  # by stage, where its task is entered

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


def _named(rows: Sequence[Running], plan: JobPlan) -> list[RoundStack]:
    return [round_stack(row, [stage.name for stage in plan.stages]) for row in rows]
