"""Reports that the host has received and the application has not yet read."""

import os
import pickle
from collections import deque
from collections.abc import MutableSequence
from typing import IO, Any, Final

from granules.model.errors import GranulesError

IN_MEMORY: Final = 64 << 20
ON_DISK: Final = 16 << 30


class Reports:
    """A queue of batches of encoded values. Past `IN_MEMORY` bytes, they go to a nameless file."""

    def __init__(self) -> None:
        self._memory: deque[tuple[list[Any], int]] = deque()
        self.held = 0  # bytes in memory
        self._file: IO[bytes] | None = None
        self._read = self._written = 0

    def __bool__(self) -> bool:
        return bool(self._memory) or self._read < self._written

    def put(self, values: list[Any], size: int) -> None:
        if self._file is None and self.held < IN_MEMORY:
            self._memory.append((values, size))
            self.held += size
            return
        if self._written - self._read > ON_DISK:
            raise GranulesError(
                f"more than {ON_DISK:,} bytes of reports are unread: iterate over the job as it "
                "runs, or write them to a dataset"
            )
        try:
            if self._file is None:
                import tempfile

                self._file = tempfile.TemporaryFile(prefix="granules-")  # noqa: SIM115
            self._file.seek(self._written, os.SEEK_SET)
            pickle.dump((values, size), self._file, 5)
            self._file.flush()
            self._written = self._file.tell()
        except OSError as error:
            raise GranulesError(f"unread reports could not be spilled to disk: {error}") from error

    def take(self) -> list[Any]:
        """The oldest batch."""
        return self.take_up_to(0)[0]

    def take_up_to(self, most: int) -> tuple[list[Any], int]:
        """The oldest batches as one, until they pass `most` bytes, and their size."""
        values: list[Any] = []
        size = self.move(values)
        while self and size < most:
            size += self.move(values)
        return values, size

    def move(self, into: MutableSequence[Any]) -> int:
        """Adds the oldest batch to `into`, and gives its size. No interrupt can lose it."""
        if self._memory:
            values, size = self._memory[0]
            into += values
            self.held -= size
            del self._memory[0]
            return size
        file = self._file
        assert file is not None
        file.seek(self._read)
        (values, size), self._read = pickle.load(file), file.tell()
        into += values
        if self._read == self._written:
            self._file, self._read, self._written = None, 0, 0
            file.close()
        return int(size)

    def __del__(self) -> None:
        if self._file is not None:
            self._file.close()
