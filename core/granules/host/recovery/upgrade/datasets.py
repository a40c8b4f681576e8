"""Carrying read positions and unwritten records over to a changed graph.

A sink knows a writer by its dataset's label and its index, and counts its records. When a stage
changes its size, its outputs get a new label and count from nothing. Records that the old
instances had not written are then `owed`: a new instance writes them under the old name.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from math import inf
from typing import Any, Final

from granules.host.jobs.placement import share_out
from granules.host.recovery.commit import Committer
from granules.host.recovery.format import modes
from granules.host.recovery.identity.fingerprint import FREE, Key
from granules.host.recovery.identity.outline import StageOutline
from granules.host.recovery.upgrade.changes import Changes
from granules.model.errors import DatasetError
from granules.plugin.dataset import Partition, Position
from granules.wire.protocol.plan import JobPlan, Layout

TIMING: Final = frozenset({"time", "lateness", "idle"})


Times = dict[str, dict[str | None, float]]
"""By partition and origin, the latest event time."""


def _recut_times(times: Times, before: Iterable[str], now: Iterable[str]) -> Times:
    """A new partition may have any old one's records, so it is as far as the slowest was."""
    least = min(times.get(name, {}).get(None, -inf) for name in before)
    origins = {origin: time for one in times.values() for origin, time in one.items()}
    furthest = max((time for one in times.values() for time in one.values()), default=-inf)
    former: Times = {"the former partitions": origins | {None: furthest}}
    return former | {name: {None: least} for name in now}


