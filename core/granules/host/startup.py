"""The parts of a runtime, from their start to their end."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from time import monotonic, perf_counter
from typing import Any

from granules.host.calls.executors import Executors
from granules.host.cluster.broker import HostBroker, maker
from granules.host.cluster.cores import usable_cores
from granules.host.cluster.interrupts import Monitor
from granules.host.cluster.members import Cluster
from granules.host.cluster.modules import Modules
from granules.host.cluster.shared import Shares
from granules.host.jobs.planner import Resources
from granules.host.jobs.runs import Runs
from granules.host.launch import Launch, Wishes, on_this_machine
from granules.model.errors import Cancelled
from granules.wire.protocol.plan import Settings


class Engine:
    """Once it is made, its nodes are up. From then on, it is the one to close the launcher."""

    def __init__(self, launch: Launch, secret: str | os.PathLike[str] | None) -> None:
        wishes, self.plugins, self.launcher = launch.wishes, launch.plugins, launch.launcher
        self._closing, self.observers = Monitor(), self.plugins.observers()
        self.on_submitted: list[Callable[[Any], None]] = []  # each gets the `Job`, under the lock
        self.on_closed: list[Callable[[], None]] = []
        transport = self.plugins.load("transport", launch.transport)
        with ExitStack() as on_error:
            self._broker, opened = maker(wishes.streams, self.plugins), None
            if wishes.streams is not None:  # so that a mistake shows before any node starts
                on_error.callback((opened := self._broker()).close)
                opened.open()
            places = self.launcher.open(wishes.nodes, secret, wishes.node_timeout)
            self.places = on_this_machine(wishes.nodes) if places is None else places
            self.remote = any(place.remote for place in self.places)
            carrier = partial(transport, **transport.prepare(wishes.node_timeout))
            settings = [self._settings(n, wishes, carrier) for n in range(len(self.places))]
            self.cores = sum(min(s.threads, s.cores) for s in settings)
            if places is None:
                self.cores = min(sum(s.threads for s in settings), usable_cores())
            self.cluster = Cluster(self.launcher, settings, wishes.node_timeout)
            self.clock = wishes.clock
            self.clock.cluster = self.cluster
            self.runs = Runs(self.cluster, HostBroker(self.cluster, self._broker, opened))
            self.shares, modules = Shares(self.cluster), Modules(self.cluster, self.remote)
            self.resources = Resources(self.runs, self.shares, modules, self.plugins)
            self.executors = Executors(self.cluster, self.shares, modules)
            on_error.callback(self.cluster.close)
            self.cluster.start()
            self.cluster.ready()
            on_error.pop_all()
        self.launch_time = perf_counter() - launch.began

    def close(self) -> None:
        """After an interrupt it goes on by itself, and a second call waits for that."""
        self.cluster.check_may_wait()
        self.cluster.shield.run(self._close_in_turn)
        self.cluster.join_callbacks()
        self.cluster.shield.join()

    def _close_in_turn(self) -> None:
        with self._closing:
            try:
                self._close()
            finally:
                while self.on_closed:
                    self.on_closed.pop()()

    def _close(self) -> None:
        cluster, closed = self.cluster, "the Runtime was closed while the job ran"
        try:
            with cluster.lock:
                cluster.catch_up()
                runs = list(self.runs.by_id.values())
                for run in runs:
                    run.fail(Cancelled(closed))
            deadline = monotonic() + 5
            for run in runs:
                run.wait(deadline - monotonic())
                run.audience.wait()
            self.executors.warn_of_unfinished()
        finally:
            cluster.close()
            self.runs.terminal.join()
            self.launcher.close()
            self.runs.broker.close()
            with cluster.lock:
                self.shares.clear()
                self.executors.blocks.clear()
                for run in list(self.runs.by_id.values()):
                    run.fail(Cancelled(closed))
                    run.finish()

    def _settings(self, number: int, wishes: Wishes, carrier: Any) -> Settings:
        place, in_host = self.places[number], self.launcher.in_host
        return Settings(
            number=number,
            rank=0,
            transport=carrier,
            host=None,
            cores=place.cores,
            threads=wishes.threads or place.cores,
            capped=wishes.threads is not None,
            spin=place.spin and not in_host,
            in_host=in_host,
            virtual=wishes.clock.virtual,
            machine=place.machine,
            remote=place.remote,
            broker=self._broker,
        )
