"""Line numbers for dead letters, of which a file may have many."""

from collections.abc import Generator

from granules import DatasetError
from granules_plugins.datasets.lines.blocks import TextFile, line_ends_in


class LineCounter:
    """Counts on from the last place that it was asked for, so a file is counted once in all."""

    def __init__(self) -> None:
        self._chunks: Generator[bytes, None, None] | None = None
        self._at, self._number, self._after_cr, self._rest = 0, 1, False, b""

    def line_number(self, file: TextFile, offset: int) -> int:
        if offset < self._at:
            self.close()
            self._at, self._number, self._after_cr = 0, 1, False
        try:
            while self._at < offset and (chunk := self._rest or self._next(file)):
                chunk, self._rest = chunk[: offset - self._at], chunk[offset - self._at :]
                self._number += line_ends_in(chunk, self._after_cr)
                self._at, self._after_cr = self._at + len(chunk), chunk.endswith(b"\r")
        except DatasetError:  # a followed file has gone
            self.close()
        if file.splittable or self._at < offset:  # any other is unpacked from its top when opened
            self.close()
        return self._number if self._at == offset else file.line_number(offset)

    def close(self) -> None:
        if self._chunks is not None:
            self._chunks.close()
        self._chunks, self._rest = None, b""

    def _next(self, file: TextFile) -> bytes:
        self._chunks = self._chunks or TextFile(file.path, file.encoding).chunks(self._at)
        return next(self._chunks, b"")
