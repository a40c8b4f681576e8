"""One instance as a checkpoint holds it, and back. The keys here are part of the stored format.

Messages are saved as their values, and channels by edge and sender, so a checkpoint depends neither
on how frames are encoded nor on where instances run. The ends of edges are not saved twice: an
instance that had terminated does so again when the job starts, which tells its neighbours.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from typing import TYPE_CHECKING, Any

import attrs

from granules.kernel.life import DONE, READY
from granules.kernel.schedule import Schedule
from granules.kernel.state import TERMINATE
from granules.model.task import Task
from granules.node.brokered import BrokerFeed
from granules.node.data.output import Held
from granules.node.data.source import Feed
from granules.node.recovery.attributes import State
from granules.node.streams import StreamFeed
from granules.wire.codec import ELSEWHERE, ENVELOPE, attach, copy, decode, encode, freeze
from granules.wire.saved import Saver, load

if TYPE_CHECKING:
    from granules.node.instance import Instance


class Snapshot:
    """Its methods run without the node's lock, while the instance is paused or being set up."""

    def __init__(self, instance: Instance, classes: dict[str, Any], writer: str) -> None:
        self.instance, self.classes = instance, classes
        self.state = State(instance, classes)
        self.feeds = {n: feed for n, feed in instance.feeds.items() if isinstance(feed, Feed)}
        self.brokered = {n: f for n, f in instance.feeds.items() if isinstance(f, BrokerFeed)}
        self.held: dict[str, Held] = {}
        for name, feed in self.feeds.items():
            own = f"{writer}-{instance.number}-{instance.index}-{name}"
            feed.held = self.held[name] = Held(
                feed.dataset, (instance.index, instance.size, own), classes
            )
        self.record: dict[str, Any] | None = None  # from the checkpoint, until setup has run
        self.engine: dict[str, Any] = {}
        self.given = instance.life.schedule
        self.stowed: dict[Any, list[bytearray]] = {}
        self.was_over = False
        self.ended_edges: list[str] = []

    def keep(self, stand_in: Any, buffers: Sequence[Any]) -> None:
        """A large letter's buffers have gone ahead, and its `sync` may be in a later round."""
        if self.instance.seat and not self.instance.seat.outbox:
            self.stowed.clear()
        self.stowed[stand_in[2]] = [copy(buffer) for buffer in buffers]

    def _whole(self, letter: Any) -> Any:
        if type(letter) is tuple and letter[0] == ELSEWHERE:
            return attach(letter[1], self.stowed[letter[2]])
        return letter

    def save(self) -> dict[str, Any]:
        instance, feeds = self.instance, self.instance.feeds
        over = instance.life.state is TERMINATE
        engine = {
            "round": instance.life.round,
            "failures": instance.failures,
            "written": {name: held.save() for name, held in self.held.items()},
            "inlets": {
                (inlet.edge, inlet.sender): {
                    "sequence": inlet.sequence,
                    "finals": inlet.finals,
                    "ended": inlet.ended,
                    "waiting": [_open(value) for values, _ in inlet.batches for value in values],
                }
                for inlet in instance.life.box.inlets
            },
            **({} if over else self._living()),
        }
        return {
            "over": over,
            "engine": Saver(self.classes).save(engine),
            "attributes": None if over else self.state.save(),
            "read": [name for name, feed in feeds.items() if feed.was_read],
            "taken": {n: feed.records for n, feed in feeds.items() if isinstance(feed, StreamFeed)},
        }

    def _living(self) -> dict[str, Any]:
        instance, life, ctx = self.instance, self.instance.life, self.instance.ctx
        now, letters = instance.node.clock(), instance.seat.outbox if instance.seat else []
        ports = instance.ports.items()
        return {
            "schedule": None if life.schedule is self.given else attrs.asdict(life.schedule),
            "fresh": life.box.fresh,
            "left": life.left,
            "ready": bool(life.passing & READY),
            "finished": bool(life.fixed & DONE),
            "next tick": life.grid.due - now if life.grid else None,
            "delay": max(life.earliest - now, 0),
            "rng": ctx._rng and ctx._rng.bit_generator.state,
            "ids": ctx._seen,
            "letters": [(to, decode(self._whole(value))) for to, _, value in letters],
            "ended edges": [name for name, port in ports if port.outlets[0].ended],
            "outputs": [name for name, feed in instance.feeds.items() if feed.is_output],
            "positions": {name: feed.place() for name, feed in self.brokered.items()},
            "cursors": {name: feed.cursors() for name, feed in self.feeds.items() if feed.was_read},
        }

    def load(self, record: dict[str, Any]) -> None:
        """Puts back all that must be there before the job starts."""
        instance, box = self.instance, self.instance.life.box
        engine = load(record["engine"], self.classes)
        self.was_over = record["over"]
        instance.life.round, instance.failures = engine["round"], engine["failures"]
        for name, written in engine["written"].items():
            self.held[name].restore(*written)
        for name in record["read"] if self.was_over else ():
            instance.feeds[name].was_read = True
        for inlet in box.inlets:
            saved = engine["inlets"][inlet.edge, inlet.sender]
            inlet.count = inlet.sequence = saved["sequence"]
            inlet.finals = saved["finals"]
            if waiting := saved.pop("waiting"):
                box.put(inlet, [_seal(*message) for message in waiting], 0)
            if saved["ended"]:
                box.end(inlet)
            inlet.earlier = inlet.count
        if not self.was_over:
            self.record, self.engine, self.ended_edges = record, engine, engine["ended edges"]
            box.fresh = engine["fresh"] or any(f.dataset.follow for f in self.feeds.values())
            instance.restoring = True
            for held in self.held.values():
                held.muted = True

    def after_setup(self) -> None:
        self.state.after_setup()
        if self.instance.restoring:
            self._finish_restoring()

    def _finish_restoring(self) -> None:
        """Follows `setup`, which has read its resident data again and has had no other effect."""
        instance, life, ctx = self.instance, self.instance.life, self.instance.ctx
        record, engine, self.record, self.engine = self.record, self.engine, None, {}
        assert record is not None
        self.state.restore(record["attributes"])
        ctx._seen = engine["ids"]
        if engine["rng"]:
            ctx.rng.bit_generator.state = engine["rng"]
        for name, cursors in engine["cursors"].items():
            self.feeds[name].seek(cursors)
        for name, subscriber in self.brokered.items():
            subscriber.seek(*engine["positions"][name])
        for name in engine["outputs"]:
            instance.feeds[name].write([])
        for name in record["read"]:
            instance.feeds[name].was_read = True
        if (seat := instance.seat) is not None:
            for to, value in engine["letters"]:
                seat.outbox.append(ctx._letter(seat, to, value))
        with instance.node.lock:
            for feed in instance.feeds.values() if life.round else ():
                feed.after_round()  # it has had the round that shows what is an input
            tick = inf if engine["next tick"] is None else engine["next tick"]
            life.resume(
                Schedule(**engine["schedule"]) if engine["schedule"] else self.given,
                engine["left"],
                engine["ready"],
                tick,
                engine["delay"],
            )
            if engine["finished"]:
                life.finish()
        instance.restoring = False
        for held in self.held.values():
            held.muted = False
        if isinstance(instance.task, Task):
            instance.task.restored(ctx)


def _open(message: Any) -> tuple[Any, Any, bool, Any]:
    if type(message) is tuple and message[0] == ENVELOPE:
        return decode(message[1]), decode(message[2]), message[3], decode(message[4])
    return decode(message), None, False, None


def _seal(value: Any, key: Any, final: bool, id: Any) -> Any:
    encoded, _, buffers = encode(value)
    encoded = attach(encoded, [copy(buffer) for buffer in buffers])
    if key is None and id is None and not final:
        return encoded
    return ENVELOPE, encoded, freeze(key), final, freeze(id)
