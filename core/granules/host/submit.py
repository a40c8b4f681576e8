"""From a graph to a job that runs."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from granules.host.cluster.interrupts import on_interrupt
from granules.host.job import Job
from granules.host.jobs.observers import Audience
from granules.host.jobs.planner import Planner
from granules.host.jobs.run import Run
from granules.host.startup import Engine
from granules.model.errors import NodeLost
from granules.model.graph import Graph
from granules.model.task import DatasetSpec

if TYPE_CHECKING:
    from granules.model.checkpoint import Checkpoint


def submit(
    engine: Engine,
    graph: Graph,
    datasets: Mapping[str, DatasetSpec],
    observers: Sequence[Any],
    trace: bool,
    seed: int | None,
    limit: float | None,
    metadata: Mapping[str, Any] | None,
    checkpoint: Checkpoint | str | os.PathLike[str] | None,
) -> Job:
    """The caller's thread pickles the graph, and the rest is done where no interrupt can reach."""
    cluster, audience = engine.cluster, Audience([*engine.observers, *observers])
    planner = Planner(graph, engine.resources, datasets, audience, trace or audience.traces)

    def launch() -> Job:
        supervisor = None
        if checkpoint is None:
            run = _deploy(planner, int.from_bytes(os.urandom(16)) if seed is None else seed)
        else:
            from granules.host.recovery.identity.fingerprint import Fingerprint
            from granules.host.recovery.supervisor import Supervisor
            from granules.model.checkpoint import Checkpoint

            saving = checkpoint if isinstance(checkpoint, Checkpoint) else Checkpoint(checkpoint)
            supervisor = Supervisor(planner, saving, Fingerprint(graph, datasets), seed)
            run = supervisor.run
        graph.freeze()
        job = Job(run, graph, engine, metadata, datasets)
        on_interrupt(job.cancel)  # nobody will have the job, so nobody else could end it
        with cluster.lock:
            audience.start(job)
            if run.finished:
                audience.end()
            else:
                engine.runs.jobs[job.id] = job
            for tell in engine.on_submitted:
                tell(job)
            if supervisor is not None or not run.started:
                run.start()
            if limit is not None and not run.finished:
                engine.clock.after(limit, lambda: run.stop(loops=True), run)
            if supervisor is not None:
                supervisor.start()
        if supervisor is not None:
            on_interrupt(supervisor.thread.join)  # which frees the folder for the next try
        return job

    return cluster.shield.run(launch)


def _deploy(planner: Planner, seed: int, tries: int = 2) -> Run:
    run = planner.new_run(Run)
    try:
        plan, ranks = planner.plan(seed)
        run.leases = planner.lease(plan, None)
        planner.deploy(run, plan, ranks)
    except BaseException as error:
        with run.cluster.lock:
            run.release_leases()
        if tries == 1 or not isinstance(error, NodeLost):  # it may have died while it was idle
            raise
        return _deploy(planner, seed, tries - 1)
    return run
