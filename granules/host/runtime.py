"""The runtime: a set of nodes that an application submits jobs to."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from datetime import timedelta
from operator import itemgetter
from time import monotonic
from typing import TYPE_CHECKING, Any, ClassVar, Self

from granules.host.cluster import Cluster
from granules.host.cores import usable_cores
from granules.host.job import Job
from granules.host.mapreduce import Result, map_reduce_graph
from granules.host.observing import Audience
from granules.host.planning import Planner, surroundings
from granules.host.run import Runs
from granules.host.sharing import Shares
from granules.host.streams import Stream
from granules.kernel.schedule import Schedule, seconds
from granules.model.errors import Cancelled, GranulesError, GraphError, NodeLost
from granules.model.graph import Graph, Work, check_plain, whole_number
from granules.model.task import DatasetSpec
from granules.plugin.launcher import Launcher
from granules.plugin.registry import Plugins
from granules.wire.code import Bundle, Pickler
from granules.wire.codec import Encoded, encode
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

    _job_type: ClassVar[type[Job]] = Job
    _virtual: ClassVar[bool] = False

    def __init__(
        self,
        nodes: int | None = None,
        threads: int | None = None,
        transport: str = "shm",
        launcher: str | Launcher | None = None,
        plugins: Iterable[object] = (),
        node_timeout: float | timedelta = 15,
        datasets: Mapping[str, DatasetSpec] | None = None,
    ) -> None:
        usable = usable_cores()
        self.nodes = usable if nodes is None else whole_number("nodes", nodes, most=MOST_NODES)
        share = max(1, usable // self.nodes)
        slots = share if threads is None else whole_number("threads", threads)
        self.cores = min(self.nodes * slots, usable)
        self._plugins = Plugins(plugins)
        self._datasets = dict(datasets or {})
        self._observers = self._plugins.observers()
        carrier = self._plugins.load("transport", transport)
        if not isinstance(launcher, Launcher):
            launcher = self._plugins.load("launcher", launcher or carrier.launcher)()
        assert isinstance(launcher, Launcher)
        spin = self.nodes <= usable and not launcher.in_host
        settings = [
            Settings(
                number=number,
                rank=0,
                transport=carrier,
                host=None,
                cores=share,
                threads=slots,
                capped=threads is not None,
                spin=spin,
                in_host=launcher.in_host,
                virtual=self._virtual,
            )
            for number in range(self.nodes)
        ]
        self._cluster = Cluster(launcher, settings, seconds(node_timeout))
        self._runs = Runs(self._cluster)
        self._shares = Shares(self._cluster)
        atexit.register(self.close)
        try:
            self._cluster.start()
            if not _in_event_loop():
                self._cluster.ready()
        except BaseException:
            self.close()
            raise

    @classmethod
    def from_config(cls, path: str | os.PathLike[str], **overrides: Any) -> Self:
        """A runtime with the options and the named datasets of a TOML file."""
        from granules.host.config import read_config

        options = read_config(path)
        try:
            return cls(**{**options, **overrides})
        except ValueError as error:
            raise GranulesError(f"{path}: {error}") from None

    async def __aenter__(self) -> Self:
        import asyncio

        try:
            await asyncio.to_thread(self._cluster.ready)
        except BaseException:
            await self.aclose()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """As `close`, without blocking the event loop."""
        import asyncio

        await asyncio.to_thread(self.close)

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
                self._runs.broker.announce()
                self._shares.clear()
                for run in list(self._runs.by_id.values()):
                    run.fail(Cancelled("the Runtime was closed while the job ran"))
                    run.finish()

    def submit(
        self,
        work: Graph | Work,
        *,
        seed: int | None = None,
        stop_after: float | timedelta | None = None,
        observer: Any = None,
        metadata: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Job:
        """Deploys a graph, or a lone task with the options of `Graph.add`, and starts it.

        `seed` fixes every instance's `ctx.rng`. After `stop_after` the job is stopped, and its
        loops are cut short. `observer` is one observer, or a list.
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
        limit = None if stop_after is None else seconds(stop_after)
        given = observer if isinstance(observer, list | tuple) else [observer]
        audience = Audience([*self._observers, *(one for one in given if one is not None)])
        bundle = Bundle(self._shares.tokens)
        planner = Planner(graph, self._plugins, bundle, self._datasets, audience)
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
        job = self._job_type(run, graph, self._shares, metadata)
        with cluster.lock:
            audience.start(job)
            if run.finished:
                audience.end()
            run.start()
            if limit is not None:
                cluster.at(monotonic() + limit, lambda: run.stop(loops=True), run.id)
        return job

    async def asubmit(self, work: Graph | Work, **options: Any) -> Job:
        """As `submit`, without blocking the event loop."""
        import asyncio

        submitted = asyncio.ensure_future(asyncio.to_thread(self.submit, work, **options))
        try:
            return await asyncio.shield(submitted)
        except asyncio.CancelledError:  # nobody will have the job, so nobody else could end it
            submitted.add_done_callback(_cancel_orphan)
            raise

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
    ) -> Result:
        """Runs `map_reduce_graph`, by default on all cores, and returns the values by key."""
        maps, reducers = (self.cores if n is None else n for n in (maps, reducers))
        job = self.submit(map_reduce_graph(mapper, reducer, data, maps, reducers), **options)
        values = {key: value for part in _see_through(job) for key, value in part.items()}
        return Result(values, job.partial)

    def stream(self, topic: str) -> Stream:
        """A topic to publish to."""
        self._cluster.check()
        return Stream(self._runs.broker, topic, _capture_copy)

    def executor(self) -> Executor:
        """A `concurrent.futures.Executor` that runs functions on the nodes."""
        from granules.host.executor import NodeExecutor

        question = (surroundings(Bundle({}).definitions()),)
        self._cluster.ask("enter", [(rank, question) for rank in self._cluster.ready()])
        return NodeExecutor(self._cluster, self._shares.capture)

    def share(self, array: ArrayLike) -> NDArray[Any]:
        """A read-only copy that tasks can hold, of which each machine keeps only one."""
        self._cluster.ready()
        return self._shares.share(array)


def _in_event_loop() -> bool:
    try:
        sys.modules["asyncio"].get_running_loop()
    except (KeyError, RuntimeError):
        return False
    return True


def _cancel_orphan(submitted: Any) -> None:
    if not submitted.cancelled() and submitted.exception() is None:
        submitted.result().cancel()


def _capture_copy(value: Any) -> Encoded:
    return encode(value, lambda on_buffer: Pickler((), None, on_buffer))


def _see_through(job: Job) -> list[Any]:
    """The result of a job that the caller never sees, and so could not cancel after a Ctrl-C."""
    try:
        return job.result()
    finally:
        job.cancel()
