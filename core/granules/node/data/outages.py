"""Telling an outage, which is the fault of an input, an output or a broker, from a bad record.

`on_error="continue"` passes over a bad record. After an outage it would pass over good ones.
"""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from granules.model.errors import CheckpointError, DatasetError, NoSubscriber
from granules.wire.protocol.failure import Failure, revive
from granules.wire.protocol.plan import Settings

E = TypeVar("E", bound=BaseException)


def outage(error: E) -> E:
    """Marks an error as one."""
    vars(error)["outage"] = True
    return error


def is_outage(error: BaseException, handled: BaseException | None = None) -> bool:
    """Of an error from a sink or a broker, called while the task was handling `handled`."""
    return any(
        _is_known(one)
        or isinstance(one, OSError | CheckpointError | MemoryError)
        or any(cls.__name__ == "OperationalError" for cls in type(one).__mro__)  # a database's
        for one in _causes(error, {id(handled)})
    )


def stems_from_outage(error: BaseException) -> bool:
    """Of an error from a task, whose own `OSError` may well be about its record."""
    return any(map(_is_known, _causes(error, set())))


def _is_known(error: BaseException) -> bool:
    full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    return full or isinstance(error, NoSubscriber) or getattr(error, "outage", None) is True


def _causes(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        for member in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
            yield from _causes(member, seen)
        error = error.__cause__ or error.__context__


@contextmanager
def located(settings: Settings) -> Iterator[None]:
    """Says on which machine a dataset is missing."""
    try:
        yield
    except DatasetError as error:
        if not settings.remote:
            raise
        raise DatasetError(f"on {settings.name}: {error}") from error


def cause_of(failure: Failure) -> BaseException:
    error = revive(failure)
    return error.__cause__ or DatasetError(str(error))
