"""What a checkpoint holds, in built-in types. The keys here are part of the stored format.

id, seed      of the job, for as long as the folder lasts
position      where its subscriptions started, if its broker is a log
graph         facts that tell it from another graph; `datasets` has those of each dataset
program       what stands for its code and globals
streams       by stage and name, the datasets that it subscribes to
outputs       the same, for those that it appends to, or that had no mode and were not there
digests       by stage and name, what stands for each input's records
calls         the number of the next call to be logged, and those before it that it lacks
replaced      by stage and name, the outputs that go to a draft
instances     by stage and index, what its node saved, with each large block as a blob's name,
              under `keyed` the log of its keyed state, and under `baseline` its small
              attributes as `setup` left them
partitions    by stage and dataset, each instance's partitions, for those that have been read
reports       the stored reports not yet taken, and the count of all; `taken` counts those taken
publishes     the same of what it published; `published` counts those that the broker has
stopped       whether the job had been stopped, and its loops too
number        its own, as in its file's name
layouts       by stage and name, the fields of each dataset's `Layout`
cuts          the same, the first partitions of each finite input that has been rescaled
requests      by number, the logged calls that it lacks, in the terms of its own graph
classes       what stands for the shape of each class; `aliases` has their earlier names
hooks         by stage name, what stands for the `upgraded` that the last upgrade had
dropped       the names in the `drop` that the job was last given
blobs         every blob named above
"""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from granules.host.jobs.planner import Planner
from granules.host.recovery import keyed
from granules.host.recovery.identity.fingerprint import FREE, Fingerprint, Key
from granules.host.recovery.migration import from_format_1, from_format_2, is_cut_elsewhere
from granules.host.recovery.store import FORMAT, Store
from granules.model.errors import CheckpointError
from granules.plugin.dataset import Partition
from granules.wire.bundle import class_names
from granules.wire.protocol.failure import revive
from granules.wire.protocol.plan import DatasetPlan, JobPlan, Layout
from granules.wire.saved import Saver, load

Records = Sequence[tuple[int, int, dict[str, Any]]]
Shares = Mapping[int, Sequence[Partition]]

UPGRADE = "Pass upgrade=True to Checkpoint to go on under this one; or submit the same graph"

EMPTY: dict[str, Any] = {
    "stopped": (False, False),
    "reports": ([], 0),
    "taken": 0,
    "publishes": ([], 0),
    "published": 0,
    "calls": (0, []),
    "requests": {},
}


