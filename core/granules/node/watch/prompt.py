"""pdb, with a function for its terminal. It keeps out of the engine, compiled or not."""

import io
import pdb
from collections.abc import Callable
from traceback import walk_stack
from types import FrameType
from typing import Any

from granules.wire.protocol.stacks import is_engine


class _Terminal(io.StringIO):
    """What has been written is shown when a line is read."""

    def __init__(self, ask: Callable[[str], str | None]) -> None:
        super().__init__()
        self.ask = ask

    def readline(self, size: int | None = -1, /) -> str:  # type: ignore[override]
        text = self.getvalue()
        self.seek(0)
        self.truncate()
        return self.ask(text) or ""


class Prompt(pdb.Pdb):
    def __init__(self, ask: Callable[[str], str | None], frame: FrameType) -> None:
        terminal = _Terminal(ask)
        super().__init__(stdin=terminal, stdout=terminal, nosigint=True)
        self.outermost = [one for one, _ in walk_stack(frame) if _is_shown(one)][-1:]

    def get_stack(self, f: Any, t: Any) -> tuple[list[tuple[FrameType, int]], int]:
        stack, at = super().get_stack(f, t)
        shown = [entry for entry in stack if entry is stack[at] or _is_shown(entry[0])]
        return shown, shown.index(stack[at])

    def stop_here(self, frame: FrameType) -> bool:
        return (
            _is_shown(frame)
            and not _is_called_by_engine(frame, self.outermost)
            and super().stop_here(frame)
        )

    def dispatch_return(self, frame: FrameType, arg: Any) -> Any:
        """The thread goes on to other instances' rounds, which must not be traced."""
        try:
            return super().dispatch_return(frame, arg)
        finally:
            if frame in self.outermost:
                self.breaks = {}
                self.set_continue()


def _is_shown(frame: FrameType) -> bool:
    return (
        not is_engine(frame.f_code.co_filename) and frame.f_globals.get("__name__") != "threading"
    )


def _is_called_by_engine(frame: FrameType, outermost: list[FrameType]) -> bool:
    """Such code may run under the node's lock, where a stop would silence the node."""
    for one, _ in walk_stack(frame):
        if one in outermost:
            break
        if is_engine(one.f_code.co_filename):
            return True
    return False
