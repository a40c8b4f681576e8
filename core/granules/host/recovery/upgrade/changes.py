"""How a graph differs from a checkpoint's, and whose state may go."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

from granules.host.jobs.planner import Planner
from granules.host.recovery.format import Contents
from granules.host.recovery.identity.fingerprint import Fingerprint
from granules.host.recovery.identity.outline import Link, Outline, StageOutline
from granules.model.errors import CheckpointError, unknown
from granules.wire.saved import load_leniently


class Changes:
    """Stages are matched by name. `contents` is the new graph's."""

    def __init__(
        self,
        saved: Mapping[str, Any],
        contents: Contents,
        planner: Planner,
        fingerprint: Fingerprint,
    ) -> None:
        self.saved, self.contents, self.planner = saved, contents, planner
        self.store, self.fingerprint = contents.store, fingerprint
        self.then = fingerprint.as_of(saved["format"])
        self.old, self.new = Outline(saved["graph"]), Outline(self.then.facts)
        self.drop: set[str] = set()
        self.passing = False  # whether a refusal is for something that will soon be gone
        self._engines: dict[str, list[dict[str, Any]]] = {}

    def allow(self, drop: Collection[str], spent: Collection[str]) -> None:
        """A name in `drop` that is `spent` counts again only for a task that has changed again.

        So a program that keeps its `drop` loses that state once, and not at each start.
        """
        known = {link.name for link in self.old.routes} | self.old.stages.keys()
        known |= {f"{s.name}.{name}" for s in self.old.stages.values() for name in s.datasets}
        for name in drop:
            if name not in known and name not in spent and name not in self.new.stages:
                raise CheckpointError(f"drop names an {unknown('stage', name, known)}")
            if name in known and (name not in spent or self._changes_again(name)):
                self.drop.add(name)

    def is_needed(self) -> bool:
        stored = self.then.stored(self.store.folder)
        return bool(
            self.drop
            or self.saved["format"] == 1
            or any(self.saved[key] != stored[key] for key in ("graph", "datasets", "program"))
        )

    def pairs(self) -> list[tuple[StageOutline, StageOutline]]:
        """Each stage that both graphs have, as it was and as it is."""
        return [(self.old.stages[n], s) for n, s in self.new.stages.items() if n in self.old.stages]

    def records(self, stage: StageOutline) -> list[dict[str, Any]]:
        """Of an old stage, by index. A job's first checkpoint has none."""
        instances = self.saved["instances"]
        return [instances[stage.number, index] for index in range(stage.size if instances else 0)]

    def engines(self, stage: StageOutline) -> list[dict[str, Any]]:
        if stage.name not in self._engines:
            stored = (self.store.get_saved(record["engine"]) for record in self.records(stage))
            names = self.contents.names
            self._engines[stage.name] = [load_leniently(one, names)[0] for one in stored]
        return self._engines[stage.name]

    def model(self, was: StageOutline, now: StageOutline, index: int) -> int:
        """The old instance whose round and schedule a new one goes on with."""
        records = self.records(was)
        if was.size == now.size or (index < was.size and not records[index]["over"]):
            return index
        return next((other for other, record in enumerate(records) if not record["over"]), 0)

    def moves(self, link: Link) -> bool:
        """Whether an edge that both graphs have gives its messages to other instances now."""
        was, now = self.old.stages[link.target], self.new.stages[link.target]
        return was.size != now.size or self.old.routes[link] != self.new.routes[link]

    def aliases(self) -> dict[str, str]:
        """By its old name, each class that has another.

        A task's class is known by its stage. Any other is, if just one has gone and one has come
        with the same fields and methods.
        """
        was, now = self.saved["classes"], self.fingerprint.classes(self.planner.bundle.classes)
        gone, come = (
            {n: s for n, s in a.items() if n not in b} for a, b in [(was, now), (now, was)]
        )
        counts, named = Counter([*gone.values(), *come.values()]), {s: n for n, s in come.items()}
        step = {
            n: named[shape] for n, shape in gone.items() if shape in named and counts[shape] == 2
        }
        step |= {f"class {old.task}": f"class {new.task}" for old, new in self.pairs()}
        found = {
            old: new if new in now else step.get(new, "")
            for old, new in self.saved["aliases"].items()
        }
        return {old: new for old, new in (found | step).items() if new in now and old not in now}

    def lose(self, what: str, name: str, *others: str, cure: str = "") -> None:
        """Refuses, unless `drop` has one of the names."""
        if self.drop.isdisjoint((name, *others)):
            self.refuse(
                f"{what}. {cure + ', or pass' if cure else 'Pass'} drop=[{name!r}] to let that go"
            )

    def refuse(self, why: str) -> NoReturn:
        raise CheckpointError(
            f"the job in {self.store.folder} cannot be upgraded, and stays as it was: {why}",
            other_graph=True,
        )

    def _changes_again(self, name: str) -> bool:
        was, now = self.old.stages.get(name), self.new.stages.get(name)
        if was is None:
            return False
        return now is None or (was.task, was.starts) != (now.task, now.starts)
