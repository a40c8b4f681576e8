"""The records of a journal's file: each is a length, a CRC-32 and the pickle of a tuple."""

import os
import pickle
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Final

from granules import CheckpointError
from granules.plugin import system

_HEAD: Final = struct.Struct("<QI")


def encode_record(record: tuple[Any, ...]) -> bytes:
    data = pickle.dumps(record, 5)
    return _HEAD.pack(len(data), zlib.crc32(data)) + data


def read_records(path: Path) -> Iterator[tuple[Any, ...]]:
    """Up to a last record that a crash cut short."""
    broken = False
    with suppress(FileNotFoundError), open(path, "rb") as file:
        status = os.fstat(file.fileno())
        if system.is_foreign(file.fileno()):
            raise CheckpointError(f"{path} belongs to another user, and is not trusted")
        while len(head := file.read(_HEAD.size)) == _HEAD.size:
            length, checksum = _HEAD.unpack(head)
            data = file.read(min(length, status.st_size))
            if not data:
                break
            if zlib.crc32(data) != checksum:
                broken = True
            elif broken:
                raise CheckpointError(
                    f"{path} is damaged, and a value of the stream is lost: put the file "
                    "back, or remove it to go on without the values that wait in it"
                )
            else:
                yield pickle.loads(data)
