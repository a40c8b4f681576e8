"""The options that say what a table's batches look like: their form, columns and types."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from itertools import chain
from typing import Any

from granules import DatasetError
from granules_plugins.datasets.records import quoted
from granules_plugins.datasets.tables.arrow import arrow_type, joined, need_pyarrow, pyarrow
from granules_plugins.datasets.tables.values import TYPES, Spelling, convert, convert_texts

OPTIONS = ["batch", "date_format", "decimal", "source", "types"]
"""What every dataset of tables passes on to `Shape`."""


class Shape:
    """It checks its arguments, and imports pyarrow only when a table is made."""

    def __init__(
        self,
        kind: str,
        *,
        batch: str = "list",
        types: Mapping[str, type] | None = None,
        source: str | None = None,
        columns: Sequence[str] | None = None,
        decimal: str | None = None,
        date_format: str | None = None,
    ) -> None:
        if batch not in ("list", "arrow"):
            raise DatasetError(f"batch must be 'list' or 'arrow', not {batch!r}")
        if decimal not in (None, ".", ","):
            raise DatasetError(f"decimal must be '.' or ',', not {decimal!r}")
        if date_format is not None and not (isinstance(date_format, str) and "%" in date_format):
            raise DatasetError(f"date_format must be like '%d/%m/%Y', not {date_format!r}")
        if source is not None and not (isinstance(source, str) and source):
            raise DatasetError(f"source must be a name for a new column, not {source!r}")
        self.arrow, self.source = batch == "arrow", source
        self.types, self.columns = _types(types), _names(columns)
        self.spelling = Spelling(decimal, None, date_format)
        if self.columns and (others := [name for name in self.types if name not in self.columns]):
            raise DatasetError(f"types= names {quoted(others)}, which columns= leaves out")
        if source in (self.columns or self.types):
            raise DatasetError(self.taken)
        if self.arrow:
            need_pyarrow(f"dataset({kind!r}, batch='arrow')")

    def respelled(self, names: Sequence[str]) -> tuple[str, ...]:
        """A file's columns, in the letter case that the options use, where that leaves no doubt."""
        asked = {n.casefold(): n for n in self.columns or self.types if n not in names}
        folded = [name.casefold() for name in names] if asked else []
        return tuple(
            asked[key] if (key := name.casefold()) in asked and folded.count(key) == 1 else name
            for name in names
        )

    def pick(self, place: str, names: Sequence[str]) -> tuple[str, ...]:
        """The columns to give, of those that a file has. It raises if the options do not fit."""
        for option, wanted in ("columns", self.columns or ()), ("types", self.types):
            for name in wanted:
                if name not in names:
                    raise DatasetError(
                        f"{place}: no column {name!r}, which {option}= names; "
                        f"there are {quoted(names)}"
                    )
        picked = self.columns or tuple(names)
        if self.source in picked:
            raise DatasetError(f"{place}: {self.taken}")
        return picked

    @property
    def taken(self) -> str:
        return f"a column is named {self.source!r} already; pass another name as source="

    def convert(self, record: dict[str, Any], spelling: Spelling) -> dict[str, Any]:
        """Gives a record's values their types, in place. It raises `Misfit`."""
        for name, kind in self.types.items():
            record[name] = convert(name, kind, record.get(name), spelling)
        return record

    def parse_column(self, name: str, texts: Any, spelling: Spelling) -> Any:
        """An Arrow column of strings, as its type in `types`. It raises `Misfit`."""
        kind, arrow, compute = self.types[name], pyarrow(), pyarrow("compute")
        wanted = arrow_type(kind)
        if kind in (date, datetime) and not spelling.date_format:
            least = compute.min(texts).as_py() or ""
            if least == "" and len(texts):
                texts = compute.if_else(compute.equal(texts, ""), None, texts)
                least = compute.min(texts).as_py() or ""
            zoned = [arrow.timestamp("us", "UTC")] * (kind is datetime)
            for form in [wanted, *zoned] if least >= "0002" else ():  # Python has no year 0
                with suppress(arrow.ArrowInvalid):
                    return texts.cast(form).cast(wanted)
        distinct = compute.unique(texts).drop_null()
        values = arrow.array(convert_texts(name, kind, distinct.to_pylist(), spelling), wanted)
        return values.take(compute.index_in(texts, distinct))

    def label(self, batch: Any, path: str) -> Any:
        """Adds the `source` column to a table, or in place to a list of dicts."""
        if self.source is None:
            return batch
        if not isinstance(batch, list):
            text = path.encode(errors="backslashreplace").decode()
            return batch.append_column(self.source, pyarrow().repeat(text, len(batch)))
        for record in batch:
            record[self.source] = path
        return batch

    def join(self, batches: Sequence[Any], schema: Any = None) -> Any:
        """As `Dataset.join`. No batches give a table with `schema`, or what the options tell."""
        if not self.arrow:
            return list(chain.from_iterable(batches))
        if batches:
            return joined(batches, schema)
        schema = self.schema(self.columns or self.types) if schema is None else schema
        if self.source is not None:
            schema = schema.append(pyarrow().field(self.source, arrow_type(str)))
        return joined([], schema)

    def schema(self, names: Collection[str]) -> Any:
        """The schema of columns that are text unless `types` says otherwise, without `source`."""
        return pyarrow().schema([(name, arrow_type(self.types.get(name, str))) for name in names])


def check_alike(path: str, names: Collection[str], first: str, expected: Collection[str]) -> None:
    """Raises unless a file has the columns of the `first` one, in any order."""
    extra = [name for name in names if name not in expected]
    lacking = [name for name in expected if name not in names]
    if extra or lacking:
        both = [f"has {quoted(extra)}"] * bool(extra) + [f"lacks {quoted(lacking)}"] * bool(lacking)
        raise DatasetError(
            f"{path}: the file {' and '.join(both)}, unlike {first}; "
            "pass columns= with those that all files have, or read them as separate datasets"
        )


def _types(types: Mapping[str, type] | None) -> dict[str, type]:
    if types is None:
        return {}
    if not isinstance(types, Mapping) or not all(isinstance(name, str) for name in types):
        raise DatasetError(f"types must be a dict such as {{'value': float}}, not {types!r}")
    for name, kind in types.items():
        if not any(kind is known for known in TYPES):
            raise DatasetError(
                f"the type of {name!r} must be int, float, bool, str, date or datetime, "
                f"not {kind!r}"
            )
    return dict(types)


def _names(columns: Sequence[str] | None) -> tuple[str, ...] | None:
    if columns is None:
        return None
    names = tuple(columns) if isinstance(columns, list | tuple) else ()
    if not names or not all(isinstance(n, str) for n in names) or len(set(names)) < len(names):
        raise DatasetError(f"columns must be a list of different names, not {columns!r}")
    return names
