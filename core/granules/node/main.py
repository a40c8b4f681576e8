"""A node from its start to its exit: it builds its parts, and does what the host says."""

import gc
import importlib
import pickle
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Final

from granules.node.affinity import is_thread_bound
from granules.node.data.bindings import replacement_of, survey
from granules.node.job import NodeJob
from granules.node.links import Links
from granules.node.pool import Worker
from granules.node.services.broker import NodeBroker
from granules.node.services.calls import Calls
from granules.node.services.console import Console
from granules.node.services.errands import Errands
from granules.node.services.modules import HostModules
from granules.node.services.process import Process, imports_may_set_signals
from granules.node.services.shared import SharedArrays
from granules.node.stats import usage
from granules.node.watch.debugger import Debugger
from granules.node.watch.stacks import activities, with_stacks
from granules.plugin import system
from granules.wire.codec import attach, decode, encode
from granules.wire.protocol import frames, orders
from granules.wire.protocol.failure import Failure, describe
from granules.wire.protocol.frames import ANSWER, HOST, PONG, Frame
from granules.wire.protocol.plan import JobPlan, Settings, Surroundings
from granules.wire.script import Definitions, Script
from granules.wire.threads import start_afresh

MANY: Final = 2000  # instances on one node

_postponing = threading.Lock()


def serve(order: bytes, options: Mapping[str, Any]) -> None:
    settings: Settings = pickle.loads(order)
    if not settings.in_host:
        system.raise_file_limit()  # a link takes a few descriptors
        system.sharpen_timers()
    if getattr(sys, "_is_gil_enabled", lambda: True)():
        _serve(settings, options)
    else:
        from granules.node.services.pyarrow_start import pyarrow_guarded

        with pyarrow_guarded():
            _serve(settings, options)


def _serve(settings: Settings, options: Mapping[str, Any]) -> None:
    transport = settings.transport(settings.rank, **options)
    node = Node(links := Links(settings, transport))
    with nullcontext() if settings.in_host else imports_may_set_signals(), links.lock:
        try:
            if not settings.remote:
                transport.connect(HOST, settings.host)
                node.say_hello()
            links.pool.stand_by()
        finally:
            node.debugger.close()
            links.pool.close()
            links.silence()
            transport.close()
        idle = [worker.thread for worker in links.pool.workers if worker.item is None]
    node.broker.close()
    for thread in filter(None, idle):
        thread.join()


