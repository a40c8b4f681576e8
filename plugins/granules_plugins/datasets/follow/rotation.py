"""Keeps track of a partition's followed files as they are made, rotated, copied and packed.

A `Log` stays with its inode for as long as that holds what was read. Otherwise it passes to a copy
with a rotated name, and the file that it leaves is a new one. A copy is made before its original
is truncated or removed, so a newcomer that may be one is held back for a while.
"""

import os
import re
import time
import zlib
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from granules_plugins.datasets.follow.listing import (
    Listing,
    Patterns,
    Signature,
    entries,
    rotated_from,
    signature,
    status,
)
from granules_plugins.datasets.follow.log_file import WINDOW, Log, OpenFile, open_file

MOST_OPEN = 16
GRACE = 5.0  # seconds that a likely copy is held back, and a removed file is kept open


class Tracker:
    def __init__(self, patterns: Patterns, share: dict[str, int], lines: int, cursor: Any) -> None:
        self._patterns, self._share, self._lines = patterns, share, lines
        self._named = {path: at for at, (path, pattern) in enumerate(patterns) if not pattern}
        self._logs = [Log.restore(mark) for mark in cursor["files"]] if cursor else []
        self._old: tuple[int, ...] | None = cursor["old"] if cursor else None
        self._open: dict[Log, OpenFile] = {}
        self._passed: dict[str, Signature | None] = {}  # not ours, for as long as they stay so
        self._waiting: dict[str, tuple[Signature | None, float]] = {}
        self.strays: list[str | int] = []
        """The paths and descriptors of logs that the listing does not cover."""
        self.again: float | None = None
        """The seconds after which to scan again, even with no news."""

    def cursor(self) -> dict[str, Any]:
        return {"files": [log.mark() for log in self._logs], "old": self._old}

    def file(self, log: Log) -> OpenFile | None:
        file = self._open.pop(log, None) or open_file(log.path)
        if file and file.identity != log.identity:
            file.close()
            return None
        if file:
            self._keep(log, file)
        return file

    def close(self) -> None:
        for log in self._logs:
            log.leave()
        while self._open:
            self._open.popitem()[1].close()

    def scan(self) -> list[Log]:
        """The logs that may have more to read, oldest first."""
        self.again = None
        # Losses are found first, so that the listing has any copy that was made before them.
        lost = [log for log in self._logs if not self._in_place(log)]
        listing = Listing(self._patterns, logs=True)
        files = listing.files | listing.rotated
        if self._old is None:  # logs that were rotated before the job began are not wanted
            self._old = tuple(_sum(file) for file in _opened(list(listing.rotated)))
        homeless = [log for log in lost if not self._find_renamed(log, files)]
        removed = [log for log in homeless if not self._find_copy(log)]
        gone = {log for log in removed if not self._lingers(log)}
        for log in gone:
            log.leave()
            self._release(log)
        self._logs = [log for log in self._logs if log not in gone]
        self._admit(files, listing)
        self.strays = [self._open[log].descriptor for log in removed if log in self._open]
        self.strays += [log.path for log in self._logs if log.path not in files][-MOST_OPEN:]
        return [log for log in self._logs if log.drained != self._state(log)]

    def _state(self, log: Log) -> Signature | None:
        file = self._open.get(log)
        return signature(status(file.descriptor if file else log.path))

    def _keep(self, log: Log, file: OpenFile) -> None:
        self._open[log] = file
        if len(self._open) > MOST_OPEN:
            self._release(next(iter(self._open)))

    def _release(self, log: Log) -> None:
        if file := self._open.pop(log, None):
            file.close()

    def _in_place(self, log: Log) -> bool:
        now = signature(status(log.path))
        if now is None or now[0] != log.identity[0]:
            return False
        if now == log.drained:
            return True
        file = self.file(log)
        return file is not None and log.fits(file, self._lines)

    def _find_renamed(self, log: Log, files: dict[str, os.stat_result]) -> bool:
        inode = log.identity[0]
        paths = [path for path, found in files.items() if found.st_ino == inode]
        for file in _opened(paths or _holding(os.path.dirname(log.path), inode)):
            if file.identity == log.identity and log.fits(file, self._lines):
                log.move(file.path, file.identity)
                return True
        return False

    def _find_copy(self, log: Log) -> bool:
        """A copy may be packed or renamed during the search, which is then made again."""
        searched = None
        while True:
            beside = entries(os.path.dirname(log.path))
            paths = [path for path in beside if _related(path, log.path) and os.path.isfile(path)]
            paths.sort(key=lambda path: (len(path), path))  # a packed copy may be half made
            if paths == searched:
                return False
            if self._adopt(log, searched := paths):
                return True

    def _adopt(self, log: Log, paths: list[str]) -> bool:
        taken = {other.identity for other in self._logs}
        for whole in True, False:
            for file in _opened(paths):
                if file.identity in taken or file.key(self._lines) != log.key:
                    continue
                if log.fits(file, self._lines) or (
                    not whole and _sum(file) not in (self._old or ()) and _cut_back(log, file)
                ):
                    self._release(log)
                    log.move(file.path, file.identity)
                    return True
        return False

    def _lingers(self, log: Log) -> bool:
        """Whether a file that left its folder is still open here, and may be for its writer."""
        file = self._open.get(log)
        if file is None or not log.fits(file, self._lines):
            return False
        found = os.fstat(file.descriptor)
        if log.drained == signature(found) and abs(time.time() - found.st_ctime) > GRACE:
            return False
        self.again = GRACE
        return True

    def _admit(self, files: dict[str, os.stat_result], listing: Listing) -> None:
        known = {(log.path, log.identity[0]) for log in self._logs}
        taken = {log.identity for log in self._logs}
        alike: dict[int, list[Log]] = {}
        for log in self._logs:
            alike.setdefault(log.key, []).append(log)
        self._passed = {path: was for path, was in self._passed.items() if path in files}
        self._waiting = {path: was for path, was in self._waiting.items() if path in files}
        first = len(self._logs)
        # An original is admitted before any copy of it, but the older of two files is read first.
        for path in sorted(files, key=len):
            now = signature(files[path])
            if (path, files[path].st_ino) in known or self._passed.get(path) == now:
                continue
            for file in _opened([path]):
                if file.identity[0] != files[path].st_ino:  # rotated since it was listed
                    self.again = 0
                    del self._logs[first:]
                    return
                key = file.key(self._lines)
                if key is None or file.identity in taken:
                    continue
                rotated = path in listing.rotated
                if not self._owns(path, key) or (rotated and _sum(file) in (self._old or ())):
                    self._passed[path] = now
                elif not self._held_back(file, now, alike.get(key, []), rotated):
                    taken.add(file.identity)
                    self._logs.append(log := Log(path, file.identity, key))
                    alike.setdefault(key, []).append(log)
                    self.file(log)
        self._logs[first:] = sorted(
            self._logs[first:],
            key=lambda log: (files[log.path].st_mtime_ns, _age(log.path), log.path),
        )

    def _owns(self, path: str, key: int) -> bool:
        """A log that is named keeps its instance. Others go by what no rotation changes."""
        number = self._named.get(path, self._named.get(rotated_from(path) or "", key))
        return number % self._share["of"] == self._share["index"]

    def _held_back(
        self, file: OpenFile, now: Signature | None, alike: list[Log], rotated: bool
    ) -> bool:
        if not any(self._may_copy(file, log) for log in alike):
            return False
        if rotated:  # beside an original that lives on it is a backup, and never wanted
            return True
        was, since = self._waiting.get(file.path, (None, 0.0))
        if was != now:
            since = time.monotonic()
            self._waiting[file.path] = now, since
        left = since + GRACE - time.monotonic()
        if left > 0:
            self.again = left if self.again is None else min(left, self.again)
        return left > 0

    def _may_copy(self, file: OpenFile, log: Log) -> bool:
        if not _related(file.path, log.path):
            return False
        original = self.file(log)
        return (
            original is None
            or original.top(WINDOW).startswith(file.top(WINDOW))
            or not log.fits(original, self._lines)  # truncated this moment
        )


