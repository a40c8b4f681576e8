"""Reading the frames of all threads, on any version of Python."""

import gc
import sys
from types import FrameType

from granules.plugin.system.locks import MainLock

_reading = MainLock()


def current_frames() -> dict[int, FrameType]:
    """Python 3.11 may collect garbage in this call, and deadlock on a `threading.local`."""
    with _reading:
        collecting = gc.isenabled()
        gc.disable()
        try:
            return sys._current_frames()
        finally:
            if collecting:
                gc.enable()
