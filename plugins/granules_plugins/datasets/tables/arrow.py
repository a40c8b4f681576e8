"""The late import of pyarrow, and the few operations on tables that every reader needs."""

from collections.abc import Sequence
from datetime import date, datetime
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from granules import DatasetError


def need_pyarrow(user: str) -> None:
    """Raises unless pyarrow is installed, without the cost of importing it."""
    if find_spec("pyarrow") is None:
        raise DatasetError(f'{user} needs pyarrow: pip install "granules[arrow]"')


def pyarrow(module: str = "") -> Any:
    """pyarrow, or one of its modules such as "csv". Call `need_pyarrow` first."""
    return import_module(f"pyarrow.{module}" if module else "pyarrow")


def arrow_type(kind: type) -> Any:
    """The Arrow type of a column of Python values."""
    names = {int: "int64", float: "double", bool: "bool", str: "string", bytes: "binary"}
    return pyarrow().type_for_alias({**names, date: "date32", datetime: "timestamp[us]"}[kind])


def joined(tables: Sequence[Any], schema: Any) -> Any:
    """The rows of several tables, without a copy. Of no tables, an empty one with that schema."""
    if tables:
        return pyarrow().concat_tables(tables)
    return pyarrow().Table.from_batches([], schema)  # `empty_table` would import pandas


def reading(data: bytes) -> Any:
    """A file for pyarrow's parsers. It holds a copy, since their threads may be the last to let go
    of it, and one that frees a Python object while the interpreter exits aborts the process.
    """
    buffer = pyarrow().allocate_buffer(len(data))
    memoryview(buffer).cast("B")[:] = data
    return pyarrow().BufferReader(buffer)


def table_of(records: Sequence[dict[str, Any]], schema: Any) -> Any:
    """A table of dicts whose values are known to fit the schema."""
    return pyarrow().Table.from_pylist(records, schema) if records else joined([], schema)
