"""The `files` dataset, whose records are the paths of files."""

import os
from collections.abc import Callable, Sequence
from itertools import groupby, repeat
from pathlib import Path
from typing import Any

from granules.plugin import Batch, Dataset, Partition, Position, Reader
from granules_plugins.datasets.follow.listing import cursors_of, moved_to, shares, starting_at
from granules_plugins.datasets.follow.new_files import (
    HANDY,
    NewFileReader,
    cursor_at_end,
    cursor_past,
)
from granules_plugins.datasets.options import flag, refuse_unknown, seconds, starts_at_end
from granules_plugins.datasets.paths import PathArgument, Paths

PIECES_PER_INSTANCE = 64
OVERHEAD = 4096  # the weight of opening a file, in bytes


class FilesDataset(Dataset):
    """A record is the absolute `Path` of a file.

    Args:
        *paths: Files, folders or globs.
        follow: Goes on reading what is added, until the job is stopped.
        start: With `follow`, `"end"` gives only what comes after `submit`.
        settle: With `follow`, the seconds for which a new file must be unchanged to count as whole,
            unless it was renamed into place.
    """

    def __init__(
        self,
        *paths: PathArgument,
        follow: bool = False,
        start: str = "beginning",
        settle: float = 1.0,
        **unknown: object,
    ) -> None:
        refuse_unknown("files", unknown, ["follow", "settle", "start"])
        self._paths = Paths("files", paths)
        self.follow = flag("follow", follow)
        self._at_end = starts_at_end(start, follow)
        self._settle = seconds("settle", settle)

    def partitions(self, instances: int) -> list[Partition]:
        if self.follow:
            each = shares(self._paths, instances)
            return starting_at(each, repeat(cursor_at_end(self._paths))) if self._at_end else each
        files = self._paths.files()
        pieces = instances * PIECES_PER_INSTANCE
        partitions = []
        for _, numbered in groupby(enumerate(files), lambda pair: pair[0] * pieces // len(files)):
            run = [file for _, file in numbered]
            weight = sum(file.size + OVERHEAD for file in run)
            detail = {"paths": [file.path for file in run]}
            version = [(os.path.basename(file.path), *file.version) for file in run]
            partitions.append(Partition(run[0].path, weight, detail, version))
        return partitions

    def digest(self, partitions: Sequence[Partition]) -> str | None:
        return self._paths.digest(named=True)

    def rescale(self, positions: Sequence[Position], instances: int) -> Sequence[Position]:
        if not self.follow:
            return positions
        return moved_to(positions, [cursor_past(cursors_of(positions))] * instances)

    def open(self, partition: Partition, cursor: Any, notify: Callable[[], None]) -> Reader:
        if self.follow:
            return NewFileReader(self._paths, partition.detail, self._settle, cursor, notify)
        return PathReader(partition.detail["paths"], cursor or 0)


class PathReader(Reader):
    """Its cursor is the number of the partition's files that have been given."""

    def __init__(self, paths: list[str], cursor: int) -> None:
        self._paths, self._cursor = paths, cursor

    def read(self, limit: int | None) -> Batch:
        paths = self._paths[self._cursor :][: HANDY if limit is None else limit]
        self._cursor += len(paths)
        return Batch(list(map(Path, paths)), self._cursor, self._cursor < len(self._paths))

    def close(self) -> None:
        self._paths = []
