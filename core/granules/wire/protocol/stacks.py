"""Python stacks as they travel to the host, and which of their lines is the user's."""

from __future__ import annotations

import linecache
import os
import pickle
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import dropwhile
from typing import TYPE_CHECKING, Final, TypeAlias

from granules.wire.protocol.failure import Failure

if TYPE_CHECKING:
    from granules.model.stats import RoundStack

Place: TypeAlias = tuple[str, int, str]
"""A file, a line's number and a function."""

Stack: TypeAlias = tuple[list[Place], int | None]
"""Outermost first, and the position of the user's own line."""

Running: TypeAlias = tuple[int | None, int | None, int, str, float, str | None, Stack]
"""A stage, index and node, what runs, its age, what it waits for in the engine, and its stack."""

CALL: Final = "a call"
"""What runs, if it is work between rounds that the task has named in `ctx.hold`."""

_ROOT: Final = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_ENGINE: Final = tuple(os.path.join(_ROOT, part, "") for part in ("kernel", "node", "wire"))


def round_stack(row: Running, stages: Sequence[str]) -> RoundStack:
    from granules.model.stats import RoundStack, StackFrame  # here, as it would slow every start

    stage, index, node, what, age, waits, (places, own) = row
    frames = tuple(StackFrame(*at, linecache.getline(at[0], at[1]).strip()) for at in places)
    name, line = None if stage is None else stages[stage], None if own is None else frames[own]
    return RoundStack(name, index, node, what, age, frames, line, waits)


def overdue(row: Running, stages: Sequence[str], round: int | None, timeout: float) -> Failure:
    """The failure of a round that has outlasted its stage's `timeout`."""
    stack = round_stack(row, stages)
    text = f"timeout={timeout:g} has passed: {stack.summary}"
    return text, stack.stage, stack.index, round, f"{stack}\n", pickle.dumps(TimeoutError(text))


def is_engine(file: str) -> bool:
    return file.startswith(_ENGINE) or f"{os.sep}granules_transports{os.sep}" in file


def trimmed(places: Iterable[Place]) -> Stack:
    """Leaves out the engine, which has no frames when it is compiled, and the thread's start."""
    outside = (place for place in places if not is_engine(place[0]))
    kept = list(dropwhile(lambda place: _is_standard(place[0]), outside))
    own = [at for at, place in enumerate(kept) if not _is_library(place[0])]
    # A task may be in an installed package itself.
    installed = [at for at, place in enumerate(kept) if not place[0].startswith(_ROOT + os.sep)]
    return kept, own[-1] if own else installed[0] if installed else 0 if kept else None


@cache
def _is_standard(file: str) -> bool:
    standard = file.startswith((os.path.dirname(os.__file__) + os.sep, "<frozen "))
    return standard and "-packages" not in file


@cache
def _is_library(file: str) -> bool:
    installed = f"-packages{os.sep}" in file or f"{os.sep}granules_plugins{os.sep}" in file
    return installed or _is_standard(file) or file.startswith(_ROOT + os.sep)