class Datasets:
    """Once it is made, the planner knows the directions and layouts of those that go on."""

    def __init__(self, changes: Changes, committer: Committer) -> None:
        self.changes, self.saved, self.planner = changes, changes.saved, changes.planner
        self.settle, self.used = committer.settler(self.saved["number"]), modes(self.saved)
        self.used |= dict.fromkeys(self.saved["streams"], "read")
        for was in changes.old.stages.values() if self.saved["format"] == 1 else ():
            names = (name for engine in changes.engines(was) for name in engine["cursors"])
            self.used |= {(was.number, name): "read" for name in names}  # its streams too
        self.retimed: set[tuple[str, str]] = set()  # by stage and name: their `time` has changed
        self.rescaled: dict[Key, list[Position]] = {}
        self.kept: dict[Key, Key] = {}  # by its new key, the old key of each that goes on
        for was in changes.old.stages.values():
            for name in was.datasets:
                if self._goes_on(was, name):
                    self.kept[changes.new.stages[was.name].number, name] = was.number, name
        self._check_rereading()
        layouts = {key: self._new_layout(key[0]) for key in self.planner.makers}
        layouts |= {key: self._layout(old) for key, old in self.kept.items()}
        for was, now in changes.pairs():
            for key in self._keys(now) if was.size != now.size and self.saved["instances"] else ():
                if self.used.get(self.kept[key]) == "read":
                    layouts[key] = layouts[key]._replace(cut=layouts[key].cut or was.size)
                elif self.kept[key] in self.used:
                    layouts[key] = self._new_layout(now.number)
        self.planner.lay_out(layouts)
        if why := self.planner.remember(self.moved(self.used)):
            changes.refuse(f"{why}: bind it under another name")

    def moved(self, by_old_key: Any) -> dict[Key, Any]:
        return {key: by_old_key[old] for key, old in self.kept.items() if old in by_old_key}

    def start_streams(self, position: Any) -> None:
        """A subscription that is new starts from now."""
        layouts = self.planner.layouts
        self.planner.lay_out(
            {k: v if k in self.kept else v._replace(start=position) for k, v in layouts.items()}
        )

    def check_streams(self, plan: JobPlan, was: StageOutline, now: StageOutline) -> None:
        """Of a job whose instances have never been saved. Values may wait for them all the same."""
        for key in self._keys(now) if was.size != now.size else ():
            if self.kept[key] in self.saved["streams"]:
                unread = (Partition(str(index)) for index in range(was.size))
                self._ask(plan, key, [Position(one, None, False) for one in unread])

    def parts(
        self, plan: JobPlan, content: dict[str, Any], was: StageOutline, now: StageOutline
    ) -> list[dict[str, Any]]:
        """By index, their part of each engine. New partitions go into `content`."""
        engines, resized = self.changes.engines(was), was.size != now.size
        parts: list[dict[str, Any]] = [
            {"cursors": {}, "pending": {}, "times": {}, "written": {}, "owed": []}
            for _ in range(now.size)
        ]
        names = [name for _, name in self._keys(now)]
        for index, name, writer, before, batches in self._unwritten(was):
            if name in names and writer is None and not resized:
                parts[index]["written"][name] = before, batches
            elif name in names:
                writer = writer or (index, was.size, self._layout((was.number, name)).label)
                part = parts[index % now.size]
                part["written"].setdefault(name, (0, []))
                part["owed"] += [(name, writer, before, batches)] * bool(batches)
        for name in names:
            listing = plan.stages[now.number].datasets[name].listing
            # A followed input may be shared out by another rule once it has event time.
            redealt = (was.name, name) in self.retimed and listing.followed and not listing.topic
            if self.used.get((was.number, name)) == "read" and (resized or redealt):
                self._rescale(plan, content, was, now, name, parts)
                continue
            for part, engine in zip(parts, engines, strict=True) if not resized else ():
                for kind in "cursors", "pending", "times":
                    part[kind] |= {name: engine[kind][name]} if name in engine.get(kind, ()) else {}
        for name in names:
            if was.name in self.changes.drop or (was.name, name) in self.retimed:
                for part in parts:
                    part["times"].pop(name, None)
        return parts

    def _rescale(
        self,
        plan: JobPlan,
        content: dict[str, Any],
        was: StageOutline,
        now: StageOutline,
        name: str,
        parts: list[dict[str, Any]],
    ) -> None:
        changes, key = self.changes, (now.number, name)
        data, engines = plan.stages[now.number].datasets[name], changes.engines(was)
        what = f"dataset {name!r} of stage {was.name!r}"
        old = changes.contents.shares_of(plan, content, key)
        # An instance that has ended is done with finite input, whether or not it read it all.
        over = [record["over"] and not data.listing.followed for record in changes.records(was)]
        positions = []
        for index, engine in enumerate(engines):
            for one in old.get(index, ()):
                cursor, ended = engine["cursors"].get(name, {}).get(one.name, (None, False))
                positions.append(Position(one, cursor, ended or over[index]))
        before = [one.partition.name for one in positions]
        pending = [engine["pending"].get(name, []) for engine in engines]
        if data.listing.topic and any(pending) and now.size > 1:
            changes.passing = True
            changes.refuse(
                f"values of {what} wait to be read again, and have lost their keys. Let the old "
                "graph take them, and try again"
            )
        if not data.held:  # which keeps its partitions
            positions = self._ask(plan, key, positions)
        new = share_out([one.partition for one in positions], now.size, data.listing.timed)
        changes.contents.deal(plan, content, key, new)
        cursors = {one.partition.name: (one.cursor, one.ended) for one in positions}
        times = {p: t for e in engines for p, t in e.get("times", {}).get(name, {}).items()}
        if times and cursors.keys() != set(before):
            times = _recut_times(times, before, cursors.keys())
        for index, part in enumerate(parts):
            part["cursors"][name] = {one.name: cursors[one.name] for one in new.get(index, ())}
            part["pending"][name], part["times"][name] = [], times
        holders = {one.name: index for index, share in new.items() for one in share}
        for index, records in enumerate(pending):  # they come before the rest of their partition
            begun = [
                p.name for p in old.get(index, ()) if cursors.get(p.name, [None])[0] is not None
            ]
            parts[holders[begun[-1]] if begun else index % now.size]["pending"][name] += records

    def check_again(self, plan: JobPlan) -> None:
        """Values may have been published since the positions were moved."""
        for key, positions in self.rescaled.items():
            with self._refusing(plan, key):
                self.planner.check_rescale(plan, key, positions, self.changes.store.folder)

    def _ask(self, plan: JobPlan, key: Key, positions: list[Position]) -> list[Position]:
        with self._refusing(plan, key):
            moved = self.planner.rescale(plan, key, positions, self.changes.store.folder)
        self.rescaled[key] = moved
        return moved

    @contextmanager
    def _refusing(self, plan: JobPlan, key: Key) -> Iterator[None]:
        stage = plan.stages[key[0]]
        try:
            yield
        except DatasetError as error:
            self.changes.refuse(
                f"the positions in dataset {key[1]!r} of stage {stage.name!r} cannot move to "
                f"{len(stage.ranks)} instances ({error}). Keep the size, or pass "
                f"drop={[f'{stage.name}.{key[1]}']} to start that input anew"
            )

    def _check_rereading(self) -> None:
        """An input that goes and comes under another name would give all its records again."""
        changes, old = self.changes, self.saved["datasets"]
        new = changes.then.stored(changes.store.folder)["datasets"]
        added = [facts for key, facts in new.items() if key not in self.kept]
        stages = list(changes.old.stages)
        for (number, name), mode in self.used.items():
            stage, key = stages[number], (number, name)
            if mode == "read" and key not in self.kept.values() and old.get(key) in added:
                changes.lose(
                    f"dataset {name!r} of stage {stage!r} would be read again from its start, "
                    "under another name",
                    f"{stage}.{name}",
                    stage,
                    cure="Keep the names of the stage and the dataset",
                )

    def _keys(self, now: StageOutline) -> list[Key]:
        return [(now.number, name) for name in now.datasets if (now.number, name) in self.kept]

    def _layout(self, old: Key) -> Layout:
        return Layout(*self.saved["layouts"].get(old, (str(old[0]),)))

    def _new_layout(self, stage: int) -> Layout:
        return Layout(f"{stage}v{self.saved['number']}")

    def _unwritten(self, was: StageOutline) -> Iterator[tuple[int, str, Any, int, Sequence[Any]]]:
        """Of each output: an index, its name, any earlier writer, its count, and what is left."""
        for index, engine in enumerate(self.changes.engines(was)):
            for name, held in engine["written"].items():
                yield index, name, None, *self.settle((was.number, index, name), *held)
            for name, writer, *held in engine.get("owed", ()):
                yield index, name, writer, *self.settle((was.number, -1 - writer[0], name), *held)

    def _goes_on(self, was: StageOutline, name: str) -> bool:
        """Refuses to lose what it holds, if it does not."""
        changes, key, own = self.changes, (was.number, name), f"{was.name}.{name}"
        what, now = f"dataset {name!r} of stage {was.name!r}", changes.new.stages.get(was.name)
        subscribed, mode = key in self.saved["streams"], self.used.get(key)
        if own in changes.drop or not mode:
            return False
        if now is not None and name in now.datasets:
            free = FREE | changes.contents.advised() - TIMING
            new, folder = (now.number, name), changes.store.folder
            differing = changes.then.dataset_changes(self.saved, key, new, folder, free) - free
            if "time" in differing:
                self.retimed.add((was.name, name))
            differing, is_input = differing - TIMING, mode == "read"
            if not differing or (not is_input and differing.isdisjoint((None, "kind"))):
                return True
            if is_input:
                why = f"{what} has been read, and its arguments or options have changed"
                if differing == {None} and not subscribed and was.name not in changes.drop:
                    changes.contents.moved[new] = (
                        f"{why}. Bind what is new under another name, or pass drop=[{own!r}] to "
                        "give up its position"
                    )
                    return True
                changes.lose(why, own, was.name, cure="Bind it under another name")
                return False
        gone, names = f"{what} is gone, and", (own, was.name) if now else (was.name,)
        if subscribed:
            changes.lose(f"{gone} its stream may hold values that were not taken", *names)
        if mode == "replace":
            changes.lose(f"{gone} its records are in a draft until the job ends", *names)
        waiting = sum(len(engine["pending"].get(name, ())) for engine in changes.engines(was))
        waiting += sum(n for one in self._unwritten(was) if one[1] == name for n, _ in one[4])
        if waiting:
            cure = "Resume the old graph first"
            changes.lose(f"{gone} {waiting:,} of its records wait", *names, cure=cure)
        return False
