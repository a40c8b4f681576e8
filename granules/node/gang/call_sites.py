"""Where a gang's member stands, for the error when members disagree."""

import inspect
import sys
import traceback
from itertools import dropwhile
from types import FrameType

from granules.model.task import Task
from granules.node.instance import Instance


def _is_engine(at: tuple[FrameType, int]) -> bool:
    return (at[0].f_globals.get("__package__") or "").startswith("granules.node")


def site(member: Instance, call: str | None) -> str:
    if call is None:
        body = inspect.unwrap(member.task.run if isinstance(member.task, Task) else member.task)
        code = getattr(body, "__code__", None)
        where = f" ({code.co_filename}:{code.co_firstlineno})" if code else ""
        return f"member {member.index} returned from {getattr(body, '__name__', body)}{where}"
    # The member is blocked in its call, so its stack says where, at no cost to calls that agree.
    assert member.worker.thread and member.worker.thread.ident
    stack = traceback.walk_stack(sys._current_frames()[member.worker.thread.ident])
    above_transport = dropwhile(lambda at: not _is_engine(at), stack)
    frame, line = next(dropwhile(_is_engine, above_transport))
    where = f"{frame.f_code.co_name} ({frame.f_code.co_filename}:{line})"
    return f"member {member.index} called {call} in {where}"
