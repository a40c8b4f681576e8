"""A node from its start to its exit: it builds its parts, and does what the host says."""

import gc
import importlib
import pickle
import resource
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, Final

from granules.node.affinity import is_thread_bound
from granules.node.data.bindings import replacement_of, survey
from granules.node.job import NodeJob
from granules.node.links import Links
from granules.node.services.broker import NodeBroker
from granules.node.services.calls import Calls
from granules.node.services.console import Console
from granules.node.services.errands import Errands
from granules.node.services.modules import HostModules
from granules.node.services.process import Process, imports_may_set_signals
from granules.node.services.shared import SharedArrays
from granules.wire import frames, orders
from granules.wire.codec import attach, decode, encode
from granules.wire.failure import describe
from granules.wire.frames import ANSWER, HOST, PONG, Frame
from granules.wire.plan import JobPlan, Settings, Surroundings
from granules.wire.script import Script
from granules.wire.threads import start_afresh

MANY: Final = 2000  # instances on one node

_postponing = threading.Lock()


def serve(order: bytes, options: Mapping[str, Any]) -> None:
    settings: Settings = pickle.loads(order)
    if not settings.in_host:
        with suppress(ValueError, OSError):  # a link takes a few descriptors
            _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    transport = settings.transport(settings.rank, **options)
    node = Node(links := Links(settings, transport))
    with nullcontext() if settings.in_host else imports_may_set_signals(), links.lock:
        try:
            if not settings.remote:
                transport.connect(HOST, settings.host)
                node.say_hello()
            links.pool.stand_by()
        finally:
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
        self.errands = Errands(links, self.console, is_thread_bound)
        self.process, self.entering = Process(self.settings), threading.Lock()
        self.chores = 0
        self.forgotten: set[int] = set()  # jobs that a chore may still be loading
        for kind, act in [
            (frames.START, NodeJob.start),
            (frames.STOP, NodeJob.stop),
            (frames.DRAIN, NodeJob.drain),
            (frames.RESUME, NodeJob.resume),
            (frames.CANCEL, NodeJob.cancel),
            (frames.PROBE, NodeJob.probe),
            (frames.CLOSE, NodeJob.close_cycle),
        ]:
            links.on(kind, partial(self._for_job, act))
        links.on(frames.GREET, lambda frame, _: self.say_hello())
        links.on(frames.PEERS, self._on_peers)
        links.on(frames.ASK, self._on_ask)
        links.on(frames.FORGET, self._on_forget)
        links.on(frames.PING, self._on_ping)
        links.on(frames.SHARE, self._on_share)
        links.on(frames.QUIT, self._on_quit)

    def say_hello(self) -> None:
        self.links.post(HOST, (frames.HELLO, pickle.dumps(self.links.transport.address)))
        if not self.settings.in_host:
            self.console.take_over()

    def _for_job(self, act: Any, frame: Frame, _: Sequence[Any]) -> None:
        if (job := self.jobs.get(frame[1])) is not None:
            act(job, *frame[2:])

    def _on_quit(self, frame: Frame, _: Sequence[Any]) -> None:
        for job in self.jobs.values():
            job.cancel()
        for token in list(self.shared.tokens):
            self.shared.drop(token)
        self.links.pool.close()
        self.errands.blocks.clear()

    def _on_forget(self, frame: Frame, _: Sequence[Any]) -> None:
        if (job := self.jobs.pop(frame[1], None)) is not None:
            job.detach()
        elif self.chores:
            self.forgotten.add(frame[1])

    def _on_peers(self, frame: Frame, _: Sequence[Any]) -> None:
        for rank, address in pickle.loads(frame[1]).items():
            if rank != self.links.rank:
                self.links.transport.connect(rank, address)

    def _on_ping(self, frame: Frame, _: Sequence[Any]) -> None:
        jobs = self.jobs.values()
        self.links.post(HOST, (PONG, {job.id: job.standstill() for job in jobs if job.instances}))

    def _on_share(self, frame: Frame, buffers: Sequence[Any]) -> None:
        self._chore(frame[1], lambda: self.shared.keep(buffers[0], *frame[2:]))

    def _on_ask(self, frame: Frame, buffers: Sequence[Any]) -> None:
        self._chore(frame[1], lambda: self._obey(decode(attach(frame[2], buffers))))

    def _chore(self, ticket: int, work: Callable[[], Any]) -> None:
        """Answers from a thread of its own: this may import or read, and must not queue."""

        def answer() -> None:
            result: Any
            try:
                succeeded, (result, _, buffers) = True, encode(work())
            except BaseException as error:
                place = f"loading the job on {self.settings.name}"
                succeeded, result, buffers = False, describe(error, place), ()
            with self.links.lock:
                self.chores -= 1
                if not self.chores:
                    self.forgotten.clear()
                if not self.links.pool.closing:
                    self.links.post(HOST, (ANSWER, ticket, succeeded, result), buffers)

        self.chores += 1
        start_afresh(threading.Thread(target=answer, name="granules-chore", daemon=True))

    def _obey(self, order: Any) -> Any:
        match order:
            case orders.Enter(surroundings):
                self._enter(surroundings)
            case orders.Survey(surroundings, maker, mode, instances, digest):
                script = self._enter(surroundings)
                return survey(script.loads(maker)(), mode, instances, self.settings, digest)
            case orders.Deploy(plan):
                self._deploy(plan)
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
            case orders.Advance(until, one_tick):
                return self.links.virtual.advance(until, one_tick)
            case _:
                checkpointer = self.jobs[order.job].checkpointer
                return checkpointer and checkpointer.obey(order)

    def _enter(self, surroundings: Surroundings) -> Script:
        """Gives the job's copy of the script, for what belongs to no one instance."""
        if not self.settings.in_host:
            with self.entering:
                self.process.follow(surroundings)
                self.modules.offer(surroundings.modules)
                importlib.invalidate_caches()
                self.console.set_levels(surroundings.levels)
        script = Script(surroundings.definitions)
        script.announce()
        return script

    def _deploy(self, plan: JobPlan) -> None:
        script = self._enter(plan.surroundings)
        count = sum(stage.ranks.count(self.links.rank) for stage in plan.stages)
        with _full_collections_postponed(count >= MANY and not self.settings.in_host):
            job = NodeJob(self.links, plan, script, self.console, self.broker)
        with self.links.lock:
            self.jobs[job.id] = job
            job.attach()
            if job.id in self.forgotten:
                self.jobs.pop(job.id).detach()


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
