"""One job on one node: its instances, from their building to their end."""

from collections.abc import Callable, Mapping
from functools import partial
from threading import Thread
from typing import Any, Final

from granules.kernel.deadlock import MOST_ENDS, Blocked, held_sender, idle_receiver
from granules.kernel.ending import expects_more, traffic
from granules.kernel.routing import Port
from granules.kernel.state import ACTIVATED, INITIALIZE
from granules.model.errors import Cancelled
from granules.node.data.bindings import StageAccess
from granules.node.edges.wiring import Wiring
from granules.node.gang.members import Gang
from granules.node.instance import Instance, Scope
from granules.node.links import Links
from granules.node.rounds import Runner
from granules.node.services.broker import NodeBroker
from granules.node.services.console import Console
from granules.node.stats import baseline, counters
from granules.node.watch.debugger import Debugger
from granules.node.watch.stacks import activities, with_stacks
from granules.node.watch.timeouts import watch_rounds
from granules.plugin.broker import TopicDataset
from granules.plugin.dataset import Dataset
from granules.plugin.system import current_frames, monotonic
from granules.wire.bundle import load_task
from granules.wire.code import adopt, has_classes
from granules.wire.protocol.frames import COUNTS, DONE, DRAINING, HOST, SETTLING
from granules.wire.protocol.plan import GRACE, JobPlan
from granules.wire.script import Script

MOST_NAMED: Final = 3  # rounds, in the error of a cancelled job


