"""A job's next rounds and supersteps, recorded because the dashboard has asked for them.

A recording stops by itself when it is full, so a job that is no longer watched soon pays nothing.
It is called with the node's lock held.
"""

import time
from collections.abc import Sequence
from typing import Any

from granules.node.gang.members import Gang
from granules.node.instance import Scope
from granules.node.rounds import Runner
from granules.node.watch.stacks import activities
from granules.wire.protocol.tracks import KINDS, Track, step_spans


class Recording:
    def __init__(
        self, job: Scope, instances: Sequence[Runner], gangs: Sequence[Gang], room: int
    ) -> None:
        self.job, self.instances, self.gangs, self.room = job, instances, gangs, room
        self.spans: list[tuple[Any, ...]] = []
        self.unfinished: list[tuple[Any, ...]] = []
        self.since = self.until = job.links.clock()
        job.recording, job.timed = self, True
        for gang in gangs:
            gang.steps.recent, gang.steps.room = [], room // 2

    def add(self, span: tuple[Any, ...]) -> None:
        if len(self.spans) < self.room:
            self.spans.append(span)
            if len(self.spans) == self.room:
                self._stop(span[:2])

    def take(self) -> list[tuple[Any, ...]]:
        """Ends it, and gives the fields of its tracks."""
        if not (cut := len(self.spans) >= self.room):
            self._stop(())
        links = self.job.links
        self.job.recording, now = None, links.clock()
        epoch = time.time() - now
        spans, unfinished = (
            [(s, i, w if w in KINDS else "round", a + epoch, b + epoch) for s, i, w, a, b in some]
            for some in (self.spans, self.unfinished)
        )
        since = self.since + epoch
        tracks = [Track(links.number, None, since, self.until + epoch, cut, spans, unfinished)]
        for gang in self.gangs:
            stage, full = next(iter(gang.seats.values())).member.number, not gang.steps.room
            spans = step_spans(stage, gang.steps.recent, epoch)
            until = spans[-1][4] if full and spans else now + epoch
            tracks.append(Track(links.number, stage, since, until, full, spans, []))
            gang.steps.recent, gang.steps.room = [], 0
        return [tuple(track) for track in tracks]

    def _stop(self, ending: tuple[Any, ...]) -> None:
        """`ending` is the stage and index of a round that has been recorded already."""
        self.job.timed, self.until = self.job.spans is not None, self.job.links.clock()
        self.unfinished = [
            (one.number, one.index, what, self.until - age, self.until)
            for one, what, age, *_ in activities(self.instances, calls=False)[: self.room]
            if (one.number, one.index) != ending
        ]
