"""One instance as a checkpoint holds it, and back. The keys here are part of the stored format.

Messages are saved as their values, and channels by edge and sender, so a checkpoint depends neither
on how frames are encoded nor on where instances run. The ends of edges are not saved twice: an
instance that had terminated does so again when the job starts, which tells its neighbours.
"""

from functools import partial
from typing import Any

from granules.node.data.output import HeldOutput
from granules.node.recovery.attributes import Attributes
from granules.node.rounds import Runner
from granules.wire.codec import ENVELOPE, decode, detach, encode, freeze
from granules.wire.saved import Saver, load


class Snapshot:
    """It is used without the node's lock, while the instance is paused or being set up."""

    def __init__(self, instance: Runner, record: dict[str, Any] | None) -> None:
        """With a `record`, it puts back all that must be there before the job starts."""
        self.instance, self.names = instance, instance.job.names
        self.attributes = Attributes(instance, instance.ctx)
        self.held = {n: o for n, o in instance.data.outputs.items() if isinstance(o, HeldOutput)}
        self.was_over = bool(record and record["over"])
        self.ended_edges: list[str] = []
        instance.after_setup = self.attributes.after_setup
        if record is not None:
            self._load(record)

    def save(self) -> dict[str, Any]:
        instance, sources = self.instance, self.instance.data.sources
        over, read = instance.is_over(), [name for name in sources if sources[name].was_read]
        written = {name: held.save() for name, held in self.held.items() if held.begun}
        engine = {
            **instance.life.save(instance.links.clock()),
            **({} if over else instance.ctx.save_state()),
            "failures": instance.failures,
            "written": written,
            "cursors": {name: sources[name].save() for name in read},
            "pending": {name: sources[name].pending for name in read},
            "inlets": {
                (inlet.edge, inlet.sender): {
                    "sequence": inlet.sequence,
                    "finals": inlet.finals,
                    "ended": inlet.ended,
                    "waiting": [_open(value) for values, _ in inlet.batches for value in values],
                }
                for inlet in instance.life.box.inlets
            },
        }
        return {
            "over": over,
            "engine": Saver(self.names).save(engine),
            "attributes": None if over else self.attributes.save(),
            "read": read,
            "written": list(written),
        }

    def commit(self, applied: bool) -> None:
        for held in self.held.values():
            held.commit(applied)
        for source in self.instance.data.sources.values():
            source.commit()

    def _load(self, record: dict[str, Any]) -> None:
        instance, box = self.instance, self.instance.life.box
        engine = load(record["engine"], self.names)
        for name, written in engine["written"].items():
            self.held[name].restore(*written)
        for name in record["read"]:
            instance.data.sources[name].was_read = True
        for inlet in box.inlets:
            saved = engine["inlets"][inlet.edge, inlet.sender]
            waiting = [_seal(*message) for message in saved.pop("waiting")]
            box.restore(inlet, saved["sequence"], saved["finals"], waiting, saved["ended"])
        instance.life.restore_early(engine)
        instance.failures = engine["failures"]
        if not self.was_over:
            instance.restoring, self.ended_edges = True, engine["ended edges"]
            instance.after_setup = partial(self._restore, engine, record["attributes"])

    def _restore(self, engine: dict[str, Any], attributes: Any) -> None:
        """Follows `setup`, which has read its resident data again and has had no other effect."""
        instance = self.instance
        self.attributes.after_setup()
        self.attributes.restore(attributes)
        instance.ctx.restore_state(engine)
        for name, source in instance.data.sources.items():
            source.restore(engine["cursors"].get(name), engine["pending"].get(name, []))
        with instance.links.lock:
            instance.life.restore(engine)
        instance.restoring, instance.after_setup = False, None


def _open(message: Any) -> tuple[Any, Any, bool, Any]:
    if type(message) is tuple and message[0] == ENVELOPE:
        return decode(message[1]), decode(message[2]), message[3], decode(message[4])
    return decode(message), None, False, None


def _seal(value: Any, key: Any, final: bool, id: Any) -> Any:
    encoded = detach(encode(value))
    if key is None and id is None and not final:
        return encoded
    return ENVELOPE, encoded, freeze(key), final, freeze(id)
