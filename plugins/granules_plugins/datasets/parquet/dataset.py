"""The `parquet` dataset: it checks its arguments, and imports what reads or writes on use."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from granules import DatasetError
from granules.plugin import Dataset, Partition, Reader, Replacement, Sink
from granules_plugins.datasets.options import refuse_unknown, skips
from granules_plugins.datasets.parquet.places import ParquetPaths
from granules_plugins.datasets.paths import PathArgument
from granules_plugins.datasets.tables.arrow import need_pyarrow
from granules_plugins.datasets.tables.shape import OPTIONS, Shape

COMPRESSIONS = ("snappy", "zstd", "gzip", "none")
_SHAPING = [*OPTIONS, "columns"]


class ParquetDataset(Dataset):
    """Parquet files. A record is a dict. It needs the extra `arrow`.

    Args:
        *paths: Files, folders or globs.
        compression: For writing, `"snappy"`, `"zstd"`, `"gzip"` or `"none"`.
        on_malformed: What becomes of a row that is read, if a cell does not fit `types`. `"fail"`
            fails the job, and `"skip"` leaves it out. A dataset keeps it as a dead letter.
        **options: `columns` names the columns to read, in order, and others are not decoded. For an
            output, it names those that each record must have. `batch`, `types`, `source`, `decimal`
            and `date_format` are as for `csv`, and `types` converts on writing too.
    """

    def __init__(
        self,
        *paths: PathArgument,
        compression: str = "snappy",
        on_malformed: str = "fail",
        **options: Any,
    ) -> None:
        unknown = {name: value for name, value in options.items() if name not in _SHAPING}
        refuse_unknown("parquet", unknown, sorted([*_SHAPING, "compression", "on_malformed"]))
        if compression not in COMPRESSIONS:
            raise DatasetError(f"compression must be one of {COMPRESSIONS}, not {compression!r}")
        self._paths = ParquetPaths(paths)
        need_pyarrow(f"{self._paths.patterns()[0][0]}: the parquet dataset")
        self._shape = Shape("parquet", **options)
        self._compression, self._lenient = compression, skips(on_malformed)
        self._schema: Any = None  # of its batches, once that is known

    def partitions(self, instances: int) -> list[Partition]:
        from granules_plugins.datasets.parquet.read import divide

        return divide(self._paths, self._shape, instances)

    def open(self, partition: Partition, cursor: Any, notify: Callable[[], None]) -> Reader:
        from granules_plugins.datasets.parquet.read import GroupReader

        reader = GroupReader(partition.detail, cursor, self._shape, self._lenient)
        self._schema = reader.schema
        return reader

    def join(self, batches: Sequence[Any]) -> Any:
        if self._shape.arrow and not batches and self._schema is None:
            from granules_plugins.datasets.parquet.read import survey

            with suppress(DatasetError):  # an instance without a partition has no need of the files
                self._schema = survey(self._paths, self._shape)[0]
        return self._shape.join(batches, self._schema)

    def digest(self, partitions: Sequence[Partition]) -> str | None:
        digest, files = self._paths.digest(), self._paths.files()
        return digest and digest + repr(list(filter(None, self._paths.folder_columns(files))))

    def exists(self, instances: int) -> bool:
        return self._paths.exists()

    def sink(self, index: int, instances: int, writer: str | None = None) -> Sink:
        from granules_plugins.datasets.parquet.sink import ParquetSink

        return ParquetSink(self._store(index), self._shape, writer)

    def rehearsal(self, index: int, instances: int) -> Sink:
        from granules_plugins.datasets.parquet.sink import Rehearsal

        return Rehearsal(self._store(index), self._shape)

    def replacement(self, name: str, instances: int) -> Replacement:
        from granules_plugins.datasets.parquet.replace import ParquetReplacement

        return ParquetReplacement(self._paths, name, instances, self._shape, self._compression)

    def creation(self, name: str, instances: int) -> Replacement | None:
        from granules_plugins.datasets.parquet.replace import Creation

        if self._paths.is_folder():
            return None
        return Creation(self._paths, name, instances, self._shape, self._compression)

    def _store(self, index: int) -> Any:
        from granules_plugins.datasets.parquet.stores import FileStore, FolderStore

        kind = FolderStore if self._paths.is_folder() else FileStore
        return kind(self._paths.target(index), self._compression)
