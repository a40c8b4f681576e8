"""Pickles that outlast the host: the parts of a checkpoint that hold the user's values.

They must open in another process, so they hold no token. A class that came with the job is saved by
name, and comes back as the class of that name in the job that resumes. So do the objects that the
caller gives names. Stored checkpoints refer to functions here, which must stay.
"""

import io
import pickle
import pkgutil
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from types import CodeType, FunctionType
from typing import Any, Final, TypeAlias
from weakref import WeakKeyDictionary

from granules.model.errors import CheckpointError
from granules.wire.arrays import Place, as_subclass, is_array, locate, regions, shared_table
from granules.wire.code import Pickler, any_token, class_of, describe_class, travels_by_name
from granules.wire.script import ClassIn, Script

APART: Final = 64 << 10
"""Blocks of this size stay outside the pickle, so that one which has not changed is kept once."""

Saved: TypeAlias = tuple[bytes, Sequence[Any]]
"""A pickle, and its large blocks."""

_PYTHON: Final = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"
_loading = threading.local()
_frozen: WeakKeyDictionary[type, bytes] = WeakKeyDictionary()


class Saver(Pickler):
    """With `apart`, the large blocks still alias the value. The functions of a `script` stay its.

    `arrays` are all that it met, and `met` the names that it used.
    """

    def __init__(
        self, names: Mapping[str, Any], apart: bool = True, script: Script | None = None
    ) -> None:
        blocks: list[pickle.PickleBuffer] = []

        def in_band(block: pickle.PickleBuffer) -> bool:
            if not apart or block.raw().nbytes < APART:
                return True
            blocks.append(pickle.PickleBuffer(block.raw()))
            return False

        super().__init__(on_buffer=in_band)
        self.blocks = blocks
        self.names = {_key(value): name for name, value in names.items()}
        self.regions = regions if Place in map(type, names.values()) else {}
        self.compacts = not self.regions
        self.globals = {id(one): name for name, one in script.globals.items()} if script else {}
        self.arrays: list[Any] = []
        self.parts: set[int] = set()  # the plain arrays that subclasses were taken apart into
        self.met: set[str] = set()

    def save(self, value: Any) -> Saved:
        return self.dumps(value), self.blocks

    def module_of(self, function: FunctionType) -> str | None:
        return self.globals.get(id(function.__globals__))

    def reducer_override(self, obj: Any) -> Any:
        name = self.names.get(id(obj))
        if name is None and isinstance(obj, type):
            name = self.names.get(any_token(obj))
        elif name is None and self.regions:
            name = self.names.get(locate(obj, self.regions))
        if name is not None:
            self.met.add(name)
            return named, (name,)
        if self.regions and (table := shared_table(obj, self.regions)):
            return table
        reduced = super().reducer_override(obj)
        if type(obj) is CodeType:
            return code_of, (_PYTHON, reduced[1][0])
        if is_array(obj):
            if id(obj) not in self.parts:
                self.arrays.append(obj)
            if reduced is not NotImplemented and reduced[0] is as_subclass:
                self.parts.add(id(reduced[1][0]))
        return reduced

    def by_value(self, cls: type, token: bytes, reduced: tuple[Any, ...]) -> Any:
        return describe_class(token, reduced)


def _key(value: Any) -> object:
    if type(value) is ClassIn:
        return value.token
    return value if type(value) is Place else id(value)


class _Loader(pickle.Unpickler):
    """Follows a name that has moved since it was saved.

    A package says where to in `moved.MOVED`, by `"module"` or by `"module:Name"`.
    """

    def persistent_load(self, name: str) -> Any:
        return self.find_class(__name__, "named")(name)

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError):
            moved: dict[str, str] = {}
            with suppress(ImportError, AttributeError):
                moved = pkgutil.resolve_name(f"{module.partition('.')[0]}.moved:MOVED")
            if f"{module}:{name}" in moved:
                return pkgutil.resolve_name(moved[f"{module}:{name}"])
            if module in moved:
                return super().find_class(moved[module], name)
            raise


def load(saved: Saved, names: Mapping[str, Any]) -> Any:
    _loading.names = names
    try:
        return _Loader(io.BytesIO(saved[0]), buffers=saved[1]).load()
    finally:
        del _loading.names


class StandIn:
    """Takes the place of a class, or of a named object, that the graph no longer has.

    One of its objects has the saved attributes. Anything else that it held is in `parts`.
    """

    def __new__(cls, *parts: Any, **_: Any) -> "StandIn":
        new = super().__new__(cls)
        if parts:
            new.extend(parts)
        return new

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        for part in state if type(state) is tuple else (state,):
            if isinstance(part, dict):
                vars(self).update(part)
            elif part is not None:
                self.append(part)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.append((key, value))

    def append(self, part: Any) -> None:
        self.extend([part])

    def extend(self, parts: Iterable[Any]) -> None:
        vars(self).setdefault("parts", []).extend(parts)


class _Lenient(_Loader):
    """Gives a `StandIn` for each name that is missing. The host does not open a node's parts."""

    in_host = False

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, "named"):
            return lambda name: named(name) if name in _loading.names else self._stand_in(name)
        if self.in_host and module.startswith("granules.node."):
            return self._stand_in(name)
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError):
            return self._stand_in(name)

    @cached_property
    def missing(self) -> dict[str, type]:
        return {}

    def _stand_in(self, name: str) -> type:
        name = name.removeprefix("class ")
        return self.missing.setdefault(name, type(name, (StandIn,), {}))


def load_leniently(
    saved: Saved, names: Mapping[str, Any], in_host: bool = False
) -> tuple[Any, bool]:
    """As `load`, for an upgrade. It also says whether the value holds any `StandIn`."""
    loader = _Lenient(io.BytesIO(saved[0]), buffers=saved[1])
    loader.in_host, _loading.names = in_host, names
    try:
        return loader.load(), bool(loader.missing)
    finally:
        del _loading.names


def stand_ins(saver: Saver) -> list[str]:
    """What those in its pickle stand for."""
    names = sorted(cls.__qualname__ for cls in saver.classes if issubclass(cls, StandIn))
    return [name if " " in name else f"class {name}" for name in names]


def freeze(value: Any) -> bytes:
    """A value that any job may `load`. Its classes go with it, unless that job has their names."""
    with suppress(Exception):  # what the next try will explain
        if travels_by_name(data := pickle.dumps(value, 5)):
            return data
    return _Freezer({}, apart=False).dumps(value)


class _Freezer(Saver):
    def by_value(self, cls: type, token: bytes, reduced: tuple[Any, ...]) -> Any:
        whole = _frozen.get(cls) or _frozen.setdefault(cls, Saver({}, apart=False).dumps(cls))
        return class_named, (token, f"class {cls.__qualname__}", whole)


def class_named(token: bytes, name: str, whole: bytes) -> Any:
    return class_of(token) or (named(name) if name in _loading.names else pickle.loads(whole))


def named(name: str) -> Any:
    if name not in _loading.names:
        raise CheckpointError(f"the checkpoint refers to {name}, which this job does not have")
    value = _loading.names[name]
    return value.resolve() if type(value) in (ClassIn, Place) else value


def code_of(python: str, data: bytes) -> Any:
    import marshal

    if python != _PYTHON:
        raise CheckpointError(
            f"the checkpoint holds a function compiled by {python}, not {_PYTHON}"
        )
    return marshal.loads(data)
