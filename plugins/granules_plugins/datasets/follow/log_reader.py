"""The reader of followed text, CSV and JSONL files: it parses the whole lines that each gains."""

import os
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from math import inf
from typing import Any, NamedTuple, Protocol

from granules import DatasetError
from granules.plugin import Batch, Reader
from granules_plugins.datasets.follow.listing import Stats, signature, watch_paths
from granules_plugins.datasets.follow.log_file import WINDOW, Log, OpenFile
from granules_plugins.datasets.follow.rotation import Tracker
from granules_plugins.datasets.follow.watcher import Pace, Watch
from granules_plugins.datasets.lines.blocks import LONGEST_LINE, Excerpt, TextFile
from granules_plugins.datasets.lines.partitions import Span, SpanReader, warn_of_skipped
from granules_plugins.datasets.paths import Paths

MOST_PARKED = 16 << 20  # bytes of the excerpts that are half parsed, while other files go first
LEAST_EXCERPT = 16 << 10
SLOW_SCAN = 0.005  # seconds, past which scans take at most a tenth of the time of a backlog


class Format(Protocol):
    """What a `LogReader` needs of a dataset of text files."""

    paths: Paths
    telling_lines: int
    excerpt_size: int

    def text(self, path: str) -> TextFile: ...

    def first_span(self, top: Excerpt) -> Span | None: ...

    def records_end(self, span: Span) -> int: ...

    def reader(self, span: Span, cursor: int | None) -> SpanReader: ...

    def join(self, batches: Sequence[Any]) -> Any: ...


class _Piece(NamedTuple):
    """An excerpt that is being parsed."""

    reader: SpanReader
    top: bytes
    data: bytes  # from `start`, which is a little before the excerpt
    start: int
    last: bool
    offset: int  # the log's, which a scan may change


