"""Reading the frames of all threads, on any version of Python."""

import gc
import sys
from threading import Lock
from types import FrameType

_reading = Lock()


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
