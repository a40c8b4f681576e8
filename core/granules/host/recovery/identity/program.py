"""Taking a value apart with the user's code in it: functions, classes and the globals they use.

A finished checkpoint answers only for the program that made it. Comments, line numbers and file
names are no part of that, nor is what lies inside installed packages.
"""

import dis
import site
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache, cached_property
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from granules.host.recovery.identity.describe import Whole, state_of
from granules.wire.attributes import attributes


def program_of(value: Any) -> str | Whole:
    try:
        parts = _code_in(value)
        return state_of(value) if parts is None else Whole("list", parts)
    except Exception:  # a global of an imported module need not be fit to travel
        return type(value).__qualname__


def _code_in(value: Any) -> list[Any] | None:
    if isinstance(value, CodeType):
        return [value.co_code, value.co_exceptiontable, value.co_consts, value.co_names]
    if isinstance(value, FunctionType):
        if not _is_users(value.__globals__.get("__name__")):
            return None
        return [value.__code__, attributes(value), _globals_of(value)]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, cached_property):
        return [value.func]
    if isinstance(value, type):
        if not _is_users(value.__module__):
            return None
        body = {k: v for k, v in vars(value).items() if callable(v) or not k.startswith("__")}
        return [value.__qualname__, value.__bases__, body]
    if isinstance(value, classmethod) or (callable(value) and hasattr(value, "__wrapped__")):
        return [value.__wrapped__]
    if _is_users(type(value).__module__):
        state = state_of(value)
        if isinstance(state, str):
            return [type(value), state]
        return [type(value), set(state.parts) if state.form == "set" else state.parts]
    return None


def _globals_of(function: FunctionType) -> dict[str, Any]:
    """With what it may take from those that are modules of the user's."""
    codes = list(_nested(function.__code__))
    found = {
        name: function.__globals__[name]
        for code in codes
        for step in dis.get_instructions(code)
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
        and (name := step.argval) in function.__globals__
        and not name.startswith("__")
    }
    names = {name for code in codes for name in code.co_names if not name.startswith("__")}
    todo, seen = list(found.values()), set()
    while todo:
        module = todo.pop()
        if isinstance(module, ModuleType) and module not in seen and _is_users(module.__name__):
            seen.add(module)
            used = {f"{module.__name__}.{n}": vars(module)[n] for n in names & vars(module).keys()}
            found |= used
            todo += used.values()
    return found


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _is_users(module: str | None) -> bool:
    package = str(module).partition(".")[0]
    if package in sys.stdlib_module_names or package.partition("_")[0] == "granules":
        return False
    file = getattr(sys.modules.get(str(module)), "__file__", None)
    return package == "__main__" or not str(file).startswith(_installed())


@cache
def _installed() -> tuple[str, ...]:
    return sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()
