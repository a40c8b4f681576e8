"""Compressed files, which are known by the endings of their names."""

import os
import sys
import zlib
from importlib import import_module
from typing import Any, NamedTuple

PACKINGS = {
    ".gz": "gzip",
    ".bz2": "bz2",
    ".xz": "lzma",
    ".zst": "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd",
}
"""The module for each ending."""

_TOOLS = {".gz": "gzip", ".bz2": "bzip2", ".xz": "xz", ".zst": "zstd"}


class Packing(NamedTuple):
    module: Any

    def open(self, file: Any) -> Any:
        """The unpacked bytes of a path or a binary file."""
        stream = self.module.open(file)
        # bz2 and lzma take a damaged stream after the first for the end of the file, in silence,
        # and have no option to say so. A file that was appended to has many streams.
        stream._buffer.raw._trailing_error = ()
        return stream


def packing(path: str) -> Any:
    """The `Packing` of a file, or None if the file is plain."""
    name = PACKINGS.get(_ending(path))
    return name and Packing(import_module(name))


def unpacked_name(path: str) -> str:
    return os.path.splitext(path)[0] if _ending(path) in PACKINGS else path


def pack(path: str, data: bytes) -> bytes:
    """`data` in the form that is appended to a compressed file. Equal data gives equal bytes."""
    module = packing(path).module
    if _ending(path) == ".zst":
        return bytes(module.compress(data, options={module.CompressionParameter.checksum_flag: 1}))
    options = {"compresslevel": 6, "mtime": 0} if _ending(path) == ".gz" else {}
    return bytes(module.compress(data, **options))


def damage(path: str, error: BaseException) -> str | None:
    """What is wrong with a compressed file, if that is what an error from reading it means."""
    tool = _TOOLS.get(_ending(path))
    if tool and isinstance(error, EOFError):
        return f"the {tool} file is truncated"
    own = isinstance(error, zlib.error) or type(error).__name__ in ("LZMAError", "ZstdError")
    if tool and (own or (isinstance(error, OSError) and error.errno is None)):
        return f"not a valid {tool} file ({error})"
    return None


def _ending(path: str) -> str:
    return os.path.splitext(path)[1].lower()
