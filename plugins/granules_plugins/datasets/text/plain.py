"""The `text` dataset: files read as lines, or as blocks of lines."""

from typing import Any

from granules import DatasetError
from granules.plugin import Sink
from granules_plugins.datasets.lines.blocks import UNDECODED, Block, bytewise
from granules_plugins.datasets.lines.partitions import Span, SpanReader
from granules_plugins.datasets.options import refuse_unknown
from granules_plugins.datasets.paths import PathArgument
from granules_plugins.datasets.text.base import LineDataset


class TextDataset(LineDataset):
    """Text files. A record is a line without its end, which is LF, CRLF or a lone CR.

    Args:
        *paths: Files, folders or globs. A name that ends in `.gz`, `.bz2`, `.xz` or `.zst` is
            compressed.
        encoding: The encoding of the text.
        on_malformed: What becomes of a line that does not decode. `"fail"` fails the job, and
            `"skip"` leaves it out. A dataset keeps it as a dead letter.
        follow: Goes on reading what is added, until the job is stopped.
        start: With `follow`, `"end"` gives only what comes after `submit`.
        blocks: Makes each record a whole block of lines, with their ends.
    """

    def __init__(
        self,
        *paths: PathArgument,
        encoding: str = "utf-8",
        on_malformed: str = "fail",
        follow: bool = False,
        start: str = "beginning",
        blocks: bool = False,
        **unknown: object,
    ) -> None:
        refuse_unknown("text", unknown, ["blocks", "encoding", "follow", "on_malformed", "start"])
        super().__init__("text", paths, encoding, on_malformed, follow, start)
        if blocks and follow:
            raise DatasetError("dataset('text'): blocks= does not go with follow=")
        self.blocks = blocks

    def reader(self, span: Span, cursor: int | None) -> SpanReader:
        return (BlockReader if self.blocks else LineReader)(span, cursor)

    def sink(self, index: int, instances: int, writer: str | None = None) -> Sink:
        from granules_plugins.datasets.write.text import TextSink

        return TextSink(self.output(index), writer)


class LineReader(SpanReader):
    def __init__(self, span: Span, cursor: int | None) -> None:
        super().__init__(span, cursor)
        self.file = span.file
        self._blocks = span.file.blocks(self.cursor, span.end)
        self._block: Block | None = None  # one that a limit left unfinished
        self._lines: list[str] = []
        self._taken = 0

    def step(self, limit: int) -> list[Any]:
        block, start = self._block, self.cursor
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
            return self.records(lines[first : self._taken], start)
        self._block, self._lines = None, []
        self.cursor, self.more = block.end, not block.last
        return self.records(lines[first:] if first else lines, start)

    def records(self, lines: list[str], start: int) -> list[Any]:
        """The records of the lines that begin at a place."""
        if not self.file.damaged:
            return lines
        return [line for at, line in enumerate(lines) if self.decoded(line, start, at)]

    def decoded(self, line: str, start: int, at: int) -> bool:
        if found := UNDECODED.search(line):
            self.malformed(start, at, line, f"not {self.file.encoding} text")
        return not found

    def close(self) -> None:
        self._blocks.close()
        super().close()


class BlockReader(LineReader):
    """A record is many whole lines with their ends, for work that has no need to split them."""

    def step(self, limit: int) -> list[Any]:
        if bytewise(self.file.encoding):
            self.file.other_advice = ", or on_malformed='skip' to leave out such lines"
        if (block := next(self._blocks, None)) is None:
            self.more = False
            return []
        self.cursor, self.more = block.end, not block.last
        text = block.text
        if self.file.damaged and UNDECODED.search(text):
            text = "".join(f"{line}\n" for line in self.records(block.lines(), block.start))
        return [text] if text else []
