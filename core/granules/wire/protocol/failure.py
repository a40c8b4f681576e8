"""Exceptions as they travel from a node to the host."""

import pickle
import traceback
from typing import TypeAlias

from granules.model.errors import TaskError
from granules.wire import code

Failure: TypeAlias = tuple[str, str | None, int | None, int | None, str, bytes | None]
"""Summary, stage, index, round, traceback and pickle. Many exceptions dump and then fail to load,
so all that a reader needs goes as text too."""


def describe(
    error: BaseException,
    place: str,
    stage: str | None = None,
    index: int | None = None,
    round: int | None = None,
) -> Failure:
    report = traceback.TracebackException.from_exception(error)
    try:
        pickled = code.Pickler(code.defined).dumps(error)
    except Exception:
        pickled = None
    return summarise(error, place), stage, index, round, "".join(report.format()), pickled


def summarise(error: BaseException, place: str) -> str:
    try:
        return f"{place} raised {type(error).__name__}: {error}".removesuffix(": ")
    except Exception:
        return f"{place} raised {type(error).__name__}"


def text_of(failure: Failure) -> str:
    """What its `TaskError` says. Unlike `revive`, it runs none of the user's code."""
    return str(TaskError(*failure[:5]))


def revive(failure: Failure) -> TaskError:
    summary, stage, index, round, text, pickled = failure
    error = TaskError(summary, stage, index, round, text)
    try:
        error.__cause__ = pickle.loads(pickled) if pickled else None
    except Exception:
        error.__cause__ = None
    return error
