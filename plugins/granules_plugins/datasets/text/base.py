"""What the datasets of text files have in common."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from functools import partial
from typing import Any

from granules.plugin import Dataset, Partition, Position, Reader, Replacement, Sink
from granules_plugins.datasets.lines.blocks import BLOCK, Excerpt, TextFile, need_bytewise
from granules_plugins.datasets.lines.partitions import Span, SpanReader, line_starts, split, targets
from granules_plugins.datasets.options import flag, skips, starts_at_end, text_encoding
from granules_plugins.datasets.paths import PathArgument, Paths


class LineDataset(Dataset):
    """What follows and writes is imported on use, so that a job that only reads starts sooner."""

    telling_lines = 1
    """How many lines at the top of a file are likely to tell it from others."""
    excerpt_size = BLOCK
    """How many bytes of a followed file are parsed at once."""
    least_piece = 0
    """The bytes below which a partition costs more to find and to open than it is worth."""

    def __init__(
        self,
        kind: str,
        paths: Iterable[PathArgument],
        encoding: str,
        on_malformed: str,
        follow: bool,
        start: str,
    ) -> None:
        self.paths = Paths(kind, paths)
        self._encoding = text_encoding(encoding)
        self._lenient = skips(on_malformed)
        self.follow = flag("follow", follow)
        self._at_end = starts_at_end(start, follow)
        if follow:
            need_bytewise(self._encoding, "followed")

    @abstractmethod
    def reader(self, span: Span, cursor: int | None) -> SpanReader: ...

    def spans(self, instances: int) -> list[Partition]:
        """The partitions of files that are not followed."""
        partitions: list[Partition] = []
        for file, offsets in targets(self.paths.files(), instances, self.least_piece):
            text = self.text(file.path)
            partitions += split(Span(text, 0, None), file, offsets, partial(line_starts, text))
        return partitions

    def first_span(self, top: Excerpt) -> Span | None:
        """The records at the top of a followed file, or None if it is too short to tell."""
        return Span(top, 0, None)

    def records_end(self, span: Span) -> int:
        """The place after the last whole record among the lines of a followed file."""
        return span.end or 0

    def text(self, path: str) -> TextFile:
        return TextFile(path, self._encoding, self._lenient)

    def output(self, index: int) -> TextFile:
        need_bytewise(self._encoding, "written")
        return TextFile(self.paths.output(index), self._encoding)

    def digest(self, partitions: Sequence[Partition]) -> str | None:
        return self.paths.digest()

    def exists(self, instances: int) -> bool:
        return self.paths.exists()

    def rehearsal(self, index: int, instances: int) -> Sink:
        from granules_plugins.datasets.write.sink import rehearsing

        return rehearsing(self.sink(index, instances))

    def replacement(self, name: str, instances: int) -> Replacement:
        from granules_plugins.datasets.write.replace import FileReplacement

        need_bytewise(self._encoding, "written")
        return FileReplacement(self.paths, name, instances, self._sink_at)

    def _sink_at(self, path: str, writer: str | None) -> Sink:
        elsewhere = copy(self)
        elsewhere.paths = Paths("text", [path])
        return elsewhere.sink(0, 1, writer)

    def partitions(self, instances: int) -> list[Partition]:
        if self.follow:
            from granules_plugins.datasets.follow.ends import cursors_at_end
            from granules_plugins.datasets.follow.listing import shares, starting_at

            each = shares(self.paths, instances, together=self.has_event_time)
            if not self._at_end:
                return each
            return starting_at(each, cursors_at_end(self, each[0].detail, instances))
        return self.spans(instances)

    def rescale(self, positions: Sequence[Position], instances: int) -> Sequence[Position]:
        if not self.follow:
            return positions
        from granules_plugins.datasets.follow.ends import cursors_dealt_anew
        from granules_plugins.datasets.follow.listing import cursors_of, moved_to

        rule = {"together": self.has_event_time}
        share, cursors = positions[0].partition.detail | rule, cursors_of(positions)
        return moved_to(positions, cursors_dealt_anew(self, share, cursors, instances), **rule)

    def open(self, partition: Partition, cursor: Any, notify: Callable[[], None]) -> Reader:
        detail = partition.detail
        if self.follow:
            from granules_plugins.datasets.follow.log_reader import LogReader

            return LogReader(self, detail, cursor, notify)
        span = Span(self.text(detail["path"]), detail["start"], detail["end"], detail["layout"])
        return self.reader(span, cursor)
