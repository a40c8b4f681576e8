"""The code of a job or of a call: the host pickles it as it is then, and a node loads copies.

For the executor, a function and each argument are packed apart, so what repeats is packed once. A
packed value is an encoded one, with blocks attached in place of any buffers.
"""

import os
import pickle
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Final, TypeAlias

from granules.model.task import Task
from granules.wire.arrays import Region, locate, written_map
from granules.wire.code import Collector, Describer, Pickler, Witness, token_of
from granules.wire.codec import (
    ATTACHED,
    LARGE,
    PLAIN,
    Encoded,
    attach,
    copy,
    decode,
    encode,
    is_tagged,
)
from granules.wire.script import Definitions, Script, running
from granules.wire.state import class_body, holds_nothing, is_constant, is_library, is_stateless

PickledTask: TypeAlias = Sequence[Any]
"""A pickle, and then its large buffers. In the host those still share the task's memory."""

FEW: Final = 64
"""Past this many instances, classes that hold no state are loaded once on each node."""

MOST_COPIED: Final = 256 << 20
"""The bytes of classes, and of their globals, that a stage's instances may hold as copies."""

MOST_KEPT: Final = 64
"""How many sets of stateless classes the host keeps pickled, and a node keeps loaded."""

BATCH_SECONDS: Final = 0.004
"""How long a batch should take: some forty times what it costs to send one and get its results."""

_IDENTITY: Final[Sequence[str]] = "__name__", "__package__", "__file__"
_stateless: dict[frozenset[type], tuple[Witness, bytes, dict[bytes, bytes]]] = {}
_lenders: dict[bytes, Script] = {}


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

    def task(self, task: Any, stage: int, instances: int) -> PickledTask:
        """What `load_task` takes. As a rule it brings its classes, so each copy has its own."""
        pickled, met = self._task(Describer, task)
        if met.classes and instances > 1:
            borrows = instances > FEW and is_stateless(met.classes, met.functions)
            if not borrows and sum(map(len, pickled)) * instances > MOST_COPIED:
                borrows = (
                    len(self._dumps(Describer, list(met.classes))[0]) * instances > MOST_COPIED
                )
            if borrows:
                self._borrowers.add(stage)
                return self._task(Collector, task)[0]
        return pickled

    def definitions(self) -> Definitions:
        """All the classes met so far. A value seldom needs a task's, so those are apart."""
        pickles: dict[bytes, bytes] = {}
        if not self.classes:
            return Definitions()
        while left := [cls for cls in self.classes if token_of(cls) not in pickles]:
            part = [cls for cls in left if not issubclass(cls, Task)] or left
            data, met = self._dumps(Describer, part)
            pickles = dict.fromkeys(map(token_of, met.classes), data) | pickles
        names = {name: token_of(cls) for name, cls in class_names(self.classes).items()}
        return Definitions(pickles, names, frozenset(self._borrowers))

    def _task(self, kind: type[Collector | Describer], task: Any) -> tuple[PickledTask, Pickler]:
        own = [cls for cls in type(task).__mro__ if not is_library(cls)]
        copied = [cls for cls in own if kind is Describer and Pickler.is_by_value(cls)]
        body = class_body(task, copied)
        try:
            return self._dumps_apart(kind, (task, body))
        except Exception:  # what an imported class holds need not travel
            body = {name: value for name, value in body.items() if self._can_travel(value)}
            return self._dumps_apart(kind, (task, body))

    def _dumps_apart(
        self, kind: type[Collector | Describer], value: Any
    ) -> tuple[PickledTask, Pickler]:
        buffers: list[Any] = []
        data, met = self._dumps(kind, value, large_to(buffers))
        return [data, *buffers], met

    def _can_travel(self, value: Any) -> bool:
        try:
            Describer(shared=self.shared).dumps(value)
        except Exception:
            return False
        return True

    def _dumps(
        self, kind: type[Collector | Describer], value: Any, on_buffer: Any = None
    ) -> tuple[bytes, Pickler]:
        pickler = kind((), self.shared, on_buffer)
        pickler.modules, pickler.is_code = self._modules, bool(on_buffer) or kind is Describer
        data = pickler.dumps(value)
        self.classes |= pickler.classes
        self.arrays += pickler.used
        return data, pickler


