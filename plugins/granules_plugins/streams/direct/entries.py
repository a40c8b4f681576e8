"""A value in a journal: how it gets there with its key, and whose it is in a stage of any size."""

import struct
from collections.abc import Sequence
from typing import Final, NamedTuple, TypeAlias

from granules.plugin.topics import key_number, owner

Earlier: TypeAlias = Sequence[Sequence[int]]
"""As in a `Selection`."""

NO_KEY: Final = -1
ADDRESSED: Final = -2  # by a topic with {index}
UNKNOWN: Final = -3  # format 2 stored no keys

_OVERHEAD: Final = 64
_KEY: Final = struct.Struct("<?Q")
_NUMBER: Final = struct.Struct("<Q")


class Entry(NamedTuple):
    """`home` is the instance that its publisher chose. `key` is a `key_number`, or negative."""

    home: int
    data: bytes
    number: int
    key: int

    def weight(self) -> int:
        return len(self.data) + _OVERHEAD

    def owner(self, size: int) -> int:
        """It is `size` or more if the value is for an instance that has been removed."""
        if self.key >= 0:
            return owner(self.key, size) if size > 1 else 0
        return self.home % size if self.key == NO_KEY else self.home

    def was_taken(self, earlier: Earlier) -> bool:
        for reached in earlier:
            if (index := self.owner(len(reached))) < len(reached) and self.number <= reached[index]:
                return True
        return False


def with_key(data: bytes, key: str | int | None) -> bytes:
    """A frozen value, on its way to a journal."""
    return _KEY.pack(key is not None, 0 if key is None else key_number(key)) + data


def split_key(message: bytes) -> tuple[int, bytes]:
    keyed, key = _KEY.unpack_from(message)
    return key if keyed else NO_KEY, message[_KEY.size :]


def with_number(entry: Entry) -> bytes:
    """A frozen value, on its way from a journal."""
    return _NUMBER.pack(entry.number) + entry.data


def split_number(message: bytes) -> tuple[int, bytes]:
    return _NUMBER.unpack_from(message)[0], message[_NUMBER.size :]
