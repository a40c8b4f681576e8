"""A timeline of rounds and supersteps, in the JSON of Chrome's trace events.

Each node of each job is a process there, and each instance a thread. Events on one track must nest,
and a node's supersteps belong to no one member, so each gang has a track of its own.
"""

import json
import os
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from granules.diagnostics.counters import JobCounters
from granules.model.errors import GranulesError
from granules.plugin.atomic import replacing


def write_timeline(path: str | os.PathLike[str], jobs: Sequence[JobCounters]) -> None:
    if not all(job.plan.traced for job in jobs):
        raise GranulesError("a job records its rounds only if it is submitted with trace=True")
    origin = min((job.submitted for job in jobs), default=0.0)
    ids = count(1)
    with replacing(path) as file:
        file.write('{"traceEvents":[')
        events = (event for job in jobs for event in _events(job, origin, ids))
        file.write(next(events, ""))
        file.writelines(f",\n{event}" for event in events)
        file.write(f'],\n"displayTimeUnit":"ms","otherData":{{"origin":{origin}}}}}\n')


def _events(job: JobCounters, origin: float, ids: Iterator[int]) -> Iterator[str]:
    nodes = job.nodes.values()
    names = [stage.name for stage in job.plan.stages]
    host = _Process(next(ids), -origin, ids)
    yield host.name(f"job {job.id}")
    yield from host.track("job", ", ".join(names[:5]))
    started = job.started or job.submitted
    yield host.span("job", "deploy", job.submitted, started)
    if job.ended is not None:
        yield host.span("job", job.state, started, job.ended)
    for node in sorted(nodes, key=lambda node: node["node"]):
        process = _Process(next(ids), node["epoch"] - origin, ids)
        yield process.name(f"node {node['node'][0]} of job {job.id}")
        for stage, index in sorted({span[:2] for span in node["spans"]}):
            yield from process.track((stage, index), f"{names[stage]}[{index}]")
        for stage, index, what, start, end in node["spans"]:
            if isinstance(what, str):
                yield process.span((stage, index), what, start, end)
            else:
                yield process.span((stage, index), "round", start, end, f'"round":{what}')
        if node["spans_cut"]:
            yield process.mark("later rounds were not recorded", max(s[4] for s in node["spans"]))
        for stage, steps, more, _ in node["gangs"]:
            yield from process.track(stage, f"{names[stage]} supersteps")
            for number, (began, work, wait, h) in enumerate(steps):
                args, entered = f'"superstep":{number},"h":{h}', began + work
                yield process.span(stage, "compute", began, entered, args)
                yield process.span(stage, "exchange", entered, entered + wait, args)
            if more:
                yield process.mark(f"{more} later supersteps were not recorded", sum(steps[-1][:3]))


class _Process:
    def __init__(self, pid: int, offset: float, ids: Iterator[int]) -> None:
        self.pid, self.offset, self.ids = pid, offset, ids
        self.tracks: dict[Any, int] = {}
        self.ends: dict[Any, int] = {}

    def name(self, name: str) -> str:
        return self._event(ph="M", name="process_name", args={"name": name})

    def track(self, key: Any, name: str) -> Iterator[str]:
        tid = self.tracks[key] = next(self.ids)
        yield self._event(ph="M", tid=tid, name="thread_name", args={"name": name})
        yield self._event(ph="M", tid=tid, name="thread_sort_index", args={"sort_index": tid})

    def mark(self, name: str, when: float) -> str:
        return self._event(ph="i", s="p", name=name, ts=self._microseconds(when))

    def span(self, key: Any, name: str, start: float, end: float, args: str = "") -> str:
        """`name` and `args` need no escapes. There may be millions, so `json` is left out."""
        # Whole microseconds, and no start before the last end: a viewer drops spans that overlap.
        first = max(self._microseconds(start), self.ends.get(key, 0))
        last = self.ends[key] = max(self._microseconds(end), first)
        return (
            f'{{"ph":"X","pid":{self.pid},"tid":{self.tracks[key]},"name":"{name}",'
            f'"ts":{first},"dur":{last - first},"args":{{{args}}}}}'
        )

    def _microseconds(self, when: float) -> int:
        return round((when + self.offset) * 1e6)

    def _event(self, **fields: Any) -> str:
        return json.dumps({"pid": self.pid, "tid": self.pid, **fields}, separators=(",", ":"))