def large_to(buffers: list[Any]) -> Callable[[pickle.PickleBuffer], bool]:
    """A pickler's `buffer_callback`, which keeps the large ones out of the pickle."""

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes < LARGE:
            return True
        buffers.append(raw)
        return False

    return is_small


def load_task(
    pickled: PickledTask, job: Script, stage: int, last: bool
) -> tuple[Any, Script, list[str]]:
    """An instance's task, its copy of the script, and the attributes that are from a class body.

    The `last` instance of a node takes the buffers themselves.
    """
    script = Script(job.definitions, job if stage in job.definitions.borrowers else None)
    task, body = script.loads(pickled[0], [_own(one, last) for one in pickled[1:]])
    if body:
        vars(task).update(body)
    return task, script, list(body)


def _own(buffer: Any, last: bool) -> Any:
    return buffer if last and not memoryview(buffer).readonly else copy(buffer)


class Packer:
    """Packs the values of one `submit` or `map`, and keeps their classes and shared arrays alive.

    `keep` copies a buffer into a block. `modules` is that of the executor's initializer, if any.
    """

    def __init__(
        self,
        shared: Mapping[bytes, Region],
        keep: Callable[[Any], object],
        modules: dict[int, str] | None = None,
    ) -> None:
        self.shared, self.keep, self.initialized = shared, keep, modules is not None
        self.modules = {} if modules is None else modules
        self.classes: set[type] = set()
        self.arrays: list[Any] = []
        self.size = 0  # of the last value, in bytes
        self.stateless = True  # whether calls could share one copy of all the code so far
        self.definitions: Any = None  # packed: a key if calls may share them, and the classes
        self._met: Pickler | None = None

    def pack(self, value: Any) -> Any:
        """Captures a value as it is now."""
        plain = type(value).__name__ == "ndarray" and self._is_plain(value)
        encoded, size, buffers = encode(value, None if plain else self._pickler)
        if (met := self._met) is not None:
            self._met = None
            self.arrays += met.used
            self.stateless = self.stateless and is_stateless((), met.functions)
            if not met.classes <= self.classes:
                self._define(self.classes | met.classes)
        self.size = size
        return attach(encoded, [*map(self.keep, buffers)]) if buffers else encoded

    def _is_plain(self, array: Any) -> bool:
        """Whether it is an array of numbers in the host's own memory, which needs no pickle."""
        if type(array).__module__ != "numpy" or array.dtype.kind not in "biufc":
            return False
        return not (self.shared and locate(array, self.shared)) and written_map(array) is None

    def _pickler(self, on_buffer: Callable[[pickle.PickleBuffer], object]) -> Pickler:
        met = self._met = Collector((), self.shared, on_buffer)
        met.is_code, met.modules = True, self.modules
        return met

    def _define(self, classes: set[type]) -> None:
        """Classes that hold no state are pickled and loaded once, which saves 0.5 ms a call."""
        kept = None if self.initialized else _stateless.get(frozenset(classes))
        key: bytes | None
        if kept is not None and kept[0].holds():
            _, key, pickles = kept
        else:
            met = Describer(shared=self.shared)
            met.is_code, met.modules = True, self.modules
            data = met.dumps(list(classes))
            key, pickles = None, dict.fromkeys(map(token_of, met.classes), data)
            self.arrays += [*met.used, *met.classes]
            if not is_stateless(met.classes, met.functions):
                self.stateless = False
            elif not self.initialized:
                if len(_stateless) >= MOST_KEPT:
                    _stateless.clear()
                key = os.urandom(12)
                _stateless[frozenset(classes)] = Witness(met), key, pickles
        encoded, _, buffers = encode((key, pickles))
        self.classes, self.definitions = classes, attach(encoded, [*map(self.keep, buffers)])


