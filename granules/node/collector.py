"""Keeps Python's full collections out of the building of a very large job.

Each one walks every instance built so far and frees none. Left alone, they take over a third of the
time of a job of 100,000 instances.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

MANY: Final = 2000  # instances on one node

_postponing = threading.Lock()


@contextmanager
def full_collections_postponed() -> Iterator[None]:
    """Young garbage is still collected. Of builds that overlap, the first restores the setting."""
    if not _postponing.acquire(blocking=False):
        yield
        return
    young, middle, old = gc.get_threshold()
    try:
        gc.set_threshold(young, middle, 2**30)
        yield
    finally:
        gc.set_threshold(*gc.get_threshold()[:2], old)
        _postponing.release()
