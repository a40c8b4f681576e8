"""What a checkpoint holds, in built-in types. The keys here are part of the stored format.

id, seed      of the job, for as long as the folder lasts
position      where its subscriptions started, if its streams are on a broker
graph         facts that tell it from another graph
instances     by stage and index, what its node saved, with each large block as a blob's name
partitions    by stage and dataset, each instance's partitions, for those that have been read
streams       by stage, dataset and index, the values not yet taken; and the parts that ended
reports       the stored reports not yet taken, and the count of all; `taken` counts those taken
stopped       whether the job had been stopped, and its loops too
number        its own, as in its file's name
blobs         every blob named above
"""

from __future__ import annotations

import os
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from granules.host.cluster.members import unpack_value
from granules.host.journal import Entry, Journal
from granules.host.recovery.attempt import DurableRun
from granules.host.recovery.fingerprint import difference
from granules.host.recovery.reports import Segment
from granules.host.recovery.store import Store
from granules.model.errors import CheckpointError
from granules.plugin.dataset import Partition
from granules.wire.code import Pickler
from granules.wire.codec import attach, copy, encode
from granules.wire.failure import revive
from granules.wire.plan import DatasetPlan, JobPlan
from granules.wire.saved import Saver, class_names, load

Records = Sequence[tuple[int, int, dict[str, Any]]]
Lines = dict[tuple[int, int], tuple[int, list[Entry]]]


