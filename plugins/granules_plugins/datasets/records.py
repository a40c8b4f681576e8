"""Checks of what a task gives to `ctx.write`, and telling its faults from the output's."""

import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from granules import DatasetError

T = TypeVar("T")


@contextmanager
def blaming_output() -> Iterator[None]:
    """Says of an error inside that the output is at fault, and not the records."""
    try:
        yield
    except DatasetError as error:
        error.outage = True
        raise


def listed(place: str, records: Any) -> list[Any]:
    if isinstance(records, str | bytes | bytearray | Mapping) or not isinstance(records, Iterable):
        raise DatasetError(
            f"{place}: write takes a list of records, not a {type(records).__name__}; "
            "put a single record in [ ]"
        )
    return list(records)


def converted(place: str, records: list[Any], convert: Callable[[Any], T]) -> list[T]:
    """All of the records or, if `convert` raises `ValueError` for one, none."""
    done = []
    for record in records:
        try:
            done.append(convert(record))
        except ValueError as error:
            raise DatasetError(f"{place}: cannot write {reprlib.repr(record)}: {error}") from None
    return done


def keys(record: object) -> tuple[str, ...]:
    if not isinstance(record, Mapping):
        raise ValueError(f"a record must be a dict, not {type(record).__name__}")
    if not record or not all(isinstance(key, str) for key in record):
        raise ValueError("a record needs keys, and they must be strings")
    return tuple(record)


def quoted(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "none"
