"""Pickling for code that cannot be imported: classes of scripts, notebooks and closures.

cloudpickle sends such a class by value, and fills it in again wherever it is loaded. That costs
100 microseconds a message and, when an instance comes back, overwrites the host's own class with
stale globals. So each such class gets a token here. A job sends its classes once, to every node,
and after that the token stands for the class. A class is never filled in at home.
"""

import io
import marshal
import os
import pickle
import sys
from collections.abc import Callable, Container, Mapping
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import cloudpickle

from granules.model.errors import GranulesError

_classes: WeakValueDictionary[bytes, type] = WeakValueDictionary()
_tokens: WeakKeyDictionary[type, bytes] = WeakKeyDictionary()
_pickles: WeakKeyDictionary[type, bytes] = WeakKeyDictionary()
_foreign: WeakSet[type] = WeakSet()
_blank: WeakSet[type] = WeakSet()

defined: WeakSet[type] = WeakSet()
"""On a node, the classes that came with a job, and that all ranks therefore know."""

beside_host = False
"""Whether a node is a thread of the host, whose script may since have redefined a class."""

arrays: dict[bytes, Any] = {}
"""On a node, the shared arrays, by token."""


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends `known` classes and `shared` arrays (tokens by `id`) as their tokens.

    The arrays that it met are kept in `used`.
    """

    def __init__(
        self,
        known: Container[type] = (),
        shared: Mapping[int, bytes] | None = None,
        on_buffer: Callable[[pickle.PickleBuffer], object] | None = None,
    ) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, protocol=5, buffer_callback=on_buffer)
        self.known, self.shared = known, shared or {}
        self.used: list[Any] = []

    def dumps(self, value: Any) -> bytes:
        self.dump(value)
        return self.file.getvalue()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type):
            if obj in self.known:
                return _lookup, (_tokens[obj],)
            if type(self) is Pickler and obj in _pickles:
                return _bind, (_tokens[obj], _pickles[obj])
            reduced = super().reducer_override(obj)
            if reduced is NotImplemented or len(reduced) < 6:
                return reduced
            token = _tokens.setdefault(obj, os.urandom(12))
            _classes[token] = obj
            return self.by_value(obj, token, reduced)
        if type(obj) is CodeType:  # cloudpickle would drop the file name, which tracebacks need
            return marshal.loads, (marshal.dumps(obj),)
        if (numpy := sys.modules.get("numpy")) and type(obj) is getattr(numpy, "ndarray", None):
            if id(obj) in self.shared:
                self.used.append(obj)
                return _array, (self.shared[id(obj)],)
            # As they are, these would arrive read-only, or in another byte order.
            if not obj.flags.writeable or not (obj.dtype.isnative or obj.flags.forc):
                return obj.copy(order="K").__reduce_ex__(5)
        return super().reducer_override(obj)

    def by_value(self, cls: type, token: bytes, reduced: tuple[Any, ...]) -> Any:
        """A value's class goes with it, pickled once and loaded only where it is new."""
        inner = _Describer(self.known, self.shared)
        data = inner.dumps(cls)
        self.used += inner.used
        if not inner.used and not self.known:
            _pickles[cls] = data
        return _bind, (token, data)


class _Describer(Pickler):
    def by_value(self, cls: type, token: bytes, reduced: tuple[Any, ...]) -> Any:
        return describe_class(token, reduced)


def describe_class(token: bytes, reduced: tuple[Any, ...]) -> Any:
    """cloudpickle's recipe for a class, made to leave a known class alone.

    Stored checkpoints refer to `_make` and `_fill`: they must stay where they are.
    """
    make, args, state, _, _, fill = reduced
    return _make, (token, make, args), (fill, state), None, None, _fill


class _Collector(Pickler):
    classes: set[type]

    def by_value(self, cls: type, token: bytes, reduced: tuple[Any, ...]) -> Any:
        self.classes.add(cls)
        return _lookup, (token,)


class _Definer(_Describer):
    classes: set[type]

    def by_value(self, cls: type, token: bytes, reduced: tuple[Any, ...]) -> Any:
        self.classes.add(cls)
        return (*super().by_value(cls, token, reduced)[:5], _define)


class Bundle:
    """The code of one job. It keeps the job's classes and shared arrays alive."""

    def __init__(self, shared: Mapping[int, bytes]) -> None:
        self.shared = shared
        self.classes: set[type] = set()
        self.arrays: list[Any] = []

    def dumps(self, value: Any) -> bytes:
        """A pickle that can be loaded wherever `definitions` has been."""
        return self._dumps(_Collector, value)

    def definitions(self) -> bytes:
        """A pickle of all the classes met so far. Whoever loads it must keep the result."""
        while True:  # a class may bring others with it, and the result must hold those too
            classes = list(self.classes)
            data = self._dumps(_Definer, classes)
            if len(classes) == len(self.classes):
                return data

    def _dumps(self, kind: type[_Collector | _Definer], value: Any) -> bytes:
        pickler = kind(shared=self.shared)
        pickler.classes = self.classes
        data = pickler.dumps(value)
        self.arrays += pickler.used
        return data


def travels_by_name(data: bytes) -> bool:
    """Whether a plain pickle of the host's means the same on a node, and has no shared array."""
    by_value = cloudpickle.list_registry_pickle_by_value()
    return not by_value and b"__main__" not in data and b"numpy" not in data


def class_of(token: bytes) -> type | None:
    return _classes.get(token)


def _lookup(token: bytes) -> type:
    if (cls := _classes.get(token)) is None:
        raise GranulesError("a value's class belongs to a job that has ended")
    return cls


def _bind(token: bytes, data: bytes) -> Any:
    cls = _classes.get(token)
    return pickle.loads(data) if cls is None or cls in _blank else cls


def _array(token: bytes) -> Any:
    return arrays[token]


def _make(token: bytes, make: Callable[..., type], args: tuple[Any, ...]) -> type:
    if (cls := _classes.get(token)) is None:
        cls = make(*args)
        _blank.add(cls)
        _foreign.add(cls)
        _tokens[cls], _classes[token] = token, cls
    return cls


def _fill(cls: type, how: tuple[Callable[[type, Any], object], Any]) -> None:
    if cls in _blank:
        how[0](cls, how[1])
        _blank.discard(cls)


def _define(cls: type, how: tuple[Callable[[type, Any], object], Any]) -> None:
    global beside_host
    if cls in _foreign:  # filled in for each job: the globals that it uses may have changed
        how[0](cls, how[1])
        _blank.discard(cls)
    else:
        beside_host = True
    defined.add(cls)
