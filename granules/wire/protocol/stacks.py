"""Python stacks as they travel to the host, and which of their lines is the user's."""

import os
from collections.abc import Iterable
from functools import cache
from itertools import dropwhile
from typing import Final, TypeAlias

Place: TypeAlias = tuple[str, int, str]
"""A file, a line's number and a function."""

Stack: TypeAlias = tuple[list[Place], int | None]
"""Outermost first, and the position of the user's own line."""

Running: TypeAlias = tuple[int | None, int | None, int, str, float, str | None, Stack]
"""A stage, index and node, what runs, its age, what it waits for in the engine, and its stack."""

_ROOT: Final = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_ENGINE: Final = tuple(os.path.join(_ROOT, part, "") for part in ("kernel", "node", "wire"))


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
