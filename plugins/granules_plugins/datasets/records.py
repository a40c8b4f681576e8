"""Checks of what a task gives to `ctx.write`, and telling its faults from the output's."""

import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from operator import itemgetter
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


def table_library(records: object) -> str | None:
    """Whose table this is: "pyarrow", "pandas" or "polars". It imports none of them."""
    for cls in type(records).__mro__:
        if cls.__name__ in ("Table", "RecordBatch", "DataFrame"):
            library = cls.__module__.partition(".")[0]
            if library in ("pyarrow", "pandas", "polars"):
                return library
    return None


def listed(place: str, records: Any) -> list[Any]:
    if type(records) is list:
        return records
    if table_library(records):
        raise DatasetError(f"{place}: this kind of dataset takes a list of records, not a table")
    if isinstance(records, str | bytes | bytearray | Mapping) or not isinstance(records, Iterable):
        lazy = type(records).__name__ == "LazyFrame"
        raise DatasetError(
            f"{place}: write takes a list of records, not a {type(records).__name__}; "
            + ("call collect() first" if lazy else "put a single record in [ ]")
        )
    return list(records)


def together(place: str, records: list[Any], convert: Callable[[list[Any]], T]) -> T:
    """Converts a batch at once. If that raises `ValueError`, it names the record at fault."""
    try:
        return convert(records)
    except ValueError as error:
        converted(place, records, lambda record: convert([record]))
        raise DatasetError(f"{place}: cannot write these records together: {error}") from None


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


def columns_of(records: list[Any], names: Sequence[str]) -> list[list[Any]]:
    """The values under each name. It raises `ValueError` unless each record has just those keys."""
    if set(map(type, records)) == {dict} and set(map(len, records)) == {len(names)}:
        with suppress(KeyError):
            return [list(map(itemgetter(name), records)) for name in names]
    for record in records:
        check_columns(keys(record), names)
    return [[record[name] for record in records] for name in names]


def check_columns(given: Sequence[str], names: Sequence[str]) -> None:
    if set(given) == set(names):
        return
    if unknown := [key for key in given if key not in names]:
        raise ValueError(f"no column {unknown[0]!r}; the file has {quoted(names)}")
    missing = next(name for name in names if name not in given)
    raise ValueError(f"it lacks the column {missing!r}; give None for an empty cell")


def quoted(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "none"