class NodeJob(Scope):
    """It is built without the node's lock, as that runs the user's code. All else holds it."""

    def __init__(
        self,
        links: Links,
        plan: JobPlan,
        script: Script,
        console: Console,
        broker: NodeBroker,
        debugger: Debugger,
    ) -> None:
        super().__init__(links, plan, script)
        self.console, self.broker, self.reported = console, broker, False
        self.abandoned: list[str] = []
        self.debugger = debugger
        self.cut: list[Any] = []  # the rounds that a cancel found running
        self.on_done: Callable[[], None] | None = None
        self.baseline = baseline(links.pool)
        self.stages = [self._build(number) for number in range(len(plan.stages))]
        self.instances = [instance for stage in self.stages for instance in stage.values()]
        self.alive, self.living = len(self.instances), list(map(len, self.stages))
        self.stopped = False
        self.joined = 0  # nodes, to the wave that is beginning
        self.rounds: dict[int, int] = {}  # by stage, at the end of its last wave
        self.wiring = wiring = Wiring(self)
        for edge in plan.edges:
            for port in wiring.wire(edge):
                self.stages[edge.source][port.instance.index].ctx.ports[edge.name] = port
        self.outlets = wiring.outlets + [
            port.outlets[0] for one in self.instances for port in one.ctx.exits(to_host=True)
        ]
        self.gangs = [
            Gang(list(members.values()))
            for stage, members in zip(plan.stages, self.stages, strict=True)
            if stage.gang and members
        ]
        for seat in (seat for gang in self.gangs for seat in gang.seats.values()):
            self.stages[seat.member.number][seat.member.index].ctx.seat = seat
        for stages, cycle in zip(plan.cycles, wiring.cycles, strict=True):
            for member in (member for stage in stages for member in self.stages[stage].values()):
                cycle.join(member.life, member.ctx.ballot)
        if any(data.listing.timed for stage in plan.stages for data in stage.datasets.values()):
            from granules.node.keyed.pace import Pace

            self.pace = Pace(self)
        self.checkpointer: Any = None
        if plan.checkpointed:  # it is a tenth of a node's imports
            from granules.node.recovery.pause import Checkpointer

            self.checkpointer = Checkpointer(self, self.instances, wiring)

    def members(self, stage: int) -> Mapping[int, Instance]:
        return self.stages[stage]

    def attach(self) -> None:
        links = self.links
        links.inlets.update({inlet.id: inlet for inlet in self.wiring.inlets})
        links.outlets.update({outlet.id: outlet for outlet in self.outlets})
        links.gangs.update({gang.id: gang.receive for gang in self.gangs})
        for instance in self.instances:
            for source in instance.data.sources.values():
                source.open()

    def wait_ready(self) -> None:
        """Until its feeds will get all that is sent. It releases the lock meanwhile."""
        sources = [source for one in self.instances for source in one.data.sources.values()]
        if feeds := [feed for source in sources for feed in source.feeds()]:
            self.links.lock.release()
            try:
                for feed in feeds:
                    feed.wait_ready()
            finally:
                self.links.lock.acquire()

    def detach(self) -> None:
        """Frames that are still on their way to it will find no one."""
        links = self.links
        self.cancel()
        for inlet in self.wiring.inlets:
            del links.inlets[inlet.id]
            inlet.refuse()
        for outlet in self.outlets:
            del links.outlets[outlet.id]
        for gang in self.gangs:
            del links.gangs[gang.id]
            gang.clear()
        links.pool.timers.forget(self.id)
        links.virtual.timers.forget(self.id)
        for instance in filter(Runner.is_over, self.instances):
            instance.release()
        self.reported, self.checkpointer, self.recording = True, None, None
        self.plan.stages.clear()

    def start(self) -> None:
        if not self.cancelled:
            self.started, self.baseline = True, self.baseline._replace(started=self.links.clock())
            over = self.checkpointer.start() if self.checkpointer else ()
            for instance in self.instances:
                instance.skip() if instance in over else instance.start()
            for stage, members in zip(self.plan.stages, self.stages, strict=True):
                if stage.timeout is not None and members:
                    watch_rounds(members.values(), stage.timeout, self.debugger)

    def stop(self) -> None:
        for instance in self.instances:
            instance.stop()
        for gang in self.gangs:
            gang.ring()
        self.stopped = True
        self._tell_progress()

    def drain(self, number: int) -> None:
        """Ends a stage's subscriptions."""
        for instance in self.stages[number].values():
            for source in instance.data.sources.values():
                source.stop()

    def begin_wave(self, stages: set[int]) -> None:
        self.links.flush()
        for rank in self._ranks():
            self.links.send(rank, (SETTLING, self.id, stages))

    def join_wave(self, stages: set[int]) -> None:
        from granules.node.settling import settle

        self.joined = (self.joined + 1) % len(self._ranks())
        if not self.joined:
            members = [one for number in stages for one in self.stages[number].values()]
            settle(members, partial(self._end_wave, stages))

    def _ranks(self) -> set[int]:
        return {rank for stage in self.plan.stages for rank in stage.ranks}

    def _end_wave(self, stages: set[int]) -> None:
        rounds = {n: sum(one.life.round for one in self.stages[n].values()) for n in stages}
        self._tell_progress({n for n in stages if rounds[n] != self.rounds.get(n, 0)})
        self.rounds |= rounds

    def _tell_progress(self, moved: set[int] | None = None) -> None:
        if self.stopped and self.claims and not self.cancelled:
            living = [number for number, count in enumerate(self.living) if count]
            sources = ((i.number, one) for i in self.instances for one in i.data.sources.values())
            supplied = {number for number, one in sources if one.stocked or one.records}
            self.links.flush()
            self.links.post(HOST, (DRAINING, self.id, living, supplied, moved))

    def hear_pace(self, reader: tuple[int, int], time: float) -> None:
        self.pace.hear(reader, time)

    def resume(self) -> None:
        if self.checkpointer is not None:
            self.checkpointer.resume()

    def cancel(self) -> None:
        if not self.cancelled:
            self.links.flush()  # what was reported before still counts
            self.cancelled = True
            if self.alive:
                self.cut = with_stacks(activities(self.instances)[:MOST_NAMED])
            for instance in self.instances:
                instance.cancel()
            for gang in self.gangs:
                gang.halt()
            self.rested()
            if self.alive:
                self.links.pool.at(monotonic() + GRACE, self._abandon, self.id)

    def ended(self, instance: Instance) -> None:
        self.alive -= 1
        self.living[instance.number] -= 1
        if not self.living[instance.number]:
            self._tell_progress()
        if self.watchers:
            self.rested(instance.number)
        if not self.alive:
            self._report()

    def probe(self, number: int) -> None:
        """Tells the host a cycle's counts, once its members here are passive."""

        def answer() -> bool:
            if (counts := self.wiring.cycles[number].counts(self.links.clock())) is not None:
                self.links.post(HOST, (COUNTS, self.id, number, counts))
            return counts is not None

        self.on_rest(answer, number)

    def close_cycle(self, number: int) -> None:
        self.links.flush()
        for outlet in self.wiring.cycles[number].feedback:
            self.links.end_outlet(outlet)

    def standstill(self) -> tuple[tuple[int, int], list[str]] | None:
        """None if it can move on this node unaided. Else its counts, and who waits for what."""
        if not self.started or self.cancelled or (self.checkpointer and self.checkpointer.paused):
            return None
        waits = []
        for instance in self.instances:
            if instance.is_over():
                continue
            cause = _cause(instance)
            if cause in instance.ctx.exits(to_host=True) or self.broker.waits_for_others(instance):
                return None
            if isinstance(cause, Port):
                waits.append(f"{instance} waits for room on edge {cause.name!r}")
            elif cause is not None:
                waits.append(f"{instance} waits in {cause}")
            elif instance.work is not None or expects_more(instance.life, instance.ctx.ballot):
                return None
        outlets, inlets = self.wiring.outlets, self.wiring.inlets
        sent, received = traffic(outlets, inlets)
        sent += sum(gang.sent + gang.moves for gang in self.gangs) + sum(
            i.returned + i.refused for i in inlets
        )
        received += sum(g.received + g.moves for g in self.gangs) + sum(
            o.returned + o.closed for o in outlets
        )
        return (sent, received), waits[:5]

    def blocked(self) -> list[Blocked]:
        """The instances that may be in a deadlock. A gang is left out, as any member can end it."""
        found: list[Blocked] = []
        now, rank, ends = self.links.clock(), self.links.rank, 0
        for instance in self.instances if self.started and not self.cancelled else ():
            life = instance.life
            if instance.is_over() or life.in_gang or not (life.full or life.box.active):
                continue
            cause, ports = _cause(instance), instance.ctx.ports.values()
            if isinstance(cause, Port):
                found.append(held_sender(str(instance), life, cause, ports))
            elif idle := idle_receiver(str(instance), life, rank, now):
                found.append(idle)
            else:
                continue
            _, _, freezes, needs = found[-1]
            if (ends := ends + len(freezes) + len(needs)) > MOST_ENDS:
                break
        return found

    def counters(self, spans: bool) -> dict[str, Any]:
        return counters(self, self.stages, self.gangs, self.wiring.fans, self.baseline, spans)

    def record(self, room: int) -> list[tuple[Any, ...]]:
        """Gives what has been recorded, and records up to `room` spans more."""
        tracks = [] if self.recording is None else self.recording.take()
        if room:
            from granules.node.watch.recording import Recording

            Recording(self, self.instances, self.gangs, room)
        return tracks

    def dataset(self, number: int, name: str, script: Script | None = None) -> Dataset:
        plan = self.plan.stages[number].datasets[name]
        dataset: Dataset = (script or self.script).loads(plan.maker)()
        if isinstance(dataset, TopicDataset):
            dataset.access = StageAccess(self, self.broker, plan.claim)
        return dataset

    def _build(self, number: int) -> dict[int, Runner]:
        stage = self.plan.stages[number]
        self.plan.stages[number] = stage._replace(task=())  # whose buffers must go with the tasks
        indices = [index for index, rank in enumerate(stage.ranks) if rank == self.links.rank]
        # A dataset of the script's must give each instance records of that instance's own classes.
        apart = [name for name, data in stage.datasets.items() if has_classes(data.maker)]
        common = {n: self.dataset(number, n) for n in stage.datasets if indices and n not in apart}
        built = {}
        for index in indices:
            task, script, body = load_task(stage.task, self.script, number, index == indices[-1])
            datasets = common | {name: self.dataset(number, name, script) for name in apart}
            for shares in (stage.datasets[name].shares for name in apart):
                shares[index] = adopt(shares.get(index, ()), script)
            built[index] = one = Runner(
                self, number, index, task, datasets, self.console, self.broker
            )
            one.script, one.class_body = script, body
        return built

    def _abandon(self) -> None:
        stuck = [i for i in self.instances if not i.is_over()]
        begun = [i for i in stuck if getattr(i, "worker", None) and i.worker.item is i]
        running = [i for i in begun if i.waits_for is None and not i.worker.away]
        self.cut = with_stacks(activities(running)[:MOST_NAMED]) or self.cut
        for instance in running:
            self.links.pool.abandon(instance.worker)
            _interrupt(instance)
        # The others are only queued, perhaps behind these, and their teardown is still to run.
        self.abandoned = [f"{_doing(i)} of {i}" for i in running]
        self.links.pool.at(monotonic() + GRACE / 4, self._report, self.id)

    def _report(self) -> None:
        if not self.reported:
            self.reported = True
            totals = self.counters(spans=True) | {"cut": self.cut, "recorded": self.record(0)}
            self.links.post(HOST, (DONE, self.id, totals, self.abandoned))
            if self.on_done is not None:  # later, as the last instance is still ending
                self.links.pool.at(monotonic(), self.on_done, self.id)


