"""The two factors, and the place where the product goes."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from granules import DatasetError
from granules.plugin import system
from granules_apps.arrays import open_npy
from granules_plugins.datasets.packing import pack
from granules_plugins.datasets.paths import compressed

Matrix: TypeAlias = NDArray[Any]


class Factor(NamedTuple):
    """One of the two matrices. If it has a `path`, a node may map that file for itself."""

    name: str
    array: Matrix
    path: str | None


def open_factor(given: Any, name: str, out: str | None) -> Factor:
    path = None
    if isinstance(given, str | os.PathLike):
        name = os.path.expanduser(given)
        given, path = open_npy(name), None if compressed(name) else os.path.realpath(name)
        if system.OPEN_HOLDS_NAME and out and path == os.path.realpath(out):
            given, path = given.copy("K"), None  # a file that is mapped could not be replaced
    if type(given) is not np.ndarray and np.ma.isMaskedArray(given):
        raise DatasetError(f"{name}: is a masked array; fill it first")
    try:
        array = np.asarray(given)
    except ValueError:
        raise DatasetError(f"{name}: its rows differ in length") from None
    if array.dtype.kind not in "biufc":
        raise DatasetError(f"{name}: holds {array.dtype}; a matrix holds real or complex numbers")
    if array.ndim not in (1, 2):
        raise DatasetError(f"{name}: has shape {array.shape}; give a matrix or a vector")
    return Factor(name, array, path)


class Problem:
    """`a` is m by k and `b` is k by n. A vector is a row on the left and a column on the right."""

    def __init__(self, a: Any, b: Any, out: str | None = None) -> None:
        left, right = self.factors = open_factor(a, "a", out), open_factor(b, "b", out)
        if left.array.shape[-1] != right.array.shape[0]:
            raise DatasetError(
                f"cannot multiply {left.name} {left.array.shape} by {right.name} "
                f"{right.array.shape}: {left.array.shape[-1]} columns need as many rows, "
                f"not {right.array.shape[0]}"
            )
        self.shape = (*left.array.shape[:-1], *right.array.shape[1:])
        self.a, self.b = as_matrices(left.array, right.array)
        (self.m, self.k), self.n = self.a.shape, self.b.shape[1]
        self.dtype: np.dtype[Any] = (self.a[:0, :0] @ self.b[:0, :0]).dtype


def as_matrices(a: Matrix, b: Matrix) -> tuple[Matrix, Matrix]:
    return np.atleast_2d(a), b if b.ndim == 2 else b[:, None]


class InMemory:
    def __init__(self, problem: Problem) -> None:
        self.array = np.zeros((problem.m, problem.n), problem.dtype)

    def put(self, row: int, column: int, tile: Matrix) -> None:
        self.array[row : row + tile.shape[0], column : column + tile.shape[1]] = tile


class InFile(NamedTuple):
    """A product that any local process writes tiles to. Unmapped, so a full disk is an error."""

    name: str
    path: str
    offset: int
    columns: int

    def put(self, row: int, column: int, tile: Matrix) -> None:
        runs = tile.reshape(1, -1) if tile.shape[1] == self.columns else tile
        with _writing(self.name), open(self.path, "r+b") as file:
            for number, run in enumerate(runs, row):
                file.seek(self.offset + (number * self.columns + column) * tile.itemsize)
                file.write(np.ascontiguousarray(run).view(np.uint8).data)


@contextmanager
def _writing(name: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise DatasetError(f"{name}: cannot be written: {error.strerror}") from None


def _write_header(file: BinaryIO, problem: Problem) -> None:
    descr = npy_format.dtype_to_descr(problem.dtype)
    header = {"descr": descr, "fortran_order": False, "shape": problem.shape}
    npy_format.write_array_header_1_0(file, header)


@contextmanager
def destination(problem: Problem, path: str | None) -> Iterator[InMemory | InFile]:
    """Zeros, to put tiles in. They take the place of the file at `path` if the block succeeds."""
    if path is None:
        yield InMemory(problem)
        return
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe is written, not replaced
        with _writing(path), open(path, "wb") as stream:
            yield (memory := InMemory(problem))
            _write_header(stream, problem)
            stream.write(memory.array.ravel().view(np.uint8).data)
        return
    target = os.path.realpath(path)
    temporary = os.path.join(os.path.dirname(target), f".granules-{os.urandom(6).hex()}")
    try:
        with _writing(path), open(temporary, "xb") as file:
            with suppress(FileNotFoundError):  # a private file stays private
                os.chmod(temporary, os.stat(target).st_mode & 0o777 | 0o600)
            _write_header(file, problem)
            offset = file.tell()
            file.truncate(offset + problem.m * problem.n * problem.dtype.itemsize)
        yield InFile(path, temporary, offset, problem.n)
        with _writing(path):
            if compressed(path):
                Path(temporary).write_bytes(pack(path, Path(temporary).read_bytes()))
            with suppress(FileNotFoundError):
                shutil.copymode(target, temporary)
            system.replace(temporary, target)
    finally:
        with suppress(OSError):
            os.unlink(temporary)
