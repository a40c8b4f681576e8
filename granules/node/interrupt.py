"""Ending a round that was abandoned, so that it does not take the node's time for ever."""

from __future__ import annotations

import sys
from time import monotonic
from typing import TYPE_CHECKING

from granules.kernel.state import ACTIVATED
from granules.model.errors import Cancelled

if TYPE_CHECKING:
    from granules.node.instance import Instance


def interrupt(instance: Instance) -> None:
    """Raises `Cancelled` in the round's thread, at its next line of Python."""
    import ctypes

    thread = instance.worker.thread
    if instance.life.state is not ACTIVATED or thread is None or thread.ident is None:
        return
    frame = sys._current_frames().get(thread.ident)
    if frame is None or (frame.f_globals.get("__package__") or "").startswith("granules."):
        # Inside the engine an exception could leave the lock in the wrong hands.
        instance.node.pool.at(monotonic() + 0.01, lambda: interrupt(instance), None)
        return
    ident, error = ctypes.c_ulong(thread.ident), ctypes.py_object(Cancelled)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, error)
