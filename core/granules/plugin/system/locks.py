"""A lock that the main thread may take, on any version of Python."""

import _thread
import sys
from collections.abc import Callable


class MainLock(_thread.RLock):  # type: ignore[misc]
    """A reentrant lock that no interrupt of a `with` block leaves held.

    That block must have no loop of its own: Python 3.13 and 3.14 may compile its jump back as if it
    were outside the block.
    """

    _is_owned: Callable[[], bool]

    if sys.version_info >= (3, 14):  # which lets an interrupt in after an `__enter__` in C

        def __enter__(self) -> bool:
            try:
                return self.acquire()
            except BaseException:
                if self._is_owned():
                    self.release()
                raise
