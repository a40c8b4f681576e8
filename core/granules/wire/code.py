"""Pickling for code that cannot be imported: classes of scripts, notebooks and closures.

cloudpickle sends such a class by value, and fills it in again wherever it is loaded. That costs
100 microseconds a message and, when an instance comes back, overwrites the host's own class with
stale globals. So each such class gets a token here. A job sends its classes once, to every node,
and after that the token stands for the class: the host's own, or that of a node's current `Script`.

Stored checkpoints refer to `_make`, `_fill`, `_module`, `_attach`, `_cached` and `_retiree`, which
must stay.
"""

import io
import marshal
import os
import pickle
import pkgutil
import sys
from collections.abc import Callable, Container, Mapping
from functools import cached_property, lru_cache
from operator import is_
from types import CodeType, FunctionType, ModuleType
from typing import Any, Final
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import cloudpickle

from granules.model.errors import GranulesError
from granules.wire import arrays, generators, tables
from granules.wire.script import Script, current, definer
from granules.wire.state import global_data

_CACHED: Final = type(lru_cache(id))
_TRACKER: Final = -2  # the argument by which cloudpickle would find an earlier copy of a class

_LIBRARIES: Final = frozenset({"cloudpickle", "granules", "numpy", "pandas", "pyarrow"})

_by_name: dict[
    int, Any
] = {}  # by id, what is theirs and can be imported, which is slow to find out
_classes: WeakValueDictionary[bytes, type] = WeakValueDictionary()  # those of no `Script`
_tokens: WeakKeyDictionary[type, bytes] = WeakKeyDictionary()
_pickles: dict[type, tuple["Witness", bytes]] = {}
_blank: WeakSet[type] = WeakSet()
_retired: WeakKeyDictionary[type, tuple[str, int]] = WeakKeyDictionary()
_retirees: WeakValueDictionary[tuple[str, int], type] = WeakValueDictionary()

