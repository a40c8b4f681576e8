"""The types of columns: which of them can share a column, and the columns of Python values."""

import numbers
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from itertools import chain
from types import NoneType
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa

from granules_plugins.datasets.records import check_columns
from granules_plugins.datasets.tables.lists import texts_of

DECIMAL_DIGITS = 18  # at least, so that a column need not widen for each larger value
_FAMILIES = {
    "number": (pa.types.is_integer, pa.types.is_floating),
    "decimal": (pa.types.is_decimal,),
    "text": (pa.types.is_string, pa.types.is_large_string, pa.types.is_string_view),
    "bytes": (pa.types.is_binary, pa.types.is_large_binary, pa.types.is_binary_view),
    "date": (pa.types.is_date,),
    "time": (pa.types.is_time,),
    "duration": (pa.types.is_duration,),
    "list": (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list),
    "struct": (pa.types.is_struct,),
}
_PYTHON_FAMILIES: list[tuple[Any, str]] = [  # a subclass comes before its base
    (bool | np.bool_, "bool"),
    (np.timedelta64, "timedelta"),
    (numbers.Real | Decimal, "number"),
    (str, "str"),
    (bytes | bytearray | memoryview, "bytes"),
    (datetime, "datetime"),
    (date, "date"),
    (list | tuple | np.ndarray, "list"),
    (dict, "dict"),
]


def common_type(name: str, old: Any, new: Any) -> Any:
    """A type for the values of both. It raises `ValueError` if they are of different kinds."""
    if old == new:
        return old
    old, new = _undone(old), _undone(new)
    if _alike(old, new):
        if _family(old) == "zoned" == _family(new):
            new = pa.timestamp(new.unit, old.tz)
        with suppress(pa.ArrowException):
            pair = [pa.schema([(name, old)]), pa.schema([(name, new)])]
            return pa.unify_schemas(pair, promote_options="permissive").field(0).type
    raise ValueError(f"column {name!r} holds {old}, and cannot hold {new} too")


def common_schema(old: Any, new: Any) -> Any:
    """In the order of `old`. A schema with no columns goes with any."""
    if not old or not new:
        return old or new
    check_columns(new.names, old.names)
    return pa.schema([(f.name, common_type(f.name, f.type, new.field(f.name).type)) for f in old])


def schema_for(old: Any, table: Any) -> Any:
    """As `common_schema`, but a column keeps its old type if that holds the table's values."""
    wide = common_schema(old, table.schema)
    for number, field in enumerate(old if wide != old else ()):
        column = table.column(field.name)
        rounds = pa.types.is_integer(field.type) and pa.types.is_floating(column.type)
        with suppress(ValueError, pa.ArrowException):
            if not rounds and column.cast(field.type).cast(column.type).equals(column):
                wide = wide.set(number, field)
    return wide


def conformed(table: Any, schema: Any) -> Any:
    """A table or a record batch as a table with that schema. It raises `ValueError`."""
    columns = []
    for field in schema:
        column = table.column(field.name)
        if pa.types.is_integer(column.type) and pa.types.is_decimal(field.type):
            column = column.cast(pa.decimal128(20))  # from which a cast goes by the values
        try:
            columns.append(column if column.type == field.type else column.cast(field.type))
        except pa.ArrowException as error:
            raise ValueError(f"column {field.name!r} holds {field.type}: {error}") from None
    return pa.Table.from_arrays(columns, schema=schema)


def bare(schema: Any) -> Any:
    """Without metadata or categories, and with every column open to nulls."""
    return pa.schema([(field.name, _undone(field.type)) for field in schema])


def array_of(name: str, values: list[Any]) -> Any:
    """It raises `ValueError` where pyarrow would change a value to fit the others."""
    kinds = set(map(type, values))
    try:
        if kinds in ({int}, {float}):  # `pa.array` would import pandas
            kind = "int64" if int in kinds else "float64"
            data = pa.py_buffer(np.array(values, kind))
            return pa.Array.from_buffers(pa.type_for_alias(kind), len(values), [None, data])
        if kinds == {str} and (text := "".join(values)).isascii():
            ends = np.fromiter(map(len, values), np.int64, len(values)).cumsum()
            return texts_of(text.encode(), ends).cast(pa.string())
        if kinds - {NoneType} == {UUID}:
            return pa.array([value and value.bytes for value in values], pa.uuid())
        _check_unmixed(values)
        if datetime not in kinds and any(getattr(v, "nanosecond", 0) for v in _moments(values)):
            return pa.array(values, pa.timestamp("ns", pa.array(values).type.tz))
        array = pa.array(values)
        if pa.types.is_decimal(array.type) and array.type.precision < DECIMAL_DIGITS:
            return array.cast(pa.decimal128(DECIMAL_DIGITS, array.type.scale))
        return array
    except OverflowError:
        raise ValueError(f"column {name!r}: Parquet's integers have 64 bits") from None
    except (ValueError, TypeError, pa.ArrowException) as error:
        raise ValueError(f"column {name!r}: {error}") from None


def _moments(values: list[Any]) -> list[Any]:
    first = next((value for value in values if value is not None), None)
    return values if isinstance(first, datetime) else []


def _check_unmixed(values: Sequence[Any]) -> None:
    kinds = set(map(type, values)) - {NoneType}
    families = {
        next((name for base, name in _PYTHON_FAMILIES if issubclass(kind, base)), kind.__name__)
        for kind in kinds
    }
    if len(families) > 1:
        one, other, *_ = sorted(families)
        raise ValueError(f"it mixes {one} and {other}; convert its values to one type")
    if families & {"set", "frozenset"}:
        raise ValueError("Parquet has no set; convert it to a list")
    if families & {"number", "str", "bool"}:
        return
    given = [value for value in values if value is not None]
    if families == {"list"}:
        _check_unmixed(list(chain.from_iterable(given)))
    elif families == {"dict"}:
        for key in set(chain.from_iterable(given)):
            _check_unmixed([value.get(key) for value in given])
    elif any(issubclass(kind, datetime | time) for kind in kinds):
        if any(value != value for value in given):
            raise ValueError("Parquet has no NaT; write None instead")
        zoned = {value.tzinfo is not None for value in given}
        if len(zoned) > 1 or (True in zoned and families == {"time"}):
            raise ValueError(
                "either all its values are datetimes with a time zone, or none has one"
            )


def _undone(kind: Any) -> Any:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return pa.large_string() if pa.types.is_string_view(kind) else kind


def _family(kind: Any) -> str:
    if pa.types.is_timestamp(kind):
        return "zoned" if kind.tz else "timestamp"
    found = (name for name, tests in _FAMILIES.items() if any(test(kind) for test in tests))
    return next(found, str(kind))


def _alike(old: Any, new: Any) -> bool:
    families = {_family(old), _family(new)}
    if "null" in families:
        return True
    if families == {"list"}:
        return _alike(_undone(old.value_type), _undone(new.value_type))
    if families == {"struct"}:
        others: Mapping[str, Any] = {field.name: field.type for field in new}
        return all(_alike(field.type, others.get(field.name, field.type)) for field in old)
    if families == {"number", "decimal"}:
        return not (pa.types.is_floating(old) or pa.types.is_floating(new))
    return len(families) == 1