class Contents:
    def __init__(self, store: Store, names: dict[str, Any], seed: int | None) -> None:
        self.store, self.names, self.seed = store, names, seed
        self.shares: dict[tuple[int, str], DatasetPlan] = {}
        self.moved: dict[Key, str] = {}  # inputs with other arguments, until their digests match
        self.found = -1  # the checkpoint that was in the folder, of which the next three speak
        self.added: list[list[str]] = []  # by stage, the attributes that tasks have gained
        self.dropped: list[str] = []
        self.cuts: dict[Key, Any] = {}
        self.finished = self.over = self.upgrading = False
        self.mended = False  # whether the program is not the checkpoint's
        self.logs: dict[tuple[int, int], keyed.Log] = {}  # of the last checkpoint that was stored
        self.behind = False  # whether the nodes have saved one since
        fresh = int.from_bytes(os.urandom(16)) if seed is None else seed
        self.own: dict[str, Any] = {"id": os.urandom(8).hex(), "seed": fresh}

    def successor(self, drop: Sequence[str]) -> "Contents":
        """For the graph of an update."""
        new = Contents(self.store, dict(self.names), None)
        new.dropped = sorted({*self.dropped, *drop})
        return new

    def latest(self, warn: Any) -> dict[str, Any] | None:
        content = self.store.latest(warn)
        if content is not None and content["format"] == 1:
            content = from_format_1(content, self.store, self.names)
        return content and from_format_2(content)

    def adopt(
        self,
        saved: Mapping[str, Any] | None,
        fingerprint: Fingerprint,
        planner: Planner,
        finished: bool,
    ) -> None:
        """Makes sure that a checkpoint is this job's, and takes on its identity."""
        if saved is None:
            self.own |= {"hooks": fingerprint.hooks}
            self.take_over(self.own, fingerprint, planner, {})
            return
        self.finished, then = finished, fingerprint.as_of(saved["format"])
        self.over = is_over(saved)
        self._compare(saved, then, finished)
        self.mended = saved["program"] != then.program
        if finished and saved["program"] and self.mended:
            raise CheckpointError(
                f"{self.store.folder} holds a finished job, whose code or globals have changed "
                "since. Remove the folder to run it again"
            )
        self.added = fingerprint.added_attributes(saved["graph"])
        self.take_over(saved, fingerprint, planner, saved["aliases"])
        planner.lay_out({key: Layout(*fields) for key, fields in saved["layouts"].items()})
        if why := planner.remember(modes(saved)):
            self.refuse(why)

    def take_over(
        self,
        saved: Mapping[str, Any],
        fingerprint: Fingerprint,
        planner: Planner,
        aliases: Mapping[str, str],
    ) -> None:
        """Takes on a checkpoint's identity, for this graph."""
        if self.seed not in (None, saved["seed"]):
            self.refuse(
                f"the seed was {saved['seed']}, and is {self.seed}", "Submit the same graph"
            )
        self.own = {key: saved[key] for key in ("id", "seed", "position", "hooks") if key in saved}
        self.own |= fingerprint.stored(self.store.folder)
        self.own |= {"classes": fingerprint.classes(planner.bundle.classes), "aliases": aliases}
        names = class_names(planner.bundle.classes)
        older = {old: names[new] for old, new in aliases.items() if new in names}
        current = {name: cls for name, cls in self.names.items() if name not in names | older}
        self.names.clear()
        self.names.update(current | older | names)  # a class is saved by the last of its names
        planner.alias(aliases)

    def advised(self) -> set[str]:
        return set(self.store.recall("advice").decode().split())

    def note_advice(self, error: str) -> None:
        """The next job may have the options that this one's error names."""
        if (names := " ".join(re.findall(r"\b(\w+)=", error))) or self.store.recall("advice"):
            self.store.remember("advice", names.encode())

    def _compare(self, saved: Mapping[str, Any], fingerprint: Fingerprint, finished: bool) -> None:
        free = () if finished else FREE | self.advised()
        differences = fingerprint.differences(saved, self.store.folder, free)
        used = modes(saved)
        for why, key, option, attribute in differences:
            if attribute and not finished:
                continue
            if key is None:
                self.refuse(why)
            elif option is None and used.get(key) == "read":
                self.moved[key] = why
            elif option not in free and (finished or key in used or key in saved["streams"]):
                self.refuse(why)

    def refuse(self, why: str, cure: str = UPGRADE) -> NoReturn:
        folder = self.store.folder
        if self.upgrading:
            message = f"the job in {folder} cannot be upgraded, and stays as it was: {why}"
        else:
            cure = "That job has finished: submit the same graph" if self.over else cure
            message = f"{folder} holds a checkpoint of another graph: {why}. {cure}"
            message += ", or use another folder"
        raise CheckpointError(message, other_graph=True)

    def build(self, instances: Records, **rest: Any) -> dict[str, Any]:
        """Stores the blobs of a checkpoint, and returns the rest."""
        records: dict[tuple[int, int], dict[str, Any]] = {}
        partitions, put = {}, self.store.put_saved
        for stage, index, record in instances:
            records[stage, index] = record | {p: put(record[p]) for p in ("engine", "attributes")}
            log = self.logs.get((stage, index), [])
            records[stage, index]["keyed"] = keyed.edited(log, record["keyed"], self.store)
            for key in [(stage, name) for name in record["read"]]:
                if key not in partitions and not (data := self.shares[key]).held:
                    partitions[key] = put(Saver(self.names).save(_plain(data.shares)))
        directions = {key: data.listing.mode for key, data in self.shares.items()}
        replaced = [key for key, mode in directions.items() if mode == "replace"]
        content = self.own | rest | {"instances": records, "partitions": partitions}
        pickles = [record[part] for record in records.values() for part in ("engine", "attributes")]
        blobs = {
            name for stored in (*pickles, *partitions.values()) if stored for name in stored[1]
        }
        blobs |= {blob for kind in ("reports", "publishes") for _, _, blob in rest[kind][0]}
        blobs.update(*(keyed.blobs(record["keyed"]) for record in records.values()))
        return content | {
            "format": FORMAT,
            "layouts": {key: tuple(data.layout) for key, data in self.shares.items()},
            "cuts": self.cuts,
            "dropped": self.dropped,
            "replaced": replaced,
            "outputs": [key for key, mode in directions.items() if mode in ("new", "append")],
            "streams": [
                key
                for key, data in self.shares.items()
                if data.listing.topic and data.listing.mode == "read"
            ],
            "digests": {key: self.shares[key].listing.digest for key in partitions},
            "blobs": sorted(blobs),
        }

    def follow(self, content: Mapping[str, Any] | None) -> None:
        """That checkpoint is stored, and is the last that the nodes know of."""
        records = content["instances"] if content else {}
        self.logs = {key: record.get("keyed", []) for key, record in records.items()}
        self.behind = False

    def fill_in(self, plan: JobPlan, content: Mapping[str, Any] | None) -> JobPlan:
        """Gives a plan the saved instances, and the partitions that their cursors belong to."""
        position = self.own.setdefault("position", plan.position)
        if (position is None) != (plan.position is None):
            where = "built in" if position is None else "on a broker"
            self.refuse(f"its streams were {where}", "Give the Runtime the same streams=")
        self.follow(content)
        if content is not None:
            self._restore(plan, content)
        self.shares = datasets_of(plan)
        return plan._replace(name=self.own["id"], checkpointed=True, position=position)

    def _restore(self, plan: JobPlan, content: Mapping[str, Any]) -> None:
        get, stages = self.store.get_saved, plan.stages
        segments: dict[str, Any] = {}
        for (stage, index), record in content["instances"].items():
            parts = {part: get(record[part]) for part in ("engine", "attributes")}
            parts["keyed"] = keyed.opened(record.get("keyed", []), self.store, segments)
            added = self.added[stage] if self.added and content["number"] <= self.found else []
            stages[stage].saved[index] = record | parts | {"added": added}
        for stage, name in content["outputs"] if self.finished else ():
            if stages[stage].datasets[name].listing.mode == "read":
                self.refuse(f"dataset {name!r} of stage {stages[stage].name!r} was missing")
        for (stage, name), now in datasets_of(plan).items():
            if (stage, name) in content["partitions"] or (now.held and now.layout.cut):
                shares = self.shares_of(plan, content, (stage, name))
                stages[stage].datasets[name] = now._replace(shares=dict(shares))
        self.cuts = dict(content["cuts"])
        for why in self.moved.values():  # records that came with the job
            self.refuse(why)

    def shares_of(self, plan: JobPlan, content: Mapping[str, Any], key: Key) -> Shares:
        """The partitions that a checkpoint's cursors belong to, if the input is still the same."""
        stage, stored = plan.stages[key[0]], content["partitions"].get(key)
        now = stage.datasets[key[1]]
        if now.held:  # whose cuts hold nothing but the names, as its records come with each job
            named = {one.name: one for share in now.shares.values() for one in share}
            dealt = content["cuts"].get(key)
            return {n: [named[one] for one in s] for n, s in dealt.items()} if dealt else now.shares
        if stored is None:
            return now.shares
        shares = self._load(stored)
        first = self._load(content["cuts"][key]) if key in content["cuts"] else shares
        digest = content["digests"].get(key)
        if digest and digest == now.listing.digest and (same := _in_place_of(first, now)):
            self.moved.pop(key, None)
            anew = {
                was.name: (was, new)
                for n in same
                for was, new in zip(first[n], same[n], strict=True)
            }
            return {n: [_latest(one, anew) for one in share] for n, share in shares.items()}
        if key in self.moved:
            self.refuse(self.moved[key])
        if content.get("format") == 1 and is_cut_elsewhere(first, now.shares):
            return shares
        if not now.listing.followed and (change := _change(first, digest, now)):
            raise CheckpointError(
                f"the input {key[1]!r} of stage {stage.name!r} has changed since the checkpoint in "
                f"{self.store.folder}: {change}. To read it anew, pass upgrade=True and "
                f"drop=['{stage.name}.{key[1]}']",
                other_graph=True,
            )
        return shares

    def deal(self, plan: JobPlan, content: dict[str, Any], key: Key, shares: Shares) -> None:
        """Puts an input's partitions for a new size into an upgraded checkpoint."""
        now = datasets_of(plan)[key]
        if now.held:
            content["cuts"][key] = {n: [one.name for one in share] for n, share in shares.items()}
            return
        if key not in content["cuts"] and not now.listing.followed:
            content["cuts"][key] = self._save(self.shares_of(plan, content, key))
        content["partitions"][key] = self._save(shares)

    def _save(self, shares: Shares) -> tuple[bytes, list[str]]:
        return Saver(self.names, apart=False).dumps(_plain(shares)), []

    def _load(self, stored: Any) -> Shares:
        saved = load(self.store.get_saved(stored), self.names)
        return {n: [Partition(*fields) for fields in share] for n, share in saved.items()}


