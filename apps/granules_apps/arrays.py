"""The arrays that the apps are given, in .npy files or by pyarrow."""

import os
from tokenize import TokenError
from typing import Any, TypeAlias

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from granules import DatasetError
from granules_plugins.datasets.paths import compressed, opened

Array: TypeAlias = NDArray[Any]


def open_npy(path: str) -> Array:
    """The file's array: mapped read-only or, if it is compressed, in memory."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise DatasetError(f"{path}: not a regular file")
    with opened(path) as file:
        magic = file.read(len(npy_format.MAGIC_PREFIX))
        if magic.startswith(b"PK"):
            raise DatasetError(f"{path}: a zip or .npz archive; save one array with numpy.save")
        if magic != npy_format.MAGIC_PREFIX:
            raise DatasetError(f"{path}: not a .npy file, as numpy.save writes them")
        try:
            if not compressed(path):
                return np.asarray(npy_format.open_memmap(path, mode="r"))
            file.seek(0)
            array = npy_format.read_array(file)
            file.read(1)  # the checksum is compared only at the end
            return array
        except (ValueError, TypeError, OverflowError, SyntaxError, TokenError) as error:
            cause = str(error).partition("\n")[0]
            raise DatasetError(f"{path}: not a whole .npy file of numbers ({cause})") from None


def chunks_of(column: Any, dtype: type[np.generic]) -> list[Array]:
    """Views of an Arrow column of numbers with no nulls. Its own `to_numpy` imports pandas."""
    return [
        np.frombuffer(chunk.buffers()[1], dtype, chunk.offset + len(chunk))[chunk.offset :]
        for chunk in column.chunks
        if len(chunk)
    ]
