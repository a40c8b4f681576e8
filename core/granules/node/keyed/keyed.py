"""One instance's keyed state, timers and watermark. It is made when the first of them is needed."""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any, Final

from granules.kernel.schedule import seconds
from granules.kernel.watermark import Standing, Watermark
from granules.model.errors import GraphError
from granules.model.keys import index_of, known_indices, learn_index
from granules.model.times import epoch_seconds
from granules.node.data.bindings import Bindings
from granules.node.edges.port import EdgePort
from granules.node.instance import Instance
from granules.node.keyed.state import KeyedState
from granules.node.keyed.timers import KeyedTimers

UPTIME: Final = 1e9
"""A number below this is on the scale of `ctx.now`. Since the epoch, it would be before 2001."""

MOST_FINAL_ROUNDS: Final = 20_000  # for timers that lie past all the input


class Keyed:
    """The task's calls, from `check` to `fired`, are made without the node's lock."""

    def __init__(self, instance: Instance, data: Bindings, ports: dict[str, EdgePort]) -> None:
        self.instance, self.links, self.life = instance, instance.links, instance.life
        self.sources, self.ports, plan = data.sources, ports, instance.job.plan
        self.saved = plan.checkpointed
        self.states: dict[str, KeyedState] = {}
        self.timers = KeyedTimers(self.saved)
        loops = [edge for edge in plan.edges if edge.feedback]
        self.loops = {edge.name for edge in loops if edge.source == instance.number}
        self.watermark = Watermark(
            self.life.box,
            {edge.name for edge in loops if edge.target == instance.number},
            any(source.timeline for source in self.sources.values()),
            instance.plan.gang,
        )
        self.life.keep_time(self.watermark)
        self.indices = known_indices(instance.size)
        self.seen = -inf  # the watermark of its last round
        self.armed = [inf]  # when the node will look at it, soonest last
        self.asked = False  # whether this round has called `fired`
        self.final_rounds = 0
        self.until = inf  # when its hold brings a round
        self.works_apart = False  # whether it has ever called `hold` or `release`
        self.renewed = False  # whether this round has called `hold`

    def check(self, key: Any) -> None:
        instance = self.instance
        if type(key) is str or type(key) is int:
            if instance.size == 1 or self.indices.get(key) == instance.index:
                return
            if learn_index(key, instance.size) == instance.index:
                return
        if (index := index_of(key, instance.size)) != instance.index:
            raise GraphError(
                f"the key {key!r:.80} belongs to {instance.plan.name}[{index}], so {instance} can "
                "have no state or timer for it: send records here along an edge with "
                "route='key', and use the key that they were sent with"
            )

    def by_key(self) -> Callable[[Any], float] | None:
        time, former = self.watermark.time, self.watermark.former_ahead()
        return partial(_furthest, time, former) if former else None

    def state(self, name: Any, default: Callable[[], Any] | None, ttl: Any) -> KeyedState:
        if (state := self.states.get(name)) is None:
            if not isinstance(name, str):
                raise GraphError(f"the name of a keyed state is a string, not {name!r}")
            state = KeyedState(str.__str__(name), self.check, self.links.clock, self.saved)
            self.states[state.name] = state
        if default is not None:
            if not callable(default):
                raise GraphError(
                    f"default= makes a missing value, as list or int does, and {default!r} cannot"
                )
            state.default = default
        if ttl is not None and ttl != state.ttl and (limit := seconds(ttl)) != state.ttl:
            state.set_ttl(limit)
        return state

    def set_timer(self, key: Any, after: Any, at: Any, watermark: Any, shift: float) -> None:
        """`shift` is the lead of `ctx.now` over the node's clock."""
        if (after is None) + (at is None) + (watermark is None) != 2:
            raise GraphError("set_timer takes one of after=, at= and watermark=")
        self.check(key)
        if watermark is not None:
            time = watermark if type(watermark) is float else epoch_seconds(watermark)
            if time != time:
                raise GraphError("a timer's watermark cannot be NaN")
            if not time == self.watermark.time == inf:  # or it could be set again for ever
                self.timers.set(key, time, True)
            return
        if after is not None:
            now = self.links.clock()
            time = now + (after if type(after) is float and 0 <= after < inf else seconds(after))
        elif abs(time := epoch_seconds(at)) == inf:
            raise GraphError("a timer's time must be finite")
        elif time < UPTIME and time == at:
            time -= shift
        else:
            time -= self.links.lead()
        self.timers.set(key, time, False)

    def cancel_timer(self, key: Any) -> None:
        if self.timers.has(key):
            self.timers.cancel(key)
        else:
            self.check(key)

    def hold(self, holding: bool, watermark: float, until: float, busy: bool) -> None:
        with self.links.lock:
            self.life.hold_open(holding)
            self.watermark.hold(watermark)
            self.until, self.renewed, self.works_apart = until, True, True
            if self.links.settings.virtual:
                self.links.virtual.wait_for(self.instance, busy)

    def fired(self) -> list[Any]:
        self.asked = True
        return self.timers.take(self.links.clock(), self.watermark.time)

    def expire(self) -> None:
        for state in self.states.values():
            if state.stamps:
                state.expire(self.links.clock())

    def begin(self) -> None:
        """A round may be about to start."""
        self.update()
        self.expire()
        self.asked = self.renewed = False

    def end(self, began: float) -> None:
        """A round has ended. What it emitted has been sent."""
        self.seen, timers = self.watermark.time, self.timers
        if not self.asked and self.life.bell <= began:  # or they would bring rounds for ever
            timers.set_aside(timers.take(began, self.seen))
        if self.until <= began and not self.renewed:
            self.until = inf
        if self.seen == inf and self.watermark.furthest < timers.event.next < inf:
            self.final_rounds += 1
            if self.final_rounds > MOST_FINAL_ROUNDS:
                advice = "once ctx.watermark is infinite, do what is left and set no more"
                cause = "its input has ended, and it keeps setting watermark timers"
                self.instance.fail(GraphError(f"{cause}: {advice}"))
        self.update()
        if not self.instance.plan.gang:
            self._send(stays=False)
        if (pace := self.instance.job.pace) is not None:
            finite = [s for s in self.sources.values() if s.timeline and not s.dataset.follow]
            time = min((s.mark(began)[0][0] for s in finite if s.stocked), default=inf)
            pace.note(self.instance, sum(source.records for source in finite), time)

    def review(self) -> None:
        """It is between rounds."""
        self.update()
        if not self.instance.plan.gang:
            self.pass_on()

    def united(self, standing: Standing) -> None:
        """Its gang's ballot has given it a watermark."""
        self.watermark.settle(standing)
        self.update()

    def pass_on(self) -> None:
        if self.watermark.timed:
            self._send(self.life.stays(self.links.clock()))

    def update(self) -> None:
        watermark, timers, now = self.watermark, self.timers, self.links.clock()
        marks, look = [], inf
        for source in self.sources.values():
            mark, idle_at = source.mark(now)
            marks.append((mark, not (source.stocked or source.live)))
            look = min(look, idle_at)
        watermark.update(marks, timers.event.next)
        bell = self.until if self.life.stopped else min(timers.clock.next, self.until)
        if timers.event.is_due(watermark.time):
            bell = -inf
        self.life.ring_at(bell, bool(timers.event.times) and watermark.own[0] == inf)
        look = min(look, bell if bell > now else inf)
        if look < self.armed[-1]:
            self.armed.append(look)
            self.links.at(look, self._look, self.instance.job.id)

    def _look(self) -> None:
        self.armed.pop()
        self.instance.review()

    def _send(self, stays: bool) -> None:
        if self.instance.job.cancelled or self.instance.restoring:
            return
        if (mark := self.watermark.to_send(self.seen, stays)) is not None:
            for name, port in self.ports.items():
                for outlet in () if name in self.loops else port.outlets:
                    self.links.mark(outlet, mark)


def _furthest(time: float, former: list[tuple[float, ...]], key: Any) -> float:
    for times in former:
        time = max(time, times[index_of(key, len(times))])
    return time
