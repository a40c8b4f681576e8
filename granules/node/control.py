"""What a node does at the host's word."""

from __future__ import annotations

import importlib
import os
import pickle
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any

from granules.node.collector import MANY, full_collections_postponed
from granules.node.data.source import located
from granules.node.job import Deployment
from granules.node.quiet import standstill
from granules.node.services.modules import HostModules
from granules.node.stats import counters
from granules.plugin.dataset import Partition
from granules.plugin.transport import Segment
from granules.wire import code, frames
from granules.wire.codec import attach, decode, encode
from granules.wire.failure import Failure, describe
from granules.wire.frames import ANSWER, HOST, PONG, SUSPECT, Frame
from granules.wire.plan import JobPlan, Surroundings
from granules.wire.threads import start_afresh

if TYPE_CHECKING:
    from granules.node.node import Node


class Control:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.modules = HostModules(node)
        self.tokens: set[bytes] = set()
        self.chores = 0
        self.forgotten: set[int] = set()  # jobs that a chore may still be loading
        self.verbs: dict[str, Callable[..., Any]] = {
            "advance": node.virtual.advance,
            "enter": lambda surroundings: len(self._enter(surroundings)),
            "checkpoint": self._checkpoint,
            "counters": self._counters,
            "deploy": self._deploy,
            "list": self._list,
        }
        self.handlers: dict[int, Callable[[Frame, Sequence[Any]], None]] = {
            frames.GREET: lambda frame, buffers: self.say_hello(),
            frames.SOURCE: lambda frame, buffers: self.modules.on_source(frame, buffers),
            frames.PEERS: self._on_peers,
            frames.ASK: self._on_ask,
            frames.START: self._for_job(Deployment.start),
            frames.STOP: self._for_job(Deployment.stop),
            frames.RESUME: self._for_job(Deployment.resume),
            frames.CANCEL: self._for_job(Deployment.cancel),
            frames.FORGET: self._on_forget,
            frames.PROBE: self._for_job(self._probe),
            frames.CLOSE: self._for_job(lambda job, cycle: job.cycles[cycle].close()),
            frames.PING: self._on_ping,
            frames.SHARE: self._on_share,
            frames.UNSHARE: self._on_unshare,
            frames.QUIT: lambda frame, buffers: self.lost(HOST),
        }

    def say_hello(self) -> None:
        node = self.node
        node.post(HOST, (frames.HELLO, pickle.dumps(node.transport.address)))
        if not node.settings.in_host:
            node.chatter.take_over()

    def lost(self, rank: int) -> None:
        if rank != HOST:
            self.node.post(HOST, (SUSPECT, rank))
            return
        for job in self.node.jobs.values():
            job.cancel()
        for token in self.tokens:
            code.arrays.pop(token, None)
        self.node.pool.close()

    def _for_job(self, act: Callable[..., None]) -> Callable[[Frame, Sequence[Any]], None]:
        def handle(frame: Frame, _: Sequence[Any]) -> None:
            if (job := self.node.jobs.get(frame[1])) is not None:
                act(job, *frame[2:])

        return handle

    def _on_forget(self, frame: Frame, _: Sequence[Any]) -> None:
        if (job := self.node.jobs.get(frame[1])) is not None:
            self._forget(job)
        elif self.chores:
            self.forgotten.add(frame[1])

    def _forget(self, job: Deployment) -> None:
        job.cancel()
        self.node.remove(job)
        job.release()

    def _probe(self, job: Deployment, cycle: int) -> None:
        job.probes.add(cycle)
        job.answer_probes()

    def _on_peers(self, frame: Frame, _: Sequence[Any]) -> None:
        for rank, address in pickle.loads(frame[1]).items():
            if rank != self.node.rank:
                self.node.transport.connect(rank, address)

    def _on_ping(self, frame: Frame, _: Sequence[Any]) -> None:
        jobs = self.node.jobs.values()
        self.node.post(HOST, (PONG, {job.id: standstill(job) for job in jobs if job.instances}))

    def _on_share(self, frame: Frame, buffers: Sequence[Any]) -> None:
        def keep(token: bytes, layout: bytes, neighbours: dict[int, int]) -> None:
            import numpy

            if not isinstance(segment := buffers[0], Segment):  # it came from another machine
                segment = Segment.create(len(buffers[0]))
                segment[:] = buffers[0]
            with self.node.lock:
                for rank, ticket in neighbours.items():
                    self.node.post(rank, (frames.SHARE, ticket, token, layout, {}), [segment])
            dtype, shape, count = pickle.loads(layout)
            array = numpy.frombuffer(memoryview(segment).toreadonly(), dtype, count)
            self.tokens.add(token)
            code.arrays[token] = array.reshape(shape)

        self._chore(frame[1], lambda: keep(*frame[2:]))

    def _on_unshare(self, frame: Frame, _: Sequence[Any]) -> None:
        self.tokens.discard(frame[1])
        code.arrays.pop(frame[1], None)

    def _on_ask(self, frame: Frame, buffers: Sequence[Any]) -> None:
        _, ticket, verb, arguments = frame
        self._chore(ticket, lambda: self.verbs[verb](*decode(attach(arguments, buffers))))

    def _chore(self, ticket: int, work: Callable[[], Any]) -> None:
        """Answers from a thread of its own: this may import or read, and must not queue."""

        def answer() -> None:
            result: Any
            try:
                succeeded, (result, _, buffers) = True, encode(work())
            except BaseException as error:
                succeeded, result, buffers = False, describe(error, self._name), ()
            with self.node.lock:
                self.chores -= 1
                if not self.chores:
                    self.forgotten.clear()
                if not self.node.pool.closing:
                    self.node.post(HOST, (ANSWER, ticket, succeeded, result), buffers)

        self.chores += 1
        start_afresh(threading.Thread(target=answer, name="granules-chore", daemon=True))

    @property
    def _name(self) -> str:
        return f"loading the job on {self.node.settings.name}"

    def _enter(self, surroundings: Surroundings) -> list[type]:
        if not self.node.settings.in_host:
            if not self.node.settings.remote:
                sys.path[:0] = [entry for entry in surroundings.path if entry not in sys.path]
            self.modules.offer(surroundings.modules)
            importlib.invalidate_caches()
            self.node.chatter.set_levels(surroundings.levels)
            if surroundings.directory:
                with suppress(OSError):  # on another machine it may not exist
                    os.chdir(surroundings.directory)
        classes: list[type] = pickle.loads(surroundings.definitions)
        return classes

    def _list(
        self, surroundings: Surroundings, maker: bytes, instances: int
    ) -> tuple[list[Partition], Failure | None, bool]:
        classes = self._enter(surroundings)
        dataset = pickle.loads(maker)()
        try:
            with located(self.node):
                return list(dataset.partitions(instances)), None, bool(dataset.follow)
        except Exception as error:
            return [], describe(error, f"listing a {type(dataset).__name__}"), bool(dataset.follow)
        finally:
            del classes

    def _deploy(self, plan: JobPlan) -> None:
        classes = self._enter(plan.surroundings)
        count = sum(stage.ranks.count(self.node.rank) for stage in plan.stages)
        large = count >= MANY and not self.node.settings.in_host  # the host's collector is its own
        with full_collections_postponed() if large else nullcontext():
            job = Deployment(self.node, plan, classes)
        with self.node.lock:
            self.node.add(job)
            if job.id in self.forgotten:
                self._forget(job)

    def _checkpoint(self, id: int, step: str, *args: Any) -> Any:
        return getattr(self.node.jobs[id].keeper, step)(*args)

    def _counters(self, id: int, spans: bool) -> dict[str, Any] | None:
        with self.node.lock:
            return counters(self.node.jobs[id], spans) if id in self.node.jobs else None
