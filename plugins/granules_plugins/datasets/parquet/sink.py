"""Writing Parquet. Each instance encodes its own row groups, and a store only copies them."""

import os
import threading
from contextlib import suppress
from tempfile import TemporaryFile
from typing import IO, Any

import pyarrow as pa

from granules import DatasetError
from granules.plugin import Sink
from granules_plugins.datasets.options import warn
from granules_plugins.datasets.parquet.joining import Piece, empty_footer, encode
from granules_plugins.datasets.parquet.schemas import array_of, conformed, schema_for
from granules_plugins.datasets.parquet.stores import Addition, FolderStore, Store
from granules_plugins.datasets.parquet.typed import typed
from granules_plugins.datasets.paths import naming
from granules_plugins.datasets.records import check_columns, columns_of, keys, together
from granules_plugins.datasets.tables.shape import Shape
from granules_plugins.datasets.tables.values import convert
from granules_plugins.datasets.write.tables import taken

GROUP_ROWS = 131_072
GROUP_BYTES = 32 << 20  # in memory
MOST_TABLES = 128  # small ones that are held apart, each with some kilobytes of overhead
PART_BYTES = 256 << 20
PART_SECONDS = 10.0  # for which rows wait for more, before they become a part


class Rehearsal(Sink):
    """Gives records the types of the output, or refuses them. By itself it stores nothing."""

    def __init__(self, store: Store, shape: Shape) -> None:
        self.store, self._shape = store, shape
        with naming(store.place):
            self.schema, self.counts = store.state()

    def write(self, records: Any) -> None:
        records = taken(place := self.store.place, records)
        try:
            if isinstance(records, list):
                table = self._from_list(records) if records else pa.table({})
            else:
                table = self._typed(records)
            schema = schema_for(self.schema, table) if table.schema else self.schema
            table = conformed(table, schema) if table.schema else table
            if schema != self.schema:
                empty_footer(schema, {})
                self.widen(schema)
        except ValueError as error:
            raise DatasetError(f"{place}: cannot write these records: {error}") from None
        self.schema = schema
        self.take(table)

    def widen(self, schema: Any) -> None:
        """Raises `ValueError` if a value that was taken does not fit the new types."""

    def take(self, table: Any) -> None:
        """The table has the output's schema or no columns. The task may yet change its memory."""

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass

    def _from_list(self, records: list[Any]) -> Any:
        shape, known = self._shape, self._shape.columns or self.schema.names

        def build(some: list[Any]) -> Any:
            names = known or keys(records[0])
            arrays = []
            for name, values in zip(names, columns_of(some, names), strict=True):
                if (kind := shape.types.get(name)) and not {kind} >= set(map(type, values)):
                    values = [convert(name, kind, value, shape.spelling) for value in values]
                arrays.append(array_of(name, values))
            return pa.Table.from_arrays(arrays, names=list(names))

        return self._typed(together(self.store.place, records, build))

    def _typed(self, table: Any) -> Any:
        shape = self._shape
        if not table.schema or not (shape.columns or shape.types):
            return table
        check_columns(table.column_names, shape.columns or table.column_names)
        table, done = table.select(shape.pick(self.store.place, table.column_names)), []
        empty = [pa.nulls(0, kind) for kind in table.schema.types]
        for batch in table.to_batches() or [pa.RecordBatch.from_arrays(empty, table.column_names)]:
            batch, misfits = typed(batch, shape)
            if misfits:
                raise misfits[min(misfits)]
            done.append(batch)
        return pa.Table.from_batches(done)


