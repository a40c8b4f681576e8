"""Gives the columns of a table the types that `types=` asks for."""

from contextlib import suppress
from datetime import datetime
from typing import Any

import pyarrow as pa

from granules_plugins.datasets.tables.arrow import arrow_type
from granules_plugins.datasets.tables.lists import values_of
from granules_plugins.datasets.tables.shape import Shape
from granules_plugins.datasets.tables.values import Misfit, convert


def typed(batch: Any, shape: Shape) -> tuple[Any, dict[int, Misfit]]:
    """A record batch, and by row the first cell that does not fit, which has become a null."""
    columns, misfits = batch.columns, dict[int, Misfit]()
    for name, kind in shape.types.items():
        number = batch.schema.get_field_index(name)
        if (column := _at_once(name, columns[number], shape)) is None:
            values = values_of(columns[number])
            for row, value in enumerate(values):
                try:
                    values[row] = convert(name, kind, value, shape.spelling)
                except Misfit as misfit:
                    values[row] = None
                    misfits.setdefault(row, misfit)
            column = pa.array(values, arrow_type(kind))
        columns[number] = column
    return pa.RecordBatch.from_arrays(columns, names=batch.schema.names), misfits


def _at_once(name: str, column: Any, shape: Shape) -> Any:
    """None if its values must be looked at one by one."""
    kind, given = shape.types[name], column.type
    with suppress(ValueError):
        if given in (pa.string(), pa.large_string()):
            texts = column.cast(pa.string())
            return texts if kind is str else shape.parse_column(name, texts, shape.spelling)
        if (
            given in (arrow_type(kind), pa.null())
            or (pa.types.is_integer(given) and kind in (int, float, str))
            or (pa.types.is_floating(given) and kind is float)
            or (pa.types.is_timestamp(given) and kind is datetime)
        ):
            return column.cast(arrow_type(kind))
    return None
