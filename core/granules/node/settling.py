"""A node's part in a wave, which shows where a stopped job's values lead before its inputs end."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import inf
from typing import Final

from granules.kernel.life import Life
from granules.kernel.state import ACTIVATED
from granules.kernel.votes import HELD, RUN, VERDICT
from granules.node.data.bindings import StageAccess
from granules.node.rounds import Runner
from granules.plugin.broker import TopicDataset
from granules.plugin.system import monotonic

POLL: Final = 0.001
PATIENCE: Final = 5.0  # seconds for an instance that cannot move, as only the end may free it


def settle(instances: Sequence[Runner], done: Callable[[], None]) -> None:
    """Calls `done` once they have dealt with all that has been sent to them by now."""
    _poll([(one, _patiently(one, _works_off(one))) for one in instances], done)


def _poll(waits: list[tuple[Runner, Iterator[bool]]], done: Callable[[], None]) -> None:
    if waits := [(one, wait) for one, wait in waits if not one.is_over() and next(wait, False)]:
        job = waits[0][0].job
        job.links.pool.at(monotonic() + POLL, partial(_poll, waits, done), job.id)
    else:
        done()


def _patiently(instance: Runner, steps: Iterator[None]) -> Iterator[bool]:
    place, since, looked = (-1, 0.0), 0.0, 0.0
    for _ in steps:
        life, runs = instance.life, instance.work is not None and instance.waits_for is None
        if runs or life.holding or place != (life.round, instance.waits_since):
            place, since = (life.round, instance.waits_since), monotonic()
        elif life.paused:  # a checkpoint's time does not count
            since += monotonic() - looked
        yield (looked := monotonic()) < since + PATIENCE


def _works_off(instance: Runner) -> Iterator[None]:
    """What comes later is not waited for, as others may publish for ever."""
    life, sources = instance.life, instance.data.sources.values()
    accesses = [one.dataset.access for one in sources if isinstance(one.dataset, TopicDataset)]
    while life.fixed & HELD:  # it has not started
        yield None
    own = [
        one.subscriptions.get(instance.index) for one in accesses if isinstance(one, StageAccess)
    ]
    arrivals = [subscription.catch_up() for subscription in own if subscription is not None]
    goal, before, since = inf, -1, 0
    while True:
        arrived = all(test() for test in arrivals)
        taken, waiting = _intake(instance)
        if arrived:
            goal = min(goal, taken + waiting)
        if taken != before or not waiting or life.holding:
            before, since = taken, life.round
        ignores = life.round > since + 1  # a whole round has taken nothing
        if taken >= goal or ignores or ((arrived or waiting) and not _acts(instance)):
            break
        yield None
    yield from _ends_round(life)
    while life.holding and _intake(instance)[0] <= goal:  # calls of a `Map`
        yield None
        yield from _ends_round(life)


def _ends_round(life: Life) -> Iterator[None]:
    last = life.round
    while life.state is ACTIVATED and life.round == last:
        yield None


def _acts(instance: Runner) -> bool:
    """Whether it has a round, or will once nothing holds it."""
    life = instance.life
    if life.state is ACTIVATED or life.holding:
        return True
    ballot, now = instance.ctx.ballot, instance.links.clock()
    if ballot is not None and not ballot.is_settled(now):  # its gang has yet to decide
        return True
    return VERDICT[(life.votes(now) if ballot is None else ballot.votes) & ~HELD] == RUN


def _intake(instance: Runner) -> tuple[int, int]:
    """The values and messages that it has taken, and those that wait."""
    counts = [source.counts() for source in instance.data.sources.values()]
    inlets = instance.life.box.inlets
    return (
        sum(one[0] for one in counts) + sum(inlet.sequence for inlet in inlets),
        sum(one[3] for one in counts) + sum(inlet.waiting() for inlet in inlets),
    )
