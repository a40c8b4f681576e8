"""The runtime: a set of nodes that an application submits jobs to."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable, Iterable
from datetime import timedelta
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Self

from granules.host.cluster import Cluster
from granules.host.cores import usable_cores
from granules.host.job import Job
from granules.host.mapreduce import map_reduce_graph
from granules.host.planning import Planner
from granules.host.plugins import Plugins
from granules.host.run import Runs
from granules.host.sharing import Shares
from granules.kernel.schedule import Schedule, seconds
from granules.model.errors import Cancelled, GraphError, NodeLost
from granules.model.graph import Graph, Work, check_plain, whole_number
from granules.model.task import DatasetSpec
from granules.plugin.launcher import Launcher
from granules.wire.code import Bundle
from granules.wire.plan import Settings
from granules.wire.recipes import Program

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

MOST_NODES = 1024


class Runtime:
    """Starts nodes, and runs jobs on them until it is closed. Any thread may use it.

    By default there is a node for each usable core. `threads` is a hard cap on the rounds that run
    at once on each node. A node that neither answers nor computes for `node_timeout` is lost.
    """

    cores: int
    """The number of rounds that can compute at once."""

    def __init__(
        self,
        nodes: int | None = None,
        threads: int | None = None,
        transport: str = "shm",
        launcher: str | Launcher | None = None,
        plugins: Iterable[object] = (),
        node_timeout: float | timedelta = 15,
    ) -> None:
        usable = usable_cores()
        self.nodes = usable if nodes is None else whole_number("nodes", nodes, most=MOST_NODES)
        share = max(1, usable // self.nodes)
        slots = share if threads is None else whole_number("threads", threads)
        self.cores = min(self.nodes * slots, usable)
        self._plugins = Plugins(plugins)
        self._datasets: dict[str, DatasetSpec] = {}
        carrier = self._plugins.load("transport", transport)
        if not isinstance(launcher, Launcher):
            launcher = self._plugins.load("launcher", launcher or carrier.launcher)()
        assert isinstance(launcher, Launcher)
        spin = self.nodes <= usable and not launcher.in_host
        settings = [
            Settings(n, 0, carrier, None, share, slots, threads is not None, spin, launcher.in_host)
            for n in range(self.nodes)
        ]
        self._cluster = Cluster(launcher, settings, seconds(node_timeout))
        self._runs = Runs(self._cluster)
        self._shares = Shares(self._cluster)
        atexit.register(self.close)
        try:
            self._cluster.start()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a Runtime stays in the host, and a task cannot refer to it")

    def close(self) -> None:
        """Cancels the jobs that still run, waits for their teardown, and ends the nodes."""
        cluster = self._cluster
        if os.getpid() != cluster.pid:
            return
        atexit.unregister(self.close)
        try:
            with cluster.lock:
                runs = list(self._runs.by_id.values())
                for run in runs:
                    run.fail(Cancelled("the Runtime was closed while the job ran"))
            for run in runs:
                run.wait(5)
        finally:
            cluster.close()
            with cluster.lock:
                self._shares.clear()
                for run in list(self._runs.by_id.values()):
                    run.fail(Cancelled("the Runtime was closed while the job ran"))
                    run.finish()

    def submit(self, work: Graph | Work, *, seed: int | None = None, **options: Any) -> Job:
        """Deploys a graph, or a lone task with the options of `Graph.add`, and starts it.

        `seed` fixes every instance's `ctx.rng`.
        """
        cluster = self._cluster
        cluster.check()
        if not isinstance(work, Graph):
            graph = Graph()
            graph.add(work, **options)
        elif options:
            raise GraphError(f"a graph takes no {', '.join(options)}: pass that to graph.add")
        else:
            graph = work
        seed = int.from_bytes(os.urandom(16)) if seed is None else whole_number("seed", seed, 0)
        planner = Planner(graph, self._plugins, Bundle(self._shares.tokens), self._datasets)
        for last_try in (False, True):  # a node may have died while it was idle
            ranks = cluster.ready()
            self._shares.settle()
            try:
                run = planner.deploy(self._runs, ranks, seed)
                break
            except NodeLost:
                if last_try:
                    raise
        graph.freeze()
        with cluster.lock:
            run.start()
        return Job(run, graph)

    def bsp(
        self, fn: Callable[..., Any], *args: Any, size: int | None = None, **options: Any
    ) -> list[Any]:
        """Runs `fn(ctx, *args)` once on each member of a gang. Returns their values, in order."""
        check_plain(fn)
        size = self.cores if size is None else whole_number("size", size)
        options.setdefault("name", getattr(fn, "__name__", "bsp"))
        options["schedule"] = Schedule(count=1)
        job = self.submit(Program(fn, args), instances=size, gang=True, **options)
        return [value for _, value in sorted(_see_through(job), key=itemgetter(0))]

    def map_reduce(
        self,
        mapper: Callable[[Any], Iterable[tuple[Any, Any]]],
        reducer: Callable[[Any, Any], Any],
        data: DatasetSpec | Iterable[Any],
        maps: int | None = None,
        reducers: int | None = None,
        **options: Any,
    ) -> dict[Any, Any]:
        """Runs `map_reduce_graph`, by default on all cores, and returns the values by key."""
        maps, reducers = (self.cores if n is None else n for n in (maps, reducers))
        job = self.submit(map_reduce_graph(mapper, reducer, data, maps, reducers), **options)
        return {key: value for part in _see_through(job) for key, value in part.items()}

    def share(self, array: ArrayLike) -> NDArray[Any]:
        """A read-only copy that tasks can hold, of which each machine keeps only one."""
        self._cluster.check()
        return self._shares.share(array)


def _see_through(job: Job) -> list[Any]:
    """The result of a job that the caller never sees, and so could not cancel after a Ctrl-C."""
    try:
        return job.result()
    finally:
        job.cancel()