def _opened(paths: list[str]) -> Iterator[OpenFile]:
    for path in paths:
        if file := open_file(path):
            with closing(file):
                yield file


def _holding(folder: str, inode: int) -> list[str]:
    return [path for path in entries(folder) if (found := status(path)) and found.st_ino == inode]


def _sum(file: OpenFile) -> int:
    return zlib.crc32(file.top(WINDOW))


def _age(path: str) -> int:
    """Orders files of one time: `app.log.2` is older than `app.log.1`."""
    found = re.search(r"\.(\d{1,3})(\.gz)?$", path)
    return -int(found[1]) - 1 if found else -(rotated_from(path) is not None)


def _related(copy: str, original: str) -> bool:
    """Whether one name is what rotation might make of the other."""
    if copy == original:
        return False
    log = rotated_from(original) or original
    if rotated_from(copy) == log or copy in (f"{original}.gz", f"{original}.old"):
        return True
    stem, ending = map(re.escape, os.path.splitext(original))
    return bool(re.fullmatch(rf"{stem}[._-]\d[\d_T:.-]*{ending}(\.gz)?", copy))


def _cut_back(log: Log, copy: OpenFile) -> bool:
    """Moves a log to the end of a copy that lacks the last lines read from the original."""
    if not log.offset or copy.read(log.offset - 1, 1):
        return False
    size = 0
    while chunk := copy.read(size, 1 << 20):
        size += len(chunk)
    if size >= WINDOW and _sum(copy) != log.top:
        return False
    log.advance(size, copy.top(WINDOW), copy.read(max(size - WINDOW, 0), WINDOW))
    return True