class ParquetSink(Rehearsal):
    """Row groups wait in a file with no name, until a flush gives them to the store.

    Flushing after each round would leave tiny row groups, so a file gets its rows when the sink is
    closed, and a folder also once they have waited for `PART_SECONDS`.
    """

    def __init__(self, store: Store, shape: Shape, writer: str | None) -> None:
        super().__init__(store, shape)
        self._writer = writer
        self.done = self._stored = 0 if writer is None else self.counts.get(writer, 0)
        self._tables: list[Any] = []  # too few rows for a group
        self._small = self._held_rows = self._held_bytes = 0
        self._spool: IO[bytes] | None = None
        self._pieces: list[Piece] = []
        self._rows = 0  # in the pieces
        self._written = self._overdue = False
        self._lock = threading.RLock()  # against the timer
        self._timer: threading.Timer | None = None

    def write(self, records: Any) -> None:
        with self._lock:
            if self._overdue:
                self.flush()
            super().write(records)

    def widen(self, schema: Any) -> None:
        self._encode_held()
        changed = [new for new, old in zip(schema, self.schema, strict=False) if new != old]
        for piece in self._pieces if changed else ():
            for _ in piece.tables(self.store.place, pa.schema(changed)):
                pass

    def take(self, table: Any) -> None:
        self._written = True
        size = table.nbytes // max(len(table), 1) + 1
        most = min(GROUP_ROWS, GROUP_BYTES // size + 1)
        for start in range(0, len(table), most):
            rows = table.slice(start, most)
            self._held_rows += len(rows)
            self._held_bytes += len(rows) * size
            full = self._held_rows >= GROUP_ROWS or self._held_bytes >= GROUP_BYTES
            self._tables.append(rows if full else _copied(rows))
            self._small += 1
            if full:
                self._encode_held()
            elif self._small >= MOST_TABLES:
                self._tables[-self._small :] = [
                    _copied(pa.concat_tables(self._tables[-self._small :]))
                ]
                self._small = 0
        spooled = self._pieces[-1].start if self._pieces else 0
        if isinstance(self.store, FolderStore) and spooled > PART_BYTES:
            self.flush()

    def end_round(self) -> None:
        with self._lock:
            if isinstance(self.store, FolderStore) and self._timer is None:
                self._timer = threading.Timer(PART_SECONDS, self._flush_later)
                self._timer.daemon = True
                self._timer.start()

    def flush(self) -> None:
        with self._lock:
            if not self._written:
                return
            self._encode_held()
            addition = Addition(self._pieces, self.schema, self._rows, self._writer, self._stored)
            before = self.store.added
            try:
                with naming(self.store.place):
                    os.makedirs(self.store.folder(), exist_ok=True)
                    self.store.add(addition)
            except ValueError as error:
                message = f"{self.store.place}: cannot add {self._rows:,} row(s): {error}"
                raise DatasetError(f"{message}; give all writers the same columns") from None
            finally:
                if self.store.added != before or not self._rows:
                    self._stored += self._rows
                    self._forget()

    def close(self) -> None:
        with self._lock:
            timer = self._timer
            try:
                self.flush()
            finally:
                self._forget()
                if timer is not None:
                    timer.cancel()
        if timer is not None:
            timer.join()

    def _flush_later(self) -> None:
        with self._lock:
            self._timer = None
            try:
                self.flush()
            except Exception as error:
                self._overdue = True  # the next write tries again, and fails its round
                warn(f"{error}; the rows are kept for another try")

    def _encode_held(self) -> None:
        if not self._tables:
            return
        table = pa.concat_tables(self._tables)
        data = encode(table, self.store.compression)
        start = self._pieces[-1].start + self._pieces[-1].size if self._pieces else 0
        with naming(self.store.place):
            if self._spool is None:
                os.makedirs(self.store.folder(), exist_ok=True)
                self._spool = TemporaryFile(dir=self.store.folder(), prefix=".")  # noqa: SIM115
            self._spool.seek(start)
            self._spool.write(data)
            self._spool.flush()
        self._pieces, self._rows, self._tables = (
            [*self._pieces, Piece(self._spool, start, len(data))],
            self._rows + len(table),
            [],
        )
        self._small = self._held_rows = self._held_bytes = 0

    def _forget(self) -> None:
        spool, self._spool, self._pieces, self._rows = self._spool, None, [], 0
        self._written = self._overdue = False
        if spool is not None:
            with suppress(OSError):  # of a full disk, which has been reported
                spool.close()


def _copied(table: Any) -> Any:
    """In memory of its own, with one chunk in each column."""
    arrays = [pa.concat_arrays(column.chunks) for column in table.columns]
    return pa.Table.from_arrays(arrays, schema=table.schema)