def datasets_of(plan: JobPlan) -> dict[Key, DatasetPlan]:
    stages = enumerate(plan.stages)
    return {(n, name): data for n, stage in stages for name, data in stage.datasets.items()}


def _plain(shares: Shares) -> dict[int, list[tuple[Any, ...]]]:
    return {n: [tuple(one) for one in share] for n, share in shares.items()}


def _latest(partition: Partition, anew: Mapping[str, tuple[Partition, Partition]]) -> Partition:
    """As it lies now, unless a plugin's `rescale` has cut it in another way."""
    was, new = anew.get(partition.name, (partition, partition))
    return new if was.weight == partition.weight else partition


def modes(content: Mapping[str, Any]) -> dict[tuple[int, str], str]:
    """The direction of each dataset that has been used, by stage and name."""
    found: dict[tuple[int, str], str] = {}
    for (stage, _), record in content["instances"].items():
        found |= {(stage, name): "read" for name in record["read"]}
        for key in [(stage, name) for name in record["written"]]:
            found[key] = "replace" if key in content["replaced"] else "append"
    made = [content["datasets"][key] for key in content["outputs"] if found.get(key) == "append"]
    for key in set(content["outputs"]) - found.keys():
        arguments, _, options = content["datasets"][key]
        if any(
            arguments == other[0] and other[2] | options == options | other[2] for other in made
        ):
            found[key] = "append"  # it is there only because another stage has written to it
    return found


def _in_place_of(old: Shares, now: DatasetPlan) -> dict[int, list[Partition]] | None:
    """The present partitions, under the names that cursors know, if they were cut the same way."""
    first, second = ({n: [p.weight for p in s] for n, s in x.items()} for x in (old, now.shares))
    if first != second:
        return None
    return {
        n: [new._replace(name=was.name) for new, was in zip(now.shares[n], share, strict=True)]
        for n, share in old.items()
    }


def _change(shares: Shares, digest: str | None, now: DatasetPlan) -> str | None:
    if now.listing.failure is not None:
        error = revive(now.listing.failure)
        return str(error.__cause__ or error)
    if digest is not None and digest == now.listing.digest:
        return None
    old, new = ({p.name: p.version for s in x.values() for p in s} for x in (shares, now.shares))
    for name in {**old, **new}:
        if name not in old or name not in new or old[name] != new[name]:
            return f"{name} is not as it was"
    return digest and now.listing.digest and "it holds other records"


def is_over(content: Mapping[str, Any]) -> bool:
    records = content["instances"].values()
    return bool(records) and all(record["over"] for record in records)