defined: WeakSet[type] = WeakSet()
"""On a node, the classes that came with a job, and that all ranks therefore know."""


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends `known` classes as their tokens, and arrays in `shared` memory as their places.

    With `shared`, even if it is empty, a writable memory map goes as a part of its file.
    """

    is_code = False
    """Whether generators that were not seeded arrive as new ones."""

    compacts = True
    """Whether a slice of an Arrow table that is not `shared` is copied, to leave out the rest."""

    modules: dict[int, str] | None = None
    """Names for the globals of functions, by `id`. With them, a `Script` has one copy of each."""

    def __init__(
        self,
        known: Container[type] = (),
        shared: Mapping[bytes, arrays.Region] | None = None,
        on_buffer: Callable[[pickle.PickleBuffer], object] | None = None,
    ) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, protocol=5, buffer_callback=on_buffer)
        self.known, self.shared = known, shared
        self.used: list[Any] = []  # the shared arrays that it met
        self.classes: set[type] = set()  # those that it met that cannot be imported
        self.functions: list[FunctionType] = []  # likewise

    @staticmethod
    def is_by_value(kind: type) -> bool:
        reduced = cloudpickle.Pickler(io.BytesIO()).reducer_override(kind)
        return reduced is not NotImplemented and len(reduced) == 6

    def dumps(self, value: Any) -> bytes:
        self.dump(value)
        return self.file.getvalue()

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in _by_name:
            return NotImplemented
        kind = type(obj)
        if kind is FunctionType or issubclass(kind, type):
            reduced = (
                self._reduce_function(obj) if kind is FunctionType else self._reduce_class(obj)
            )
            if reduced is NotImplemented and str(obj.__module__).partition(".")[0] in _LIBRARIES:
                _by_name[id(obj)] = obj
            return reduced
        if kind is CodeType:  # cloudpickle would drop the file name, which tracebacks need
            return marshal.loads, (marshal.dumps(obj),)
        if kind is cached_property:  # on Python 3.11 it holds a lock
            return kind, (obj.func,), {"attrname": obj.attrname}
        if kind is _CACHED and (obj.__module__ == "__main__" or "<locals>" in obj.__qualname__):
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        if (special := _special.get(kind)) is None:
            if len(_special) > 1000:
                _special.clear()
            special = _special[kind] = _is_special(kind)
        return self._reduce_special(obj) if special else NotImplemented

    def by_value(self, cls: type, token: bytes, reduced: tuple[Any, ...]) -> Any:
        """A value's class goes with it, pickled once and loaded only where it is new."""
        inner = Describer(self.known, self.shared)
        data = inner.dumps(cls)
        self.used += inner.used
        if not inner.used and not self.known:
            if len(_pickles) >= 64:
                _pickles.clear()
            _pickles[cls] = Witness(inner), data
        return _bind, (token, data)

    def by_place(self, obj: Any, place: arrays.Place) -> Any:
        self.used.append(obj)
        return arrays.Place.resolve, (place,)

    def by_file(self, array: Any, root: Any) -> Any:
        return arrays.reduce_map(array, root)

    def module_of(self, function: FunctionType) -> str | None:
        """The name of a function's globals, which is the same in a host that resumes the job."""
        if (modules := self.modules) is None:
            return None
        found = function.__globals__
        if id(found) not in modules:
            name = str(found.get("__name__"))
            if getattr(sys.modules.get(name), "__dict__", None) is not found:
                name += f" {sum(other.startswith(f'{name} ') for other in modules.values())}"
            modules[id(found)] = name
        return modules[id(found)]

    def _reduce_class(self, cls: type) -> Any:
        if cls in self.known:
            return _lookup, (_tokens[cls],)
        if _retired and cls in _retired:
            return _retiree, _retired[cls]
        if type(self) is Pickler and (kept := _pickles.get(cls)) and kept[0].holds():
            return _bind, (_tokens[cls], kept[1])
        if type(self) is Collector and cls in _tokens and cls.__module__ == "__main__":
            reduced = ()  # it needs no recipe
        elif (reduced := super().reducer_override(cls)) is NotImplemented or len(reduced) < 6:
            return reduced
        if cls not in _tokens:
            _classes[_tokens.setdefault(cls, os.urandom(12))] = cls
        self.classes.add(cls)
        return self.by_value(cls, _tokens[cls], reduced)

    def _reduce_function(self, function: FunctionType) -> Any:
        if (reduced := super().reducer_override(function)) is NotImplemented:
            return reduced
        self.functions.append(function)
        if (module := self.module_of(function)) is None:
            return reduced
        make, (code, first, *rest), state, _, _, fill = reduced
        return make, (code, _Globals(module, first), *rest), (fill, state), None, None, _attach

    def _reduce_special(self, obj: Any) -> Any:
        if self.shared and (place := arrays.locate(obj, self.shared)):
            return self.by_place(obj, place)
        if arrays.is_array(obj):
            if self.shared is not None and (root := arrays.written_map(obj)) is not None:
                return self.by_file(obj, root)
            return arrays.reduce_copy(obj)
        if self.shared and (table := arrays.shared_table(obj, self.shared)):
            return table
        if self.compacts and (rows := tables.reduce_arrow(obj, self.shared or {})):
            return rows
        reduced = generators.reduce_global(obj)
        return reduced or (self.is_code and generators.reduce_unseeded(obj)) or NotImplemented


_special: dict[type, bool] = {}


def _is_special(kind: type) -> bool:
    """Whether a type may be an array, a table, a buffer or a random generator."""
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    return not packages.isdisjoint(("numpy", "random", "pyarrow", "polars"))


class Describer(Pickler):
    """Its pickle holds the classes themselves."""

    def by_value(self, cls: type, token: bytes, reduced: tuple[Any, ...]) -> Any:
        return describe_class(token, reduced)


class Collector(Pickler):
    """Its pickle holds only the tokens of classes."""

    def by_value(self, cls: type, token: bytes, reduced: tuple[Any, ...]) -> Any:
        return _lookup, (token,)


class Witness:
    """Tells whether any attribute or global of the code in a pickle has been assigned since."""

    def __init__(self, met: Pickler) -> None:
        self.classes = list(met.classes)
        self.globals = [(f.__globals__, name) for f in met.functions for name in global_data(f)]
        self.cells = [cell for f in met.functions for cell in f.__closure__ or ()]
        self.values = self._values()

    def holds(self) -> bool:
        now = self._values()
        return len(now) == len(self.values) and all(map(is_, now, self.values))

    def _values(self) -> list[Any]:
        found = [module.get(name) for module, name in self.globals]
        for cls in self.classes:
            found += vars(cls).values()
        try:
            return found + [cell.cell_contents for cell in self.cells]
        except ValueError:  # one is empty, so nothing can be said
            return [object()]


