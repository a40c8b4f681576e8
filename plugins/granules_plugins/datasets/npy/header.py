"""The header of a .npy file that grows."""

import os
from math import prod
from tokenize import TokenError
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.lib import format as npy_format

from granules import DatasetError

Array: TypeAlias = "np.ndarray[Any, np.dtype[Any]]"

BATCH_BYTES = 1 << 20
_DIGITS = 21  # room for any count of rows, as numpy itself leaves


class Header(NamedTuple):
    dtype: "np.dtype[Any]"
    row: tuple[int, ...]
    rows: int
    size: int

    @classmethod
    def new(cls, dtype: "np.dtype[Any]", row: tuple[int, ...]) -> "Header":
        header = cls(dtype, row, 0, 0)
        return header._replace(size=(12 + len(header._text()) + _DIGITS + 64) // 64 * 64)

    @classmethod
    def read(cls, descriptor: int, path: str) -> "Header":
        with open(descriptor, "rb", closefd=False) as file:
            file.seek(0)
            try:
                old = npy_format.read_magic(file) == (1, 0)
                read = npy_format.read_array_header_1_0 if old else npy_format.read_array_header_2_0
                shape, by_column, dtype = read(file)
            except (ValueError, TypeError, SyntaxError, TokenError):
                raise DatasetError(f"{path}: not a .npy file, as numpy.save writes them") from None
            if by_column or not shape or dtype.hasobject:
                raise DatasetError(
                    f"{path}: only an array of plain rows, in C order, can be appended or followed"
                )
            return cls(dtype, shape[1:], shape[0], file.tell())

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * prod(self.row)

    @property
    def end(self) -> int:
        return self.size + self.rows * self.row_bytes

    def present(self, descriptor: int) -> int:
        """The rows that are both counted and written."""
        room = os.fstat(descriptor).st_size - self.size
        return min(self.rows, room // self.row_bytes) if self.row_bytes else self.rows

    def encode(self, path: str) -> bytes:
        width = 2 if self.size < 1 << 16 else 4
        room = self.size - 8 - width
        if len(text := self._text()) >= room:
            raise DatasetError(f"{path}: its header has no room to grow; save it with numpy again")
        lead = npy_format.magic(width // 2, 0) + room.to_bytes(width, "little")
        return lead + text.ljust(room - 1) + b"\n"

    def _text(self) -> bytes:
        descr = npy_format.dtype_to_descr(self.dtype)
        shape = self.rows, *self.row
        return ascii({"descr": descr, "fortran_order": False, "shape": shape}).encode()
