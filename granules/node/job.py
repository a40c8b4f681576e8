"""One job on one node: its instances, from their wiring to their end."""

from __future__ import annotations

import pickle
from math import inf
from time import monotonic, process_time
from typing import TYPE_CHECKING, Any

from granules.kernel.credit import Inlet, Outlet
from granules.kernel.state import ACTIVATED, INITIALIZE, TERMINATE
from granules.node.data.source import Feed
from granules.node.edges.relay import Relay
from granules.node.edges.wiring import wire
from granules.node.gang.members import Crew
from granules.node.instance import Instance
from granules.node.interrupt import interrupt
from granules.node.quiet import Cycle
from granules.node.stats import counters, delays
from granules.node.streams import StreamFeed
from granules.wire.failure import Failure
from granules.wire.frames import COUNTS, DONE, ENDED, FAILED, HOST, REFUSED
from granules.wire.plan import GRACE, JobPlan

if TYPE_CHECKING:
    from granules.node.node import Node
    from granules.node.recovery.pause import Keeper


class Deployment:
    """It is built without the node's lock, as that runs the user's code. All else holds it."""

    def __init__(self, node: Node, plan: JobPlan, classes: list[type]) -> None:
        self.node, self.plan, self.id, self.classes = node, plan, plan.id, classes
        self.started = self.cancelled = self.reported = False
        self.abandoned: list[str] = []
        self.started_at, self.cpu_at_start = inf, process_time()
        self.delays_at_start = delays(node)
        self.spans: list[tuple[Any, ...]] | None = [] if plan.traced else None
        self.probes: set[int] = set()
        self.inlets: dict[int, Inlet] = {}
        self.outlets: dict[int, Outlet] = {}
        self.relays: dict[int, Relay] = {}
        self.fans: dict[int, int] = {}  # by channel to a relay, the receivers behind it
        self.sources: list[dict[str, str]] = [{} for _ in plan.stages]  # stages, by edge
        for edge in plan.edges:
            self.sources[edge.target][edge.name] = plan.stages[edge.source].name
        self.streams: list[StreamFeed] = []
        self.stages = [self._build(number) for number in range(len(plan.stages))]
        self.instances = [instance for stage in self.stages for instance in stage.values()]
        self.alive = len(self.instances)
        self.cycles = [Cycle(self, stages) for stages in plan.cycles]
        for edge in plan.edges:
            wire(self, edge)
        self.crews = {
            stage.first: Crew(self, list(members.values()))
            for stage, members in zip(plan.stages, self.stages, strict=True)
            if stage.gang and members
        }
        self.keeper: Keeper | None = None
        if plan.writer is not None:
            from granules.node.recovery.pause import Keeper

            self.keeper = Keeper(self, plan.writer)

    def start(self) -> None:
        if not self.cancelled:
            self.started, self.started_at = True, self.node.clock()
            for instance in self.instances:
                instance.start()

    def stop(self) -> None:
        for instance in self.instances:
            instance.stop()

    def resume(self) -> None:
        if self.keeper is not None:
            self.keeper.resume()

    def fail(self, failure: Failure) -> None:
        if not self.cancelled:
            self.node.flush()
            self.node.post(HOST, (FAILED, self.id, failure))
            self.cancel()

    def cancel(self) -> None:
        if not self.cancelled:
            self.node.flush()  # what was reported before still counts
            self.cancelled = True
            for instance in self.instances:
                instance.cancel()
            if self.keeper is not None:
                self.keeper.check()
            if self.alive:
                self.node.pool.at(monotonic() + GRACE, self._abandon, self.id)

    def release(self) -> None:
        """Lets go of the user's objects now, as the rest must wait for the collector."""
        for instance in self.instances:
            if instance.life.state is TERMINATE:
                instance.release()
        for crew in self.crews.values():
            crew.bulk.clear()
        self.reported, self.keeper = True, None
        self.plan.stages.clear()

    def ended(self, instance: Instance) -> None:
        """An instance has terminated: the end travels on, and its senders need not wait for it."""
        node = self.node
        node.flush()
        if not self.cancelled:
            for port in instance.ports.values():
                for outlet in port.outlets:
                    self.end_outlet(outlet)
            for inlet in instance.life.box.inlets:
                inlet.batches.clear()
                if not inlet.ended:
                    inlet.refused = True
                    node.send(inlet.rank, (REFUSED, inlet.id))
        instance.reports.outlets[0].end()
        self.alive -= 1
        if self.probes:
            self.answer_probes()
        if not self.alive:
            self._report()

    def end_outlet(self, outlet: Outlet) -> None:
        if not outlet.ended:
            outlet.port.changed(-outlet.full)
            outlet.end()
            self.node.send(outlet.rank, (ENDED, outlet.id))

    def answer_probes(self) -> None:
        for number in list(self.probes):
            if number < 0 and self.keeper is not None:
                self.keeper.check()
            elif (counts := self.cycles[number].counts()) is not None:
                self.probes.discard(number)
                self.node.post(HOST, (COUNTS, self.id, number, counts))

    def _abandon(self) -> None:
        stuck = [i for i in self.instances if i.life.state is not TERMINATE]
        begun = [i for i in stuck if getattr(i, "worker", None) and i.worker.item is i]
        running = [i for i in begun if i.waits_for is None]
        for instance in running:
            self.node.pool.abandon(instance.worker)
            interrupt(instance)
        # The others are only queued, perhaps behind these, and their teardown is still to run.
        self.abandoned = [f"{_doing(i)} of {i}" for i in running]
        self.node.pool.at(monotonic() + GRACE / 4, self._report, self.id)

    def _report(self) -> None:
        if not self.reported:
            self.reported = True
            self.node.post(HOST, (DONE, self.id, counters(self, spans=True), self.abandoned))

    def _build(self, number: int) -> dict[int, Instance]:
        stage = self.plan.stages[number]
        indices = [index for index, rank in enumerate(stage.ranks) if rank == self.node.rank]
        if not indices:
            return {}
        datasets = {name: pickle.loads(plan.maker)() for name, plan in stage.datasets.items()}
        inputs = bool(datasets or self.sources[number])
        inputs |= any(stream.subscribes for stream in stage.streams.values())
        instances = {}
        for index in indices:
            instance = Instance(self, number, index, pickle.loads(stage.task), inputs)
            instances[index] = instance
            self.outlets[stage.first + index] = instance.reports.outlets[0]
            for name, plan in stage.datasets.items():
                share = plan.shares.get(index, ())
                instance.feeds[name] = Feed(instance, name, datasets[name], share, plan.failure)
            for name, stream in stage.streams.items():
                feed = instance.feeds[name] = self.node.streams.feed(instance, name, stream)
                self.streams.append(feed)
        return instances


def _doing(instance: Instance) -> str:
    life = instance.life
    if life.state is ACTIVATED:
        return f"round {life.round}"
    return "setup" if life.state is INITIALIZE else "teardown"