class _Globals:
    def __init__(self, module: str, first: dict[str, Any]) -> None:
        self.module, self.first = module, first

    def __reduce__(self) -> Any:
        return _module, (self.module, self.first)


def describe_class(token: bytes, reduced: tuple[Any, ...]) -> Any:
    """cloudpickle's recipe for a class, made to leave a known class alone."""
    make, args, state, _, _, fill = reduced
    if (slots := state[0].get("__slots__")) and len(args) == 6:
        args = (*args[:3], args[3] | {"__slots__": _slots(slots, args[2])}, *args[4:])
    return _make, (token, make, args), (fill, state), None, None, _fill


def _slots(slots: Any, bases: tuple[type, ...]) -> list[str]:
    """cloudpickle's copy of a class has none, so the host could not load that copy's objects.

    The copy keeps a `__dict__` beside them, which the objects in older checkpoints need.
    """
    names = [slots] if isinstance(slots, str) else list(slots)
    lacking = [
        name
        for name, offset in [("__dict__", "__dictoffset__"), ("__weakref__", "__weakrefoffset__")]
        if not any(getattr(base, offset) or Pickler.is_by_value(base) for base in bases)
    ]
    return [name for name in names if name not in ("__dict__", "__weakref__")] + lacking


def travels_by_name(data: bytes) -> bool:
    """Whether a plain pickle of the host's means the same on a node, and has nothing shared."""
    words = b"__main__", b"numpy", b"random", b"pyarrow", b"polars"
    return not cloudpickle.list_registry_pickle_by_value() and not any(w in data for w in words)


def retire(module: ModuleType, version: int) -> None:
    """Notes that `version` replaces a module, whose classes the running jobs go on sending."""
    for cls in list(vars(module).values()):
        if issubclass(type(cls), type) and cls.__module__ == module.__name__:
            _retired[cls] = key = f"{cls.__module__}:{cls.__qualname__}", version
            _retirees[key] = cls


def _retiree(name: str, version: int) -> Any:
    old = _retirees.get((name, version)) if current() else None
    return old or pkgutil.resolve_name(name)


def has_classes(data: bytes) -> bool:
    """Whether a pickle of a `Collector` may name a class by its token."""
    return b"_lookup" in data


def adopt(value: Any, script: Script) -> Any:
    """A copy of a value, made of a script's own classes."""
    return script.loads(Pickler().dumps(value))


def token_of(cls: type) -> bytes:
    return _tokens[cls]


def any_token(cls: type) -> bytes | None:
    return _tokens.get(cls)


def class_of(token: bytes) -> type | None:
    """The current script's class, or the host's own where no script is current."""
    script = current()
    return _classes.get(token) if script is None else script.find(token)


def _lookup(token: bytes) -> type:
    if (cls := class_of(token)) is None:
        other = definer(token)
        if (cls := other.find(token) if other else _classes.get(token)) is None:
            raise GranulesError("a value's class belongs to a job that has ended")
    return cls


def _bind(token: bytes, data: bytes) -> Any:
    cls = class_of(token)
    return pickle.loads(data) if cls is None or cls in _blank else cls


def _make(token: bytes, make: Callable[..., type], args: tuple[Any, ...]) -> type:
    script = current()
    if script is not None and script.lender is not None and token in script.definitions.pickles:
        return _lookup(token)
    classes = _classes if script is None else script.classes
    if (cls := classes.get(token)) is None:
        cls = make(*args[:_TRACKER], None, *args[_TRACKER + 1 :])
        _blank.add(cls)
        _tokens[cls], classes[token] = token, cls
        if script is not None and token in script.definitions.pickles:
            defined.add(cls)
    return cls


def _fill(cls: type, how: tuple[Callable[[type, Any], object], Any]) -> None:
    if cls in _blank:
        how[0](cls, how[1])
        _blank.discard(cls)


def _cached(function: Any, options: dict[str, Any]) -> Any:
    return lru_cache(**options)(function)


def _module(name: str, first: dict[str, Any]) -> dict[str, Any]:
    script = current()
    return first if script is None else script.module(name, first)


def _attach(function: FunctionType, how: tuple[Callable[[Any, Any], object], Any]) -> None:
    """Fills a function in. Of the globals that it brings, those that are there already stay."""
    fill, (own, slots) = how
    there = function.__globals__
    slots["__globals__"] = {n: v for n, v in slots["__globals__"].items() if n not in there}
    fill(function, (own, slots))
    if (script := current()) is not None:
        script.functions.append(function)
