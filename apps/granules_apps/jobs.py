"""What becomes of an app's job when the host stops waiting for it."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from granules import GranulesError

if TYPE_CHECKING:
    from granules import Checkpoint, Job

PATIENCE = 3


@contextmanager
def attending(job: Job, checkpoint: Checkpoint | None) -> Iterator[None]:
    """Ends the job if the block fails, and waits for that. Ctrl-C first takes a checkpoint."""
    try:
        yield
    except BaseException as error:
        try:
            if isinstance(error, KeyboardInterrupt) and checkpoint is not None and not job.done():
                with suppress(GranulesError):
                    _suspend(job)
        finally:
            job.cancel()
        if job.state != "suspended":  # whose reports `result` would take from the next run
            with suppress(GranulesError, TimeoutError):
                job.result(PATIENCE)
        raise


def _suspend(job: Job) -> None:
    try:
        job.suspend(PATIENCE)
    except TimeoutError:
        logging.getLogger("granules").warning(
            "A checkpoint is being taken. Press Ctrl-C again to end without it."
        )
        job.suspend()
