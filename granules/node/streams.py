"""Streams on a node: publishing from tasks, and what waits for subscribers.

A subscription ends in step with its values. Every rank is told to stop publishing to it, and sends
a seal after its last value. The subscriber's input ends once it has the seal of every living rank.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from granules.kernel.credit import UNBOUNDED, Inlet
from granules.kernel.mailbox import Mailbox
from granules.kernel.state import INITIALIZE
from granules.model.errors import DatasetError, GraphError, NoSubscriber
from granules.node.data.source import Input
from granules.wire import frames
from granules.wire.codec import TOPIC, decode, encode
from granules.wire.frames import HOST, RETRACT, SEAL, Frame
from granules.wire.streams import (
    STREAM_CAPACITY,
    Part,
    Publisher,
    StreamPlan,
    Subscription,
    has_room,
)

if TYPE_CHECKING:
    from granules.node.brokered import Outside
    from granules.node.instance import Instance
    from granules.node.node import Node


class StreamFeed(Input):
    """One instance's use of a `"stream"` dataset."""

    def __init__(self, instance: Instance, name: str, plan: StreamPlan) -> None:
        super().__init__(instance, name)
        self.plan = plan
        self.key: Callable[[Any], Any] | None = pickle.loads(plan.key) if plan.key else None
        self.box = Mailbox()
        self.inlets: dict[int, Inlet] = {}
        self.is_output = self.cut = not plan.subscribes
        self.ignored = False
        self.taken = 0  # bytes, of the inlets that it has let go
        # A task with no schedule and no edge gets a first round, in which it may prove a source.
        self.untried = instance.plan.schedule is None and not instance.job.sources[instance.number]
        self._count()

    def attach(self) -> None:
        """Its job is now on the node."""

    def detach(self) -> None:
        """The node forgets its job."""

    def put(self, channel: tuple[int, int, int], values: list[Any], size: int) -> None:
        if self.is_output:
            return
        if (inlet := self.inlets.get(rank := channel[2])) is None:
            inlet = self.inlets[rank] = Inlet(
                channel, rank, self.name, rank, STREAM_CAPACITY, UNBOUNDED, False
            )
            self.box.add(inlet)
        self.box.put(inlet, values, size)
        self._changed()

    def read(self, limit: int | None) -> list[Any]:
        if self.is_output:
            raise DatasetError(self.one_way())
        node = self.instance.node
        if self.instance.restoring:  # what setup read the first time is in the saved state
            return []
        with node.lock:
            self.was_read, self.ignored = True, False
            if taken := self.box.take(None, limit):
                self.instance.life.box.fresh = True
                node.repay(self.box)
            self._count()
        values = [value for _, _, run in taken for value in run]
        self.records += len(values)
        return list(map(decode, values)) if tuple in map(type, values) else values

    def load(self) -> list[Any]:
        return self.read(None)

    def write(self, records: Iterable[Any]) -> None:
        instance = self.instance
        if self.was_read:
            raise DatasetError(self.one_way())
        if isinstance(records, str | bytes | Mapping):
            raise DatasetError(f"ctx.write takes a list of values, not a {type(records).__name__}")
        if not self.is_output:
            with instance.node.lock:
                self.is_output = True
                self._unsubscribe()
                self.seal()
        topic = self.plan.topic.replace("{index}", str(instance.index))
        self._publish(topic, ((value, self.key and self.key(value)) for value in records))

    def _unsubscribe(self) -> None:
        self.instance.node.streams.retract(self.plan.id, None)

    def _publish(self, topic: str, pairs: Iterable[tuple[Any, Any]]) -> None:
        for value, key in pairs:
            self.instance.node.streams.publish(self.instance, topic, value, key)

    def seal(self) -> None:
        self.cut = True
        self._changed()

    def end(self) -> None:
        """A stop reaches a stream through the host, so that nothing published before it is lost."""

    def after_round(self) -> None:
        # A stream that a task has never read, while it has other inputs, is one that it has yet to
        # write, and must not keep it from ending.
        others = self.instance.life.box.inlets or any(
            feed.was_read for feed in self.instance.feeds.values()
        )
        self.untried, self.ignored = False, bool(others) and not self.was_read
        self._count()

    def retire(self) -> None:
        if not self.cut and not self.instance.job.cancelled:
            self.instance.node.streams.retract(self.plan.id, self.instance.index)
        self.skipped += sum(inlet.count - inlet.sequence for inlet in self.inlets.values())
        self.is_output = self.cut = True
        self.taken = self.traffic()[0]
        self.box, self.inlets = Mailbox(), {}

    def traffic(self) -> tuple[int, int]:
        inlets = self.inlets.values()
        return self.taken + sum(i.taken for i in inlets), sum(i.count - i.sequence for i in inlets)

    def _changed(self) -> None:
        self.instance.life.box.fresh = True
        self._count()
        self.instance.review()

    def _count(self) -> None:
        stocked = (bool(self.box.active) or self.untried) and not self.is_output
        self.count(stocked, not self.cut and not self.ignored)


