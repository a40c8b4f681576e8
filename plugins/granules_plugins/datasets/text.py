"""The `text` dataset."""

from collections.abc import Callable
from functools import partial
from typing import Any

from granules.plugin import Dataset, Partition, Reader
from granules_plugins.datasets.options import refuse_unknown, text_encoding
from granules_plugins.datasets.paths import PathArgument, Paths
from granules_plugins.datasets.spans import Span, SpanReader, line_starts, split, targets
from granules_plugins.datasets.textfile import Block, TextFile


class TextDataset(Dataset):
    """Text files. A record is a line without its end, which is LF, CRLF or a lone CR."""

    def __init__(self, *paths: PathArgument, encoding: str = "utf-8", **unknown: object) -> None:
        refuse_unknown("text", unknown, ["encoding"])
        self._paths = Paths("text", paths)
        self._encoding = text_encoding(encoding)

    def partitions(self, instances: int) -> list[Partition]:
        partitions: list[Partition] = []
        for file, offsets in targets(self._paths.files(), instances):
            text = TextFile(file.path, self._encoding)
            partitions += split(Span(text, 0, None), file, offsets, partial(line_starts, text))
        return partitions

    def open(self, partition: Partition, cursor: Any, notify: Callable[[], None]) -> Reader:
        return LineReader(partition.detail, cursor)


class LineReader(SpanReader):
    def __init__(self, span: Span, cursor: int | None) -> None:
        super().__init__(span, cursor)
        self._blocks = span.file.blocks(self.cursor, span.end)
        self._block: Block | None = None  # one that a limit left unfinished
        self._lines: list[str] = []
        self._taken = 0

    def step(self, limit: int) -> list[str]:
        block = self._block
        if block is None:
            block = next(self._blocks, None)
            if block is None:
                self.more = False
                return []
            self._lines, self._taken = block.lines(), 0
        lines, first = self._lines, self._taken
        if limit < len(lines) - first:
            self._block, self._taken = block, first + limit
            self.cursor = block.offset_after(self._taken)
            return lines[first : self._taken]
        self._block, self._lines = None, []
        self.cursor, self.more = block.end, not block.last
        return lines[first:] if first else lines

    def close(self) -> None:
        self._blocks.close()
