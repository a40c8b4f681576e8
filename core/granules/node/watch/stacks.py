"""What each instance is running now, since when, and at which line.

Nothing is recorded for this while rounds run. It is called with the node's lock held.
"""

import time
from collections.abc import Iterable, Iterator
from heapq import nsmallest
from math import inf
from threading import Thread
from traceback import walk_stack
from types import FrameType
from typing import Any, Final, NamedTuple

from granules.kernel.routing import Port
from granules.kernel.state import ACTIVATED, INITIALIZE
from granules.node.rounds import Runner
from granules.plugin.system import current_frames, monotonic
from granules.wire.protocol.stacks import CALL, Running, Stack, trimmed

MOST_CALLS: Final = 100  # that are shown for one instance


class Activity(NamedTuple):
    """A round, setup, call, teardown or save that has begun. `waits` is for other instances."""

    instance: Runner
    what: str
    age: float
    waits: str | None
    runner: Any  # its thread or its coroutine


def activities(instances: Iterable[Runner], calls: bool = True) -> list[Activity]:
    """Those that wait for no other instance come first, as they are the cause; then the oldest.

    `calls` are those that a task makes between its rounds, as `Map` does.
    """
    found = list[Activity]()
    for instance in instances:
        if (activity := _activity(instance)) is not None:
            found.append(activity)
        if calls and instance.ctx.calls and not instance.is_over():
            found += _calls(instance)
    return sorted(found, key=lambda one: (one.waits is not None, -one.age))


def with_stacks(found: Iterable[Activity]) -> list[Running]:
    frames, rows = current_frames(), list[Running]()
    for instance, what, age, waits, runner in found:
        if isinstance(runner, Thread):
            stack = stack_of(frames.get(runner.ident or 0))
        else:
            stack = _stack(_coroutine_frames(runner, frames.values()))
        if waits and (own := stack[1]) is not None:  # the rest is how the engine waits
            del stack[0][own + 1 :]
        rows.append(
            (instance.number, instance.index, instance.links.number, what, age, waits, stack)
        )
    return rows


def stack_of(frame: FrameType | None) -> Stack:
    return _stack(_outermost_first(frame))


def _stack(frames: Iterable[FrameType]) -> Stack:
    return trimmed((f.f_code.co_filename, f.f_lineno or 0, f.f_code.co_name) for f in frames)


def _outermost_first(frame: FrameType | None) -> list[FrameType]:
    return [one for one, _ in walk_stack(frame)][::-1] if frame else []


def _coroutine_frames(coroutine: Any, threads: Iterable[FrameType]) -> list[FrameType]:
    """One that is running, and so may be blocking its loop, has its frames on a thread."""
    if _is_running(coroutine):
        for frames in map(_outermost_first, threads):
            if (first := coroutine.cr_frame) in frames:
                return frames[frames.index(first) :]
    frames = []
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append(frame)
        coroutine = coroutine.cr_await
    return frames


def _is_running(coroutine: Any) -> bool:
    return getattr(coroutine, "cr_running", False)


def _calls(instance: Runner) -> Iterator[Activity]:
    """The dict is the task's own, so an entry of another form is passed over."""
    calls = []
    for entry in (instance.ctx.calls or {}).copy().values():
        match entry:
            case (float(since), runner):
                calls.append((since, runner))
    now = time.monotonic()
    for since, runner in nsmallest(MOST_CALLS, calls, lambda c: (not _is_running(c[1]), c[0])):
        yield Activity(instance, CALL, max(now - since, 0.0), None, runner)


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