class Contents:
    def __init__(
        self,
        run: DurableRun,
        store: Store,
        facts: dict[str, str],
        seed: int | None,
        saved: Mapping[str, Any] | None,
        position: Any,
    ) -> None:
        self.run, self.store = run, store
        self.names = class_names(run.bundle.classes)
        self.shares: dict[tuple[int, str], DatasetPlan] = {}
        self.own = {"id": os.urandom(8).hex(), "seed": seed, "graph": facts, "position": position}
        if saved is not None:
            why = difference(saved["graph"], facts)
            if seed not in (None, saved["seed"]):
                why = why or f"the seed was {saved['seed']}, and is {seed}"
            if (saved.get("position") is None) != (position is None):
                why = why or f"its streams were {'on a broker' if position is None else 'built in'}"
            if why:
                raise CheckpointError(
                    f"{store.folder} holds a checkpoint of another graph: {why}. Submit the same "
                    "graph, or use another folder"
                )
            self.own = {key: saved.get(key) for key in self.own}
        elif seed is None:
            self.own["seed"] = int.from_bytes(os.urandom(16))

    def first(self) -> dict[str, Any]:
        """Writes the checkpoint of a job that has done nothing yet."""
        content = self._content({}, {}, ({}, []), (False, False), ([], 0), 0)
        self.store.write(content)
        return content

    def cut_streams(self, instances: Records, last: bool) -> Lines:
        if (journal := self.run.journal) is None:
            return {}
        withdrawn = set(journal.withdrawn)
        if last:  # nothing published may be left out
            self.run.seal_streams(journal)
        taken = {
            (id, index): None if record["over"] else record["taken"][name]
            for stage, index, record in instances
            for name, stream in self.run.plan.stages[stage].streams.items()
            if (id := stream.id) is not None
        }
        return journal.cut(taken, withdrawn)

    def build(
        self,
        instances: Records,
        lines: Lines,
        stopped: tuple[bool, bool],
        reports: tuple[list[Segment], int],
    ) -> dict[str, Any]:
        """Stores the blobs of a checkpoint, and returns the rest."""
        records, partitions = {}, {}
        for stage, index, record in instances:
            stored = {part: self._put(record[part]) for part in ("engine", "attributes")}
            records[stage, index] = {"over": record["over"], "read": record["read"], **stored}
            for key in [(stage, name) for name in record["read"]]:
                if key not in partitions and (data := self.shares.get(key)) and not data.held:
                    shares = {n: [tuple(p) for p in share] for n, share in data.shares.items()}
                    partitions[key] = self._put(Saver(self.names).save(shares))
        values, ended = {}, []
        for (stage, name), id in self._subscriptions():
            for index in range(len(self.run.plan.stages[stage].ranks)):
                if entries := lines[id, index][1]:
                    plain = [unpack_value(attach(entry.value, entry.buffers)) for entry in entries]
                    values[stage, name, index] = self._put(Saver(self.names).save(plain))
            assert self.run.journal is not None
            ended += [(stage, name, n) for of, n in self.run.journal.ended_at_cut if of == id]
        taken = self.run.bookmark.count
        return self._content(records, partitions, (values, ended), stopped, reports, taken)

    def fill_in(self, plan: JobPlan, content: Mapping[str, Any]) -> JobPlan:
        """Gives a plan the saved instances, and the partitions that their cursors belong to."""
        for (stage, index), record in content["instances"].items():
            parts = {part: self._get(record[part]) for part in ("engine", "attributes")}
            plan.stages[stage].saved[index] = {**record, **parts}
        for (stage, name), stored in content["partitions"].items():
            now, saved = plan.stages[stage].datasets[name], load(self._get(stored), self.names)
            shares = {n: [Partition(*fields) for fields in share] for n, share in saved.items()}
            if not now.followed and (change := _change(shares, now)):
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
        return plan._replace(writer=content["id"])

    def restore_streams(self, content: Mapping[str, Any], journal: Journal) -> None:
        ids = dict(self._subscriptions())
        for (stage, name, index), entries in self._entries.items():
            line = journal.lines[ids[stage, name], index]
            for entry in entries:
                journal.add(line, entry)
        self._entries.clear()
        journal.ended |= {(ids[stage, name], index) for stage, name, index in content["streams"][1]}

    def load_streams(self, content: Mapping[str, Any]) -> None:
        """Reads what `restore_streams` needs, as that runs under the cluster's lock."""
        self._entries = {
            key: [_entry(value) for value in load(self._get(stored), self.names)]
            for key, stored in content["streams"][0].items()
        }

    def _content(self, *parts: Any) -> dict[str, Any]:
        keys = "instances", "partitions", "streams", "stopped", "reports", "taken"
        content = {**self.own, **dict(zip(keys, parts, strict=True))}
        pickles = [r[p] for r in content["instances"].values() for p in ("engine", "attributes")]
        pickles += [*content["partitions"].values(), *content["streams"][0].values()]
        blobs = {name for stored in pickles if stored for name in stored[1]}
        return content | {"blobs": sorted(blobs | {blob for _, _, blob in content["reports"][0]})}

    def _subscriptions(self) -> Iterator[tuple[tuple[int, str], int]]:
        for number, stage in enumerate(self.run.plan.stages):
            for name, stream in stage.streams.items():
                if stream.id is not None:
                    yield (number, name), stream.id

    def _put(self, saved: Any) -> tuple[bytes, list[str]] | None:
        return saved and (saved[0], [self.store.put(block) for block in saved[1]])

    def _get(self, stored: Any) -> Any:
        return stored and (stored[0], [pickle.PickleBuffer(self.store.get(n)) for n in stored[1]])


def _entry(value: Any) -> Entry:
    encoded, size, buffers = encode(value, lambda on_buffer: Pickler((), None, on_buffer))
    return Entry(encoded, size, [copy(buffer) for buffer in buffers], False)


def _change(shares: Mapping[int, Sequence[Partition]], now: DatasetPlan) -> str | None:
    if now.failure is not None:
        error = revive(now.failure)
        return str(error.__cause__ or error)
    old, new = ({p.name: p.version for s in x.values() for p in s} for x in (shares, now.shares))
    for name in {**old, **new}:
        if name not in old or name not in new or old[name] != new[name]:
            return f"{name} is not as it was"
    return None
