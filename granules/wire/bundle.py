"""Pickling the code of a job or of a call, in the host, as it is at that moment."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Final

from granules.model.task import Task
from granules.wire.arrays import Region
from granules.wire.code import Collector, Describer, Pickler, token_of
from granules.wire.script import Definitions, Script
from granules.wire.state import class_body, is_stateless

FEW: Final = 64
"""Past this many instances, classes that hold no state are loaded once on each node."""

MOST_COPIED: Final = 256 << 20
"""The bytes of classes, and of their globals, that a stage's instances may hold as copies."""


def class_names(classes: Iterable[type]) -> dict[str, Any]:
    """The classes whose names are their own. The module is left out, as a script's may change."""
    classes = list(classes)
    counts = Counter(cls.__qualname__ for cls in classes)
    return {f"class {cls.__qualname__}": cls for cls in classes if counts[cls.__qualname__] == 1}


class Bundle:
    """The code of one job. It keeps the job's classes and shared arrays alive."""

    def __init__(self, shared: Mapping[bytes, Region]) -> None:
        self.shared = shared
        self.classes: set[type] = set()
        self.arrays: list[Any] = []
        self._modules: dict[int, str] = {}
        self._borrowers: set[int] = set()

    def dumps(self, value: Any) -> bytes:
        """A pickle that can be loaded wherever the `definitions` are."""
        return self._dumps(Collector, value)[0]

    def task(self, task: Any, stage: int, instances: int) -> bytes:
        """A pickle for `load_task`. As a rule it brings its classes, so each copy has its own."""
        data, met = self._task(Describer, task)
        if met.classes and instances > 1:
            borrows = instances > FEW and is_stateless(met.classes, met.functions)
            if not borrows and len(data) * instances > MOST_COPIED:
                borrows = (
                    len(self._dumps(Describer, list(met.classes))[0]) * instances > MOST_COPIED
                )
            if borrows:
                self._borrowers.add(stage)
                return self._task(Collector, task)[0]
        return data

    def definitions(self) -> Definitions:
        """All the classes met so far. A value seldom needs a task's, so those are apart."""
        pickles: dict[bytes, bytes] = {}
        while left := [cls for cls in self.classes if token_of(cls) not in pickles]:
            part = [cls for cls in left if not issubclass(cls, Task)] or left
            data, met = self._dumps(Describer, part)
            pickles = dict.fromkeys(map(token_of, met.classes), data) | pickles
        names = {name: token_of(cls) for name, cls in class_names(self.classes).items()}
        return Definitions(pickles, names, frozenset(self._borrowers))

    def _task(self, kind: type[Collector | Describer], task: Any) -> tuple[bytes, Pickler]:
        copied = [c for c in type(task).__mro__ if kind is Describer and Pickler.is_by_value(c)]
        body = class_body(task, copied)
        try:
            return self._dumps(kind, (task, body), True)
        except Exception:  # what an imported class holds need not travel
            body = {name: value for name, value in body.items() if self._can_travel(value)}
            return self._dumps(kind, (task, body), True)

    def _can_travel(self, value: Any) -> bool:
        try:
            Describer(shared=self.shared).dumps(value)
        except Exception:
            return False
        return True

    def _dumps(
        self, kind: type[Collector | Describer], value: Any, code: bool = False
    ) -> tuple[bytes, Pickler]:
        pickler = kind(shared=self.shared)
        pickler.modules, pickler.is_code = self._modules, code or kind is Describer
        data = pickler.dumps(value)
        self.classes |= pickler.classes
        self.arrays += pickler.used
        return data, pickler


def load_task(data: bytes, job: Script, stage: int) -> tuple[Any, Script, list[str]]:
    """An instance's task, its copy of the script, and the attributes that are from a class body."""
    script = Script(job.definitions, job if stage in job.definitions.borrowers else None)
    task, body = script.loads(data)
    if body:
        vars(task).update(body)
    return task, script, list(body)
