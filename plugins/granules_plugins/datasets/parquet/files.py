"""Opening a Parquet file, and reading it in batches of a bounded size."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from granules import DatasetError
from granules_plugins.datasets.paths import naming

MAGIC = b"PAR1"
BATCH_ROWS = 65_536
BATCH_BYTES = 8 << 20
FIRST_ROWS = 256  # which show how large rows are; a footer counts a repeated value only once
READ_AHEAD = 256 << 10  # bytes for each column, in the place of all that a row group has of it


def open_file(path: str) -> Any:
    """A `ParquetFile`, which `close(force=True)` frees."""
    with naming(path), open(path, "rb") as file:
        head = file.read(len(MAGIC))
        file.seek(max(os.fstat(file.fileno()).st_size - len(MAGIC), len(MAGIC)))
        tail = file.read()
    if not MAGIC.startswith(head):
        raise DatasetError(
            f"{path}: not a Parquet file; name only Parquet files, as with '*.parquet'", outage=True
        )
    if tail != MAGIC:
        raise DatasetError(
            f"{path}: the file is cut short at byte {os.path.getsize(path):,}, before the end of "
            "its footer; wait until it is written, or write or copy it again",
            outage=True,
        )
    with reading(path, "the footer"):
        source = pa.OSFile(os.fsencode(path))
        try:
            return open_source(source)
        except BaseException:
            source.close()
            raise


def open_source(source: Any) -> Any:
    return pq.ParquetFile(
        source, buffer_size=READ_AHEAD, pre_buffer=False, page_checksum_verification=True
    )


@contextmanager
def opened(path: str) -> Iterator[Any]:
    file = open_file(path)
    try:
        yield file
    finally:
        file.close(force=True)


@contextmanager
def reading(path: str, part: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, pa.ArrowException) as error:
        cause = " ".join(str(error).split())
        raise DatasetError(
            f"{path}: {part} cannot be read ({cause}); write or copy the file again", outage=True
        ) from None


def batches(
    file: Any, path: str, groups: Iterable[int], names: Sequence[str], threads: bool = False
) -> Iterator[Any]:
    """The record batches of some row groups. Each is sized by the one before."""
    rows = FIRST_ROWS
    for group in groups:
        about, count = file.metadata.row_group(group), 0
        most = min(BATCH_BYTES * about.num_rows // max(about.total_byte_size, 1) + 1, BATCH_ROWS)
        with reading(path, f"row group {group + 1}"):
            found = file.iter_batches(min(rows, most), [group], names, threads)
            for batch in found if about.num_rows else ():
                count += len(batch)
                rows = BATCH_BYTES * len(batch) // max(batch.get_total_buffer_size(), 1) + 1
                file.reader.set_batch_size(min(rows, most))
                yield batch
            if count != about.num_rows:
                raise ValueError(f"it has {count:,} rows instead of {about.num_rows:,}")