class Node:
    def __init__(self, links: Links) -> None:
        self.links, self.settings = links, links.settings
        self.jobs: dict[int, NodeJob] = {}
        self.console, self.broker = Console(links), NodeBroker(links)
        self.modules, self.shared = HostModules(links), SharedArrays(links)
        self.calls = Calls(links, self.jobs, self.console)
        self.debugger = Debugger(links)
        self.errands = Errands(links, self.console, is_thread_bound)
        self.process, self.entering = Process(self.settings), threading.Lock()
        self.loading: dict[int, list[Frame]] = {}  # by job, the frames that came meanwhile
        self.surroundings: tuple[bytes, Surroundings] | None = None  # the last, and their pickle
        for kind, act in [
            (frames.START, NodeJob.start),
            (frames.STOP, NodeJob.stop),
            (frames.DRAIN, NodeJob.drain),
            (frames.SETTLE, NodeJob.begin_wave),
            (frames.SETTLING, NodeJob.join_wave),
            (frames.RESUME, NodeJob.resume),
            (frames.PACE, NodeJob.hear_pace),
            (frames.CANCEL, NodeJob.cancel),
            (frames.PROBE, NodeJob.probe),
            (frames.CLOSE, NodeJob.close_cycle),
            (frames.FORGET, self._forget),
        ]:
            links.on(kind, partial(self._for_job, act))
        links.on(frames.GREET, lambda frame, _: self.say_hello())
        links.on(frames.PEERS, self._on_peers)
        links.on(frames.ASK, self._on_ask)
        links.on(frames.DEPLOY, self._on_deploy)
        links.on(frames.PING, self._on_ping)
        links.on(frames.SHARE, self._on_share)
        links.on(frames.QUIT, self._on_quit)

    def say_hello(self) -> None:
        self.links.post(HOST, (frames.HELLO, pickle.dumps(self.links.transport.address)))
        if not self.settings.in_host:
            self.console.take_over()

    def _for_job(self, act: Any, frame: Frame, _: Sequence[Any]) -> None:
        if frame[1] in self.loading:
            self.loading[frame[1]].append(frame)
        elif (job := self.jobs.get(frame[1])) is not None:
            act(job, *frame[2:])

    def _on_quit(self, frame: Frame, _: Sequence[Any]) -> None:
        for job in self.jobs.values():
            job.cancel()
        for token in list(self.shared.tokens):
            self.shared.drop(token)
        self.links.pool.close()
        self.errands.blocks.clear()

    def _forget(self, job: NodeJob) -> None:
        job.on_done = None
        self.jobs.pop(job.id).detach()

    def _on_peers(self, frame: Frame, _: Sequence[Any]) -> None:
        for rank, address in pickle.loads(frame[1]).items():
            if rank != self.links.rank:
                self.links.transport.connect(rank, address)

    def _on_ping(self, frame: Frame, _: Sequence[Any]) -> None:
        jobs = self.jobs.values()
        answers = {job.id: (job.standstill(), job.blocked()) for job in jobs if job.instances}
        self.links.post(HOST, (PONG, answers))

    def _on_share(self, frame: Frame, buffers: Sequence[Any]) -> None:
        self._chore(frame[1], lambda: self.shared.keep(buffers[0], *frame[2:]))

    def _on_ask(self, frame: Frame, buffers: Sequence[Any]) -> None:
        self._chore(frame[1], lambda: self._obey(decode(attach(frame[2], buffers))))

    def _on_deploy(self, frame: Frame, buffers: Sequence[Any]) -> None:
        self.loading[frame[2]] = []
        if self.links.pool.has_room():  # so the thread that builds a job can go on to run it
            self.links.ready.append(_Build(self.links, partial(self._deploy, frame, buffers)))
        else:
            _start_chore(partial(self._deploy_apart, frame, buffers))

    def _chore(self, ticket: int, work: Callable[[], Any]) -> None:
        """Answers from a thread of its own: this may import or read, and must not queue."""

        def answer() -> None:
            result: Any
            try:
                succeeded, (result, _, buffers) = True, encode(work())
            except BaseException as error:
                succeeded, result, buffers = False, self._describe(error), ()
            with self.links.lock:
                if not self.links.pool.closing:
                    self.links.post(HOST, (ANSWER, ticket, succeeded, result), buffers)

        _start_chore(answer)

    def _describe(self, error: BaseException) -> Failure:
        return describe(error, f"loading the job on {self.settings.name}")

    def _obey(self, order: Any) -> Any:
        match order:
            case orders.Enter(surroundings):
                self._enter(surroundings)
            case orders.Survey(surroundings, definitions, maker, mode, instances, digest):
                self._enter(surroundings)
                script = _announced(definitions)
                return survey(script.loads(maker)(), mode, instances, self.settings, digest)
            case orders.Rescale(surroundings, definitions, maker, positions, instances):
                self._enter(surroundings)
                script = _announced(definitions)
                return list(script.loads(maker)().rescale(positions, instances))
            case orders.Replace(id, step, stages):
                job = self.jobs[id]
                for number, stage in ((number, job.plan.stages[number]) for number in stages):
                    for name in stage.replaced:
                        dataset, listing = job.dataset(number, name), stage.datasets[name].listing
                        new = replacement_of(dataset, listing, job.plan.name, len(stage.ranks))
                        getattr(new, step)()
            case orders.Count(id, spans):
                with self.links.lock:
                    return self.jobs[id].counters(spans) if id in self.jobs else None
            case orders.Look(id):
                with self.links.lock:
                    return with_stacks(
                        activities(self.jobs[id].instances if id in self.jobs else ())
                    )
            case orders.Record(id, room):
                with self.links.lock:
                    return self.jobs[id].record(room) if id in self.jobs else None
            case orders.Measure():
                return usage()
            case orders.SetClock(time):
                with self.links.lock:
                    clock = self.links.virtual
                    clock.lead = time - clock.now
                    for instance in (i for job in self.jobs.values() for i in job.instances):
                        instance.life.clock_stepped(clock.now)
                        instance.changed_outside()
            case orders.Advance(until, one_tick):
                return self.links.virtual.advance(until, one_tick)
            case _:
                checkpointer = self.jobs[order.job].checkpointer
                return checkpointer and checkpointer.obey(order)

    def _enter(self, data: bytes) -> None:
        """Takes on the host's surroundings. Those of the last time too, as a task may undo them."""
        if not self.settings.in_host:
            with self.entering:
                if self.surroundings is None or self.surroundings[0] != data:
                    self.surroundings = data, pickle.loads(data)
                    self.modules.offer(self.surroundings[1].modules)
                self.process.follow(self.surroundings[1])
                importlib.invalidate_caches()
                self.console.set_levels(self.surroundings[1].levels)

    def _deploy_apart(self, frame: Frame, buffers: Sequence[Any]) -> None:
        with self.links.lock:
            self._deploy(frame, buffers)
            self.links.pool.attend()

    def _deploy(self, frame: Frame, buffers: Sequence[Any]) -> None:
        """It is called with the lock, and builds the job without it."""
        _, ticket, id, alone, surroundings, data = frame
        links, job, failure = self.links, None, None
        links.lock.release()
        try:
            self._enter(surroundings)
            job = self._build(data, buffers)
        except BaseException as error:
            failure = self._describe(error)
        links.lock.acquire()
        if job is not None and not links.pool.closing:
            self.jobs[id] = job
            try:
                job.attach()
                job.wait_ready()
            except Exception as error:
                failure = self._describe(error)
        frames_since = self.loading.pop(id)
        if links.pool.closing:
            return
        links.post(HOST, (ANSWER, ticket, failure is None, failure))
        if job is not None and alone:
            job.on_done = partial(self._forget, job)
        for one in frames_since:
            links.handlers[one[0]](one, ())
        if job is not None and alone and failure is None:
            job.start()

    def _build(self, data: bytes | None, buffers: Sequence[Any]) -> NodeJob:
        rest = iter(buffers)
        plan: JobPlan = pickle.loads(next(rest) if data is None else data, buffers=rest)
        script = _announced(plan.definitions)
        count = sum(stage.ranks.count(self.links.rank) for stage in plan.stages)
        with _full_collections_postponed(count >= MANY and not self.settings.in_host):
            return NodeJob(self.links, plan, script, self.console, self.broker, self.debugger)


