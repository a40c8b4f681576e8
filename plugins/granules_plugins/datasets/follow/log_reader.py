"""The reader of followed text files."""

import os
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from granules import DatasetError
from granules.plugin import Batch, Reader
from granules_plugins.datasets.follow.listing import Stats, signature, watch_paths
from granules_plugins.datasets.follow.log_file import WINDOW, Trail
from granules_plugins.datasets.follow.rotation import Trails
from granules_plugins.datasets.follow.watcher import Watch
from granules_plugins.datasets.text.base import LineDataset
from granules_plugins.datasets.text.blocks import BLOCK, LONGEST_LINE, Excerpt
from granules_plugins.datasets.text.partitions import Span, SpanReader, warn_of_skipped


class _Piece(NamedTuple):
    """An excerpt that is being parsed."""

    trail: Trail
    reader: SpanReader
    top: bytes
    data: bytes  # from `start`, which is a little before the excerpt
    start: int
    last: bool


class Follower(Reader):
    """Its cursor has the mark of each file that it follows."""

    def __init__(
        self, dataset: LineDataset, share: dict[str, int], cursor: Any, notify: Callable[[], None]
    ) -> None:
        self._dataset, self._notify = dataset, notify
        self._trails = Trails(dataset.paths.patterns(), share, dataset.telling_lines, cursor)
        self._todo: deque[tuple[Trail, int]] = deque()
        self._piece: _Piece | None = None
        self._size = BLOCK
        self._layout: Any = None
        self._first_skipped = ""
        self._failure: DatasetError | None = None
        self._news = True
        self._strays: Watch | None = None
        first = cursor is None and not share["index"]
        self._watch = watch_paths(dataset.paths, True, self._heard, first)

    def _heard(self) -> None:
        self._news = True
        self._notify()

    def read(self, limit: int | None) -> Batch:
        if self._failure:
            raise self._failure.with_traceback(None)
        records: list[Any] = []
        try:
            if scanned := not self._todo:
                self._scan()
            while self._todo and len(records) < (1 if limit is None else limit):
                if self._piece or self._fetch():
                    records += self._parse(None if limit is None else limit - len(records))
        except DatasetError as error:
            self._failure = error
            raise
        # News that came while an earlier scan's files were being read calls for another scan.
        more = bool(self._todo) or (self._news and not scanned) or self._trails.again == 0
        return Batch(records, self._trails.cursor(), more)

    def close(self) -> None:
        self._watch.close()
        if self._strays:
            self._strays.close()
        self._trails.close()
        if self._first_skipped:
            warn_of_skipped(self.skipped, self._first_skipped)
            self._first_skipped = ""

    def _scan(self) -> None:
        self._news = False
        self._todo.extend((trail, -1) for trail in self._trails.scan())
        if self._trails.again:
            self._watch.again(self._trails.again)
        if self._trails.strays and not self._strays:
            self._strays = Watch(self, lambda: Stats(lambda: self._trails.strays), self._heard)

    def _fetch(self) -> bool:
        """Takes the next whole lines of the first file in the queue, or passes on from it."""
        trail, goal = self._todo[0]
        source = self._trails.source(trail)
        if source is None:
            return self._start_over()
        state = os.fstat(source.descriptor)
        if goal < 0:  # a busy file must not hide the others, so it is read to its present end
            self._todo[0] = trail, state.st_size
        elif goal < state.st_size and trail.offset >= goal and self._size == BLOCK:
            self._todo.popleft()
            self._trails.again = 0
            return False
        back = min(trail.offset, WINDOW)
        top = source.top(WINDOW)
        data = source.read(trail.offset - back, back + self._size)
        last, ended = len(data) < back + self._size, source.ended
        # Checked after the read, so that a truncation cannot fall between the two.
        if not trail.fits(source, self._dataset.telling_lines):
            return self._start_over()
        if last:
            trail.drained = signature(state)
        first = back + (back > 0 and data[back - 1 : back + 1] == b"\r\n")
        stop = len(data) if ended else max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        start, trail.unended = trail.offset - back, last and max(first, stop) < len(data)
        lines = Excerpt(self._dataset.text(trail.path), start + first, data[first:stop])
        span: Span | None = None
        if lines.data and trail.offset:
            span = Span(lines, lines.start, None, trail.layout)
        elif lines.data and (span := self._dataset.first_span(lines)):
            if span.layout != self._layout:  # files that are alike share one in the cursor
                self._layout = span.layout
            trail.layout = self._layout
        if span is None:
            self._pass_on(trail, last, stuck=True)
            return False
        reader = self._dataset.reader(span, None)
        reader.first_skipped = self._first_skipped
        self._piece = _Piece(trail, reader, top if start else data[:WINDOW], data, start, last)
        return True

    def _parse(self, limit: int | None) -> list[Any]:
        assert self._piece
        trail, reader, top, data, start, last = self._piece
        records, offset, more = reader.read(limit)
        self.skipped, reader.skipped = self.skipped + reader.skipped, 0
        self._first_skipped = reader.first_skipped
        stuck = offset == trail.offset
        end = offset - start
        trail.advance(offset, top, data[max(end - WINDOW, 0) : end])
        if not more:
            reader.close()
            trail.unended = last and end < len(data)
            self._piece = None
            self._pass_on(trail, last, stuck)
        return list(records)

    def _pass_on(self, trail: Trail, last: bool, stuck: bool) -> None:
        """Goes to the next file, the next excerpt or, if no record fitted, a longer excerpt."""
        if last:
            self._todo.popleft()
        elif stuck and self._size > LONGEST_LINE:
            file = self._dataset.text(trail.path)
            cause = f"the record is longer than the limit of {LONGEST_LINE >> 20} MiB"
            raise file.error(file.line_number(trail.offset), cause)
        self._size = self._size * 2 if stuck and not last else BLOCK

    def _start_over(self) -> bool:
        """A file was rotated after the scan, so the order of those in the queue is in doubt."""
        self._todo.clear()
        self._size, self._trails.again = BLOCK, 0
        return False
