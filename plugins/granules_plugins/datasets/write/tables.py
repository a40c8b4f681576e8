"""Taking the tables that a task gives to `ctx.write`: Arrow's, pandas' and polars'."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from granules import DatasetError
from granules_plugins.datasets.records import listed, table_library, together
from granules_plugins.datasets.tables.arrow import need_pyarrow, pyarrow

T = TypeVar("T")

# The rows that are encoded together, few enough to stay in the cache from column to column.
LIST_SLICE = 1024
TABLE_SLICE = 32_768
_UNMIXED = ("string", "bytes", "boolean", "empty")  # as pandas describes a column of objects


def taken(place: str, records: Any) -> Any:
    """A list of records, or an Arrow table. Either may share memory with what the task has."""
    if (library := table_library(records)) is None:
        return listed(place, records)
    need_pyarrow(f"{place}: writing a {library} table")
    try:
        if library == "pandas":
            return _from_pandas(records)
        if library == "polars" and any(kind.is_object() for kind in records.dtypes):
            return records.to_dicts()  # Arrow would be given their addresses
        table = records.to_arrow() if library == "polars" else records
        return _table(table.column_names, table.columns)
    except (ValueError, pyarrow().ArrowException) as error:
        raise DatasetError(f"{place}: cannot write the table: {error}") from None


def encoded(
    place: str, records: Any, of_list: Callable[[list[Any]], T], of_batch: Callable[[Any], T]
) -> list[T]:
    """What `taken` gave, slice by slice in its stored form.

    Both functions raise `ValueError` for what they refuse. The rows of a record batch are then
    tried as dicts, which names the one at fault.
    """
    if isinstance(records, list):
        starts = range(0, len(records), LIST_SLICE)
        return [together(place, records[at : at + LIST_SLICE], of_list) for at in starts]
    done = []
    for start in range(0, len(records), TABLE_SLICE):
        for batch in filter(len, records.slice(start, TABLE_SLICE).combine_chunks().to_batches()):
            try:
                done.append(of_batch(batch))
            except (ValueError, OverflowError):
                done.append(together(place, _dicts(place, batch), of_list))
    return done


def _dicts(place: str, batch: Any) -> list[dict[str, Any]]:
    from granules_plugins.datasets.tables.lists import dicts_of  # here, as it imports numpy

    try:
        return dicts_of(batch)
    except (ValueError, OverflowError) as error:
        raise DatasetError(f"{place}: cannot write the table: {error}") from None


def _table(names: Sequence[Any], columns: Sequence[Any]) -> Any:
    _check_names(names)
    return pyarrow().Table.from_arrays(list(map(_plain, columns)), names=list(names))


def _check_names(names: Sequence[Any]) -> None:
    for number, name in enumerate(names):
        if not isinstance(name, str):
            raise ValueError(f"a column's name must be a string, not {name!r}; rename it")
        if name in names[:number]:
            raise ValueError(f"two columns are named {name!r}; rename one")


def _plain(column: Any) -> Any:
    """Categories become their values, and views become ordinary strings."""
    arrow = pyarrow()
    views = {arrow.string_view(): arrow.large_string(), arrow.binary_view(): arrow.large_binary()}
    if arrow.types.is_dictionary(kind := column.type):
        values = views.get(kind.value_type, kind.value_type)
        return column.cast(arrow.dictionary(kind.index_type, values)).cast(values)
    plain = next((other for view, other in views.items() if kind == view), None)
    return column if plain is None else column.cast(plain)


def _from_pandas(frame: Any) -> Any:
    """A named index becomes the first columns. What pandas counts as missing becomes null."""
    import pandas

    names, columns = list(frame.columns), [column for _, column in frame.items()]
    for level in reversed(range(frame.index.nlevels)):
        index = frame.index.get_level_values(level)
        if index.name is None:
            if len(index) and index.dtype.kind not in "iu":
                raise ValueError(
                    "its index holds values but has no name; name it with rename_axis, "
                    "or leave it out with reset_index(drop=True)"
                )
        elif index.name not in names or not index.equals(pandas.Index(frame[index.name])):
            names.insert(0, index.name)
            columns.insert(0, pandas.Series(index))
    _check_names(names)
    columns = list(map(_labelled, columns))
    arrays = list(map(_pandas_array, columns))
    if all(array is not None for array in arrays):
        return _table(names, arrays)
    lists = [column.astype(object).where(column.notna(), None).tolist() for column in columns]
    return [dict(zip(names, row, strict=True)) for row in zip(*lists, strict=True)]


def _labelled(column: Any) -> Any:
    """Periods and intervals, as from `pandas.cut`, become the text that pandas shows for them."""
    import pandas

    kind = getattr(column.dtype, "categories", column).dtype
    if isinstance(kind, pandas.PeriodDtype | pandas.IntervalDtype):
        return column.astype(object).map(str, na_action="ignore").astype("string")
    return column


def _pandas_array(column: Any) -> Any:
    """None if its values must be taken one by one.

    pyarrow would force mixed objects into one type, such as a datetime into a date.
    """
    import pandas

    if column.dtype != object or pandas.api.types.infer_dtype(column) in _UNMIXED:
        with suppress(ValueError, TypeError, pyarrow().ArrowException):
            return pyarrow().array(column, from_pandas=True)
    return None
