"""Where code keeps state outside a task's attributes: in globals, classes and functions."""

import dis
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from enum import Enum
from functools import lru_cache
from itertools import pairwise
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, Final

from granules.kernel.schedule import Schedule
from granules.wire.arrays import is_array
from granules.wire.attributes import attributes
from granules.wire.generators import reduce_global

_ATOMS: Final = frozenset({bool, bytes, complex, float, int, str, range, object, type(None)})
_FIXED: Final = (
    type, FunctionType, BuiltinFunctionType, ModuleType, Enum, PurePath, re.Pattern, Schedule,
    type(object.__setattr__),
)  # fmt: skip
_BY_NAME: Final = {"logging.Logger", "numpy.ufunc", "numpy._ArrayFunctionDispatcher"}
_NOT_STATE: Final = {"_abc_impl", "_field_defaults", "schedule", "transient", "observed"}
_GENERATED: Final = {
    f"__{name}__"
    for name in [
        "new",
        "init",
        "repr",
        "eq",
        "ne",
        "lt",
        "le",
        "gt",
        "ge",
        "hash",
        "setattr",
        "delattr",
        "getattr",
    ]
}


def is_constant(value: Any) -> bool:
    """Whether a value cannot change. What a function or a class holds is looked at apart."""
    kind = type(value)
    if kind in (tuple, frozenset):
        return all(map(is_constant, value))
    return kind in _ATOMS or issubclass(kind, _FIXED)


def holds_nothing(value: Any) -> bool:
    """As `is_constant`, but a built-in method, such as `seen.append`, counts as its object."""
    if type(value) is BuiltinFunctionType:
        return is_constant(value.__self__) or reduce_global(value.__self__) is not None
    if type(value) in (tuple, frozenset):
        return all(map(holds_nothing, value))
    return is_constant(value) or f"{type(value).__module__}.{type(value).__name__}" in _BY_NAME


def class_data(cls: type) -> dict[str, Any]:
    """What a class body holds, but for methods, members of an enum and Python's own entries."""
    return {
        name: value
        for name, value in list(vars(cls).items())
        if not (name.startswith("_") and name.endswith("_"))
        and name not in _NOT_STATE
        and not hasattr(type(value), "__get__")
        and not (isinstance(cls, type(Enum)) and type(value) is cls)
    }


def function_data(function: FunctionType) -> dict[str, Any]:
    """Its closure, defaults and attributes. Methods that a library wrote for a class have none."""
    if _is_generated(function):
        return {}
    own = {f".{name}": value for name, value in vars(function).items() if name[:2] != "__"}
    return attributes(function) | own


def global_data(function: FunctionType) -> dict[str, Any]:
    """The globals that a function names."""
    found = function.__globals__
    return {name: found[name] for name in _globals_of(function.__code__) if name in found}


def methods(cls: type) -> Iterator[FunctionType]:
    for value in list(vars(cls).values()):
        for part in value, getattr(value, "__func__", None), getattr(value, "fget", None):
            if isinstance(part, FunctionType):
                yield part


def is_stateless(classes: Iterable[type], functions: Iterable[FunctionType]) -> bool:
    """Whether instances could share this code and never know."""
    classes = list(classes)
    holders = {"cls", "type", "__class__", *(cls.__name__ for cls in classes)}
    for function in (one for one in functions if not _is_generated(one)):
        data = [*function_data(function).items(), *global_data(function).items()]
        named = {name for name, value in data if isinstance(value, type | FunctionType)}
        if _assigns(function.__code__, frozenset(holders | named)):
            return False
        if not all(holds_nothing(value) for _, value in data):
            return False
    return all(holds_nothing(value) for cls in classes for value in class_data(cls).values())


def class_body(task: Any, leave: Iterable[type]) -> dict[str, Any]:
    """The data that a task has from the bodies of its classes, which it is given as its own.

    Those to `leave` are copied whole. What the code reaches through the class stays with the class.
    """
    found: dict[str, Any] = {}
    classes = [cls for cls in type(task).__mro__ if not is_library(cls)]
    if set(classes) <= set(leave) or not hasattr(task, "__dict__"):
        return found
    for cls in reversed(classes):
        found = {name: value for name, value in found.items() if name not in vars(cls)}
        found |= {} if cls in leave else class_data(cls)
    holders = frozenset({"cls", "__class__", *(cls.__name__ for cls in classes)})
    for function in (function for cls in classes if found for function in methods(cls)):
        for name in _through_class(function.__code__, holders):
            found.pop(name, None)
    return {
        name: value for name, value in found.items() if name not in vars(task) and is_data(value)
    }


def is_data(value: Any) -> bool:
    containers = list, dict, set, deque, bytearray, tuple
    return type(value) in _ATOMS - {object} or isinstance(value, containers) or is_array(value)


def _is_generated(function: FunctionType) -> bool:
    """Whether dataclasses, attrs or the like wrote a method."""
    generated = function.__code__.co_filename.startswith(("<attrs", "<string>"))
    return function.__name__ == "__repr__" or (generated and function.__name__ in _GENERATED)


def is_library(cls: type) -> bool:
    package = cls.__module__.partition(".")[0]
    return package == "granules" or package in sys.stdlib_module_names


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


@lru_cache(1024)
def _globals_of(code: CodeType) -> frozenset[str]:
    return frozenset(one.argval for one in _instructions(code) if one.opname.endswith("_GLOBAL"))


@lru_cache(1024)
def _assigns(code: CodeType, holders: frozenset[str]) -> bool:
    """Whether code may assign a global, a variable of its closure or an attribute of a class."""
    steps = list(_instructions(code))
    kinds = {step.opname for step in steps}
    words = {step.argval for step in steps if isinstance(step.argval, str)}
    if kinds & {"STORE_GLOBAL", "DELETE_GLOBAL"} or "globals" in words:
        return True
    if any(step.opname == "STORE_DEREF" and step.argval in code.co_freevars for step in steps):
        return True
    sets = "STORE_ATTR" in kinds or "setattr" in words
    return sets and not holders.isdisjoint(words)


@lru_cache(1024)
def _through_class(code: CodeType, holders: frozenset[str]) -> frozenset[str]:
    """The attributes that code may take from a class, as in `Name.seen` or `type(self).seen`."""
    steps = [step for step in _instructions(code) if step.opname != "COPY"]
    holders |= {"type"} & _globals_of(code)
    return frozenset(
        step.argval
        for before, step in pairwise(steps)
        if step.opname.endswith("_ATTR")
        and (
            (isinstance(before.argval, str) and before.argval in holders)
            or ("type" in holders and before.opname == "CALL")
        )
    )
