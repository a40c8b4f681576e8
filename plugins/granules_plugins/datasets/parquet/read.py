"""Reading Parquet. A partition is a run of row groups, and a cursor the number of a file's row."""

import json
from collections.abc import Collection, Generator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from granules import DatasetError
from granules.plugin import Batch, Partition, Reader
from granules_plugins.datasets.parquet.files import batches, open_file, opened
from granules_plugins.datasets.parquet.places import ParquetPaths
from granules_plugins.datasets.parquet.schemas import array_of, common_type, conformed
from granules_plugins.datasets.parquet.typed import typed
from granules_plugins.datasets.paths import File
from granules_plugins.datasets.tables.arrow import arrow_type
from granules_plugins.datasets.tables.lists import dicts_of
from granules_plugins.datasets.tables.shape import Shape, check_alike

HANDY = 2048  # dicts
PIECES_PER_INSTANCE = 16  # at most, since each piece parses its file's footer
PANDAS_INDEX = "__index_level_0__"  # row numbers, which pandas stores unless they are a range


class Listed(NamedTuple):
    file: File
    groups: list[int]
    """The rows in each row group."""
    constants: dict[str, Any]
    """The columns that come from the names of its folders."""


def survey(paths: ParquetPaths, shape: Shape) -> tuple[Any, list[Listed]]:
    """The schema that the files have in common, and what else is known of each."""
    kinds: dict[str, Any] = {}
    first, listed, files = "", [], paths.files()
    for each, constants in zip(files, paths.folder_columns(files), strict=True):
        with opened(path := each.path) as file:
            schema, about = file.schema_arrow, file.metadata
        groups = [about.row_group(n).num_rows for n in range(about.num_row_groups)]
        constants = {name: value for name, value in constants.items() if name not in schema.names}
        listed.append(Listed(each, groups, constants))
        if not schema:  # as a job leaves it that wrote no records
            continue
        for name, value in constants.items():
            schema = schema.append(pa.field(name, array_of(name, [value]).type))
        names = shape.pick(path, schema.names)
        if twice := [name for name in names if schema.get_field_index(name) < 0]:
            raise DatasetError(f"{path}: two columns are named {twice[0]!r}; pass columns=")
        if _lacks_index_of(names, kinds):
            del kinds[PANDAS_INDEX]
        elif kinds and _lacks_index_of(kinds, dict(zip(schema.names, schema.types, strict=True))):
            names = tuple(name for name in names if name != PANDAS_INDEX)
        check_alike(path, names, first := first or path, kinds or names)
        for name in names:
            kind = arrow_type(shape.types[name]) if name in shape.types else schema.field(name).type
            try:
                kinds[name] = common_type(name, kinds.get(name, kind), kind)
            except ValueError:
                raise DatasetError(
                    f"{path}: column {name!r} holds {kind}, but {kinds[name]} in the files from "
                    f"{first} on; give it one type with types=, or leave it out with columns="
                ) from None
    return pa.schema(list(kinds.items())), listed


def _lacks_index_of(names: Collection[str], kinds: dict[str, Any]) -> bool:
    """Whether only `kinds` has pandas' row numbers, which are then left out."""
    return PANDAS_INDEX not in names and pa.types.is_integer(kinds.get(PANDAS_INDEX, pa.null()))


def divide(paths: ParquetPaths, shape: Shape, instances: int) -> list[Partition]:
    schema, listed = survey(paths, shape)
    least = sum(sum(each.groups) for each in listed) // (instances * PIECES_PER_INSTANCE)
    spans = []
    for each in listed:
        start = end = 0
        for size in each.groups:
            end += size
            if end - start > least:
                spans.append((each, start, end))
                start = end
        if end > start or not end:
            spans.append((each, start, end))
    shared = {"schema": schema.serialize().to_pybytes(), "threads": len(spans) < instances}
    return [
        Partition(
            f"{file.path}:{start}",
            end - start,
            {"path": file.path, "start": start, "end": end, "constants": constants, **shared},
            file.version,
        )
        for (file, _, constants), start, end in spans
    ]


class GroupReader(Reader):
    def __init__(self, detail: Any, cursor: int | None, shape: Shape, lenient: bool) -> None:
        self.schema = pa.ipc.read_schema(pa.py_buffer(detail["schema"]))
        self._path, self._start, self._end = detail["path"], detail["start"], detail["end"]
        self._threads, self._shape, self._lenient = detail["threads"], shape, lenient
        self._constants = {k: v for k, v in detail["constants"].items() if k in self.schema.names}
        self._cursor: int = self._start if cursor is None else cursor
        self._batches: Generator[Any, None, None] | None = None
        self._rest: Any = ()  # of a batch that a limit left unfinished

    def read(self, limit: int | None) -> Batch:
        if self._cursor >= self._end:
            return Batch(self._shape.join([], self.schema), self._cursor, False)
        try:
            if not len(self._rest):
                self._batches = self._batches or self._from_cursor()
                self._rest = next(self._batches)
            handy = len(self._rest) if self._shape.arrow else HANDY
            batch = self._rest.slice(0, min(handy if limit is None else limit, len(self._rest)))
            records = self._records(batch)
        except BaseException:
            self.close()  # so that another read meets the same error, and not the end
            raise
        self._rest = self._rest.slice(len(batch))
        self._cursor += len(batch)
        self.progress = (self._cursor - self._start) / (self._end - self._start)
        return Batch(records, self._cursor, self._cursor < self._end)

    def close(self) -> None:
        if self._batches is not None:
            self._batches.close()
        self._batches, self._rest = None, ()

    def _from_cursor(self) -> Generator[Any, None, None]:
        file, row, cursor = open_file(self._path), 0, self._cursor
        try:
            names = [name for name in self.schema.names if name not in self._constants]
            groups = range(file.num_row_groups)
            while groups and row + (size := file.metadata.row_group(groups[0]).num_rows) <= cursor:
                row, groups = row + size, groups[1:]
            for batch in batches(file, self._path, groups, names, self._threads):
                if row + len(batch) > cursor:
                    yield batch.slice(0, self._end - row).slice(max(cursor - row, 0))
                row += len(batch)
        finally:
            file.close(force=True)
        raise DatasetError(f"{self._path}: it has lost rows since the job began; run the job again")

    def _records(self, batch: Any) -> Any:
        rows = f"rows {self._cursor + 1:,} to {self._cursor + len(batch):,}"
        for name, value in self._constants.items():
            batch = batch.append_column(name, pa.repeat(array_of(name, [value])[0], len(batch)))
        try:
            table = conformed(self._typed(batch) if self._shape.types else batch, self.schema)
            if not self._shape.arrow:
                table = [record for each in table.to_batches() for record in dicts_of(each)]
        except (ValueError, OverflowError, KeyError) as error:
            raise DatasetError(
                f"{self._path}, {rows}: {error}; leave that column out with columns="
            ) from None
        return self._shape.label(table, self._path)

    def _typed(self, batch: Any) -> Any:
        stored = batch
        batch, misfits = typed(stored, self._shape)
        for row, misfit in sorted(misfits.items()):
            place = f"{self._path}, row {self._cursor + row + 1}"
            if not (misfit.malformed and self._lenient):
                cure = "; change types=, or pass on_malformed='skip' to leave out such rows"
                raise DatasetError(f"{place}: {misfit}{cure * misfit.malformed}")
            cells = None if self.dead_letters is None else dicts_of(stored.slice(row, 1))[0]
            self.reject(place, json.dumps(cells, ensure_ascii=False, default=str), misfit)
        return batch.take(np.delete(np.arange(len(batch)), list(misfits))) if misfits else batch
