"""What a node tells the host of a job's progress, in built-in types."""

import os
import time
from collections.abc import Mapping, Sequence
from math import inf
from typing import Any, Final, NamedTuple

from granules.kernel.state import ACTIVATED, INITIALIZE, TERMINATE
from granules.node.gang.members import Gang
from granules.node.instance import Instance, Scope
from granules.node.meter import MOST_SPANS
from granules.node.pool import Pool
from granules.node.rounds import Runner
from granules.node.watch.stacks import activities, with_stacks
from granules.node.watch.watermarks import alarms, watermarks
from granules.plugin import system
from granules.wire.protocol.plan import EdgePlan

BRIEF: Final = 0.005
"""Seconds for which a reading of `/proc` serves. New ones would be much of a tiny job's time."""


class Baseline(NamedTuple):
    """When a job started, and the node's processor time, `delays` and memory when it was built."""

    started: float
    cpu: float
    delays: dict[int | None, int]
    memory: int
    read_at: float


_latest: dict[int, Baseline] = {}  # by the id of the pool; one at most


def baseline(pool: Pool) -> Baseline:
    last, now = _latest.get(id(pool)), time.monotonic()
    if last is None or now - last.read_at > BRIEF:
        _latest.clear()
        last = _latest[id(pool)] = Baseline(inf, 0.0, delays(pool), system.resident_memory(), now)
    return Baseline(inf, time.process_time(), last.delays, last.memory, last.read_at)


def usage() -> tuple[int, float, float, int]:
    """The process's id, the time, its processor time and its resident bytes."""
    return os.getpid(), time.monotonic(), time.process_time(), system.resident_memory()


def counters(
    job: Scope,
    stages: Sequence[Mapping[int, Runner]],
    gangs: Sequence[Gang],
    fans: dict[int, int],
    before: Baseline,
    spans: bool,
) -> dict[str, Any]:
    began = time.thread_time()
    instances = [instance for stage in stages for instance in stage.values()]
    now, wall, cpu = job.links.clock(), time.time(), time.process_time() - before.cpu
    brief = time.monotonic() - before.read_at <= BRIEF
    waited, memory = (
        (before.delays, before.memory)
        if brief
        else (delays(job.links.pool), system.resident_memory())
    )
    crowded = sum(max(t - before.delays.get(id, 0), 0) for id, t in waited.items())
    begun = [(i, _under_way(i)) for i in instances] if spans and job.spans is not None else []
    running = activities(instances)
    first = {one.instance.number: one for one in reversed(running)}  # of each stage
    return {
        "node": (job.links.number, os.getpid(), cpu, memory, crowded / 1e9),
        "epoch": wall - now,  # added to a time of this node, gives one since the epoch
        "instances": [(i.number, *_instance(i, fans, before.started, now)) for i in instances],
        "edges": [_edge(edge, stages, fans, now) for edge in job.plan.edges],
        "datasets": [
            (i.number, name, *_dataset(i, name)) for i in instances for name in i.plan.datasets
        ],
        "tallies": [_tally(i) for i in instances],
        "gangs": [_gang(gang) for gang in gangs],
        "oldest": max((one.age for one in running), default=0.0),
        "running": with_stacks(first.values()) if first else [],
        "watermarks": list(watermarks(instances, now)),
        "alarms": alarms(instances),
        "spans": (job.spans or [] if spans else [])
        + [(i.number, i.index, *span, now) for i, span in begun if span],
        "spans_cut": len(job.spans or ()) >= MOST_SPANS,
        "cost": time.thread_time() - began,  # of all this, by which the dashboard paces itself
    }


def _gang(gang: Gang) -> tuple[Any, ...]:
    """Its list is a copy, as it is encoded once the node's lock has been let go."""
    steps, stage = gang.steps, next(iter(gang.seats.values())).member.number
    return stage, steps.kept[:], steps.count, (steps.rest.work, steps.rest.wait, steps.rest.h)


def _tally(instance: Runner) -> tuple[int, int, bool, str, bool]:
    """Its stage and index, whether any work succeeded, its first error, and if a stop cut it."""
    tally = instance.data.tally
    if instance.plan.inputs or instance.job.sources[instance.number]:
        worked = tally.has_worked()
        error = tally.first_error if tally.spoiled else ""
    else:
        worked, error = instance.life.round > instance.failures, tally.first_error
    return instance.number, instance.index, worked, error, tally.cut


def _dataset(instance: Runner, name: str) -> tuple[Any, ...]:
    if (source := instance.data.sources.get(name)) is None:
        return None, 0, 0, 0, 0
    return source.progress(), *source.counts()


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


def _instance(
    instance: Runner, fans: dict[int, int], started: float, now: float
) -> tuple[Any, ...]:
    """The fields of `InstanceStats`, in order."""
    life, meter = instance.life, instance.meter
    queued, busy, cpu = meter.queued, meter.busy, meter.busy - meter.off_cpu
    if life.state is ACTIVATED:
        if _under_way(instance) is None:
            queued += now - meter.since
        else:
            worker: Any = instance.worker
            busy += now - meter.since
            if (used := system.thread_time(worker.thread)) is not None:
                cpu += min(used - worker.cpu, now - meter.since)
    waiting = now - instance.waits_since if instance.waits_for is not None else 0
    in_gang = instance.ctx.seat is not None and instance.ctx.seat.call is instance.waits_for
    outlets = [outlet for port in instance.ctx.ports.values() for outlet in port.outlets]
    end = min(meter.ended, now)
    blocked, reports = meter.blocked + (0 if in_gang else waiting), instance.ctx.reports.outlets[0]
    return (
        instance.index,
        instance.links.number,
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
        end - min(started, end),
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


def _edge(
    edge: EdgePlan, stages: Sequence[Mapping[int, Runner]], fans: dict[int, int], now: float
) -> dict[str, float]:
    ports = [instance.ctx.ports[edge.name] for instance in stages[edge.source].values()]
    outlets = [(o, fans.get(o.id, 1)) for port in ports for o in port.outlets]
    owners = stages[edge.target].values()
    inlets = [
        inlet for owner in owners for inlet in owner.life.box.inlets if inlet.edge == edge.name
    ]
    living = [inlet for inlet in inlets if inlet.owner.life.state is not TERMINATE]
    refused = sum(outlet.dropped * fan for outlet, fan in outlets)
    for end, stage in ("out", edge.source), ("in", edge.target):
        earlier = filter(None, (instance.meter.dropped for instance in stages[stage].values()))
        refused += sum(counts.get((end, edge.name), 0) for counts in earlier)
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


def delays(pool: Pool) -> dict[int | None, int]:
    """By worker, the nanoseconds for which it could have run and had no core. Only Linux tells.

    Nothing else sets a round that sleeps apart from one that other programs crowd out.
    """
    threads = filter(None, [worker.thread for worker in list(pool.workers)])
    found = {thread.native_id: system.thread_delay(thread) for thread in threads}
    return {id: delay for id, delay in found.items() if delay is not None}
