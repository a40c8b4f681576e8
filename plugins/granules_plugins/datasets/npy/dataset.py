"""The `npy` dataset, which splits the arrays of .npy files by rows."""

from collections.abc import Callable, Sequence
from itertools import pairwise, repeat
from typing import Any

import numpy as np

from granules import DatasetError
from granules.plugin import Dataset, Partition, Position, Reader, Replacement, Sink
from granules_plugins.datasets.follow.listing import cursors_of, moved_to, shares, starting_at
from granules_plugins.datasets.npy.follow import ArrayFollower, cursor_at_end, cursor_past
from granules_plugins.datasets.npy.read import ArrayReader, Rows, all_rows, header_of
from granules_plugins.datasets.npy.sink import ArrayReplacement, NpySink
from granules_plugins.datasets.options import flag, refuse_unknown, starts_at_end
from granules_plugins.datasets.paths import PathArgument, Paths, compressed, opened
from granules_plugins.datasets.write.sink import rehearsing


class NpyDataset(Dataset):
    """Arrays saved by `numpy.save`. A record is a row, and a batch is an array of rows.

    Args:
        *paths: Files, folders or globs.
        follow: Goes on reading what is added, until the job is stopped.
        start: With `follow`, `"end"` gives only what comes after `submit`.
    """

    def __init__(
        self,
        *paths: PathArgument,
        follow: bool = False,
        start: str = "beginning",
        **unknown: object,
    ) -> None:
        refuse_unknown("npy", unknown, ["follow", "start"])
        self._paths = Paths("npy", paths)
        self.follow = flag("follow", follow)
        self._at_end = starts_at_end(start, follow)

    def partitions(self, instances: int) -> list[Partition]:
        if self.follow:
            each = shares(self._paths, instances)
            return starting_at(each, repeat(cursor_at_end(self._paths))) if self._at_end else each
        files: list[Rows] = []
        versions = {file.path: file.version for file in self._paths.files()}
        for path in versions:
            files.append(all_rows(path))
            if files[-1].form != files[0].form:
                raise DatasetError(
                    f"{path}: its rows are {files[-1].form}, "
                    f"but those of {files[0].path} are {files[0].form}"
                )
        # One cut between instances and no more, so that a share is loaded by a single read.
        total = sum(file.stop for file in files)
        pieces = min(instances, total)
        partitions, before = [], 0
        for file in filter(lambda file: file.stop, files):
            numbers = range(before * pieces // total, (before + file.stop) * pieces // total + 1)
            rows = () if compressed(file.path) else (n * total // pieces - before for n in numbers)
            cuts = [row for row in rows if 0 < row < file.stop]
            for start, stop in pairwise([0, *cuts, file.stop]):
                detail = file._replace(start=start, stop=stop)._asdict()
                name = f"{file.path}:{start}"
                partitions.append(Partition(name, stop - start, detail, versions[file.path]))
            before += file.stop
        return partitions

    def rescale(self, positions: Sequence[Position], instances: int) -> Sequence[Position]:
        if not self.follow:
            return positions
        return moved_to(positions, [cursor_past(cursors_of(positions))] * instances)

    def open(self, partition: Partition, cursor: Any, notify: Callable[[], None]) -> Reader:
        if self.follow:
            return ArrayFollower(self._paths, partition.detail, cursor, notify)
        return ArrayReader(Rows(**partition.detail), cursor or 0)

    def sink(self, index: int, instances: int, writer: str | None = None) -> Sink:
        return NpySink(self._paths.output(index), writer)

    def digest(self, partitions: Sequence[Partition]) -> str | None:
        return self._paths.digest()

    def exists(self, instances: int) -> bool:
        return self._paths.exists()

    def rehearsal(self, index: int, instances: int) -> Sink:
        return rehearsing(self.sink(index, instances))

    def replacement(self, name: str, instances: int) -> Replacement:
        return ArrayReplacement(self._paths, name, instances)

    def join(self, batches: Sequence[Any]) -> Any:
        if not batches:
            try:
                with opened(path := self._paths.files()[0].path) as stream:
                    header = header_of(stream, path)
            except DatasetError:
                if not self.follow:
                    raise
                return np.empty(0)  # no file has shown its rows yet
            return np.empty((0, *header.row), header.dtype)
        filled = [batch for batch in batches if len(batch)] or batches[:1]
        return filled[0] if len(filled) == 1 else np.concatenate(filled, dtype=filled[0].dtype)
