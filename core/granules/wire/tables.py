"""Tables as messages: splitting one by its keys, and pickling only the rows that it has."""

import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from math import inf
from typing import Any, Final

from granules.model.errors import GraphError, unknown
from granules.model.keys import indices_of
from granules.wire.arrays import Region, as_arrow, from_arrow, is_polars, is_shared

SMALL: Final = 1 << 20
"""Bytes up to which copying a table into one piece takes less time than pickling its buffers."""

_VIEW: Final = 16  # bytes for each row of a column of views


def _pyarrow() -> Any:
    try:
        import pyarrow
    except ImportError:
        raise GraphError('emit_table needs pyarrow: pip install "granules[arrow]"') from None
    return pyarrow


def as_table(table: Any) -> Any:
    """An Arrow table of an Arrow, pandas or polars one, or of a dict of columns."""
    pyarrow = _pyarrow()
    if isinstance(table, pyarrow.Table):
        return table
    try:
        objects = _objects(table)
        if objects and not is_polars(table):  # `table` would refuse UUIDs
            table = table.assign(**dict.fromkeys(objects))
        made = pyarrow.table(table.to_arrow() if hasattr(table, "to_arrow") else table)
        for name, column in objects.items():
            made = made.set_column(made.column_names.index(name), name, column)
        return made
    except (TypeError, ValueError) as error:
        raise GraphError(
            f"emit_table takes an Arrow, pandas or polars table, and this {type(table).__name__} "
            f"cannot be made one: {error}"
        ) from error


def _objects(table: Any) -> dict[str, Any]:
    """Arrow arrays of pandas' UUIDs, and of polars' objects, which it would give as addresses."""
    if is_polars(table):
        names = [name for name, kind in table.schema.items() if kind.is_object()]
        return {name: _array(table[name].to_list()) for name in names}
    if not hasattr(table, "assign"):
        return {}
    return {
        name: _array(column.where(column.notna(), None).tolist())
        for name, column in table.items()
        if column.dtype == object and any(map(_is_uuid, column.dropna().head(1)))
    }


def _is_uuid(value: Any) -> bool:
    return (uuid := sys.modules.get("uuid")) is not None and isinstance(value, uuid.UUID)


def _array(values: list[Any]) -> Any:
    pyarrow = _pyarrow()
    if all(value is None or _is_uuid(value) for value in values):
        return pyarrow.array([value and value.bytes for value in values], pyarrow.uuid())
    return pyarrow.array(values)


class Keys:
    """A table's keys: the values of one column, or tuples of those of several."""

    def __init__(self, table: Any, by: Any) -> None:
        self.table, self.tuples = table, isinstance(by, list | tuple)
        self.names = list(by) if self.tuples else [by]
        for name in self.names or [None]:
            if name not in table.column_names:
                raise GraphError(f"emit_table: {unknown('column', name, table.column_names)}")

    def split(self, size: int, route: Callable[[Any], int] | None) -> Iterator[tuple[int, Any]]:
        """Each index that has rows, with those, in their order. With no `route`, as `index_of`."""
        import numpy

        if not self.table.num_rows:
            return
        if self.tuples:
            keys, codes = self._distinct_tuples()
        else:
            column = _plain(self.table[self.names[0]])
            if column.null_count and route is None:
                raise GraphError(f"emit_table: a row has no key, as its {self.names[0]!r} is null")
            if route is None and _pyarrow().types.is_integer(column.type):
                keys, codes = column.to_numpy(), slice(None)
            else:
                keys, codes = _distinct(column)
        indices = numpy.array(list(map(route, keys))) if route else indices_of(keys, size)
        indices = indices.astype(numpy.min_scalar_type(size))[codes]
        counts = numpy.bincount(indices)
        if counts.max() == len(indices):
            yield int(indices[0]), self.table
            return
        table, order = _without_views(self.table), numpy.argsort(indices, kind="stable")
        for index, rows in enumerate(numpy.split(order, counts.cumsum()[:-1])):
            if len(rows):
                yield index, _take(table, rows, self.table.schema)

    def _distinct_tuples(self) -> tuple[list[Any], Any]:
        import numpy

        columns = [_distinct(_plain(self.table[name])) for name in self.names]
        first = codes = numpy.zeros(self.table.num_rows, "i8")
        for values, own in columns:
            _, first, codes = numpy.unique(codes * len(values) + own, True, True)
        fields = ([values[code] for code in own[first].tolist()] for values, own in columns)
        return list(zip(*fields, strict=True)), codes


