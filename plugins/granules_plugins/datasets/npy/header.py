"""Reading the header of a .npy file, and writing one that has room to count more rows."""

import io
import os
import threading
from contextlib import suppress
from math import prod
from tokenize import TokenError
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.lib import format as npy_format

from granules import DatasetError

Array: TypeAlias = "np.ndarray[Any, np.dtype[Any]]"

BATCH_BYTES = 1 << 20
LONGEST_HEADER = 4 << 20
_DIGITS = 21  # room for any count of rows, as numpy itself leaves

# numpy parses a header with `ast`, which fails in Python 3.11 if two threads are in it.
_parsing = threading.Lock()


class Header(NamedTuple):
    dtype: "np.dtype[Any]"
    row: tuple[int, ...]
    rows: int
    size: int
    by_column: bool = False

    @classmethod
    def new(cls, dtype: "np.dtype[Any]", row: tuple[int, ...]) -> "Header":
        header = cls(dtype, row, 0, 0)
        return header._replace(size=(12 + len(ascii(header._entries())) + _DIGITS + 64) // 64 * 64)

    @classmethod
    def parse(cls, file: io.BufferedIOBase, path: str) -> "Header | None":
        """Reads the header at the start of a file. None if the file ends before the header does."""
        lead = file.read(8)
        if lead.startswith(b"PK"):
            raise DatasetError(f"{path}: a zip or .npz archive; save one array with numpy.save")
        if not npy_format.MAGIC_PREFIX.startswith(lead[:6]) or lead[6:7] not in b"\1\2\3":
            raise DatasetError(f"{path}: not a .npy file, as numpy.save writes them")
        width = 2 if lead[6:7] == b"\1" else 4
        length = int.from_bytes(counted := file.read(width), "little")
        if length > LONGEST_HEADER:
            raise DatasetError(
                f"{path}: the header is over the limit of {LONGEST_HEADER >> 20} MiB"
            )
        if len(counted) < width or len(text := file.read(length)) < length:
            return None
        try:
            if lead[6] == 3:  # UTF-8, for which numpy has no public reader
                text = text.decode().encode("ascii", "backslashreplace")
            again = io.BytesIO(len(text).to_bytes(4, "little") + text)
            with _parsing:
                shape, by_column, dtype = npy_format.read_array_header_2_0(again, len(text))
            if min(shape, default=0) < 0:
                raise ValueError("a negative shape")
        except (ValueError, TypeError, SyntaxError, TokenError, RecursionError) as error:
            said = str(error).partition("\n")[0][:200]
            raise DatasetError(f"{path}: the .npy header is damaged ({said})") from None
        if dtype.hasobject:
            raise DatasetError(
                f"{path}: the array holds pickled objects, which are unsafe to load; "
                "save numbers or strings"
            )
        if not shape:
            raise DatasetError(f"{path}: a 0-d array is one value, and has no rows")
        return cls(dtype, shape[1:], shape[0], 8 + width + length, by_column)

    @classmethod
    def read(cls, descriptor: int, path: str) -> "Header | None":
        """As `parse`, for a file that grows."""
        with open(descriptor, "rb", closefd=False) as file:
            file.seek(0)
            header = cls.parse(file, path)
        if header and header.by_column:
            raise DatasetError(f"{path}: only an array in C order can be appended to or followed")
        return header

    @property
    def form(self) -> str:
        return f"{self.dtype} of shape {self.row}"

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
        """In the oldest version of the format that fits the room."""
        fields = self._entries()
        for version, text in (1, ascii), (2, ascii), (1, repr), (2, repr), (3, repr):
            width = 2 if version == 1 else 4
            room = self.size - 8 - width
            with suppress(UnicodeError, OverflowError):
                data = text(fields).encode("utf-8" if version == 3 else "latin-1")
                if len(data) < room <= LONGEST_HEADER:
                    lead = npy_format.magic(version, 0) + room.to_bytes(width, "little")
                    return lead + data.ljust(room - 1) + b"\n"
        raise DatasetError(f"{path}: its header has no room to grow; save it with numpy again")

    def _entries(self) -> dict[str, Any]:
        descr = npy_format.dtype_to_descr(self.dtype)
        return {"descr": descr, "fortran_order": False, "shape": (self.rows, *self.row)}