class _Build:
    """The building of a job, as an item of the pool. It holds no slot, as it may import or read."""

    worker: Worker

    def __init__(self, links: Links, deploy: Callable[[], None]) -> None:
        self.links, self.deploy, self.stage = links, deploy, -1
        self.home: Worker | None = None

    def work(self) -> None:
        self.links.pool.abandon(self.worker)
        self.links.pool.fill()
        self.deploy()


def _start_chore(work: Callable[[], None]) -> None:
    start_afresh(threading.Thread(target=work, name="granules-chore", daemon=True))


def _announced(definitions: Definitions) -> Script:
    """A job's copy of the script, for what belongs to no one instance."""
    script = Script(definitions)
    if definitions.pickles:
        script.announce()
    return script


@contextmanager
def _full_collections_postponed(wanted: bool) -> Iterator[None]:
    """Each walks every instance built so far and frees none: a third of a very large job's time.

    Young garbage is still collected. Of builds that overlap, the first restores the setting.
    """
    if not wanted or not _postponing.acquire(blocking=False):
        yield
        return
    young, middle, old = gc.get_threshold()
    try:
        gc.set_threshold(young, middle, 2**30)
        yield
    finally:
        gc.set_threshold(*gc.get_threshold()[:2], old)
        _postponing.release()
