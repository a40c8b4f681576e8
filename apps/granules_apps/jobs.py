"""What becomes of an app's job when the host stops waiting for it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from granules import GranulesError

if TYPE_CHECKING:
    from granules import Checkpoint, Job

PATIENCE = 3


@contextmanager
def attending(job: Job, checkpoint: Checkpoint | None) -> Iterator[None]:
    """Ends the job if the block fails, and waits for that. Ctrl-C first tries for a checkpoint."""
    try:
        yield
    except BaseException as error:
        try:
            if isinstance(error, KeyboardInterrupt) and checkpoint is not None and not job.done():
                with suppress(GranulesError, TimeoutError):
                    job.suspend(PATIENCE)
        finally:
            job.cancel()
        if job.state != "suspended":  # whose reports `result` would take from the next run
            with suppress(GranulesError, TimeoutError):
                job.result(PATIENCE)
        raise
