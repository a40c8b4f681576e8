"""Where each instance's watermark stands, and which of its inputs keeps it there."""

from collections.abc import Iterable, Iterator
from math import inf
from typing import Any

from granules.node.rounds import Runner


def watermarks(instances: Iterable[Runner], now: float) -> Iterator[tuple[Any, ...]]:
    """Stage, index, watermark, its furthest input, whether timers wait, and the slowest input."""
    for instance in instances:
        watermark = instance.life.watermark
        if watermark is None or not (watermark.timed or watermark.alarm < inf):
            continue
        inputs = [] if instance.is_over() else list(_inputs(instance, now))
        slowest = min(inputs, key=lambda one: one[0], default=(inf, None))[1]
        furthest = max([watermark.furthest, *(time for time, _ in inputs)])
        waits = watermark.time < watermark.alarm < inf
        yield instance.number, instance.index, watermark.time, furthest, waits, slowest


def alarms(instances: Iterable[Runner]) -> list[tuple[int, float]]:
    """The stage of each that keeps time, and its first watermark timer."""
    return [(one.number, mark.alarm) for one in instances if (mark := one.life.watermark)]


def _inputs(instance: Runner, now: float) -> Iterator[tuple[float, tuple[Any, ...]]]:
    """The marks of those that are neither idle nor ended."""
    watermark = instance.keyed.watermark
    for inlet in instance.life.box.inlets:
        time, idle = watermark.passed.get(inlet, (-inf, False))
        if not (idle or inlet.ended or time == inf or inlet.edge in watermark.feedback):
            yield time, ("sender", instance.job.sources[instance.number][inlet.edge], inlet.sender)
    for name, source in instance.data.sources.items():
        if (timeline := source.timeline) is None or not source.dataset.follow:
            continue
        for part in (part.partition.name for part in source.parts if not part.ended):
            tracks = [] if part in timeline.unfed else list(timeline.tracks[part].items())
            for origin, track in tracks[1:] or tracks:
                if (silent := now - track.heard) < timeline.options.idle:
                    yield timeline.behind(track.latest), ("partition", name, origin or part, silent)
