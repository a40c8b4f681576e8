"""Where a gang's member stands, for the error when members disagree."""

import inspect
import reprlib
from typing import Any

from granules.model.task import Task
from granules.node.instance import Instance


def called(member: Instance, call: str, frame: Any, group: list[int] | None, partner: int) -> str:
    """`frame` is where it waits. Compiled, the engine has no frames of its own above the task's."""
    while (frame.f_globals.get("__package__") or "").startswith("granules.node"):
        frame = frame.f_back
    where = f"{frame.f_code.co_name} ({frame.f_code.co_filename}:{frame.f_lineno})"
    if group is not None:
        call += f" on the group {reprlib.repr(group)}"
    waits = f" and waits for member {partner} to name it" if partner >= 0 else ""
    return f"member {member.index} called {call} in {where}{waits}"


def returned(member: Instance, method: Any) -> str:
    task = member.task
    body = inspect.unwrap(method or (task.run if isinstance(task, Task) else task))
    code = getattr(body, "__code__", None)
    where = f" ({code.co_filename}:{code.co_firstlineno})" if code else ""
    return f"member {member.index} returned from {getattr(body, '__name__', body)}{where}"
