"""The types of columns that no option gives, in JSON and SQLite, whose values carry their own.

A table's columns are judged once, from the first records, and every batch gets the same. A kind is
written in built-in types, since checkpoints keep it: the name of a type, None while only nulls have
been seen, a list of one kind, or a dict of kinds.
"""

import re
import reprlib
from collections.abc import Iterable
from typing import Any

from granules_plugins.datasets.tables.arrow import arrow_type, pyarrow
from granules_plugins.datasets.tables.shape import Shape
from granules_plugins.datasets.tables.values import EXACT, WIDEST, Misfit

SAMPLE = 1000  # records
_SCALARS = {kind.__name__: kind for kind in (int, float, bool, str, bytes)}
_SURROGATE = re.compile("[\ud800-\udfff]")
_DEEPEST = 50  # levels of lists and objects; what lies deeper fits no column


def kinds_of(records: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """The kind of each key. Where values disagree the first wins, but floats win over ints."""
    kinds: dict[str, Any] = {}
    flat = set()
    for record in records:
        if (form := (*record, *map(type, record.values()))) not in flat:
            kinds = _widened(kinds, record, 0)
            if list not in form and dict not in form:
                flat.add(form)
    return kinds


def _widened(kind: Any, value: Any, depth: int) -> Any:
    if value is None or depth > _DEEPEST:
        return kind
    if isinstance(value, dict) and isinstance(kind, dict | None):
        kind = {} if kind is None else kind
        for key, item in value.items():
            kind[key] = _widened(kind.get(key), item, depth + 1)
    elif isinstance(value, list) and isinstance(kind, list | None):
        kind = kind or [None]
        for item in value:
            kind[0] = _widened(kind[0], item, depth + 1)
    elif kind is None or (kind == "int" and isinstance(value, float)):
        return type(value).__name__
    return kind


def schema_of(kinds: dict[str, Any], shape: Shape) -> Any:
    """The schema of the columns that the options ask for, without `source`."""
    types = shape.types
    names = shape.columns or {**kinds, **types}
    return pyarrow().schema(
        [(n, arrow_type(types[n]) if n in types else _arrow_type(kinds.get(n))) for n in names]
    )


def _arrow_type(kind: Any) -> Any:
    if isinstance(kind, dict):
        return pyarrow().struct([(key, _arrow_type(inner)) for key, inner in kind.items()])
    if isinstance(kind, list):
        return pyarrow().list_(_arrow_type(kind[0]))
    return arrow_type(_SCALARS[kind or "str"])


def check_fit(record: dict[str, Any], kinds: dict[str, Any], shape: Shape) -> None:
    """Raises `Misfit` unless a record, with its `types` applied, can be a row of the table."""
    for name, value in record.items():
        if name in shape.types:
            if isinstance(value, str) and not _fits(value, "str"):
                raise Misfit(f"{reprlib.repr(value)} in column {name!r} is not Unicode text")
        elif name not in kinds and not shape.columns:
            raise Misfit(
                f"the first records have no key {name!r}, so the table has no such column; "
                "name it in types=, or leave it out with columns=",
                malformed=False,
            )
        elif not _fits(value, kind := kinds.get(name)):
            number = isinstance(value, int | float) and kind in (None, "int")
            cure = "float" if number and not isinstance(value, bool) else "str"
            raise Misfit(
                f"{reprlib.repr(value)} does not fit column {name!r}, which the first records "
                f"made {_arrow_type(kind)}; pass its type, as in types={{{name!r}: {cure}}}",
                malformed=False,
            )


def _fits(value: Any, kind: Any) -> bool:
    if value is None:
        return True
    if isinstance(kind, dict):
        return isinstance(value, dict) and all(
            key in kind and _fits(item, kind[key]) for key, item in value.items()
        )
    if isinstance(kind, list):
        return isinstance(value, list) and all(_fits(item, kind[0]) for item in value)
    if type(value) is int:
        return (
            -WIDEST <= value < WIDEST if kind == "int" else kind == "float" and abs(value) <= EXACT
        )
    if isinstance(value, str) and not value.isascii() and _SURROGATE.search(value):
        return False
    return type(value).__name__ == (kind or "str")