def _cause(instance: Runner) -> object:
    if instance.work is not None:
        blocked = instance.waits_for is not None and instance.worker.blocked
        if (seat := instance.ctx.seat) and seat.ready and (seat.idle or seat.ready()):
            return None
        return instance.waits_for if blocked else None
    return next((port for port in instance.ctx.exits() if port.held), None)


def _doing(instance: Instance) -> str:
    life = instance.life
    if life.state is ACTIVATED:
        return f"round {life.round}"
    return "setup" if life.state is INITIALIZE else "teardown"


def _interrupt(instance: Instance) -> None:
    """Raises `Cancelled` in an abandoned round's thread, at its next line of Python."""
    import ctypes

    thread = instance.worker.thread
    if instance.life.state is not ACTIVATED or thread is None or thread.ident is None:
        return
    frame = current_frames().get(thread.ident)
    # Inside the engine an exception could leave the lock in the wrong hands. Compiled, the engine
    # has no frames, and shows as the thread's own.
    if (
        frame is None
        or frame.f_code is Thread.run.__code__
        or (frame.f_globals.get("__package__") or "").startswith("granules.")
    ):
        instance.links.pool.at(monotonic() + 0.01, partial(_interrupt, instance), None)
        return
    ident, error = ctypes.c_ulong(thread.ident), ctypes.py_object(Cancelled)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, error)
