"""A checkpoint as the new graph would have left it. Nothing here changes the folder's state."""

import logging
from collections import Counter
from math import inf
from typing import Any

from granules.host.recovery import keyed
from granules.host.recovery.commit import Committer
from granules.host.recovery.format import datasets_of
from granules.host.recovery.identity.outline import Link, StageOutline
from granules.host.recovery.upgrade import messages, tasks
from granules.host.recovery.upgrade.changes import Changes
from granules.host.recovery.upgrade.datasets import Datasets
from granules.model.keys import index_of
from granules.wire.protocol.plan import JobPlan
from granules.wire.saved import Saver, freeze, load, stand_ins

_UNUSED: dict[str, Any] = {"rng": None, "letters": [], "ended edges": []}
_NEW = _UNUSED | {"round": 0, "schedule": None, "finished": False, "spent": False, "asked": False}


class Upgrade:
    """It is made before the new graph's plan, which it prepares the planner for."""

    def __init__(self, changes: Changes, committer: Committer) -> None:
        self.changes, self.saved, self.contents = changes, changes.saved, changes.contents
        self.contents.take_over(self.saved, changes.fingerprint, changes.planner, changes.aliases())
        self.contents.own["hooks"], self.contents.upgrading = changes.fingerprint.hooks, True
        for name, was in changes.old.stages.items():
            if name not in changes.new.stages:
                tasks.check_removed(changes, was)
        messages.check_removed(changes)
        self.datasets = Datasets(changes, committer)

    def convert(self, plan: JobPlan) -> dict[str, Any]:
        """It also gives the plan the starts of its new streams."""
        changes, saved, datasets = self.changes, self.saved, self.datasets
        if not any(datasets_of(plan)[key].listing.topic for key in datasets.kept):
            self.contents.own["position"] = plan.position
        datasets.start_streams(plan.position)
        changes.planner.refresh(plan)
        plan = plan._replace(position=self.contents.own["position"])
        content = {**saved, "instances": {}, "outputs": []}
        content |= {part: datasets.moved(saved[part]) for part in ("partitions", "digests", "cuts")}
        for was, now in changes.pairs():
            if not saved["instances"]:
                datasets.check_streams(plan, was, now)
                continue
            for index, record in enumerate(self._stage(plan, content, was, now)):
                content["instances"][now.number, index] = record
        self._check_ended(plan, content["instances"])
        return content

    def request(self, frozen: bytes) -> bytes | None:
        """A logged call or wake as it is to be made now, or None if it is dropped."""
        changes = self.changes
        number, index, method, arguments, *key = load((frozen, ()), self.contents.names)
        was = list(changes.old.stages.values())[number]
        now = changes.new.stages.get(was.name)
        if method is None:
            if now is not None and (was.size, was.gang) != (now.size, now.gang):
                index = 0 if now.gang else None
        elif now is not None and key and key[0] is not None:
            index = index_of(key[0], now.size)
        elif now is None or index >= now.size:
            changes.lose(
                f"a call of {method!r} waits for {was.name}[{index}], which is gone", was.name
            )
            return None
        if now is None or was.name in changes.drop:
            return None
        return freeze((now.number, index, method, arguments, *key))

    def tell_losses(self) -> None:
        if names := ", ".join(map(repr, sorted(self.changes.drop))):
            logging.getLogger("granules").warning("the upgrade has dropped the state of %s", names)

    def _stage(
        self, plan: JobPlan, content: dict[str, Any], was: StageOutline, now: StageOutline
    ) -> list[dict[str, Any]]:
        changes = self.changes
        records, engines = changes.records(was), changes.engines(was)
        upgrades = tasks.upgrades(changes, was, now)
        inlets, ids = messages.inlets(changes, now)
        parts = self.datasets.parts(plan, content, was, now)
        restarts, resized = was.name in changes.drop, was.size != now.size
        rewinds = self._rewinds(plan)
        logs = keyed.divide([record.get("keyed", []) for record in records], now.size)
        marks = [engine["watermark"] for engine in engines if "watermark" in engine]
        former = [one for engine in engines for one in engine.get("former watermarks", ())]
        former.append(tuple(engine.get("watermark", (-inf,))[0] for engine in engines))
        outgoing = {e.name for e in changes.planner.edges if e.source.name == now.name}
        found: list[dict[str, Any]] = []
        for index in range(now.size):
            model = changes.model(was, now, index)
            record = records[model] | {"keyed": logs[index]}
            engine = _UNUSED | engines[model] | parts[index]
            engine |= {"inlets": inlets[index], "ids": ids[index], "fresh": True}
            engine["ended edges"] = [name for name in engine["ended edges"] if name in outgoing]
            if resized:
                record |= {"baseline": {}, "stopped": None}
                record |= {} if upgrades[index].shared else {"attributes": None}
                dropped = (Counter[Any](e.get("dropped")) for e in engines[index :: now.size])
                engine |= {"dropped": dict(sum(dropped, Counter())), "spent": False}
                engine |= {} if model == index else {"rng": None, "failures": 0, "tally": {}}
                if marks:  # the least, so that no record that was on time becomes late
                    engine["watermark"] = tuple(map(min, zip(*marks, strict=True)))
                    engine["former watermarks"] = list(dict.fromkeys(former))
            if rewinds and marks:
                engine["watermark"] = -inf, -inf
                engine["former watermarks"] = [] if restarts else list(dict.fromkeys(former))
            if restarts:
                record |= {"attributes": None, "baseline": {}, "keyed": [], "stopped": None}
                record |= {"over": False, "revived": False, "round": 0, "calls": 0}
                engine |= _NEW | {"ids": None}
                engine.pop("midround", None)
            if not record["over"]:
                record["upgrade"] = upgrades[index]
            record |= {"read": list(engine["cursors"]), "written": list(engine["written"])}
            found.append(record | {"engine": (self._pickle(engine, was), [])})
        return found

    def _rewinds(self, plan: JobPlan) -> bool:
        """Whether records may now come that the saved watermarks have passed."""
        changes, datasets = self.changes, self.datasets
        timed = (key for key, data in datasets_of(plan).items() if data.listing.timed)
        return bool(changes.drop or datasets.retimed or set(timed) - datasets.kept.keys())

    def _pickle(self, engine: dict[str, Any], was: StageOutline) -> bytes:
        saver = Saver(self.contents.names, apart=False)
        data = saver.dumps(engine)
        if lost := stand_ins(saver):
            self.changes.refuse(
                f"messages or records that wait for stage {was.name!r} are of {lost[0]}, which is "
                "gone. Keep that class until they have been taken"
            )
        return data

    def _check_ended(self, plan: JobPlan, records: dict[tuple[int, int], Any]) -> None:
        """An instance that has ended would never take a new input."""
        changes = self.changes
        ended = {number for (number, _), record in records.items() if record["over"]}
        living = {number for (number, _), record in records.items() if not record["over"]}
        for was, now in changes.pairs():
            if now.number not in ended:
                continue
            news = [
                f"dataset {name!r}"
                for name, data in plan.stages[now.number].datasets.items()
                if data.listing.mode == "read"
                and (name not in was.datasets or f"{was.name}.{name}" in changes.drop)
            ]
            for link in (link for link in changes.new.routes if link.target == now.name):
                source = changes.new.stages[link.source].number
                if (source in living or source not in ended) and self._is_new(link):
                    news.append(f"edge {link.name!r}")
            if news:
                self.changes.refuse(
                    f"instances of stage {now.name!r} have ended, and would not take what comes on "
                    f"{news[0]}. Pass drop=[{now.name!r}] to start them afresh"
                )

    def _is_new(self, link: Link) -> bool:
        changes = self.changes
        return (
            changes.old.routes.get(link) != changes.new.routes[link] or link.source in changes.drop
        )