def _plain(column: Any) -> Any:
    if not _pyarrow().types.is_dictionary(column.type):
        return column
    values = _unviewed(column.type.value_type) or column.type.value_type
    return column.cast(_pyarrow().dictionary(column.type.index_type, values)).cast(values)


def _unviewed(kind: Any) -> Any:
    """The type that holds a type's values in one piece, if it is a type of views. Else None."""
    pyarrow = _pyarrow()
    if pyarrow.types.is_string_view(kind):
        return pyarrow.large_string()
    return pyarrow.large_binary() if pyarrow.types.is_binary_view(kind) else None


def _without_views(table: Any) -> Any:
    """Arrow cannot take rows from a column of views."""
    for at, field in enumerate(table.schema):
        if (kind := _unviewed(field.type)) is not None:
            table = table.set_column(at, field.with_type(kind), table[at].cast(kind))
    return table


def _take(table: Any, rows: Any, schema: Any) -> Any:
    """The rows, with their types as in `schema`."""
    try:
        part = table.take(rows)
    except NotImplementedError as error:
        raise GraphError(
            f"emit_table: Arrow cannot split a column, so cast it to a plainer type: {error}"
        ) from None
    return part if part.schema == schema else part.cast(schema)


def _distinct(column: Any) -> tuple[list[Any], Any]:
    """A column's different values, and each row's place among them."""
    if column.type == _pyarrow().uuid():
        values, places = _distinct(column.cast(column.type.storage_type))
        return _pyarrow().array(values, column.type).to_pylist(), places
    try:
        encoded = column.dictionary_encode("encode").combine_chunks()
    except NotImplementedError:
        raise GraphError(f"emit_table: a column of {column.type} cannot hold keys") from None
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def reduce_arrow(value: Any, shared: Mapping[bytes, Region]) -> Any:
    """The recipe for a table or an Arrow array, if its own would be slow or hold others' rows."""
    if (pyarrow := sys.modules.get("pyarrow")) is None:
        return None
    if (table := _polars_as_arrow(value)) is not None:
        return from_arrow, (table,)
    if isinstance(value, pyarrow.Array) and not (shared and is_shared([value], shared)):
        if (kind := _unviewed(value.type)) is not None:
            if value.buffers()[1].size > _VIEW * len(value) * 1.25 + 1024:
                return value.cast(kind).cast(value.type).__reduce_ex__(5)
        elif value.get_total_buffer_size() > _bytes_of(value) * 1.25 + 1024:
            return pyarrow.concat_arrays([value]).__reduce_ex__(5)
    elif type(value) is pyarrow.Table and _suits_stream(value, shared):
        with pyarrow.ipc.new_stream(sink := pyarrow.BufferOutputStream(), value.schema) as out:
            out.write_table(value)
        return from_stream, (pickle.PickleBuffer(sink.getvalue()),)
    return None


def _polars_as_arrow(value: Any) -> Any:
    """polars pickles a table by writing it out, which takes twenty times as long as copying it."""
    if not is_polars(value) or (size := value.estimated_size()) < SMALL:
        return None
    table, views = as_arrow(value), _VIEW * value.height * value.width
    return (
        table if table is not None and table.get_total_buffer_size() < size * 1.25 + views else None
    )


def _bytes_of(rows: Any) -> float:
    try:
        return float(rows.nbytes)
    except TypeError:  # it holds views, which Arrow cannot measure
        return inf


def _suits_stream(table: Any, shared: Mapping[bytes, Region]) -> bool:
    """An extension type that is not registered would be lost, wherever it is nested."""
    extension = _pyarrow().BaseExtensionType
    return (
        0 < _bytes_of(table) < SMALL
        and not any(kind.num_fields or isinstance(kind, extension) for kind in table.schema.types)
        and not (shared and any(is_shared(column.chunks, shared) for column in table.columns))
    )


def from_stream(data: Any) -> Any:
    """Stored checkpoints refer to it."""
    return _pyarrow().ipc.open_stream(data).read_all()
