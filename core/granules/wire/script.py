"""A copy of the script's classes and globals, as a node has one for each instance and call.

A class that cannot be imported goes by a token, the same in every process. The token stands for the
class in the copy that is current: that of the instance which this thread is running. So two jobs
have each its own `RATE`, and yet a `Point` that one publishes is a `Point` to the other.
"""

from __future__ import annotations

import gc
import inspect
import pickle
import threading
from collections import deque
from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import Any, Final, NamedTuple
from weakref import WeakValueDictionary

from granules.plugin.system import MainLock

KEPT: Final = 256 << 10
"""Definitions up to this size outlast their job for a while, as what it published may wait."""

GARBAGE: Final = 128 << 20
"""Only the collector frees a class and its globals, so it runs when this much has been loaded."""


class Definitions(NamedTuple):
    """The classes of a job, which every node gets, and loads only when a value needs one."""

    pickles: Mapping[bytes, bytes] = {}  # by token; many classes are in one pickle
    names: Mapping[str, bytes] = {}  # the tokens of those that a checkpoint can name
    borrowers: frozenset[int] = frozenset()  # stages whose instances use their job's copy


class _Running(threading.local):
    script: Script | None = None  # that has been entered
    worker: Any = None  # of a node's pool; its `item` may have a `script`


running = _Running()
_loaded = 0
_definers: WeakValueDictionary[bytes, Script] = WeakValueDictionary()
_owners: WeakValueDictionary[int, Script] = WeakValueDictionary()  # by the id of their globals
_recent: deque[Script] = deque(maxlen=64)


def current() -> Script | None:
    if running.script is not None:
        return running.script
    if running.worker is not None:
        return getattr(running.worker.item, "script", None)
    frame = inspect.currentframe() if _owners else None  # a task may have started this thread
    while frame is not None:
        if (script := _owners.get(id(frame.f_globals))) is not None:
            return script
        frame = frame.f_back
    return None


def definer(token: bytes) -> Script | None:
    """The copy to fall back on, for a class that the current one does not know."""
    return _definers.get(token)


class Script:
    """With a `lender`, it has the globals of its own functions, but the lender's classes."""

    __slots__ = (
        "__weakref__", "classes", "definitions", "functions", "globals", "lender", "lock", "spare",
        "watches",
    )  # fmt: skip

    def __init__(self, definitions: Definitions, lender: Script | None = None) -> None:
        self.definitions, self.lender = definitions, lender
        self.classes: dict[bytes, type] = {}
        self.globals: dict[str, dict[str, Any]] = {}  # by module
        self.functions: list[FunctionType] = []
        self.lock = MainLock()
        self.spare: Script | None = None
        self.watches: dict[int, Any] = {}  # by stage, for checkpoints

    def announce(self) -> None:
        """Lets the other jobs of this node take values of these classes."""
        pickles = self.definitions.pickles
        small = {token: data for token, data in pickles.items() if len(data) <= KEPT}
        _definers.update(dict.fromkeys(pickles.keys() - small.keys(), self))
        if small:
            _recent.append(spare := Script(Definitions(small)))
            self.spare = spare
            _definers.update(dict.fromkeys(small, spare))

    def loads(self, data: bytes, buffers: Iterable[Any] = ()) -> Any:
        global _loaded
        if _loaded > GARBAGE:
            _loaded = 0
            gc.collect()
        with self.lock:
            before = len(self.classes)
            value = self.call(pickle.loads, data, buffers=buffers)
            if len(self.classes) > before and len(data) > KEPT:
                _loaded += len(data)
            return value

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Calls a function with this copy as the current one."""
        before, running.script = running.script, self
        try:
            return function(*args, **kwargs)
        finally:
            running.script = before

    def find(self, token: bytes) -> type | None:
        if self.lender is not None and token in self.definitions.pickles:
            return self.lender.find(token)
        with self.lock:
            if token not in self.classes and token in self.definitions.pickles:
                self.loads(self.definitions.pickles[token])
            return self.classes.get(token)

    def module(self, name: str, first: dict[str, Any]) -> dict[str, Any]:
        """The globals of a module, which are `first` if it has none yet."""
        found = self.globals.setdefault(name, first)
        _owners[id(found)] = self
        return found

    def names(self) -> dict[str, Any]:
        """What a checkpoint calls its classes."""
        return {name: ClassIn(self, token) for name, token in self.definitions.names.items()}


class ClassIn(NamedTuple):
    """A class that need not have been loaded. Where an instance is running, it is that one's."""

    script: Script
    token: bytes

    def resolve(self) -> type | None:
        return (current() or self.script).find(self.token) or self.script.find(self.token)
