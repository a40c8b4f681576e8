"""One instance as a checkpoint holds it, and back. The keys here are part of the stored format.

Messages are saved as their values, and channels by edge and sender, so a checkpoint depends neither
on how frames are encoded nor on where instances run. The ends of edges are not saved twice: an
instance that had terminated does so again when the job starts, which tells its neighbours.
"""

import pickle
import time
from collections import Counter
from functools import partial
from typing import Any

from granules.kernel.schedule import Schedule
from granules.model.task import Task
from granules.node.data.output import HeldOutput, Refused
from granules.node.data.tally import Tally
from granules.node.edges.envelopes import opened, sealed
from granules.node.recovery.attributes import Attributes
from granules.node.recovery.keyed import KeyedLog
from granules.node.recovery.midround import Midround
from granules.node.recovery.upgrade import Upgrader, reschedule
from granules.node.rounds import Runner
from granules.wire.attributes import attributes, put_back
from granules.wire.protocol.failure import summarise
from granules.wire.protocol.orders import Commit, Refusal
from granules.wire.saved import Saved, Saver, load


class Snapshot:
    """It is used without the node's lock, while the instance is paused or being set up."""

    def __init__(self, instance: Runner, record: dict[str, Any] | None) -> None:
        """With a `record`, it puts back all that must be there before the job starts."""
        self.instance, self.names = instance, instance.job.names
        self.keyed = KeyedLog(instance)
        self.attributes = Attributes(instance, instance.ctx, self.keyed)
        self.held = {n: o for n, o in instance.data.outputs.items() if isinstance(o, HeldOutput)}
        self.owed: list[tuple[str, HeldOutput]] = []  # by instances from before a rescale
        upgrade = record.pop("upgrade", None) if record else None
        self.upgrader = upgrade and Upgrader(self.attributes, upgrade)
        self.was_over = bool(record and record["over"])
        self.ended_edges: list[str] = []
        self.places: dict[str, Any] = {}  # where it had got to in its inputs, if it was over
        self.kept: tuple[dict[str, Any], dict[str, Any]] | None = None  # if it had ended by a stop
        self.midround = Midround(instance, record.get("calls", 0) if record else 0)
        instance.after_setup = self.attributes.after_setup
        if record is not None:
            instance.script.call(self._load, record)

    def save(self, whole: bool) -> dict[str, Any]:
        instance, sources = self.instance, self.instance.data.sources
        over, read = instance.is_over(), [name for name in sources if sources[name].was_read]
        written = {name: held.save() for name, held in self._outputs() if held.begun}
        owed = [(name, held.writer, *held.save()) for name, held in self.owed if held.batches]
        writes = bool(owed) or any(batches for _, batches in written.values())
        if self.kept is not None:
            same = Saver(self.names).save(self.kept[1] | {"written": written, "owed": owed})
            return self.kept[0] | {"engine": same, "writes": writes}
        stopped = self._role_after_a_stop()
        gone = over and not stopped
        engine = {
            "clock": None if instance.links.settings.virtual else (instance.ctx.now, time.time()),
            **instance.life.save(instance.links.clock()),
            **({} if gone else instance.ctx.save_state()),
            "failures": instance.failures,
            "tally": instance.data.tally.save(),
            "dropped": self._dropped(),
            "written": written,
            "owed": owed,
            "cursors": {name: sources[name].save() for name in read},
            "pending": {name: sources[name].pending for name in read},
            "times": {n: line.save() for n in read if (line := sources[n].timeline)},
            "inlets": {
                (inlet.edge, inlet.sender): {
                    "sequence": inlet.sequence,
                    "finals": inlet.finals,
                    "ended": inlet.ended,
                    "waiting": [one for batch, _ in inlet.batches for one in opened(inlet, batch)],
                }
                for inlet in instance.life.box.inlets
            },
        }
        engine |= self.places
        ctx, midround = instance.ctx, self.midround
        if watermark := instance.life.watermark:
            engine["watermark"] = watermark.reached, watermark.promised
            if former := watermark.former_ahead():
                engine["former watermarks"] = former
        keyed = None if gone else self.keyed.save(whole)
        if midround.rests:
            # The arguments of `rt.bsp` are its function's variables, which the round makes again.
            own = {"start": midround.start, "result": ctx.has_result(), "bare": ctx.aside}
            engine["midround"] = instance.life.save_round() | own
            state: Saved | None = self.attributes.save_with(midround.state, ctx.aside)
        else:
            state = None if gone else self.attributes.save()
        return {
            "over": over,
            "engine": Saver(self.names).save(engine),
            "attributes": state,
            "baseline": {} if gone else self.attributes.baseline,
            "keyed": keyed,
            "read": read,
            "written": list(written),
            "writes": writes,
            "round": instance.life.round,
            "calls": midround.calls,
            "stopped": stopped,
        }

    def commit(self, order: Commit) -> list[Refusal]:
        instance, found = self.instance, []
        owed = [(-1 - held.writer[0], name, held) for name, held in self.owed]
        for index, name, held in owed + [(instance.index, *one) for one in self._outputs()]:
            output = instance.number, index, name
            try:
                held.commit(order.applied, *order.refused.get(output, (0, {})))
            except Refused as refused:
                batch, stored, error, records = refused.args
                why = summarise(error, f"writing dataset {name!r} of {instance}")
                found.append(Refusal(output, batch, stored, why, records))
        for source in instance.data.sources.values():
            source.commit()
        return found

    def _dropped(self) -> dict[tuple[str, str], int]:
        """By its end of each edge, the messages that came too late for a task and are gone."""
        instance, found = self.instance, Counter(self.instance.meter.dropped)
        for name, port in instance.ctx.ports.items():
            found["out", name] += sum(outlet.dropped for outlet in port.outlets)
        for inlet in instance.life.box.inlets:
            found["in", inlet.edge] += inlet.count - inlet.sequence - inlet.waiting()
        return dict(+found)

    def _outputs(self) -> list[tuple[str, HeldOutput]]:
        """In the order of their first writes, as a foreign key needs its parent."""
        return sorted(self.held.items(), key=lambda item: item[1].begun)

    def _role_after_a_stop(self) -> str | None:
        """What it would be if the job went on. None if there was no stop, or it ended itself."""
        instance, life = self.instance, self.instance.life
        if not life.stopped or life.quit or not life.left or self.was_over:
            return None
        sources, schedule = instance.data.sources.values(), life.schedule
        if not life.stopped_early:
            return "receiver"
        if (
            any(source.dataset.follow for source in sources)
            or not (sources or life.box.inlets)
            or (
                (schedule.every or schedule.is_calendar)
                and schedule.count is None
                and not schedule.on_data
            )
        ):
            return "endless source"
        unended = any(not part.ended for source in sources for part in source.parts)
        return "source" if not schedule.on_data or unended else "receiver"

    def _load(self, record: dict[str, Any]) -> None:
        instance, box = self.instance, self.instance.life.box
        engine = load(record["engine"], self.names)
        if self.was_over and record.get("stopped"):
            data, blocks = record["attributes"]
            state = data, [pickle.PickleBuffer(block) for block in blocks]
            self.kept = (
                record | {"attributes": state, "keyed": (0, len(record["keyed"]), [])},
                engine,
            )
        if record.get("revived"):  # senders that stay ended will say so again
            schedule = Schedule(**engine["schedule"]) if engine["schedule"] else instance.life.given
            delay = 0 if engine["round"] else schedule.delay
            engine |= {"finished": False, "ended edges": [], "delay": delay}
            engine["next tick"] = schedule.every and (delay or schedule.every)
            for saved in engine["inlets"].values():
                saved["ended"] = False
        if self.upgrader:
            upgrade = self.upgrader.upgrade
            reschedule(engine, instance.life.given, upgrade.rescheduled or upgrade.restarts)
            if upgrade.restarts:
                engine["ready"] = instance.life.given.at_start
        if engine.get("clock") and not instance.links.settings.virtual:
            then, wall = engine["clock"]
            now = then + max(time.time() - wall, 0)
            if not max(then, now - 1) <= instance.ctx.now < now + 1:  # another clock
                instance.ctx.set_now(now)
        for name, written in engine["written"].items():
            self.held[name].restore(*written)
        for name, *owed in engine.get("owed", ()):
            self.owed.append((name, self.held[name].owing(*owed)))
        for name in record["read"]:
            instance.data.sources[name].was_read = True
        for inlet in box.inlets:
            saved = engine["inlets"][inlet.edge, inlet.sender]
            waiting = sealed(inlet, saved["waiting"])
            box.restore(inlet, saved["sequence"], saved["finals"], waiting, saved["ended"])
        instance.life.restore_early(engine)
        if "watermark" in engine:
            reached, promised = engine["watermark"]
            former = engine.get("former watermarks", ())
            instance.ctx.start_keyed().watermark.restore(reached, promised, former)
        for name, times in engine.get("times", {}).items():
            if name in instance.data.sources and (timeline := instance.data.sources[name].timeline):
                timeline.restore(times)
        instance.failures = engine["failures"]
        instance.data.tally = Tally(**engine.get("tally", {}))
        instance.meter.dropped = engine.get("dropped")
        if self.was_over:
            self.places = {part: engine.get(part, {}) for part in ("cursors", "times")}
        else:
            instance.restoring, self.ended_edges = True, engine["ended edges"]
            instance.after_setup = partial(self._restore, engine, record)

    def _restore(self, engine: dict[str, Any], record: dict[str, Any]) -> None:
        """Follows `setup`, which has read its resident data again and has had no other effect."""
        instance = self.instance
        self.attributes.after_setup()
        if (midround := engine.get("midround")) is None:
            self._restore_attributes(record, record["attributes"])
            instance.ctx.restore_state(engine)
            self._restore_sources(engine, False)
            instance.restoring = False
            if self.upgrader:
                self.upgrader.call()
                self.upgrader = None
        else:
            self._prepare_round(engine, record)
        with instance.links.lock:
            instance.life.restore(engine)
            if midround is not None:
                instance.life.repeat_round(midround)
        instance.after_setup = None

    def _prepare_round(self, engine: dict[str, Any], record: dict[str, Any]) -> None:
        """Has a round begin again. A first round finds all as `setup` has left it."""
        instance = self.instance
        self.midround.start = engine["midround"]["start"]
        self.midround.put_back = partial(self._rejoin_round, engine, record)
        instance.ctx.restore_state(self.midround.start | {"ids": None})
        self._restore_sources(engine, False)
        if instance.life.round:
            data, blocks = record["attributes"]  # the round may write to the arrays that it gets
            self._restore_attributes(record, (data, [bytearray(block) for block in blocks]))
            if isinstance(instance.task, Task):
                instance.task.restored(instance.ctx)

    def _rejoin_round(self, engine: dict[str, Any], record: dict[str, Any]) -> Any:
        """That round has come to its `ctx.restore`. Gives the saved state."""
        instance, ctx, midround = self.instance, self.instance.ctx, engine["midround"]
        ctx.sync()  # drops the letters that have been sent again
        for to, value in engine["letters"]:
            ctx.send(to, value)
        ctx.restore_state(engine | {"letters": []})
        ctx.restore_result(midround["result"])
        state = self._restore_attributes(record, record["attributes"], midround["bare"])
        self._restore_sources(engine, True)
        with instance.links.lock:
            instance.life.restore_round(midround)
            instance.restoring = False
            ctx.allow_emitting()
        if isinstance(instance.task, Task):
            instance.task.restored(ctx)
        return state

    def _restore_attributes(self, record: dict[str, Any], saved: Saved, bare: bool = False) -> Any:
        task, baseline = self.instance.task, record.get("baseline", {})
        if self.upgrader:
            if not self.upgrader.upgrade.restarts:
                self.keyed.restore(record["keyed"])
            return self.upgrader.restore(saved, baseline, bare)
        self.attributes.baseline |= baseline
        added = {k: v for k, v in attributes(task).items() if k in record.get("added", ())}
        self.keyed.restore(record["keyed"])
        state = self.attributes.restore(saved, bare)
        if added:  # by mended code, and so not to be deleted
            put_back(task, attributes(task) | added, set())
        return state

    def _restore_sources(self, engine: dict[str, Any], read_again: bool) -> None:
        """Those that a repeated round has `read_again`, or else the others."""
        for name, source in self.instance.data.sources.items():
            if read_again == ("midround" in engine and self.midround.can_read_again(name)):
                source.restore(engine["cursors"].get(name), engine["pending"].get(name, []))