class LogReader(Reader):
    """Its cursor says how far each of its files has been read."""

    def __init__(
        self, dataset: Format, share: dict[str, Any], cursor: Any, notify: Callable[[], None]
    ) -> None:
        self._dataset, self._notify = dataset, notify
        self._tracker = Tracker(
            dataset.paths, share, dataset.telling_lines, cursor or share.get("start")
        )
        self._todo: OrderedDict[Log, int] = OrderedDict()  # each with the size to read it to
        self._pieces: dict[Log, _Piece] = {}
        self._latest: Callable[[str], float] | None = None
        self._growing: frozenset[str] | None = None
        self._scan_due = 0.0
        self._size = self._usual = dataset.excerpt_size
        self._layout: Any = None
        self._first_skipped = ""
        self._failure: DatasetError | None = None
        self._news = True
        self._pace = Pace()
        self._strays: Watch | None = None
        first = cursor is None and not share["index"]
        self._watch = watch_paths(dataset.paths, True, self._heard, first)

    def _heard(self) -> None:
        self._news = True
        self._notify()

    def read(self, limit: int | None) -> Batch:
        if self._failure:
            raise self._failure.with_traceback(None)
        batches, count = [], 0
        try:
            scanned = not self._todo
            if scanned and (wait := self._pace.run(self._scan)) < inf:
                self._watch.again(wait)
                return Batch(self._dataset.join([]), self._tracker.cursor(), False)
            if self._latest and self._news and not scanned and time.monotonic() >= self._scan_due:
                self._scan()  # a file that has fallen behind must not wait for the others' backlog
            log = None
            while self._todo and count < (1 if limit is None or self._latest else limit):
                log = log if log and log in self._todo else self._choose()
                if log in self._pieces or self._fetch(log):
                    batches.append(self._parse(log, None if limit is None else limit - count))
                    count += len(batches[-1])
                    self.origin = log.origin
        except DatasetError as error:
            self._failure = error
            raise
        if not self._todo:
            self._tracker.rest()
        # News that came while an earlier scan's files were being read calls for another scan.
        more = bool(self._todo) or (self._news and not scanned) or self._tracker.again == 0
        return Batch(self._dataset.join(batches), self._tracker.cursor(), more)

    def origins(self) -> Collection[str]:
        if self._growing is None:
            self._growing = self._tracker.growing()
        waiting = [log.origin for log in self._todo if log.origin not in self._growing]
        return self._growing.union(waiting) if waiting else self._growing

    def order_by(self, latest: Callable[[str], float]) -> None:
        self._latest = latest

    def close(self) -> None:
        self._watch.close()
        if self._strays:
            self._strays.close()
        self._tracker.close()
        if self._first_skipped:
            warn_of_skipped(self.skipped, self._first_skipped)
            self._first_skipped = ""

    def _scan(self) -> None:
        self._news, self._growing, began = False, None, time.thread_time()
        for log in self._pieces:
            log.drained = None
        self._todo = OrderedDict.fromkeys(self._tracker.scan(), -1)
        self._pieces = {
            log: piece._replace(last=False)  # the file may have grown since
            for log, piece in self._pieces.items()
            if log in self._todo and log.offset == piece.offset
        }
        if self._latest:
            fair = max(MOST_PARKED // max(len(self._todo), 1), LEAST_EXCERPT)
            self._size = self._usual = min(fair, self._dataset.excerpt_size)
        cost = time.thread_time() - began
        self._scan_due = time.monotonic() + 10 * cost if cost > SLOW_SCAN else 0
        if self._tracker.again:
            self._watch.again(self._tracker.again)
        if self._tracker.strays and not self._strays:
            self._strays = Watch(self, lambda: Stats(lambda: self._tracker.strays), self._heard)

    def _choose(self) -> Log:
        if (latest := self._latest) is None:
            return next(iter(self._todo))
        while len(self._pieces) > max(MOST_PARKED // self._usual, 1):
            del self._pieces[furthest := max(self._pieces, key=lambda log: latest(log.origin))]
            furthest.drained = None
        return min(self._todo, key=lambda log: latest(log.origin))

    def _fetch(self, log: Log) -> bool:
        """Takes the next whole lines of a file in the queue, or passes on from it."""
        goal, file = self._todo[log], self._tracker.file(log)
        if file is None:
            return self._start_over()
        state = os.fstat(file.descriptor)
        if goal < 0:  # a busy file must not hide the others, so it is read to its present end
            self._todo[log] = state.st_size
        elif (
            goal <= log.offset
            and goal < state.st_size
            and self._size == self._usual
            and not self._latest
        ):
            del self._todo[log]
            self._tracker.again = 0
            return False
        offset = log.offset or file.hole()
        back = min(offset, WINDOW)
        top = file.top(WINDOW)
        data = file.read(start := offset - back, back + self._size)
        last, ended = len(data) < back + self._size, file.ended
        # Checked after the read, so that a truncation cannot fall between the two.
        if not log.fits(file, self._dataset.telling_lines):
            return self._start_over()
        if last:
            log.drained = signature(state)
        stop = len(data) if ended else max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if last and data[max(back, stop) :].strip(b"\0") and self._settled(log, file, state):
            stop = len(data)
        first = self._after_line_end(log, data[:stop], back) if log.offset else back
        log.unended = last and max(first, stop) < len(data)
        lines = Excerpt(self._dataset.text(log.path), start + first, data[first:stop])
        span: Span | None = None
        if log.offset and (lines.data or first > back):
            span = Span(lines, lines.start, None, log.layout)
        elif lines.data:
            span = self._first_span(log, lines)
        if span is None:
            self._pass_on(log, last, stuck=True)
            return False
        reader = self._dataset.reader(span, None)
        reader.first_skipped, reader.counter = self._first_skipped, log.counter
        top = top if start else data[:WINDOW]
        self._pieces[log] = _Piece(reader, top, data, start, last, log.offset)
        return True

    def _settled(self, log: Log, file: OpenFile, state: os.stat_result) -> bool:
        """Whether the file's writer has finished. If it may yet, the file is looked at again."""
        if 0 < (wait := file.wait()) < inf:
            log.drained = None
            self._watch.again(wait)
        return not wait and signature(os.fstat(file.descriptor)) == signature(state)

    def _after_line_end(self, log: Log, data: bytes, at: int) -> int:
        """Where the next line starts: the last one read may have lacked its end, or half of it."""
        if data[at - 1 : at] in b"\r\n":
            return at + (data[at - 1 : at + 1] == b"\r\n")
        rest = b"".join(data[at:].splitlines(True)[:1])
        if rest.rstrip(b"\r\n"):
            text = self._dataset.text(log.path)
            line = text.line_number(log.offset)
            cause = (
                "the line grew after it was read, when the file had been closed without a line end"
            )
            cure = f"write whole lines, and put a line end after byte {log.offset} to go on"
            error = text.error(line, f"{cause}; {cure}")
            if not text.lenient:
                raise error
            self._first_skipped = self._first_skipped or str(error)
            raw = rest.rstrip(b"\r\n").decode(text.encoding, "backslashreplace")
            self.reject(f"{text.name}, line {line}", raw, cause)
        return at + len(rest)

    def _first_span(self, log: Log, lines: Excerpt) -> Span | None:
        # After a hole, the writer has gone on where it was, and its header is in the rotated copy.
        if lines.start and (layout := self._tracker.layout_before(log)):
            span = Span(lines, 0, None, layout)
        elif found := self._dataset.first_span(Excerpt(lines, 0, lines.data)):
            span = found
        else:
            return None
        if span.layout != self._layout:  # files that are alike share one in the cursor
            self._layout = span.layout
        log.layout = self._layout
        return Span(lines, lines.start + span.start, None, log.layout)

    def _parse(self, log: Log, limit: int | None) -> Any:
        reader, top, data, start, last, _ = self._pieces.pop(log)
        reader.dead_letters = self.dead_letters
        records, offset, more = reader.read(limit)
        self.skipped, reader.skipped = self.skipped + reader.skipped, 0
        self._first_skipped = self._first_skipped or reader.first_skipped
        stuck = offset == log.offset
        end = offset - start
        log.advance(offset, top, data[max(end - WINDOW, 0) : end])
        self._tracker.advanced(log)
        if more:
            self._pieces[log] = _Piece(reader, top, data, start, last, offset)
            self._size = self._usual
        else:
            reader.close()
            log.unended = last and end < len(data)
            self._pass_on(log, last, stuck)
        return records

    def _pass_on(self, log: Log, last: bool, stuck: bool) -> None:
        """Goes to the next file, the next excerpt or, if no record fitted, a longer excerpt."""
        if last:
            del self._todo[log]
        elif stuck and self._size > LONGEST_LINE:
            text = self._dataset.text(log.path)
            cause = f"the record is longer than the limit of {LONGEST_LINE >> 20} MiB"
            raise text.error(text.line_number(log.offset), cause)
        self._size = self._size * 2 if stuck and not last else self._usual

    def _start_over(self) -> bool:
        """A file was rotated after the scan, so the order of those in the queue is in doubt."""
        self._growing = frozenset(self.origins()) if self._latest else None  # until the next scan
        self._todo.clear()
        self._size, self._tracker.again = self._usual, 0
        return False