class Streams:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.publisher = Publisher(node.rank)
        self.feeds: dict[int, dict[int, StreamFeed]] = {}  # by subscription and index
        self.seals: dict[Part, set[int]] = {}
        self.expected: dict[Part, set[int]] = {}
        self.gone: set[int] = set()
        self.waiting: dict[Instance, int] = {}  # with the job that each waits for
        self.outside: Outside | None = None
        if node.settings.broker is not None:
            from granules.node.brokered import Outside

            self.outside = Outside(node.settings.broker)
        self.handlers: dict[int, Callable[[Frame, Sequence[Any]], None]] = {
            frames.SUBSCRIBE: self._on_subscribe,
            frames.UNSUBSCRIBE: self._on_unsubscribe,
            frames.SEAL: self._on_seal,
            frames.GONE: self._on_gone,
        }

    def feed(self, instance: Instance, name: str, plan: StreamPlan) -> StreamFeed:
        return (self.outside.feed if self.outside else StreamFeed)(instance, name, plan)

    def add(self, feed: StreamFeed) -> None:
        feed.attach()
        if feed.plan.id is not None:
            self.feeds.setdefault(feed.plan.id, {})[feed.instance.index] = feed

    def remove(self, feed: StreamFeed) -> None:
        feed.detach()
        if feed.plan.id in self.feeds:
            del self.feeds[feed.plan.id]
            for part in [part for part in self.seals if part[0] == feed.plan.id]:
                del self.seals[part]
                self.expected.pop(part, None)

    def publish(self, instance: Instance, topic: str, value: Any, key: Any) -> None:
        """It is called without the node's lock, and waits until every subscriber has room."""
        if self.outside is not None:
            self.outside.publish(instance, topic, [(value, key)])
            return
        if instance.life.state is INITIALIZE:
            raise GraphError("setup cannot publish: use Schedule(at_start=True)")
        encoded, size, buffers = encode(value)
        node = self.node
        with node.lock:
            while True:
                instance.check_live()
                try:
                    outlets = self.publisher.route(topic, key)
                except NoSubscriber:
                    if not instance.life.stopped:
                        raise
                    instance.unpublished += 1  # the stop has ended the subscriber's input
                    return
                full = next((outlet for outlet in outlets if not has_room(outlet)), None)
                if full is None:
                    break
                node.flush()
                self.waiting[instance] = full.port.subscription.job
                try:
                    instance.wait_for(f"publishing to {topic!r}")
                finally:
                    self.waiting.pop(instance, None)
            instance.meter.published += 1
            instance.meter.published_bytes += size
            for outlet in outlets:
                outlet.emitted += size
                subscription = outlet.port.subscription
                own = (TOPIC, topic, encoded) if subscription.topics else encoded
                outlet.pending.append((instance.job.id, own, size) if subscription.kept else own)
                if buffers or outlet.emitted >= outlet.mark:
                    node.flush_outlet(outlet, buffers)
                    node.pool.fill()
                elif not outlet.dirty:
                    outlet.dirty = True
                    node.dirty.append(outlet)

    def retract(self, id: int | None, index: int | None) -> None:
        """A subscriber here wants no more."""
        if id is not None:
            self.publisher.unsubscribe(id, index)
            self.node.post(HOST, (RETRACT, id, index))
            self._wake()

    def on_data(self, channel: tuple[int, int, int], values: list[Any], size: int) -> None:
        if feeds := self.feeds.get(channel[0]):
            feeds[channel[1]].put(channel, values, size)

    def on_credit(self, channel: tuple[int, int, int], returned: int) -> None:
        if outlet := self.publisher.outlet(channel):
            outlet.credit(returned)
            self._wake()

    def _wake(self) -> None:
        while self.waiting:
            self.node.pool.resume(self.waiting.popitem()[0].worker)

    def _on_subscribe(self, frame: Frame, _: Sequence[Any]) -> None:
        for fields, ended in frame[1]:
            self.publisher.subscribe(Subscription(*fields))
            for index in ended:
                self.publisher.unsubscribe(fields[0], index)

    def _on_unsubscribe(self, frame: Frame, _: Sequence[Any]) -> None:
        _, parts, subscribers = frame
        self.node.flush()
        for id, index in parts:
            self.publisher.unsubscribe(id, index)
        for rank in subscribers:
            self.node.send(rank, (SEAL, parts, self.node.rank, None))
        self._wake()

    def _on_seal(self, frame: Frame, _: Sequence[Any]) -> None:
        _, parts, rank, expected = frame
        for part in parts:
            if part[0] in self.feeds:
                self.seals.setdefault(part, set()).add(rank)
                if expected is not None:
                    self.expected[part] = {HOST, *expected}
                self._check(part)

    def _on_gone(self, frame: Frame, _: Sequence[Any]) -> None:
        self.gone.add(frame[1])
        for part in list(self.expected):
            self._check(part)

    def _check(self, part: Part) -> None:
        if part in self.expected and self.expected[part] <= self.seals[part] | self.gone:
            del self.expected[part], self.seals[part]
            feeds = self.feeds[part[0]]
            for index in feeds if part[1] is None else feeds.keys() & {part[1]}:
                feeds[index].seal()
