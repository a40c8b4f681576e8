"""Replacing Parquet. The draft is a folder of parts, which is joined into a file or renamed."""

import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress

from granules import DatasetError
from granules.plugin import Sink, system
from granules_plugins.datasets.parquet.joining import Piece
from granules_plugins.datasets.parquet.places import ENDINGS, ParquetPaths, is_marker
from granules_plugins.datasets.parquet.sink import ParquetSink, Rehearsal
from granules_plugins.datasets.parquet.stores import JOURNAL, Addition, FileStore, FolderStore
from granules_plugins.datasets.tables.shape import Shape
from granules_plugins.datasets.write.append import journal_of, sync
from granules_plugins.datasets.write.replace import FileReplacement, carry_journal, inherit


class ParquetReplacement(FileReplacement):
    def __init__(
        self, paths: ParquetPaths, name: str, instances: int, shape: Shape, compression: str
    ) -> None:
        self._folder, self._shape, self._compression = paths.is_folder(), shape, compression
        super().__init__(
            paths, name, instances, lambda path, who: ParquetSink(self._store(path), shape, who)
        )

    def create(self, draft: str, target: str) -> None:
        if self._folder:
            if os.path.ismount(target):
                raise DatasetError(f"{target}: a mount cannot be replaced; name a folder in it")
            _refuse_others(target)
        os.makedirs(draft, exist_ok=True)

    def has_draft(self, draft: str, target: str) -> bool:
        if not os.path.exists(draft) and not os.path.exists(target):  # it began as a `Creation`
            self.begin(target)
        return os.path.exists(draft)

    def draft_sink(self, draft: str, target: str, writer: str | None) -> Sink:
        return ParquetSink(FolderStore(draft, self._compression, target), self._shape, writer)

    def draft_rehearsal(self, draft: str, target: str) -> Sink:
        return Rehearsal(FolderStore(draft, self._compression, target), self._shape)

    def fill(self, draft: str, models: list[str]) -> None:
        """`install` does that."""

    def install(self, draft: str, target: str) -> None:
        parts = FolderStore(draft, self._compression, target)
        schema, counts = parts.state()
        if not schema:  # nothing was written, so it keeps the old columns
            with suppress(DatasetError):
                schema = self._store(target).state()[0]
        parts.add(Addition([], schema, 0))
        try:
            if self._folder:
                sync(*parts.parts(), draft)
                _swap(draft, target)
            else:
                store = FileStore(target, self._compression)
                self.join(store, Addition(_pieces(parts.parts()), schema, 0), counts)
        except ValueError as error:
            raise DatasetError(f"{target}: it was not replaced: {error}") from None

    def join(self, store: FileStore, whole: Addition, counts: dict[str, int]) -> None:
        store.replace(whole, counts)

    def drop(self, draft: str, target: str) -> None:
        if os.path.exists(draft):
            if os.path.exists(old := f"{draft}.old") and not os.path.exists(target):
                system.replace(old, target)  # a swap was cut short
            shutil.rmtree(f"{draft}.gone", ignore_errors=True)
            system.replace(draft, f"{draft}.gone")  # at once, so that no half of it is installed

    def _store(self, path: str) -> FileStore | FolderStore:
        return (FolderStore if self._folder else FileStore)(path, self._compression)


class Creation(ParquetReplacement):
    """A new file, which appears when its job is done."""

    def start(self) -> None:
        pass

    def sink(self, index: int, writer: str | None = None) -> Sink:
        if writer is None:  # a named writer's records have been through the rehearsal
            self.begin(self.paths.target(index))
        return super().sink(index, writer)

    def rehearsal(self, index: int) -> Sink | None:
        self.begin(self.paths.target(index))
        return super().rehearsal(index)

    def remove(self, path: str) -> None:
        """The file of a higher instance was not there at the start, so it is another job's."""

    def join(self, store: FileStore, whole: Addition, counts: dict[str, int]) -> None:
        store.create(whole, counts)


def _pieces(paths: list[str]) -> Iterator[Piece]:
    for path in paths:
        with open(path, "rb") as file:
            yield Piece.whole(file)


def _swap(draft: str, target: str) -> None:
    """A reader finds the old parts, or for a moment none, or the new ones, but never a mix."""
    if os.path.exists(target):
        _refuse_others(target)
        inherit(draft, target)
        system.replace(target, f"{draft}.old")
    for stale in glob.glob(glob.escape(journal_of(target)) + "-part-*"):  # of a killed writer
        os.unlink(stale)
    carry_journal(draft, target)
    system.replace(draft, target)
    sync(os.path.dirname(target))


def _refuse_others(folder: str) -> None:
    """A folder is replaced only if nothing but Parquet goes with it."""
    for name in sorted(os.listdir(folder)) if os.path.exists(folder) else ():
        litter = is_marker(name) or name.startswith((JOURNAL, ".DS_Store"))
        known = litter or name.endswith((*ENDINGS, ".crc"))
        if not known or os.path.isdir(os.path.join(folder, name)):
            raise DatasetError(
                f"{folder}: the folder holds {name!r}, which replacing it would remove; "
                "move that away, or name a folder that has only Parquet files"
            )
