"""Partitions of text files, and what their readers have in common."""

import sys
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple, TypeAlias

from granules import DatasetError
from granules.plugin import Batch, Partition, Reader
from granules_plugins.datasets.lines.blocks import TextFile
from granules_plugins.datasets.lines.counter import LineCounter
from granules_plugins.datasets.options import warn
from granules_plugins.datasets.paths import File, compressed

PIECES_PER_INSTANCE = 16
MOST_PIECES = 4096  # or one per instance, where that is more
PACKING = 3  # about how many times smaller compression makes text

Cutter: TypeAlias = Callable[[Sequence[int]], Iterable[int]]
"""Given rising offsets, finds a place at or soon after each where a record starts."""


class Span(NamedTuple):
    """Whole records from `start` to `end`, or to the end of the file."""

    file: TextFile
    start: int
    end: int | None
    layout: Any = None

    def detail(self) -> dict[str, Any]:
        """Checkpoints keep this, so it holds built-in types only."""
        return {"path": self.file.path, "start": self.start, "end": self.end, "layout": self.layout}


def targets(
    files: Sequence[File], instances: int, least: int = 0
) -> Iterator[tuple[File, list[int]]]:
    """Each file, with the offsets in it that cut all the data into equal pieces.

    Of pieces below `least` bytes, each instance gets only one.
    """
    total = sum(map(_weight, files))
    each = max(min(PIECES_PER_INSTANCE, MOST_PIECES // instances), 1) if instances > 1 else 1
    each = min(each, total // (instances * least) or 1) if least else each
    pieces = min(instances * each, total)
    before = 0
    for file in files:
        after = before + _weight(file)
        numbers = range(before * pieces // total + 1, after * pieces // total + 1)
        offsets = (number * total // pieces - before for number in numbers)
        yield file, [offset for offset in offsets if 0 < offset < file.size]
        before = after


def split(whole: Span, file: File, offsets: Sequence[int], cutter: Cutter) -> Iterator[Partition]:
    """The partitions of one file."""
    offsets = [offset for offset in offsets if offset > whole.start]
    if not offsets or not whole.file.splittable:
        yield Partition(file.path, _weight(file), whole.detail(), file.version)
        return
    cuts = [cut for cut in cutter(offsets) if cut < file.size]
    for start, end in pairwise([whole.start, *cuts, file.size]):
        span = whole._replace(start=start, end=end if end < file.size else None)
        yield Partition(f"{file.path}:{start}", end - start, span.detail(), file.version)


def line_starts(file: TextFile, offsets: Sequence[int]) -> Iterator[int]:
    """A `Cutter` for files whose records are single lines."""
    place: int | None = 0
    for offset in offsets:
        if place is not None and offset > place and (place := file.next_line(offset)):
            yield place


class SpanReader(Reader):
    """A reader whose cursor is a place in a text file."""

    def __init__(self, span: Span, cursor: int | None) -> None:
        self.cursor = span.start if cursor is None else cursor
        self.more, self._span = True, span
        self.first_skipped = ""
        self.counter = self._own_counter = LineCounter()  # one that reads excerpts lends its own
        self._failure: DatasetError | None = None

    @abstractmethod
    def step(self, limit: int) -> Any:
        """Up to `limit` records, from about one block. It moves `cursor`, and may clear `more`."""

    def join(self, steps: list[Any]) -> Any:
        return steps[0] if len(steps) == 1 else list(chain.from_iterable(steps))

    def malformed(self, start: int, lines: int, raw: str, cause: str) -> None:
        """Rejects the record that is so many `lines` after a place, or raises."""
        file = self._span.file
        if not file.lenient:
            error = file.error(file.line_number(start) + lines, cause)
            raise DatasetError(f"{error}; mend it, or pass on_malformed='skip'") from None
        if self.first_skipped and self.dead_letters is None:  # nobody will ask for its line
            self.skipped += 1
            return
        line = self.counter.line_number(file, start) + lines
        self.first_skipped = self.first_skipped or str(file.error(line, cause))
        self.reject(f"{file.name}, line {line}", raw.encode(errors="surrogateescape"), cause)

    def close(self) -> None:
        if self.counter is self._own_counter:
            self.counter.close()
        if self.skipped and self.first_skipped:
            warn_of_skipped(self.skipped, self.first_skipped)
            self.first_skipped = ""

    def read(self, limit: int | None) -> Batch:
        if self._failure:  # or a task that goes on after an error would see a clean end
            raise self._failure.with_traceback(None)
        steps, count = [], 0
        try:
            while self.more and count < (1 if limit is None else limit):
                if len(records := self.step(sys.maxsize if limit is None else limit - count)):
                    steps.append(records)
                    count += len(records)
        except DatasetError as error:
            self._failure = error
            raise
        file, start, end, _ = self._span
        if (whole := (end or file.length) - start) > 0:
            self.progress = min(max((self.cursor - start) / whole, self.progress), 1.0)
        return Batch(self.join(steps), self.cursor, self.more)


def warn_of_skipped(count: int, first: str) -> None:
    warn(f"skipped {count} malformed row(s), the first at {first}")


def _weight(file: File) -> int:
    return max(file.size, 1) * (PACKING if compressed(file.path) else 1)