def is_reusable(function: Any) -> bool:
    """Whether a callable has no data that a call could change. Its code is looked at apart."""
    if type(function) is partial:
        parts = function.func, *function.args, *function.keywords.values()
        return all(map(is_reusable, parts))
    return holds_nothing(function)


class Initialized:
    """What an executor's initializer has left in the script's globals, on one node."""

    def __init__(self, script: Script, function: Callable[..., object], args: Any) -> None:
        before = {module: dict(found) for module, found in script.globals.items()}
        function(*args)
        self.script = script
        self.names = [
            (module, name)
            for module, found in script.globals.items()
            for name, value in found.items()
            if not (name.startswith("__") and name.endswith("__"))
            and (value is not before.get(module, {}).get(name, self) or not is_constant(value))
        ]

    def values(self) -> list[Any]:
        return [self.script.globals[module].get(name) for module, name in self.names]

    def lend(self, script: Script) -> list[Any]:
        """Puts it into a call's copy of the script, and returns the values."""
        script.classes.update(self.script.classes)
        values = self.values()
        for (module, name), value in zip(self.names, values, strict=True):
            own = self.script.globals[module]
            first = {key: own[key] for key in _IDENTITY if key in own}
            script.module(module, first)[name] = value
        return values

    def take_back(self, script: Script, lent: list[Any]) -> None:
        """Keeps what a call has assigned to those globals."""
        for (module, name), value in zip(self.names, lent, strict=True):
            if (now := script.globals[module].get(name)) is not value:
                self.script.globals[module][name] = now


class Loader:
    """Gives calls their copies of the script, and their values. `open` gives a block's bytes."""

    def __init__(
        self, definitions: Any, open: Callable[[int], Any], initialized: Initialized | None = None
    ) -> None:
        self.open, self.initialized = open, initialized
        key, pickles = self.unpack(definitions) or (None, {})
        self.definitions, self.lender = Definitions(pickles), None
        if key is not None:
            if len(_lenders) >= MOST_KEPT:
                _lenders.clear()
            self.lender = _lenders.setdefault(key, Script(self.definitions))
        self.script: Script | None = None
        self.lent: list[Any] = []

    def unpack(self, value: Any) -> Any:
        if is_tagged(value, ATTACHED):
            return decode(value[1], map(self.open, value[2]))
        return decode(value)

    def begin(self) -> Script:
        """Makes a new copy of the script the current one of this worker."""
        self.end()
        script = self.script = running.worker.item.script = Script(self.definitions, self.lender)
        if self.initialized is not None:
            self.lent = self.initialized.lend(script)
        return script

    def end(self) -> None:
        if self.initialized is not None and self.script is not None:
            self.initialized.take_back(self.script, self.lent)
        self.script = None


def run_batch(
    loader: Loader,
    work: Sequence[Any],
    rows: deque[Any],
    results: list[Any],
    loaded: Callable[[], None],
) -> Iterator[Encoded]:
    """Calls a function on each row, and adds to `results`. It yields those that have buffers.

    `loaded` is called once what all the calls share has been loaded.

    Another thread may take rows from the right meanwhile, and results from the left. This loop is
    not compiled, so that such a thread gets the GIL between two calls of a function in C.
    """
    packed, spread, reusable, plain = work
    take, add, unpack = rows.popleft, results.append, loader.unpack
    function: Any = None
    if reusable:
        loader.begin()
        function = unpack(packed)
    loaded()
    while True:
        try:
            row = take()
        except IndexError:
            return
        if not reusable:
            loader.begin()
            function = unpack(packed)
        if spread:
            value = function(*(row if plain else map(unpack, row)))
        else:
            value = function(row if plain else unpack(row))
        if type(value) in PLAIN:
            add(value)
        elif (encoded := encode(value))[2]:
            yield encoded
        else:
            add(encoded[0])
