"""Pickling the code of a job or of a call, in the host, as it is at that moment."""

import os
import pickle
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, Final

from granules.model.task import Task
from granules.wire.arrays import Region
from granules.wire.code import Collector, Describer, Pickler, Witness, token_of
from granules.wire.script import Definitions, Script, load_call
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


class CallPickler(Pickler):
    """Pickles a call of the executor, which has the script's classes as they are now."""

    def __init__(
        self,
        known: Container[type],
        shared: Mapping[bytes, Region],
        on_buffer: Callable[[pickle.PickleBuffer], object],
    ) -> None:
        super().__init__(known, shared, on_buffer)
        self.on_buffer = on_buffer

    def dumps(self, value: Any) -> bytes:
        data, buffers, met = self._dumps(Collector, value)
        key, pickles = None, dict[bytes, bytes]()
        if met.classes:
            key, pickles = _stateless_definitions(frozenset(met.classes), self.shared or {})
            if key is None:
                data, buffers, met = self._dumps(Describer, value)
                pickles = dict.fromkeys(map(token_of, met.classes), pickle.dumps(None))
        self.used = [*met.used, *met.classes]
        if not met.classes:
            for buffer in buffers:
                self.on_buffer(buffer)
            return data
        return super().dumps(_Call(data, buffers, pickles, key))

    def _dumps(
        self, kind: type[Collector | Describer], value: Any
    ) -> tuple[bytes, list[pickle.PickleBuffer], Pickler]:
        buffers: list[pickle.PickleBuffer] = []
        pickler = kind((), self.shared, buffers.append)
        pickler.is_code = True
        return pickler.dumps(value), buffers, pickler


class _Call:
    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __reduce__(self) -> Any:
        return load_call, self.arguments


_stateless: dict[frozenset[type], tuple[Witness, bytes, dict[bytes, bytes]]] = {}


def _stateless_definitions(
    classes: frozenset[type], shared: Mapping[bytes, Region]
) -> tuple[bytes | None, dict[bytes, bytes]]:
    """A key and pickles for classes that calls can share, which saves 0.5 ms for each of those."""
    if (kept := _stateless.get(classes)) is None or not kept[0].holds():
        met = Describer(shared=shared)
        data = met.dumps(list(classes))
        if not is_stateless(met.classes, met.functions):
            return None, {}
        if len(_stateless) >= 64:
            _stateless.clear()
        pickles = dict.fromkeys(map(token_of, met.classes), data)
        kept = _stateless[classes] = Witness(met), os.urandom(12), pickles
    return kept[1:]
