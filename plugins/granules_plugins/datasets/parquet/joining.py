"""Encoding row groups, and joining those of several files into one."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from granules_plugins.datasets.parquet.files import MAGIC, batches, open_source
from granules_plugins.datasets.parquet.footer import shifted
from granules_plugins.datasets.parquet.schemas import bare, conformed

SAMPLE = 4096  # rows that tell whether a column's values repeat
COPIED = 1 << 20  # bytes at a time


class Piece(NamedTuple):
    """A whole Parquet file that lies in an open file, alone or with others."""

    file: IO[bytes]
    start: int
    size: int

    @classmethod
    def whole(cls, file: IO[bytes]) -> "Piece":
        return cls(file, 0, os.fstat(file.fileno()).st_size)

    def read(self, at: int, size: int) -> bytes:
        self.file.seek(self.start + at)
        return self.file.read(size)

    def footer(self) -> bytes:
        size = int.from_bytes(self.read(self.size - 8, 4), "little")
        return self.read(self.size - 8 - size, size)

    def tables(self, place: str, schema: Any) -> Iterator[Any]:
        """Its rows, in batches with that schema."""
        alone = self == Piece.whole(self.file)
        file = open_source(self.file if alone else pa.BufferReader(self.read(0, self.size)))
        for batch in batches(file, place, range(file.num_row_groups), schema.names):
            yield conformed(batch, schema)


def encode(table: Any, compression: str) -> Any:
    """The buffer of a file with the table as one row group."""
    with pq.ParquetWriter(
        stream := pa.BufferOutputStream(),
        table.schema,
        compression=compression,
        use_dictionary=_repeating(table),
        write_page_checksum=True,
        write_page_index=False,  # whose offsets could not be moved
    ) as writer:
        writer.write_table(table, len(table))
    return stream.getvalue()


def empty_footer(schema: Any, metadata: Mapping[bytes, bytes]) -> Any:
    """A `FileMetaData` with no row groups. It raises `ValueError` for a type that Parquet lacks."""
    try:
        with pq.ParquetWriter(stream := pa.BufferOutputStream(), schema) as writer:
            writer.add_key_value_metadata(dict(metadata))
    except pa.ArrowException as error:
        raise ValueError(str(error)) from None
    return pq.read_metadata(pa.BufferReader(stream.getvalue()))


class Joiner:
    """Writes one file. Row groups are copied as they are, unless their types must change."""

    def __init__(self, out: IO[bytes], place: str, footer: Any, compression: str) -> None:
        self._out, self._place, self._footer, self._compression = out, place, footer, compression
        self._schema = bare(footer.schema.to_arrow_schema())

    def join(self, pieces: Iterable[Piece]) -> None:
        """Only the first piece may be another program's."""
        self._out.write(MAGIC)
        for piece in pieces:
            self._add(piece)
        self._footer.write_metadata_file(stream := pa.BufferOutputStream())
        self._out.write(stream.getvalue()[len(MAGIC) :])
        self._out.flush()

    def _add(self, piece: Piece) -> None:
        about = _parsed(footer := piece.footer())
        if not about.num_rows:
            return
        if self._matches(about):
            self._note(footer, about)
            end = piece.size - 8 - len(footer)
            for at in range(len(MAGIC), end, COPIED):
                self._out.write(piece.read(at, min(COPIED, end - at)))
            return
        for table in piece.tables(self._place, self._schema):
            data = encode(table, self._compression)
            end = len(data) - 8 - int.from_bytes(data[-8:-4].to_pybytes(), "little")
            self._note(footer := data[end:-8].to_pybytes(), _parsed(footer))
            self._out.write(data[len(MAGIC) : end])

    def _matches(self, about: Any) -> bool:
        """Arrow's types count too: only they tell the unit of a duration."""
        same = about.created_by == self._footer.created_by and about.schema == self._footer.schema
        return bool(same and bare(about.schema.to_arrow_schema()) == self._schema)

    def _note(self, footer: bytes, about: Any) -> None:
        """Adds the row groups that are written next to the footer."""
        shift = self._out.tell() - len(MAGIC)
        stays = not shift and about.num_row_groups > 1  # as the long footer of an old file does
        self._footer.append_row_groups(about if stays else _parsed(shifted(footer, shift)))


def _parsed(footer: bytes) -> Any:
    size = len(footer).to_bytes(4, "little")
    return pq.read_metadata(pa.BufferReader(MAGIC + footer + size + MAGIC))


def _repeating(table: Any) -> list[str] | bool:
    """The columns that gain from a dictionary. For the others, building one only takes time."""
    if len(table) < SAMPLE or any(map(pa.types.is_nested, table.schema.types)):
        return True
    sample = table.slice(0, SAMPLE)
    return [name for name in table.column_names if not _distinct(sample.column(name))]


def _distinct(column: Any) -> bool:
    try:
        return bool(pc.count_distinct(column).as_py() > 0.97 * len(column))
    except pa.ArrowNotImplementedError:
        return False
