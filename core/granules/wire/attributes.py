"""What counts as a task's state: an object's attributes, or a function's closure."""

from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any, Final

# The keys that a checkpoint has among a task's attributes.
CODE: Final = "<code>"
"""The globals and class attributes that have changed."""

STATE: Final = "<state>"
"""What was given to `ctx.checkpoint`. One pickle keeps what it shares with the attributes."""

KEYED: Final = "<keyed>"
"""The values of keyed state that the attributes refer to."""

WITHHELD: Final = "<withheld>"
"""The names of the attributes that hold credentials. The job that resumes brings them again."""


def own_values(saved: dict[str, Any]) -> dict[Any, Any]:
    """The saved attributes, without those keys."""
    return {n: value for n, value in saved.items() if n not in (CODE, STATE, KEYED, WITHHELD)}


def attributes(task: Any) -> dict[str, Any]:
    if isinstance(task, MethodType):
        return attributes(task.__self__)
    if isinstance(task, partial):
        return {"func": task.func, "args": task.args, "keywords": task.keywords}
    found = {}
    if isinstance(task, FunctionType):
        for name, cell in _cells(task).items():
            with suppress(ValueError):  # it is empty
                found[name] = cell.cell_contents
        return found | {"defaults": task.__defaults__, "keyword defaults": task.__kwdefaults__}
    state = object.__getstate__(task)
    for part in state if isinstance(state, tuple) else (state,):
        found.update(part or {})
    return found


def put_back(task: Any, values: dict[str, Any], gone: set[str]) -> None:
    if isinstance(task, MethodType):
        put_back(task.__self__, values, gone)
    elif isinstance(task, partial):
        now = attributes(task) | values
        task.__setstate__((now["func"], now["args"], now["keywords"], None))  # type: ignore[attr-defined]
    elif isinstance(task, FunctionType):
        task.__defaults__ = values.get("defaults")
        task.__kwdefaults__ = values.get("keyword defaults")
        for name, cell in _cells(task).items():
            if name in values:
                cell.cell_contents = values[name]
    else:
        for name in gone:
            object.__delattr__(task, name)
        for name, value in values.items():
            object.__setattr__(task, name, value)


def transient(task: Any) -> set[str]:
    names = getattr(task, "transient", ())
    return {names} if isinstance(names, str) else set(names)


def _cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
