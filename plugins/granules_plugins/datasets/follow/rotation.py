"""Keeps track of a partition's followed files as they are made, rotated, copied and packed.

A trail stays with its inode for as long as that holds what was read. Otherwise it passes to a copy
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
from granules_plugins.datasets.follow.log_file import WINDOW, Source, Trail, open_source

MOST_OPEN = 16
GRACE = 5.0  # seconds that a likely copy is held back, and a removed file is kept open


class Trails:
    def __init__(self, patterns: Patterns, share: dict[str, int], lines: int, cursor: Any) -> None:
        self._patterns, self._share, self._lines = patterns, share, lines
        self._named = {path: at for at, (path, pattern) in enumerate(patterns) if not pattern}
        self._trails = [Trail.restore(mark) for mark in cursor["files"]] if cursor else []
        self._old: tuple[int, ...] | None = cursor["old"] if cursor else None
        self._open: dict[Trail, Source] = {}
        self._passed: dict[str, Signature | None] = {}  # not ours, for as long as they stay so
        self._waiting: dict[str, tuple[Signature | None, float]] = {}
        self.strays: list[str | int] = []
        """The paths and descriptors of trails that the listing does not cover."""
        self.again: float | None = None
        """The seconds after which to scan again, even with no news."""

    def cursor(self) -> dict[str, Any]:
        return {"files": [trail.mark() for trail in self._trails], "old": self._old}

    def source(self, trail: Trail) -> Source | None:
        source = self._open.pop(trail, None) or open_source(trail.path)
        if source and source.identity != trail.identity:
            source.close()
            return None
        if source:
            self._keep(trail, source)
        return source

    def close(self) -> None:
        for trail in self._trails:
            trail.leave()
        while self._open:
            self._open.popitem()[1].close()

    def scan(self) -> list[Trail]:
        """The trails that may have more to read, oldest first."""
        self.again = None
        # Losses are found first, so that the listing has any copy that was made before them.
        lost = [trail for trail in self._trails if not self._in_place(trail)]
        listing = Listing(self._patterns, logs=True)
        files = listing.files | listing.rotated
        if self._old is None:  # logs that were rotated before the job began are not wanted
            self._old = tuple(_sum(source) for source in _sources(list(listing.rotated)))
        homeless = [trail for trail in lost if not self._find_renamed(trail, files)]
        removed = [trail for trail in homeless if not self._find_copy(trail)]
        gone = {trail for trail in removed if not self._lingers(trail)}
        for trail in gone:
            trail.leave()
            self._release(trail)
        self._trails = [trail for trail in self._trails if trail not in gone]
        self._admit(files, listing)
        self.strays = [self._open[trail].descriptor for trail in removed if trail in self._open]
        self.strays += [trail.path for trail in self._trails if trail.path not in files][
            -MOST_OPEN:
        ]
        return [trail for trail in self._trails if trail.drained != self._state(trail)]

    def _state(self, trail: Trail) -> Signature | None:
        source = self._open.get(trail)
        return signature(status(source.descriptor if source else trail.path))

    def _keep(self, trail: Trail, source: Source) -> None:
        self._open[trail] = source
        if len(self._open) > MOST_OPEN:
            self._release(next(iter(self._open)))

    def _release(self, trail: Trail) -> None:
        if source := self._open.pop(trail, None):
            source.close()

    def _in_place(self, trail: Trail) -> bool:
        now = signature(status(trail.path))
        if now is None or now[0] != trail.identity[0]:
            return False
        if now == trail.drained:
            return True
        source = self.source(trail)
        return source is not None and trail.fits(source, self._lines)

    def _find_renamed(self, trail: Trail, files: dict[str, os.stat_result]) -> bool:
        inode = trail.identity[0]
        paths = [path for path, found in files.items() if found.st_ino == inode]
        for source in _sources(paths or _holding(os.path.dirname(trail.path), inode)):
            if source.identity == trail.identity and trail.fits(source, self._lines):
                trail.move(source.path, source.identity)
                return True
        return False

    def _find_copy(self, trail: Trail) -> bool:
        """A copy may be packed or renamed during the search, which is then made again."""
        searched = None
        while True:
            beside = entries(os.path.dirname(trail.path))
            paths = [path for path in beside if _related(path, trail.path) and os.path.isfile(path)]
            paths.sort(key=lambda path: (len(path), path))  # a packed copy may be half made
            if paths == searched:
                return False
            if self._adopt(trail, searched := paths):
                return True

    def _adopt(self, trail: Trail, paths: list[str]) -> bool:
        taken = {other.identity for other in self._trails}
        for whole in True, False:
            for source in _sources(paths):
                if source.identity in taken or source.key(self._lines) != trail.key:
                    continue
                if trail.fits(source, self._lines) or (
                    not whole and _sum(source) not in (self._old or ()) and _cut_back(trail, source)
                ):
                    self._release(trail)
                    trail.move(source.path, source.identity)
                    return True
        return False

    def _lingers(self, trail: Trail) -> bool:
        """Whether a file that left its folder is still open here, and may be for its writer."""
        source = self._open.get(trail)
        if source is None or not trail.fits(source, self._lines):
            return False
        found = os.fstat(source.descriptor)
        if trail.drained == signature(found) and abs(time.time() - found.st_ctime) > GRACE:
            return False
        self.again = GRACE
        return True

    def _admit(self, files: dict[str, os.stat_result], listing: Listing) -> None:
        known = {(trail.path, trail.identity[0]) for trail in self._trails}
        taken = {trail.identity for trail in self._trails}
        alike: dict[int, list[Trail]] = {}
        for trail in self._trails:
            alike.setdefault(trail.key, []).append(trail)
        self._passed = {path: was for path, was in self._passed.items() if path in files}
        self._waiting = {path: was for path, was in self._waiting.items() if path in files}
        first = len(self._trails)
        # An original is admitted before any copy of it, but the older of two files is read first.
        for path in sorted(files, key=len):
            now = signature(files[path])
            if (path, files[path].st_ino) in known or self._passed.get(path) == now:
                continue
            for source in _sources([path]):
                if source.identity[0] != files[path].st_ino:  # rotated since it was listed
                    self.again = 0
                    del self._trails[first:]
                    return
                key = source.key(self._lines)
                if key is None or source.identity in taken:
                    continue
                rotated = path in listing.rotated
                if not self._owns(path, key) or (rotated and _sum(source) in (self._old or ())):
                    self._passed[path] = now
                elif not self._held_back(source, now, alike.get(key, []), rotated):
                    taken.add(source.identity)
                    self._trails.append(trail := Trail(path, source.identity, key))
                    alike.setdefault(key, []).append(trail)
                    self.source(trail)
        self._trails[first:] = sorted(
            self._trails[first:],
            key=lambda trail: (files[trail.path].st_mtime_ns, _age(trail.path), trail.path),
        )

    def _owns(self, path: str, key: int) -> bool:
        """A log that is named keeps its instance. Others go by what no rotation changes."""
        number = self._named.get(path, self._named.get(rotated_from(path) or "", key))
        return number % self._share["of"] == self._share["index"]

    def _held_back(
        self, source: Source, now: Signature | None, alike: list[Trail], rotated: bool
    ) -> bool:
        if not any(self._may_copy(source, trail) for trail in alike):
            return False
        if rotated:  # beside an original that lives on it is a backup, and never wanted
            return True
        was, since = self._waiting.get(source.path, (None, 0.0))
        if was != now:
            since = time.monotonic()
            self._waiting[source.path] = now, since
        left = since + GRACE - time.monotonic()
        if left > 0:
            self.again = left if self.again is None else min(left, self.again)
        return left > 0

    def _may_copy(self, source: Source, trail: Trail) -> bool:
        if not _related(source.path, trail.path):
            return False
        original = self.source(trail)
        return (
            original is None
            or original.top(WINDOW).startswith(source.top(WINDOW))
            or not trail.fits(original, self._lines)  # truncated this moment
        )


def _sources(paths: list[str]) -> Iterator[Source]:
    for path in paths:
        if source := open_source(path):
            with closing(source):
                yield source


def _holding(folder: str, inode: int) -> list[str]:
    return [path for path in entries(folder) if (found := status(path)) and found.st_ino == inode]


def _sum(source: Source) -> int:
    return zlib.crc32(source.top(WINDOW))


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


def _cut_back(trail: Trail, copy: Source) -> bool:
    """Moves a trail to the end of a copy that lacks the last lines read from the original."""
    if not trail.offset or copy.read(trail.offset - 1, 1):
        return False
    size = 0
    while chunk := copy.read(size, 1 << 20):
        size += len(chunk)
    if size >= WINDOW and _sum(copy) != trail.top:
        return False
    trail.advance(size, copy.top(WINDOW), copy.read(max(size - WINDOW, 0), WINDOW))
    return True
