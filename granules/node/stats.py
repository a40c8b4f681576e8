"""What a node tells the host of a job's progress, in built-in types."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from math import inf
from typing import TYPE_CHECKING, Any

from granules.kernel.state import ACTIVATED, INITIALIZE, TERMINATE
from granules.node.meter import MOST_SPANS

if TYPE_CHECKING:
    from granules.node.instance import Instance
    from granules.node.job import Deployment
    from granules.node.node import Node
    from granules.wire.plan import EdgePlan


def counters(job: Deployment, spans: bool) -> dict[str, Any]:
    node, now, wall = job.node, job.node.clock(), time.time()
    cpu, before = time.process_time() - job.cpu_at_start, job.delays_at_start
    crowded = sum(max(delay - before.get(id, 0), 0) for id, delay in delays(node).items())
    return {
        "node": (node.number, os.getpid(), cpu, _memory(), crowded / 1e9),
        "epoch": wall - now,  # added to a time of this node, gives one since the epoch
        "instances": [(i.number, *_instance(i, now)) for i in job.instances],
        "edges": [_edge(job, edge, now) for edge in job.plan.edges],
        "datasets": [
            (i.number, feed.name, feed.progress(), feed.records, feed.skipped, *feed.traffic())
            for i in job.instances
            for feed in i.feeds.values()
        ],
        "gangs": [  # copies, as they are encoded once the node's lock has been let go
            (crew.seats[0].member.number, crew.steps.kept[:], crew.steps.count, crew.steps.rest[:])
            for crew in job.crews.values()
        ],
        "spans": _spans(job, now) if spans else [],
        "spans_cut": len(job.spans or ()) >= MOST_SPANS,
    }


def _spans(job: Deployment, now: float) -> list[tuple[Any, ...]]:
    """Those that have ended, and up to now those that have not."""
    if job.spans is None:
        return []
    begun = [(instance, _under_way(instance)) for instance in job.instances]
    return job.spans + [(i.number, i.index, *span, now) for i, span in begun if span]


def _under_way(instance: Instance) -> tuple[int | str, float] | None:
    """The round, setup or teardown that has begun and not ended, and when it began."""
    life, meter = instance.life, instance.meter
    if life.state is ACTIVATED:
        worker = getattr(instance, "worker", None)
        if worker is None or worker.item is not instance:
            return None
        # A worker that has been handed the round has yet to wake.
        return None if worker.go and instance.waits_for is None else (life.round, meter.since)
    if life.state is INITIALIZE and meter.set_up != inf:
        return "setup", meter.set_up
    if life.state is not TERMINATE and meter.torn_down != inf:
        return "teardown", meter.torn_down
    return None


def _instance(instance: Instance, now: float) -> tuple[Any, ...]:
    """The fields of `InstanceStats`, in order."""
    life, meter = instance.life, instance.meter
    queued, busy, cpu = meter.queued, meter.busy, meter.busy - meter.off_cpu
    if life.state is ACTIVATED:
        if _under_way(instance) is None:
            queued += now - meter.since
        else:
            worker: Any = instance.worker
            busy += now - meter.since
            with suppress(AttributeError, OSError):
                used = time.clock_gettime(time.pthread_getcpuclockid(worker.thread.ident))
                cpu += min(used - worker.cpu, now - meter.since)
    waiting = now - instance.waits_since if instance.waits_for is not None else 0
    in_gang = instance.seat is not None and instance.seat.call is instance.waits_for
    outlets = [outlet for port in instance.ports.values() for outlet in port.outlets]
    fans, end = instance.job.fans, min(meter.ended, now)
    blocked, reports = meter.blocked + (0 if in_gang else waiting), instance.reports.outlets[0]
    return (
        instance.index,
        instance.node.number,
        life.state,
        life.round,
        instance.failures,
        queued,
        max(cpu, 0.0),
        busy,
        max(now - meter.set_up, 0.0) if life.state is INITIALIZE else meter.setup,
        meter.held + max(now - meter.held_since, 0) + blocked,
        meter.synced + (waiting if in_gang else 0),
        max(end - meter.set_up, 0.0),
        end - min(instance.job.started_at, end),
        sum(inlet.sequence for inlet in life.box.inlets),
        sum(inlet.taken for inlet in life.box.inlets),
        sum((outlet.count + outlet.dropped) * fans.get(outlet.id, 1) for outlet in outlets),
        sum(outlet.flushed * fans.get(outlet.id, 1) for outlet in outlets),
        blocked,
        max(end - meter.torn_down, 0.0),
        reports.count,
        reports.flushed,
        meter.published,
        meter.published_bytes,
    )


def _edge(job: Deployment, edge: EdgePlan, now: float) -> dict[str, float]:
    ports = [instance.ports[edge.name] for instance in job.stages[edge.source].values()]
    outlets = [(o, job.fans.get(o.id, 1)) for port in ports for o in port.outlets]
    owners = job.stages[edge.target].values()
    inlets = [
        inlet for owner in owners for inlet in owner.life.box.inlets if inlet.edge == edge.name
    ]
    living = [inlet for inlet in inlets if inlet.owner.life.state is not TERMINATE]
    refused = sum(outlet.dropped * fan for outlet, fan in outlets)
    backlog = sum(inlet.count - inlet.sequence for inlet in living)
    late = sum(inlet.count - inlet.sequence for inlet in inlets) - backlog
    return {
        "sent": sum(outlet.count * fan for outlet, fan in outlets)
        + refused
        + sum(i.earlier for i in inlets),
        "bytes": sum(outlet.flushed * fan for outlet, fan in outlets),
        "received": sum(i.sequence - i.duplicates - i.unread for i in inlets),
        "duplicates": sum(inlet.duplicates for inlet in inlets),
        "dropped": refused + late + sum(inlet.unread for inlet in inlets),
        "backlog": backlog,
        "backlog_bytes": sum(inlet.arrived - inlet.taken for inlet in living),
        "full": sum(p.full_for + (now - p.full_since if p.full_since != inf else 0) for p in ports),
    }


def delays(node: Node) -> dict[int | None, int]:
    """By worker, the nanoseconds for which it could have run and had no core. Only Linux tells.

    Nothing else sets a round that sleeps apart from one that other programs crowd out.
    """
    found = {}
    for worker in list(node.pool.workers):
        id = worker.thread.native_id if worker.thread else None
        with suppress(OSError), open(f"/proc/self/task/{id}/schedstat", "rb", 0) as file:
            found[id] = int(file.read(100).split()[1])
    return found


def _memory() -> int:
    """Resident bytes. psutil takes longer to import than a small job to run."""
    with suppress(OSError), open("/proc/self/statm", "rb") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    import psutil

    return int(psutil.Process().memory_info().rss)
