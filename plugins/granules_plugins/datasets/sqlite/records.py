"""Turns SQLite's rows into batches of either form."""

import reprlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from functools import cache
from typing import Any

from granules import DatasetError
from granules_plugins.datasets.sqlite.base import HANDY, Database, Relation, Request, quote
from granules_plugins.datasets.tables.arrow import arrow_type, pyarrow, table_of
from granules_plugins.datasets.tables.kinds import SAMPLE, check_fit, kinds_of, schema_of
from granules_plugins.datasets.tables.shape import Shape
from granules_plugins.datasets.tables.values import Misfit

TABLE_ROWS = 8 * HANDY
# Words in a declared type, in the order in which SQLite looks for them.
_DECLARED = {
    "INT": "int",
    **dict.fromkeys(["CHAR", "CLOB", "TEXT"], "str"),
    "BLOB": "bytes",
    **dict.fromkeys(["REAL", "FLOA", "DOUB", "DEC", "NUM"], "float"),
    "BOOL": "int",
}


class Records:
    """In Arrow form, the columns are judged at `submit`, and travel in the partitions."""

    def __init__(self, request: Request, shape: Shape) -> None:
        self._request, self._shape = request, shape
        self._place = f"{request.path}, {f'table {request.table!r}' if request.table else 'query'}"
        self.handy = TABLE_ROWS if shape.arrow else HANDY
        self.kinds: dict[str, Any] | None = None

    def judge(self) -> dict[str, Any]:
        if self.kinds is None:
            with closing(Database(self._request.path)) as database:
                self.kinds = database.patiently(
                    lambda: self._kinds(database), self._request.timeout
                )
        return self.kinds

    def _kinds(self, database: Database) -> dict[str, Any]:
        relation = Relation(database, self._request)
        self._shape.pick(self._place, names := self._shape.respelled(relation.names))
        rows = database.rows(*relation.bind(f"SELECT * FROM {relation.sql} LIMIT {SAMPLE}"))
        kinds = dict.fromkeys(names) | kinds_of(_dicts(names, rows))
        sql = "SELECT name, upper(type) FROM pragma_table_xinfo(?)"
        declared = dict(database.rows(sql, [self._request.table]))
        for name, kind in kinds.items():
            if kind is None and len(rows) == SAMPLE:
                sql = (
                    f"SELECT {quote(name)} FROM {relation.sql} WHERE {quote(name)} NOTNULL LIMIT 1"
                )
                kind = kinds_of([{name: database.value(*relation.bind(sql))}]).get(name)
            meant = next(
                (k for word, k in _DECLARED.items() if word in declared.get(name, "")), None
            )
            # A NUMERIC column stores 2.0 as 2.
            kinds[name] = meant if kind is None or (kind, meant) == ("int", "float") else kind
        return kinds

    def join(self, batches: Sequence[Any]) -> Any:
        schema = None
        if self._shape.arrow and not batches:
            with suppress(DatasetError):  # a read says what is wrong
                schema = schema_of(self.judge(), self._shape)
        return self._shape.join(batches, schema)

    def batch(self, names: Sequence[str], rows: Iterable[Any]) -> Any:
        """The rows may have extra columns at their end."""
        shape = self._shape
        shape.pick(self._place, names := shape.respelled(names))
        if shape.arrow:
            batch = self._table(names, list(rows))
        else:
            batch = _dicts(names, rows)
            batch = list(map(self._typed, batch)) if shape.types else batch
        return shape.label(batch, self._request.path)

    def _table(self, names: Sequence[str], rows: list[Any]) -> Any:
        arrow, schema = pyarrow(), schema_of(self.judge(), self._shape)
        if rows and list(names) == schema.names:
            with suppress(arrow.ArrowException, Misfit):
                columns = zip(schema, zip(*rows, strict=True), strict=False)
                return arrow.Table.from_arrays([self._column(*c) for c in columns], schema=schema)
        return table_of(list(map(self._typed, _dicts(names, rows))), schema)

    def _column(self, field: Any, values: Sequence[Any]) -> Any:
        """Raises unless the values are alike, and need no conversion but that of text."""
        arrow, shape = pyarrow(), self._shape
        kinds = set(map(type, values)) - {type(None)}
        if kinds == {str} and shape.types.get(field.name, str) is not str:
            texts = arrow.array(values, arrow_type(str))
            return shape.parse_column(field.name, texts, shape.spelling)
        if kinds == {int, float} or (kinds == {int} and field.type == arrow_type(float)):
            kinds = {float}
        if any(arrow_type(kind) != field.type for kind in kinds):
            raise Misfit("the column needs a look at each row")
        return arrow.array(values, field.type)

    def _typed(self, record: dict[str, Any]) -> dict[str, Any]:
        try:
            self._shape.convert(record, self._shape.spelling)
            if self._shape.arrow:
                check_fit(record, self.judge(), self._shape)
        except Misfit as misfit:
            name, value = next(iter(record.items()))
            cure = "; mend it, or pass another type in types=" * misfit.malformed
            raise DatasetError(
                f"{self._place}, where {name!r} is {reprlib.repr(value)}: {misfit}{cure}"
            ) from None
        return record


def _dicts(names: Sequence[str], rows: Iterable[Any]) -> list[dict[str, Any]]:
    return _dict_maker(len(names))(rows, *names)


@cache
def _dict_maker(width: int) -> Callable[..., list[dict[str, Any]]]:
    """A dict display is twice as fast as `dict(zip(...))`, a large part of a read.

    Only numbers go into the source: the names are arguments.
    """
    names = ", ".join(f"name{n}" for n in range(width))
    items = ", ".join(f"name{n}: row[{n}]" for n in range(width))
    maker: Callable[..., Any] = eval(f"lambda rows, {names}: [{{{items}}} for row in rows]", {})
    return maker
