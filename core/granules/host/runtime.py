"""The runtime: a set of nodes that an application submits jobs to."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor, Future
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar, TypeVarTuple, Unpack

from granules.host.cluster.clock import Clock
from granules.host.cluster.environment import check_process
from granules.host.jobs.options import as_graph, check_keywords
from granules.host.launch import MOST_NODES, Launch, Wishes
from granules.host.mapreduce import Mapper, Result, map_reduce_graph
from granules.kernel.schedule import Schedule, seconds
from granules.model.errors import GranulesError, GraphError
from granules.model.graph import Graph, Work, check_plain, whole_number
from granules.model.task import DatasetSpec, Task
from granules.plugin.launcher import Launcher
from granules.wire.recipes import Program, Resident

# The rest of the host is imported while the nodes start: see `launch`.
if TYPE_CHECKING:
    from granules.costmodel.calibration import Calibration
    from granules.host.cluster.members import Cluster
    from granules.host.dashboard.asgi import DashboardApp
    from granules.host.job import Job
    from granules.host.keywords import (
        BspOptions,
        GangOptions,
        JobOptions,
        Observers,
        RuntimeOptions,
        SubmitOptions,
        TaskOptions,
    )
    from granules.host.resident import Gang
    from granules.host.startup import Engine
    from granules.host.stream import Stream
    from granules.model.checkpoint import Checkpoint
    from granules.model.context import Context

T = TypeVar("T")
Args = TypeVarTuple("Args")


class Runtime:
    """Starts nodes, and runs jobs on them until it is closed. Any thread may use it.

    Leaving its `with` or `async with` block closes it.

    Args:
        nodes: How many nodes to start, by default one for each usable core. Or the `"host:port"`
            addresses of running `granules node` servers.
        threads: The most rounds that run at once on each node. A round that waits in `emit` or
            `sync` does not count. By default there is no cap.
        transport: How nodes reach each other: `"shm"` (shared memory, the default),
            `"shared_memory"` (the same, from `multiprocessing.shared_memory`), `"inproc"` (nodes
            are threads of the host), `"tcp"`, or a plugin's name.
        launcher: What starts the nodes: `"process"`, `"thread"`, or a plugin's name or object. By
            default the transport chooses.
        secret: For other machines, the secret or the `Path` of its file. By default it is the
            variable `GRANULES_SECRET`.
        plugins: Plugin objects to use beside the installed ones.
        node_timeout: How long a node may neither answer nor compute before it counts as lost.
        datasets: Datasets by name, for those that a graph names but leaves unbound.
        streams: The broker that carries the streams, and its options, as in `{"broker": "nats",
            ...}`. The default is built in, and needs no server.
        clock: Only for `granules.testing.VirtualRuntime`.
    """

    def __init__(
        self,
        nodes: int | Sequence[str] | None = None,
        threads: int | None = None,
        transport: str | None = None,
        launcher: str | Launcher | None = None,
        secret: str | os.PathLike[str] | None = None,
        plugins: Iterable[object] = (),
        node_timeout: float | timedelta = 15,
        datasets: Mapping[str, DatasetSpec] | None = None,
        streams: Mapping[str, Any] | None = None,
        *,
        clock: Clock | None = None,
    ) -> None:
        threads = None if threads is None else whole_number("threads", threads)
        if (timeout := seconds(node_timeout)) < 1:
            raise GraphError(f"node_timeout must be at least a second, not {node_timeout!r}")
        wishes = Wishes(
            _nodes(nodes),
            threads,
            transport,
            launcher,
            list(plugins),
            timeout,
            clock or Clock(),
            streams,
        )
        self._pid = os.getpid()
        self._datasets = dict(datasets or {})
        self._started: Engine | None = None
        self._starting: Future[Engine] = Future()
        self._starting.set_running_or_notify_cancel()
        if _in_event_loop():  # the first use waits, or raises what the start did
            threading.Thread(
                target=self._start, args=(wishes, secret), name="granules-start"
            ).start()
        else:
            self._started = _start_engine(wishes, secret)
            self._starting.set_result(self._started)
        atexit.register(self._at_exit)

    def _start(self, wishes: Wishes, secret: str | os.PathLike[str] | None) -> None:
        try:
            self._starting.set_result(_start_engine(wishes, secret))
        except BaseException as error:
            self._starting.set_exception(error)

    @property
    def _engine(self) -> Engine:
        check_process(self._pid)
        if self._started is None:
            self._started = self._starting.result()
        return self._started

    @property
    def _cluster(self) -> Cluster:
        return self._engine.cluster

    @property
    def nodes(self) -> int:
        """The number of nodes."""
        return len(self._engine.places)

    @property
    def machines(self) -> list[str]:
        """The machine of each node."""
        return [settings.machine for settings in self._cluster.settings]

    @property
    def cores(self) -> int:
        """The number of rounds that can compute at once."""
        return self._engine.cores

    @property
    def jobs(self) -> list[Job]:
        """The jobs that are running, in the order in which they were submitted."""
        return list(self._engine.runs.jobs.values())

    @classmethod
    def from_config(cls, path: str | os.PathLike[str], **overrides: Unpack[RuntimeOptions]) -> Self:
        """Starts a runtime with the options and the named datasets of a TOML file.

        `overrides` replace the file's options, except that `plugins` are added to the file's.
        """
        from granules.host.config import read_config

        options = read_config(path)
        overrides["plugins"] = [*options["plugins"], *overrides.get("plugins", ())]
        try:
            return cls(**{**options, **overrides})
        except ValueError as error:
            raise GranulesError(f"{path}: {error}") from None

    async def __aenter__(self) -> Self:
        import asyncio

        try:
            await asyncio.wrap_future(self._starting)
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
        if os.getpid() == self._pid:
            if self._started or self._starting.exception() is None:
                self._engine.close()
            atexit.unregister(self._at_exit)

    def _at_exit(self) -> None:
        try:
            if os.getpid() == self._pid and self._starting.exception() is None:
                self._engine.executors.wait()
        finally:
            self.close()

    def submit(
        self,
        work: Graph | Work,
        *,
        seed: int | None = None,
        stop_after: float | timedelta | None = None,
        observer: Observers = None,
        metadata: Mapping[str, Any] | None = None,
        trace: bool = False,
        checkpoint: Checkpoint | str | os.PathLike[str] | None = None,
        **options: Unpack[TaskOptions],
    ) -> Job:
        """Starts a job, and returns it without waiting for its end.

        Args:
            work: A `Graph`, or a lone task: a `Task` object or a function of `ctx`.
            seed: Fixes every instance's `ctx.rng`.
            stop_after: Stops the job after that long, and cuts its loops short. `job.partial` is
                then true.
            observer: An observer of the job's events, or a list of them.
            metadata: A dict of your own, kept as `job.metadata`.
            trace: Records each round, for `job.trace`.
            checkpoint: A `Checkpoint`, or the path of its folder.
            **options: For a lone task, the options of `Graph.add`, such as `instances`.
        """
        engine = self._engine
        from granules.host.submit import submit

        check_keywords(options, Runtime.submit)
        graph = as_graph(work, options)
        seed = None if seed is None else whole_number("seed", seed, 0)
        limit = None if stop_after is None else seconds(stop_after)
        given = observer if isinstance(observer, list | tuple) else [observer]
        observers = [one for one in given if one is not None]
        return submit(
            engine, graph, self._datasets, observers, bool(trace), seed, limit, metadata, checkpoint
        )

    async def asubmit(self, work: Graph | Work, **options: Unpack[SubmitOptions]) -> Job:
        """As `submit`, without blocking the event loop."""
        import asyncio

        submitted = asyncio.ensure_future(asyncio.to_thread(self.submit, work, **options))
        try:
            return await asyncio.shield(submitted)
        except asyncio.CancelledError:  # nobody will have the job, so nobody else could end it
            submitted.add_done_callback(_cancel_orphan)
            raise

    def bsp(
        self,
        fn: Callable[[Context, *Args], T],
        *args: *Args,
        size: int | None = None,
        timeout: float | timedelta | None = None,
        on_report: Callable[[Any], object] | None = None,
        **options: Unpack[BspOptions],
    ) -> list[T]:
        """Runs `fn(ctx, *args)` once on each member of a gang, and returns their values in order.

        Args:
            fn: A plain function. Its `ctx` has the collectives of a `Group`.
            *args: Further arguments for `fn`. Each member gets its own copy.
            size: The number of members, by default `rt.cores`.
            timeout: After this long, it cancels the gang and raises `TimeoutError`.
            on_report: Is called with each value that a member passes to `ctx.report`.
            **options: Those of `submit`, and `name`, `datasets` and `placement` of `Graph.add`.
        """
        job = self.start_bsp(fn, *args, size=size, **options)
        try:
            return job.returns(timeout, on_report or (lambda report: None))
        finally:
            job.cancel()

    def start_bsp(
        self,
        fn: Callable[[Context, *Args], object],
        *args: *Args,
        size: int | None = None,
        **options: Unpack[BspOptions],
    ) -> Job:
        """As `bsp`, without waiting.

        Iterating over the job gives the members' reports, and `job.returns()` their return values.
        """
        if not callable(fn) or (isinstance(fn, type) and issubclass(fn, Task)):
            raise GraphError(
                f"rt.bsp takes a function of ctx, not {getattr(fn, '__name__', type(fn).__name__)}"
                ": run a Task with rt.submit(task, instances=..., gang=True), or keep an object "
                "resident with rt.gang(model)"
            )
        check_keywords(options, Runtime.submit, gang=True)
        check_plain(fn)
        size = self.cores if size is None else whole_number("size", size)
        options.setdefault("name", getattr(fn, "__name__", "bsp"))
        return self._submit_gang(Program(fn, args), size, options)

    def _submit_gang(self, task: Work, size: int, options: Mapping[str, Any]) -> Job:
        options = {**options, "schedule": Schedule(count=1)}
        return self.submit(task, instances=size, gang=True, **options)

    def gang(self, model: object, size: int | None = None, **options: Unpack[GangOptions]) -> Gang:
        """Starts a gang that stays in memory between calls.

        Args:
            model: An object that each member gets a copy of. Its `setup(ctx)` has run when this
                returns.
            size: The number of members, by default `rt.cores`.
            **options: Those of `bsp`, except `checkpoint`.
        """
        from granules.host.resident import Gang

        if isinstance(model, type):
            raise GraphError(f"pass an object, {model.__name__}(), and not the class")
        check_keywords(options, Runtime.submit, gang=True)
        for name in options.keys() & {"checkpoint", "schedule"}:
            raise GraphError(f"a resident gang takes no {name}=: use rt.bsp or rt.submit")
        size = self.cores if size is None else whole_number("size", size)
        job = self._submit_gang(Resident(model), size, {"name": type(model).__name__, **options})
        try:
            gang = Gang(job, self._engine.runs, self._engine.shares)
            gang.call("setup")
        except BaseException:
            job.cancel()
            raise
        return gang

    def map_reduce(
        self,
        mapper: Mapper,
        reducer: Callable[[Any, Any], Any],
        data: DatasetSpec | Iterable[Any],
        maps: int | None = None,
        reducers: int | None = None,
        batched: bool = False,
        **options: Unpack[JobOptions],
    ) -> Result:
        """Runs `map_reduce_graph` with these arguments, and returns a dict of the values by key.

        `maps` and `reducers` are `rt.cores` by default, and `options` are those of `submit`. The
        dict's attribute `partial` says whether `stop_after` ended the job.
        """
        maps, reducers = (self.cores if n is None else n for n in (maps, reducers))
        job = self.submit(
            map_reduce_graph(mapper, reducer, data, maps, reducers, batched), **options
        )
        result = Result()
        for part in _see_through(job):
            result.update(part)
        result.partial = job.partial
        return result

    def stream(self, topic: str) -> Stream:
        """Returns a `Stream`, through which the host publishes to that topic."""
        from granules.host.stream import Stream

        return Stream(self._engine.runs, topic)

    def executor(
        self, initializer: Callable[..., object] | None = None, initargs: Iterable[Any] = ()
    ) -> Executor:
        """A `concurrent.futures.Executor` that runs functions on the nodes.

        Each node runs `initializer(*initargs)` before its first call. The script's globals that it
        sets are there for this executor's calls.
        """
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        self._engine.resources.modules.enter(self._cluster.ready())
        return self._engine.executors.make(initializer, tuple(initargs))

    def share(self, obj: T, writable: bool = False) -> T:
        """Returns a copy of `obj` whose arrays and Arrow buffers each machine keeps only once.

        Tasks can hold the copy, and those arrays are read-only. With `writable`, `obj` is one
        array, which the host and all tasks may write to.
        """
        self._cluster.ready()
        return self._cluster.shield.run(partial(self._engine.shares.share, obj, writable))

    def dashboard(self, port: int = 0) -> str:
        """Starts the live page of this runtime on loopback, and returns its address.

        The address carries a secret token. `port` 0 takes any free port, and a second call returns
        the same address. The page only reads, and ends with the runtime.
        """
        from granules.host.dashboard.dashboard import listen

        return listen(self._engine, port)

    def dashboard_app(self, hosts: Iterable[str] = ()) -> DashboardApp:
        """The live page as an ASGI app, to mount under any prefix. It opens no port of its own.

        Its address is the prefix, `/#` and the app's `token`. It answers under the names of
        loopback and those in `hosts`.
        """
        from granules.host.dashboard.dashboard import mountable

        return mountable(self._engine, hosts)

    def calibrate(self, passes: int = 3) -> Calibration:
        """Measures the BSP parameters of this deployment, which takes a few seconds.

        `passes` is how often the measurements are repeated. Use the result's `predict`.
        """
        from granules.costmodel.measure import Bench, calibrate

        place, level = self._engine.places[0], self._cluster.transport.level
        bench = Bench(self, level, place.remote, place.cores, self._engine.launch_time)
        return calibrate(bench, passes)


def _start_engine(wishes: Wishes, secret: str | os.PathLike[str] | None) -> Engine:
    launch = Launch(wishes)
    try:
        launch.warm_up()
        import granules.host.submit  # noqa: F401 (now, while the nodes are busy starting)
        from granules.host.startup import Engine

        return Engine(launch, secret)
    except BaseException:
        launch.launcher.close()
        raise


def _nodes(nodes: Any) -> int | list[str] | None:
    if isinstance(nodes, str) and ":" in nodes:
        nodes = [nodes]
    if not isinstance(nodes, list | tuple):
        return None if nodes is None else whole_number("nodes", nodes, most=MOST_NODES)
    if not nodes or not all(isinstance(address, str) for address in nodes):
        raise GraphError(f"nodes is a count, or a list of 'host:port' addresses, not {nodes!r}")
    return list(nodes)


def _in_event_loop() -> bool:
    try:
        sys.modules["asyncio"].get_running_loop()
    except (KeyError, RuntimeError):
        return False
    return True


def _cancel_orphan(submitted: Any) -> None:
    if not submitted.cancelled() and submitted.exception() is None:
        submitted.result().cancel()


def _see_through(job: Job) -> list[Any]:
    """The result of a job that the caller never sees, and so could not cancel after a Ctrl-C."""
    try:
        return job.result()
    finally:
        job.cancel()
