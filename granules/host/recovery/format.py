"""What a checkpoint holds, in built-in types. The keys here are part of the stored format.

id, seed      of the job, for as long as the folder lasts
position      where its subscriptions started, if its broker is a log
graph         facts that tell it from another graph
replaced      by stage and name, the outputs that go to a draft
instances     by stage and index, what its node saved, with each large block as a blob's name
partitions    by stage and dataset, each instance's partitions, for those that have been read
reports       the stored reports not yet taken, and the count of all; `taken` counts those taken
publishes     the same of what it published; `published` counts those that the broker has
stopped       whether the job had been stopped, and its loops too
number        its own, as in its file's name
blobs         every blob named above
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from granules.host.recovery.fingerprint import Fingerprint
from granules.host.recovery.migration import from_format_1
from granules.host.recovery.store import Store
from granules.model.errors import CheckpointError
from granules.plugin.dataset import Partition
from granules.wire.failure import revive
from granules.wire.plan import DatasetPlan, JobPlan
from granules.wire.saved import Saver, load

Records = Sequence[tuple[int, int, dict[str, Any]]]

EMPTY: dict[str, Any] = {
    "stopped": (False, False),
    "reports": ([], 0),
    "taken": 0,
    "publishes": ([], 0),
    "published": 0,
}


class Contents:
    def __init__(self, store: Store, names: dict[str, Any], seed: int | None) -> None:
        self.store, self.names, self.seed = store, names, seed
        self.shares: dict[tuple[int, str], DatasetPlan] = {}
        fresh = int.from_bytes(os.urandom(16)) if seed is None else seed
        self.own: dict[str, Any] = {"id": os.urandom(8).hex(), "seed": fresh}

    def latest(self, warn: Any) -> dict[str, Any] | None:
        content = self.store.latest(warn)
        if content is not None and content["format"] == 1:
            return from_format_1(content, self.store, self.names)
        return content

    def adopt(self, saved: Mapping[str, Any] | None, fingerprint: Fingerprint) -> None:
        """Makes sure that a checkpoint is this job's, and takes on its identity."""
        if saved is not None:
            if why := fingerprint.difference(saved["graph"]):
                self.refuse(why)
            if self.seed not in (None, saved["seed"]):
                self.refuse(f"the seed was {saved['seed']}, and is {self.seed}")
            self.own = {key: saved[key] for key in ("id", "seed", "position")}
        self.own["graph"] = fingerprint.facts

    def refuse(self, why: str) -> NoReturn:
        raise CheckpointError(
            f"{self.store.folder} holds a checkpoint of another graph: {why}. Submit the same "
            "graph, or use another folder"
        )

    def build(self, instances: Records, **rest: Any) -> dict[str, Any]:
        """Stores the blobs of a checkpoint, and returns the rest."""
        records, partitions, put = {}, {}, self.store.put_saved
        for stage, index, record in instances:
            records[stage, index] = record | {p: put(record[p]) for p in ("engine", "attributes")}
            for key in [(stage, name) for name in record["read"]]:
                if key not in partitions and not (data := self.shares[key]).held:
                    shares = {n: [tuple(p) for p in share] for n, share in data.shares.items()}
                    partitions[key] = put(Saver(self.names).save(shares))
        replaced = [key for key, data in self.shares.items() if data.listing.mode == "replace"]
        content = self.own | rest | {"instances": records, "partitions": partitions}
        pickles = [record[part] for record in records.values() for part in ("engine", "attributes")]
        blobs = {
            name for stored in (*pickles, *partitions.values()) if stored for name in stored[1]
        }
        blobs |= {blob for kind in ("reports", "publishes") for _, _, blob in rest[kind][0]}
        return content | {"replaced": replaced, "blobs": sorted(blobs)}

    def fill_in(self, plan: JobPlan, content: Mapping[str, Any] | None) -> JobPlan:
        """Gives a plan the saved instances, and the partitions that their cursors belong to."""
        position, get = self.own.setdefault("position", plan.position), self.store.get_saved
        if (position is None) != (plan.position is None):
            self.refuse(f"its streams were {'built in' if position is None else 'on a broker'}")
        for (stage, index), record in content["instances"].items() if content else ():
            parts = {part: get(record[part]) for part in ("engine", "attributes")}
            plan.stages[stage].saved[index] = record | parts
        for (stage, name), stored in content["partitions"].items() if content else ():
            now, saved = plan.stages[stage].datasets[name], load(get(stored), self.names)
            shares = {n: [Partition(*fields) for fields in share] for n, share in saved.items()}
            if not now.listing.followed and (change := _change(shares, now)):
                raise CheckpointError(
                    f"the input {name!r} of stage {plan.stages[stage].name!r} has changed since "
                    f"the checkpoint in {self.store.folder}: {change}"
                )
            plan.stages[stage].datasets[name] = now._replace(shares=dict(shares))
        self.shares = {
            (number, name): data
            for number, stage in enumerate(plan.stages)
            for name, data in stage.datasets.items()
        }
        return plan._replace(name=self.own["id"], checkpointed=True, position=position)


def modes(content: Mapping[str, Any]) -> dict[tuple[int, str], str]:
    """The direction of each dataset that has been used, by stage and name."""
    found: dict[tuple[int, str], str] = {}
    for (stage, _), record in content["instances"].items():
        found |= {(stage, name): "read" for name in record["read"]}
        for key in [(stage, name) for name in record["written"]]:
            found[key] = "replace" if key in content["replaced"] else "append"
    return found


def _change(shares: Mapping[int, Sequence[Partition]], now: DatasetPlan) -> str | None:
    if now.listing.failure is not None:
        error = revive(now.listing.failure)
        return str(error.__cause__ or error)
    old, new = ({p.name: p.version for s in x.values() for p in s} for x in (shares, now.shares))
    for name in {**old, **new}:
        if name not in old or name not in new or old[name] != new[name]:
            return f"{name} is not as it was"
    return None
