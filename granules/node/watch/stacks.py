"""What each instance is running now, since when, and at which line.

Nothing is recorded for this while rounds run. It is called with the node's lock held.
"""

import sys
from collections.abc import Iterable
from math import inf
from threading import Thread
from traceback import walk_stack
from types import FrameType
from typing import NamedTuple

from granules.kernel.routing import Port
from granules.kernel.state import ACTIVATED, INITIALIZE
from granules.node.rounds import Runner
from granules.plugin.system import monotonic
from granules.wire.protocol.stacks import Running, Stack, trimmed


class Activity(NamedTuple):
    """A round, setup, call, teardown or save that has begun. `waits` is for other instances."""

    instance: Runner
    what: str
    age: float
    waits: str | None
    thread: Thread | None


def activities(instances: Iterable[Runner]) -> list[Activity]:
    """Those that wait for no other instance come first, as they are the cause; then the oldest."""
    found = filter(None, map(_activity, instances))
    return sorted(found, key=lambda one: (one.waits is not None, -one.age))


def with_stacks(found: Iterable[Activity]) -> list[Running]:
    frames, rows = sys._current_frames(), list[Running]()
    for instance, what, age, waits, thread in found:
        stack = stack_of(frames.get(thread.ident or 0) if thread else None)
        if waits and (own := stack[1]) is not None:  # the rest is how the engine waits
            del stack[0][own + 1 :]
        rows.append(
            (instance.number, instance.index, instance.links.number, what, age, waits, stack)
        )
    return rows


def stack_of(frame: FrameType | None) -> Stack:
    walked = list(walk_stack(frame)) if frame else []
    return trimmed((f.f_code.co_filename, line or 0, f.f_code.co_name) for f, line in walked[::-1])


def _activity(instance: Runner) -> Activity | None:
    if (saving := instance.saving) is not None:
        return Activity(instance, "the saving", monotonic() - saving[1], None, saving[0])
    worker = getattr(instance, "worker", None) if instance.work is not None else None
    if worker is None or worker.item is not instance:
        return None
    life, meter, seat, cause = instance.life, instance.meter, instance.ctx.seat, instance.waits_for
    if (worker.go and cause is None) or (seat is not None and seat.idle):
        return None  # its thread has yet to wake, or it is a resident member between calls
    if meter.call is not None:
        what, since = f"{meter.call}()", meter.called
    elif life.state is ACTIVATED:
        what, since = f"round {life.round}", meter.since
    elif life.state is INITIALIZE:
        what, since = "setup", meter.set_up
    else:
        what, since = "teardown", meter.torn_down
    if since == inf:
        return None
    links = instance.links
    age = monotonic() - worker.began if links.settings.virtual else links.clock() - since
    waits = _waits(cause) or ("for its turn" if worker.away else None)
    return Activity(instance, what, max(age, 0.0), waits, worker.thread)


def _waits(cause: object) -> str | None:
    if isinstance(cause, Port):
        return f"for room on {cause.name!r}"
    if isinstance(cause, str):
        return f"in {cause}"
    return None if cause is None else "for room in its output"
