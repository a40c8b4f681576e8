"""The `npy` dataset, which splits the arrays of .npy files by rows."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from math import prod
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from granules import DatasetError
from granules.plugin import Batch, Dataset, Partition, Reader, Replacement, Sink
from granules_plugins.datasets.follow.listing import shares
from granules_plugins.datasets.npy.follow import ArrayFollower
from granules_plugins.datasets.npy.header import BATCH_BYTES, Array
from granules_plugins.datasets.npy.sink import ArrayReplacement, NpySink
from granules_plugins.datasets.options import flag, refuse_unknown
from granules_plugins.datasets.paths import PathArgument, Paths, compressed, naming, opened

# A mapping holds a descriptor for as long as any batch lives, so a folder of many small files
# would run out of them. Partitions below this size are copied instead.
SMALLEST_MAPPING = 4 << 20


class _Rows(NamedTuple):
    """The detail of a partition. `form` describes a row, as `_form` does."""

    path: str
    start: int
    stop: int
    form: str


class NpyDataset(Dataset):
    """Arrays saved by `numpy.save`. A record is a row, and a batch is an array of rows."""

    def __init__(self, *paths: PathArgument, follow: bool = False, **unknown: object) -> None:
        refuse_unknown("npy", unknown, ["follow"])
        self._paths = Paths("npy", paths)
        self.follow = flag("follow", follow)

    def partitions(self, instances: int) -> list[Partition]:
        if self.follow:
            return shares(self._paths, instances)
        files: list[_Rows] = []
        versions = {file.path: file.version for file in self._paths.files()}
        for path in versions:
            array = _open(path)
            files.append(_Rows(path, 0, len(array), _form(array)))
            if files[-1].form != files[0].form:
                raise DatasetError(
                    f"{path}: its rows are {files[-1].form}, "
                    f"but those of {files[0].path} are {files[0].form}"
                )
        # One cut between instances and no more, so that a share is loaded as a single mapping.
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

    def open(self, partition: Partition, cursor: Any, notify: Callable[[], None]) -> Reader:
        if self.follow:
            return ArrayFollower(self._paths, partition.detail, cursor, notify)
        return ArrayReader(_private(_Rows(**partition.detail)), cursor or 0)

    def sink(self, index: int, instances: int, writer: str | None = None) -> Sink:
        return NpySink(self._paths.output(index), writer)

    def exists(self, instances: int) -> bool:
        return self._paths.exists()

    def replacement(self, name: str, instances: int) -> Replacement:
        return ArrayReplacement(self._paths, name, instances)

    def join(self, batches: Sequence[Any]) -> Any:
        if not batches:
            try:
                array = _open(self._paths.files()[0].path)
            except DatasetError:
                if not self.follow:
                    raise
                return np.empty(0)  # no file has shown its rows yet
            return np.empty((0, *array.shape[1:]), array.dtype)
        filled = [batch for batch in batches if len(batch)] or batches[:1]
        return filled[0] if len(filled) == 1 else np.concatenate(filled, dtype=filled[0].dtype)


class ArrayReader(Reader):
    """Its cursor is the number of the partition's rows that have been read."""

    def __init__(self, array: Array, cursor: int) -> None:
        self._array = array
        self._cursor = cursor
        self._handy = max(BATCH_BYTES // max(_row_bytes(array), 1), 1)

    def read(self, limit: int | None) -> Batch:
        start, size = self._cursor, len(self._array)
        self._cursor = min(start + (self._handy if limit is None else limit), size)
        self.progress = self._cursor / max(size, 1)
        return Batch(self._array[start : self._cursor], self._cursor, self._cursor < size)

    def close(self) -> None:
        # The mapping itself goes with the last batch that refers to it.
        self._array = self._array[:0].copy()


def _private(rows: _Rows) -> Array:
    """A partition as an array whose changes reach no file and no other reader."""
    whole = _open(rows.path)
    if len(whole) < rows.stop or _form(whole) != rows.form:
        raise DatasetError(f"{rows.path}: the file changed while it was being read")
    part = whole[rows.start : rows.stop]
    if not isinstance(whole, np.memmap):
        return part
    if part.nbytes < SMALLEST_MAPPING:
        return np.array(part, order="C")
    with naming(rows.path):
        if not whole.flags.c_contiguous:  # stored by column: a row is spread over the whole file
            mapped = np.memmap(rows.path, whole.dtype, "c", whole.offset, whole.shape, "F")
            return np.asarray(mapped)[rows.start : rows.stop]
        offset = whole.offset + rows.start * _row_bytes(whole)
        return np.asarray(np.memmap(rows.path, whole.dtype, "c", offset, part.shape))


def _open(path: str) -> Array:
    """The file's array: mapped read-only, or if it is compressed, in memory."""
    with opened(path) as stream:
        magic = stream.read(len(npy_format.MAGIC_PREFIX))
        if magic.startswith(b"PK"):
            raise DatasetError(f"{path}: a zip or .npz archive; save one array with numpy.save")
        if magic != npy_format.MAGIC_PREFIX:
            raise DatasetError(f"{path}: not a .npy file, as numpy.save writes them")
        array: Array
        try:
            if compressed(path):
                stream.seek(0)
                array = npy_format.read_array(stream, allow_pickle=False)
                stream.read(1)  # gzip compares its checksum only at the end
            else:
                array = npy_format.open_memmap(path, mode="r")
        except (ValueError, TypeError, OverflowError, SyntaxError, TokenError) as error:
            raise DatasetError(f"{path}: {_cause(error)}") from None
    if not array.ndim:
        raise DatasetError(f"{path}: a 0-d array is one value, and has no rows")
    return array


def _cause(error: Exception) -> str:
    said = str(error).partition("\n")[0]
    if "Python objects" in said or "Object arrays" in said:
        return "the array holds pickled objects, which are unsafe to load; save numbers or strings"
    if "file size" in said or said.startswith("EOF:"):
        return "the file is truncated"
    return f"the .npy header is damaged ({said[:200]})"


def _form(array: Array) -> str:
    return f"{array.dtype} of shape {array.shape[1:]}"


def _row_bytes(array: Array) -> int:
    return array.itemsize * prod(array.shape[1:])
